"""Fails unless the demo's JSON, on standard input, keeps the README's promises.

python check_demo.py TABLE
"""

import json
import sys

table, outcome = sys.argv[1], json.load(sys.stdin)
print(json.dumps(outcome, indent=2))
assert outcome["rows"] == 100_000
assert outcome["resumed_from"] and outcome["resumed_exactly"]
assert outcome["auc"] >= 0.70
assert outcome["served_step"] == outcome["steps"]
assert (outcome["evictions"] > 0) == (table == "zch")
# The ZCH tables have half the rows, so the same batches change a larger share of them.
assert outcome["full_bytes"] >= (3 if table == "zch" else 5) * outcome["delta_bytes"]
