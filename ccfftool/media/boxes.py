"""`--boxes`: the user's own faces, from a CSV file."""

import errno
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ..errors import CcffError
from ..files import PathLike
from .inputs import Item, as_text, contained, listed_path
from .tables import number_in, rows_of

CORNERS = ("x1", "y1", "x2", "y2")
LARGEST = 1e6  # of a coordinate


class Boxes:
    """A row's `path` is from the file's own folder, or else it is an input's `source`."""

    def __init__(self, table: PathLike) -> None:
        self._table = table = Path(os.path.abspath(table))
        by_name = defaultdict(list)
        for number, row in rows_of(table):
            by_name[row.get("path", "")].append(_box(row, f"{table}, row {number}"))
        self.digest = hashlib.sha256(json.dumps(by_name, sort_keys=True).encode()).hexdigest()
        self._boxes: dict[str, list[list[float]]] = defaultdict(list)
        self._sources: dict[str, str] = {}
        for name, boxes in by_name.items():
            path = listed_path(table.parent, name)
            self._boxes[path] += boxes
            self._sources[contained(name.replace("\\", "/"))] = path

    def attached(self, items: Iterable[Item], all_wanted: bool = False) -> Iterator[Item]:
        """The items with their boxes. With `all_wanted`, then an error for each path not met."""
        unmet = dict.fromkeys(self._boxes)
        for item in items:
            path = os.path.abspath(item.content) if isinstance(item.content, str) else ""
            if path not in self._boxes:
                path = self._sources.get(item.source, "")
            unmet.pop(path, None)
            yield item._replace(boxes=np.reshape(self._boxes.get(path, []), (-1, 4)))
        if all_wanted:
            names = {path: source for source, path in self._sources.items()}
            cause = f"{as_text(self._table.name)} names it, but it is not among the inputs"
            for path in unmet:
                yield Item(names.get(path) or contained(path), OSError(errno.ENOENT, cause))


def _box(row: dict[str, str], where: str) -> list[float]:
    try:
        x1, y1, x2, y2 = box = [number_in(row[name]) for name in CORNERS]
        if row["path"] and x2 - x1 >= 2 and y2 - y1 >= 2 and max(map(abs, box)) < LARGEST:
            return box
    except (KeyError, ValueError):
        pass
    raise CcffError(
        f"{where}: it needs a path, and x1, y1, x2 and y2 in pixels, as left, top, right, bottom"
    )
