"""High-throughput batch face frontalization. See docs/api.md."""

from .errors import CcffError, PhotoError
from .frontalizer import Frontalizer
from .jobs.frontalize import write_run
from .jobs.people import Grouping, group_people
from .jobs.search import Match, search
from .results import Face, Result, Settings, Summary

__all__ = [
    "CcffError",
    "Face",
    "Frontalizer",
    "Grouping",
    "Match",
    "PhotoError",
    "Result",
    "Settings",
    "Summary",
    "group_people",
    "search",
    "write_run",
]
