"""run.json: says what a run is, so that two different ones never share a folder."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from ..errors import CcffError
from ..files import atomic
from ..layout import MANIFEST, PICTURES, RECORD, REPORT, REPORT_FRAMES, read_record
from ..models import cards
from . import report
from .manifest import Manifest

FORMAT = 2  # format 1 has no `quality` column
# The settings of a record that does not give them.
IMPLIED = {
    "size": 128,
    "every": 1,
    "template": "view",
    "boxes": None,
    "min_quality": 0,
    "max_yaw": 180,
    "min_track": 1,
    "turned": True,
    "detected": True,
    **dict.fromkeys(["masks", "best_per_track", "tar", "video_out"], False),
}


def read(folder: Path) -> dict[str, Any]:
    if (record := read_record(folder)) is None:
        raise CcffError(f"{folder} is not a run folder: it has no {RECORD} of ccfftool's")
    if record["format"] not in (1, FORMAT):
        raise CcffError(f"{folder} has format {record['format']}; this release reads 1 to {FORMAT}")
    return record | {"settings": IMPLIED | record["settings"]}


def write_record(folder: Path, record: dict[str, Any]) -> None:
    if record != read_record(folder):
        with atomic(folder / RECORD) as draft:
            draft.write_text(json.dumps(record, indent=2) + "\n")


def check_not_outdated(folder: Path, before: dict[str, str], now: dict[str, str]) -> None:
    """Refuse today's built-in models for a run that an earlier release's made."""
    outdated = [
        role
        for role, digest in now.items()
        if digest != before[role]
        and all(cards.is_builtin(role, each) for each in (digest, before[role]))
    ]
    if outdated:
        raise CcffError(
            f"{folder} was made with another release's built-in {' and '.join(outdated)}. "
            f"Bring it up to date with: ccfftool upgrade {shlex.quote(str(folder))}"
        )


def claim(folder: Path, facts: dict[str, Any], roots: dict[str, Path]) -> None:
    """Record what this run is, or refuse a folder that holds anything else."""
    here, advice = folder.resolve(), "Use another --out folder."
    pictures = [name for name, setting in PICTURES.items() if facts["settings"].get(setting, True)]
    for root in roots.values():
        if any(root.resolve().is_relative_to(here / name) for name in pictures):
            raise CcffError(f"the input {root} is where this run puts its views. {advice}")
    places = {
        name: [str(root.resolve()), os.path.relpath(root.resolve(), here)]
        for name, root in roots.items()
    }
    if (record := read_record(folder)) is None:
        for path in (folder / name for name in (RECORD, *pictures, MANIFEST)):
            if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
                raise CcffError(f"{path} exists, and is not part of a ccfftool run. {advice}")
    else:
        record = read(folder)
        check_not_outdated(folder, record["models"], facts["models"])
        changes = [
            f"another {key}" if group == "models" else _setting(key, record[group][key])
            for group, entries in facts.items()
            for key, value in entries.items()
            if record[group][key] != value
        ]
        rivals = _rivals(record["inputs"], places) if places else []
        changes += [f"the input {place}" for place in rivals]
        if changes:
            raise CcffError(f"{folder} holds a run made with {', '.join(changes)}. {advice}")
        places = record["inputs"] | places
        if record["format"] < FORMAT:
            Manifest(folder / MANIFEST).add_missing_columns()
            report.migrate_frames(folder)
    for name in (RECORD, REPORT, REPORT_FRAMES):
        for draft in folder.glob(f".{name}.*.draft"):
            draft.unlink()
    write_record(folder, {"tool": "ccfftool", "format": FORMAT, **facts, "inputs": places})


def _setting(key: str, value: Any) -> str:
    if role := {"turned": "generator", "detected": "detector"}.get(key):
        return f"a {role}" if value else f"no {role}"
    if key == "boxes":
        return "other boxes" if value else "no boxes"
    return f"{key} = {value}"


def _rivals(before: dict[str, list[str]], now: dict[str, list[str]]) -> list[str]:
    """Earlier inputs that would share a `source` with other photos, or gain a second one.

    An input is the same if its absolute path is, or its path from the run folder.
    """
    kept = {name for name in before.keys() & now.keys() if set(before[name]) & set(now[name])}
    if "" in before.keys() | now.keys():
        return [] if "" in kept else [place[0] for place in before.values()][:3]
    added = [(Path(name), Path(place[0])) for name, place in now.items() if name not in kept]
    names, paths = ({pair[k] for pair in added} for k in (0, 1))
    above_names, above_paths = (
        {up for path in group for up in path.parents} for group in (names, paths)
    )
    return [
        place[0]
        for name, place in before.items()
        if _meets(Path(name), names, above_names) or _meets(Path(place[0]), paths, above_paths)
    ][:3]


def _meets(path: Path, others: set[Path], their_parents: set[Path]) -> bool:
    return path in their_parents or not others.isdisjoint([path, *path.parents])
