"""High-throughput batch face frontalization. See docs/api.md."""

from .errors import CcffError, PhotoError
from .frontalizer import Frontalizer
from .jobs.frontalize import write_run
from .results import Face, Result, Settings, Summary

__all__ = [
    "CcffError",
    "Face",
    "Frontalizer",
    "PhotoError",
    "Result",
    "Settings",
    "Summary",
    "write_run",
]
