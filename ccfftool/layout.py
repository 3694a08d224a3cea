"""The names in a run folder. See docs/run-folder.md."""

import json
from pathlib import Path
from typing import Any

VIEWS, MANIFEST, RECORD = "faces", "manifest", "run.json"
LOCK, JOURNAL = ".ccfftool.lock", ".ccfftool.journal"


def read_record(folder: Path) -> dict[str, Any] | None:
    """The folder's run.json, or None if it has none that ccfftool wrote."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and record.get("tool") == "ccfftool" else None


def holds_views(folder: Path) -> bool:
    return folder.name == VIEWS and read_record(folder.parent) is not None
