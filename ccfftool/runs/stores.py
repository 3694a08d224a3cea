"""Where a run's views are kept: as loose files, or in WebDataset tar shards.

A store is given drafts by name. Nothing is deleted or replaced unless it carries our tag.
"""

import errno
import hashlib
import io
import itertools
import json
import os
import secrets
import shutil
import tarfile
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from ..errors import PhotoError
from ..files import atomic
from ..layout import PICTURES, VIEWS
from ..media import views
from ..results import Face
from .manifest import vectors_of

_NAME_TROUBLE = (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)
_numbers, _process = itertools.count(), secrets.token_hex(8)
Drafts = dict[str, Any]


class FileStore:
    """Workers write the drafts as files, and the run's writer moves them into place."""

    held = 0  # bytes that wait in memory

    def __init__(
        self,
        folder: Path,
        tag: str,
        format: views.Format,
        masks: bool = False,
        synthetic: bool = True,
        home: Path | None = None,
    ) -> None:
        """`home` is the run that its files will move to, if `folder` only stages them."""
        self._folder, self.format, self._masks = os.path.abspath(folder), format, masks
        self._synthetic, self._home = synthetic, home
        self._drafts = f"{self._folder}/{VIEWS}/.ccfftool{tag}.draft"

    def open(self) -> None:
        self.close()
        os.makedirs(self._drafts, exist_ok=True)
        self._began = os.stat(self._drafts).st_mtime_ns  # by the file system's own clock

    def close(self) -> None:
        with suppress(OSError):
            os.unlink(self._drafts)  # a run folder may hold a single draft by this name
        shutil.rmtree(self._drafts, ignore_errors=True)

    def scratch(self, name: str) -> Path:
        """A place to write a file before it is moved to its name. The next job clears it."""
        return Path(self._drafts, name)

    def is_blocked(self, name: str) -> bool:
        return is_blocked(self._home or Path(self._folder), name)

    def name(self, face: Face) -> str:
        source = face.source if face.frame is None else f"{face.source}/{face.frame:06}"
        return views.view_path(source, face.face, self.format)

    def draft(self, face: Face, name: str) -> Drafts:
        """This may run in another process, or on another machine."""
        drafts = {name: self._hold(views.encode(face.view, self.format, self._synthetic))}
        if face.mask is not None:
            drafts[self._mask(name)] = self._hold(views.encode(face.mask, "png"))
        return drafts

    def notes(self, rows: pa.Table) -> Iterable[Drafts]:
        """For each face among the rows, what goes beside its view."""
        return itertools.repeat({})

    def renew_notes(self, rows: pa.Table) -> None:
        """Bring up to date the notes of those of these faces whose views are here."""

    def lead(self, part: str) -> str:
        """What comes before a name in `output`, for the rows of that part."""
        return ""

    def put(self, drafts: Drafts) -> None:
        """Move one input's drafts to their names, or none of them."""
        paths = [f"{self._folder}/{name}" for name in drafts]
        for name, path in zip(drafts, paths, strict=True):
            # A view of ours from before this run has lost its row. One from this run has
            # another source, whose name differs only in a way that the file system ignores.
            taken = os.path.lexists(path) and not (
                views.is_view(Path(path)) and os.stat(path).st_mtime_ns <= self._began
            )
            if taken or (self._home and self.is_blocked(name)):
                raise PhotoError(f"another file is in the way of its view: {name}")
        for path, draft in zip(paths, drafts.values(), strict=True):
            try:
                try:
                    os.replace(draft, path)
                except FileNotFoundError:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    os.replace(draft, path)
            except OSError as error:
                if error.errno not in _NAME_TROUBLE:
                    raise
                for written in paths[: paths.index(path)]:
                    os.unlink(written)
                raise PhotoError(f"cannot write its view: {error.strerror}") from error

    def seal(self, part: str) -> None:
        """Make sure of all that was put, before its rows are saved as that part."""

    def holds(self, output: str) -> bool:
        return all(os.path.lexists(f"{self._folder}/{name}") for name in self._files(output))

    def drop(self, outputs: Iterable[str]) -> None:
        for name in (name for output in outputs for name in self._files(output)):
            if path := self._ours(name):
                path.unlink()

    def _ours(self, name: str) -> Path | None:
        inside = name.partition("/")[0] in PICTURES and ".." not in name.split("/")
        return path if inside and views.is_view(path := Path(self._folder, name)) else None

    def _files(self, output: str) -> list[str]:
        return (
            [output, self._mask(output)] if self._masks and output.startswith(VIEWS) else [output]
        )

    def _mask(self, name: str) -> str:
        return views.mask_path(name)

    def _hold(self, content: bytes) -> Any:
        # Each worker has a folder of its own, since a folder takes one new file at a time.
        folder = f"{self._drafts}/{_process}.{os.getpid()}.{threading.get_ident()}"
        if not os.path.isdir(folder):
            os.mkdir(folder)
        with open(path := f"{folder}/{next(_numbers)}", "wb") as file:
            file.write(content)
        return path


