"""Keeps the built-in models as OpenVINO compiled them: loading that takes a quarter of the time."""

import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from ..errors import Unsupported
from ..files import sha256
from ..models import cache

_NAMES = "outputs"


class Exported(NamedTuple):
    names: list[str]  # of the graph's outputs
    parts: list[bytes]


def cached(graph: Path, machine: object, export: Callable[[], Exported]) -> Exported:
    """`machine` describes whatever else the result depends on."""
    makers = (Path(__file__).with_name(name) for name in ("compiled.py", "cpu.py", "gated.py"))
    key = hashlib.sha256(repr([machine, *map(sha256, (graph, *makers))]).encode()).hexdigest()
    try:
        path = cache.folder() / "cpu" / f"{graph.parent.name}-{key[:20]}.zip"
    except RuntimeError:  # the user has no home, as in some containers
        return export()
    with suppress(OSError, BadZipFile), ZipFile(path) as stored:
        names, *parts = map(stored.read, stored.namelist())
        return Exported(names.decode().splitlines(), parts)
    exported = export()
    with ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(_NAMES, "\n".join(exported.names))
        for number, part in enumerate(exported.parts):
            archive.writestr(str(number), part)
    with suppress(Unsupported):  # a read-only home costs only time
        cache.store(path, content.getvalue())
    return exported
