"""Fails unless the demo's JSON, on standard input, keeps the README's promises."""

import json
import sys

outcome = json.load(sys.stdin)
print(json.dumps(outcome, indent=2))
assert outcome["rows"] == 100_000
assert outcome["resumed_from"] and outcome["resumed_exactly"]
assert outcome["auc"] >= 0.70
assert outcome["full_bytes"] >= 5 * outcome["delta_bytes"]