class TarStore(FileStore):
    """Each part of the manifest has a shard of the same name. Drafts wait in memory."""

    def open(self) -> None:
        super().open()
        self._waiting: dict[str, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_waiting": {}}

    def name(self, face: Face) -> str:
        """WebDataset takes what follows a name's first dot for its type, so the key has none."""
        key = hashlib.sha256(f"{face.source}\0{face.frame}\0{face.face}".encode()).hexdigest()
        return f"{key[:24]}.{self.format}"

    def notes(self, rows: pa.Table) -> Iterable[Drafts]:
        """Its row, as KEY.json."""
        if len(faces := rows.filter(rows["output"].is_valid())):
            vectors = vectors_of(faces).astype(float).round(7).tolist()
            for row, vector in zip(
                faces.drop_columns("embedding").to_pylist(), vectors, strict=True
            ):
                key = _key(row.pop("output").rpartition("/")[2])
                yield {f"{key}.json": json.dumps(row | {"embedding": vector}).encode()}

    def renew_notes(self, rows: pa.Table) -> None:
        by_shard: dict[str, Drafts] = defaultdict(dict)
        for output, note in zip(
            rows["output"].drop_null().to_pylist(), self.notes(rows), strict=True
        ):
            by_shard[output.rpartition("/")[0]] |= note
        for shard, notes in by_shard.items():
            if path := self._ours(shard):
                samples: dict[str, Drafts] = defaultdict(dict)  # WebDataset wants each together
                for name, content in (_read_shard(path) | notes).items():
                    samples[_key(name)][name] = content
                self._write(path, {k: v for sample in samples.values() for k, v in sample.items()})

    def lead(self, part: str) -> str:
        return f"{VIEWS}/{part}.tar/"

    def put(self, drafts: Drafts) -> None:
        self._waiting |= drafts
        self.held += sum(map(len, drafts.values()))

    def seal(self, part: str) -> None:
        members, self._waiting, self.held = self._waiting, {}, 0
        name = self.lead(part)[:-1]
        if self.is_blocked(name):
            raise FileExistsError(errno.EEXIST, f"another file is in the way of {name}")
        if members:
            self._write(Path(self._folder, name), members)

    def holds(self, output: str) -> bool:
        return os.path.lexists(f"{self._folder}/{output.rpartition('/')[0]}")

    def drop(self, outputs: Iterable[str]) -> None:
        keys = defaultdict(set)
        for output in outputs:
            shard, _, member = output.rpartition("/")
            if shard.startswith(f"{VIEWS}/") and shard.endswith(".tar"):
                keys[shard].add(_key(member))
            else:
                super().drop([output])
        for shard, gone in keys.items():
            if path := self._ours(shard):
                if kept := {k: v for k, v in _read_shard(path).items() if _key(k) not in gone}:
                    self._write(path, kept)
                else:
                    path.unlink()

    def _files(self, output: str) -> list[str]:
        return [output]

    def _mask(self, name: str) -> str:
        return f"{name[:-4]}.mask.png"

    def _hold(self, content: bytes) -> Any:
        return content

    def _write(self, path: Path, members: dict[str, bytes]) -> None:
        with atomic(self.scratch(path.name)) as draft, tarfile.open(draft, "w") as shard:
            for name, content in members.items():
                about = tarfile.TarInfo(name)
                about.size = len(content)
                shard.addfile(about, io.BytesIO(content))
        os.replace(self.scratch(path.name), path)


def store_for(
    folder: Path, tag: str, settings: dict[str, Any], home: Path | None = None
) -> FileStore:
    kind = TarStore if settings["tar"] else FileStore
    return kind(
        folder, tag, settings["format"], settings["masks"], settings.get("turned", True), home
    )


def is_blocked(folder: Path, name: str) -> bool:
    """Whether a file that ccfftool did not write has this name, or that of a folder above it."""
    if os.path.lexists(path := folder / name):
        return not views.is_view(path)
    return not next(above for above in path.parents if os.path.lexists(above)).is_dir()


def _key(member: str) -> str:
    return member.partition(".")[0]


def _read_shard(path: Path) -> dict[str, bytes]:
    with tarfile.open(path, "r:") as shard:
        return {member.name: file.read() for member in shard if (file := shard.extractfile(member))}


def view_reader(folder: Path) -> Any:
    """A function from `output` to that view's pixels. It raises OSError if the view is lost."""
    shard = lru_cache(1)(_read_shard)

    def read(output: str) -> np.ndarray:
        if not (path := folder / output).parent.is_file():
            return np.asarray(Image.open(path).convert("RGB"))
        try:
            return np.asarray(Image.open(io.BytesIO(shard(path.parent)[path.name])))
        except (KeyError, tarfile.TarError) as error:
            raise FileNotFoundError(errno.ENOENT, f"{output} is lost") from error

    return read
