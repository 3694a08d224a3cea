"""`upgrade`: brings a run folder up to today's format and models, in place."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import CcffError
from ..files import PathLike
from ..frontalizer import EVERYTHING, Frontalizer
from ..media.boxes import Boxes
from ..media.inputs import Item
from ..models import cards
from ..ops.framings import FRAMINGS
from ..ops.kernels import ImageBatch
from ..results import NONE, Result, Settings, Summary
from ..runs import staging
from ..runs.folder import RunFolder
from ..runs.locks import Shard
from ..runs.manifest import SCHEMA, table_of
from ..runs.opening import open_run, read_run
from ..runs.sources import roots_of
from ..runs.stores import view_reader
from ..stages.faces import FaceBatch
from . import frontalize

LOST = "its source is out of reach, and its view is lost"
UNFINISHED = "it was out of reach when the run was upgraded, and had not been read to its end"


@dataclass
class Upgrade:
    summary: Summary  # of the inputs that were done again
    changed: bool = False  # whether any model was
    from_views: int = 0  # faces that were embedded from their views


def settings_for(
    folder: Path, chosen: dict[cards.Role, PathLike | None], boxes: Path | None = None
) -> Settings:
    """The run's own settings, with the chosen models, and today's in place of built-in ones."""
    record = read_run(folder)[0]
    given = {f.name: record["settings"].get(f.name, f.default) for f in fields(Settings)}
    for role in get_args(cards.Role):
        if chosen.get(role) is None and not cards.is_builtin(role, record["models"][role]):
            raise CcffError(
                f"{folder} was not made with a built-in {role}. Give its own as --{role} to keep "
                f"it, or --{role} builtin to change."
            )
        if chosen.get(role) == NONE:
            raise CcffError(f"an upgrade cannot change a run to one with no {role}")
        given[role] = chosen.get(role) or "builtin"
    for role, used in {"detector": "detected", "generator": "turned"}.items():
        if not record["settings"][used]:
            given[role] = NONE
    if (boxes and Boxes(boxes).digest) != record["settings"]["boxes"]:
        advice = "Give the same file as --boxes." if given["boxes"] else "Leave out --boxes."
        raise CcffError(f"{folder} was not made with these boxes. {advice}")
    given["boxes"] = boxes
    return Settings(**given)


def upgrade(frontalizer: Frontalizer, folder: Path, progress: frontalize.Progress) -> Upgrade:
    """The run is as it was until all of its new results are written."""
    record, done = read_run(folder)[0], Upgrade(Summary(0, 0))
    facts = {"settings": record["settings"], "models": record["models"]}
    with frontalize.write_errors(folder), open_run(folder, facts, {}, Shard()) as run:
        if frontalizer.digests() == record["models"]:
            return done
        done.changed, roots = True, roots_of(folder, record)
        run.forget(set())
        staging.discard(run, own_too=False)
        sizes = _sizes(run)

        def at_hand() -> Iterator[Item]:
            # A copied file has a new time. One of another size may show other people altogether.
            items = (i for i in EVERYTHING.all(roots) if not isinstance(i.content, Exception))
            return (
                item
                for item in frontalizer.with_boxes(items)
                if sizes.get(item.source) == item.stamp[0]
            )

        work = frontalize.Work(
            frontalizer, facts["settings"]["video_out"], done.summary, progress, False
        )
        refresh = partial(_from_views, frontalizer, view_reader(folder), done)
        with staging.staged(run, facts | {"models": frontalizer.digests()}) as new:
            survey = new.reconcile(at_hand(), scratch=True)
            done.summary.total = survey.to_do if survey else sum(1 for _ in at_hand())
            done.summary.skipped = survey.done if survey else 0
            work.do(new, (item for item in at_hand() if not new.is_done(item.source)))
            staging.keep_what_failed(run, new, refresh)
            new.save()
            gone = sizes.keys() - new.manifest.sources()
            staging.carry(run, new, gone, refresh)
            # Their tracks are the old embedder's, so they cannot go on. An error has them redone.
            cut_off = sorted(gone & run.manifest.videos().keys())
            new.put_rows(table_of([((0, 0), Result(s, error=UNFINISHED)) for s in cut_off], []), {})
        work.report(folder, roots)
    done.summary.tick()
    return done


def _sizes(run: RunFolder) -> dict[str, int]:
    sizes = {source: state["stamp"][0] for source, state in run.manifest.videos().items()}
    for table in run.manifest.tables("source", "source_bytes"):
        sizes |= zip(table["source"].to_pylist(), table["source_bytes"].to_pylist(), strict=True)
    return sizes


def _from_views(frontalizer: Frontalizer, read: Any, done: Upgrade, rows: pa.Table) -> pa.Table:
    """The rows, with each face's embedding taken from its view, and no `quality`."""
    outputs, pipeline = rows["output"].to_pylist(), frontalizer.pipeline
    embeddings: list[np.ndarray | None] = [None] * len(rows)
    most, framing = pipeline.backend.limits.faces, FRAMINGS[frontalizer.settings.template]
    for start in range(0, len(rows), most):
        views: dict[int, np.ndarray] = {}
        for number, output in enumerate(outputs[start : start + most], start):
            if output:
                with suppress(OSError):
                    views[number] = read(output)
        if views:
            landmarks = np.array([framing.landmarks(len(view)) for view in views.values()])
            with pipeline.backend.stream() as stream:
                images = ImageBatch(stream.upload("photos", list(views.values())), stream)
                vectors = pipeline.embed(
                    FaceBatch(images, np.arange(len(views)), landmarks)
                ).vectors
            # A mouth alone says too little of who it is, so its vector matches no one.
            for number, vector in zip(views, vectors[0], strict=True):
                embeddings[number] = (
                    np.zeros_like(vector) if framing == FRAMINGS["mouth"] else vector
                )
            done.from_views += len(views)
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    columns["embedding"] = pa.array(embeddings, SCHEMA.field("embedding").type)
    columns["quality"] = pa.nulls(len(rows), pa.float32())
    lost = pc.and_(rows["output"].is_valid(), columns["embedding"].is_null())
    for name, value in {"status": "error", "error": LOST, "output": None}.items():
        columns[name] = pc.if_else(lost, pa.scalar(value, pa.string()), rows[name])
    return pa.table(columns, SCHEMA)
