"""The names in `people/`, and its pages: each person, beside some of their source faces."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import CcffError
from ..files import atomic
from ..media import views
from . import html

PORTRAITS, SOURCES, PER_PAGE = "portraits", "sources", 200
_STYLE = """section { display: flex; flex-wrap: wrap; gap: 8px 24px; margin: .3em 0 }
figure { width: 128px } section > .row { flex: 1 1 300px; gap: 8px; align-content: start }
.portrait, .portrait img, .portrait i { width: 192px } .portrait img, .portrait i { height: 192px }
h2 small { font-weight: normal; opacity: .7 } nav { margin: 2em 0; display: flex; gap: 2em }
"""
_CAPTIONS = {
    "photo": "From the photo.",
    "turned": "Synthetic: turned to the front.",
    "view": "The stored view: its source is not at hand.",
    None: "",
}


@dataclass
class Person:
    number: int | None  # None stands for the faces that were not placed
    count: int  # of faces
    rows: list[dict[str, Any]]  # of the faces to show. The portrait is of the first
    portrait: Literal["photo", "turned", "view"] | None = None  # what it was made from

    @property
    def portrait_path(self) -> str:
        return f"{PORTRAITS}/{self.number}.jpg"

    def source_path(self, place: int) -> str:
        return f"{SOURCES}/{'unplaced' if self.number is None else self.number}_{place}.jpg"


def clear(out: Path) -> None:
    """Remove the last grouping's pages and pictures. A picture that was renamed stays."""
    for page in out.glob("*.html"):
        if re.fullmatch(r"index|page-\d+", page.stem) and html.is_ours(page):
            page.unlink()
    for folder, name in (PORTRAITS, r"\d+"), (SOURCES, r"(\d+|unplaced)_\d+"):
        (out / folder).mkdir(exist_ok=True)
        for picture in (out / folder).glob("*.jpg"):
            if re.fullmatch(name, picture.stem) and views.is_view(picture):
                picture.unlink()


def save(path: Path, content: bytes) -> None:
    if path.exists():
        raise CcffError(f"{path} is in the way, and ccfftool did not write it")
    with atomic(path, sync=False) as draft:
        draft.write_bytes(content)


def write(out: Path, people: list[Person], no_one: Person) -> Path:
    """Returns the first page, which is written last."""
    starts = range(0, max(1, len(people)), PER_PAGE)
    names = ["index.html", *(f"page-{n + 1}.html" for n in range(1, len(starts)))]
    placed = sum(person.count for person in people)
    for n, start in reversed(list(enumerate(starts))):
        parts = [
            html.opening("People", "'self' file:", _STYLE),
            f"<p>People: <b>{len(people):,}</b>. Faces placed: <b>{placed:,}</b>. ",
            f"Not placed: <b>{no_one.count:,}</b>. A video's track counts as one face.</p>",
            "<p>The grouping is a model's guess. Beside each portrait are its source, and other ",
            "faces from the most like that person to the least, so a mistake shows at the end.</p>",
            *(_section(out, person) for person in people[start : start + PER_PAGE]),
        ]
        if no_one.rows and n == len(starts) - 1:
            parts.append(
                f"<h2>Not placed <small>{len(no_one.rows):,} of {no_one.count:,}</small></h2>"
            )
            parts.append(_faces(out, no_one))
        links = [(n - 1, "Previous page"), (n + 1, "Next page")]
        ways = (f'<a href="{names[k]}">{word}</a>' for k, word in links if 0 <= k < len(names))
        save(out / names[n], "\n".join([*parts, f"<nav>{''.join(ways)}</nav></html>\n"]).encode())
    return out / names[0]


def _section(out: Path, person: Person) -> str:
    portrait = html.picture(person.portrait and person.portrait_path, "portrait")
    faces = f"{person.count:,} face{'' if person.count == 1 else 's'}"
    return (
        f"<h2 id=person-{person.number}>Person {person.number} <small>{faces}</small></h2>"
        f"<section><figure class=portrait>{portrait}<figcaption>{_CAPTIONS[person.portrait]}"
        f"</figcaption></figure>{_faces(out, person)}</section>"
    )


def _faces(out: Path, person: Person) -> str:
    figures = []
    for place, row in enumerate(person.rows):
        name = person.source_path(place)
        figures.append(
            f"<figure>{html.picture(name if (out / name).exists() else None, 'source face')}"
            f"<figcaption>{html.place(row['source'], row['frame'])}</figcaption></figure>"
        )
    return f"<div class=row>{''.join(figures)}</div>"
