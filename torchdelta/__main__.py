"""`python -m torchdelta`."""

import sys

from torchdelta.cli import main

sys.exit(main())
