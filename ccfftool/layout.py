"""The names in a run folder. See docs/run-folder.md."""

import json
import os
from pathlib import Path
from typing import Any

VIEWS, MASKS, CLIPS = "faces", "masks", "clips"
MANIFEST, RECORD, REPORT = "manifest", "run.json", "report.html"
REPORT_FRAMES = ".ccfftool.frames.json"  # pictures of the video frames that the report shows
PICTURES = {VIEWS: "", MASKS: "masks", CLIPS: "video_out"}  # each, with the setting that fills it
ROTATED = ".ccfftool.rotated"  # marks a folder that `rotate` wrote
PEOPLE, GROUPED = "people", ".ccfftool.people"  # the folder that `people` writes, and its mark


def read_record(folder: Path) -> dict[str, Any] | None:
    """The folder's run.json, or None if it has none that ccfftool wrote."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and record.get("tool") == "ccfftool" else None


def is_run_file(entry: os.DirEntry[str]) -> bool:
    """Whether it is a run's record, report or manifest, which a run among its photos holds."""
    return entry.name in (MANIFEST, RECORD, REPORT) and bool(read_record(Path(entry).parent))


def holds_views(folder: Path) -> bool:
    if os.path.lexists(folder / ROTATED) or os.path.lexists(folder / GROUPED):
        return True
    if folder.name not in PICTURES or not (record := read_record(folder.parent)):
        return False
    return folder.name == VIEWS or bool(record.get("settings", {}).get(PICTURES[folder.name]))
