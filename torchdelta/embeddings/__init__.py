"""Embedding tables keyed by raw id, and their sharding."""
