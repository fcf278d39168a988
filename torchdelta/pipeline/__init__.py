"""The stage: prefetch, agreement, pause and position."""
