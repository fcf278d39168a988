"""Checkpoints that resume exactly."""
