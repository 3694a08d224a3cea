from pathlib import Path
from typing import Annotated

from typer import Argument

from ..jobs.people import group_people
from .console import count, say


def people(folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")]) -> None:
    """Group a run's faces by person, and give each person a portrait."""
    done = group_people(folder)
    persons = f"{done.people:,} {'person' if done.people == 1 else 'people'}"
    say(f"{persons} in {count(done.placed, 'face')}, and {done.unplaced:,} not placed: {done.page}")
