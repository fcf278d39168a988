"""How ranks reach a decision together, or fail together."""
