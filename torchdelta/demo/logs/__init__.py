"""Interaction logs for the demo: read from a file as people save them, or made up from a seed."""

from torchdelta.demo.logs.interactions import Interactions, LogError
from torchdelta.demo.logs.reader import read_log
from torchdelta.demo.logs.synthetic import synthetic_log

__all__ = ["Interactions", "LogError", "read_log", "synthetic_log"]
