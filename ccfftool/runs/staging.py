"""Does inputs again without putting what they gave before at risk.

Their new rows and views go to a hidden run folder within the run, which can itself be resumed. Only
when that is complete does it take the old ones' place, in steps that are marked by its name:

    .ccfftool.staging    being written. The run is untouched
    .ccfftool.replacing  complete. The old rows, and the views that no new row names, are removed
    .ccfftool.moving     its files are moved into the run

Each step can be repeated, so whoever next opens the run finishes one that was cut off.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..layout import MANIFEST, PICTURES, RECORD, read_record
from .folder import RunFolder, journaled
from .locks import Shard, gate
from .manifest import Manifest, is_from
from .record import write_record
from .stores import is_blocked, store_for

STAGING, REPLACING, MOVING = ".staging", ".replacing", ".moving"
Refresh = Callable[[pa.Table], pa.Table]


@contextmanager
def staged(run: RunFolder, facts: dict[str, Any]) -> Iterator[RunFolder]:
    """A place for new results. When the block ends, each input in it replaces its old self."""
    folder = run.folder / f".ccfftool{run.shard.tag}{STAGING}"
    record = {"tool": "ccfftool"} | json.loads(json.dumps(facts))
    if read_record(folder) != record:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write_record(folder, record)
    store = store_for(folder, run.shard.tag, facts["settings"], home=run.folder)
    with journaled(folder, run.shard, store) as staging:
        staging.manifest.continue_from(run.manifest)
        yield staging
    with gate(run.folder):
        folder.rename(folder.with_suffix(REPLACING))
        _finish(run.folder)
    run.manifest.continue_from(staging.manifest)


def discard(run: RunFolder, own_too: bool) -> None:
    """Clear away staged work that no job will go on with."""
    for folder in run.folder.glob(f".ccfftool*{STAGING}"):
        other = Shard.named(folder.name)
        if run.shard.overlaps(other) and (own_too or other != run.shard):
            shutil.rmtree(folder)


def keep_what_failed(run: RunFolder, staging: RunFolder, refresh: Refresh = lambda t: t) -> None:
    """An input that failed short of its stored faces keeps those, beside its new error row."""
    staging.save()
    staging.forget(set(staging.manifest.videos()))  # they went missing, half done
    tables = staging.manifest.tables()
    if not (errors := [e for t in tables if len(e := t.filter(pc.field("status") == "error"))]):
        return
    rows = pa.concat_tables(errors)
    sources = set(rows["source"].to_pylist())
    before, now = _reach(run.manifest, sources), _reach(staging.manifest, sources)
    failed = {source for source in sources if now[source] < before[source]}
    staging.forget(failed)
    carry(run, staging, failed, lambda table: refresh(table.filter(table["output"].is_valid())))
    staging.put_rows(rows.filter(is_from(rows, failed)), {})


def carry(run: RunFolder, staging: RunFolder, sources: set[str], refresh: Refresh) -> None:
    """Stage these inputs' stored rows. Their views stay where they are."""
    for table in run.manifest.tables() if sources else ():
        if len(rows := table.filter(is_from(table, sources))):
            staging.put_rows(refresh(rows), {})


def _reach(manifest: Manifest, sources: set[str]) -> Counter[str]:
    """How many pictures into each input its last face is."""
    reach = Counter[str]()
    for table in manifest.tables("source", "frame", "output"):
        for row in table.filter(is_from(table, sources)).to_pylist():
            if row["output"]:
                reach[row["source"]] = max(reach[row["source"]], (row["frame"] or 0) + 1)
    return reach


def finish_replacing(folder: Path) -> None:
    """Finish any replacement that was cut off. A run that has none is not written to."""
    if any(any(folder.glob(f".ccfftool*{step}")) for step in (REPLACING, MOVING)):
        with gate(folder):
            _finish(folder)


def _finish(folder: Path) -> None:
    for staging in list(folder.glob(f".ccfftool*{REPLACING}")):
        _remove_old(folder, staging)
        staging.rename(staging.with_suffix(MOVING))
    for staging in list(folder.glob(f".ccfftool*{MOVING}")):
        _move_in(folder, staging)
        shutil.rmtree(staging)


def _remove_old(folder: Path, staging: Path) -> None:
    old, new = Manifest(folder / MANIFEST), Manifest(staging / MANIFEST)
    sources = new.sources()
    record = json.loads((staging / RECORD).read_bytes())
    with closing(store_for(folder, REPLACING, record["settings"])) as store:
        store.open()
        store.drop(old.pictures(sources) - new.pictures(sources))
        for rows in new.tables() if record["settings"]["tar"] else ():
            store.renew_notes(rows)  # those that were carried keep their views
    old.remove(sources)


def _move_in(folder: Path, staging: Path) -> None:
    if (record := read_record(folder)) and (new := read_record(staging)):
        write_record(folder, record | {"models": new["models"]})
    for top in (*PICTURES, MANIFEST):  # views before their rows
        for parent, _, names in os.walk(staging / top):
            for path in (Path(parent, name) for name in sorted(names)):
                name = path.relative_to(staging).as_posix()
                if not is_blocked(folder, name):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    path.replace(folder / name)
