"""The pictures in `people/`: each person's portrait, and their faces as they were photographed."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.choice import open_backend
from ..media import views
from ..models import cards
from ..ops.framings import FRAMINGS
from ..ops.geometry import VIEW
from ..stages.faces import FaceBatch
from ..stages.generate import Generator
from . import sources
from .people_page import Person, save
from .stores import view_reader

MOST_YAW = 35  # degrees: a portrait from a face that is turned further is frontalized
FRAMING, SIDE = FRAMINGS["head"], 512


def write(out: Path, record: dict[str, Any], people: list[Person]) -> None:
    """Also notes what each portrait was made from."""
    from ..stages import frame  # OpenCV is slow to import

    wanted = [(person, place) for person in people for place in range(len(person.rows))]
    rows = [person.rows[place] for person, place in wanted]

    @cache
    def generator() -> Generator:
        return Generator(cards.find("generator", "builtin"), open_backend("cpu", 1, (0,)))

    def portray(person: Person, face: FaceBatch) -> None:
        if turned := abs(person.rows[0]["yaw"]) > MOST_YAW:
            generated = generator()(face, ("pose", "source", "blend", "canvas"))
            framed = frame.frontalized(generated, face, generated.poses(), FRAMING, SIDE)
        else:
            framed = frame.cropped(face, FRAMING, SIDE)
        save(out / person.portrait_path, views.encode(framed.pictures[0], "jpg", turned))
        person.portrait = "turned" if turned else "photo"

    def work(seen: sources.Sighting) -> None:
        images, index, landmarks = seen.faces
        for n, crop in enumerate(seen.faces.crops(VIEW)):
            person, place = wanted[seen.numbers[n]]
            save(out / person.source_path(place), views.encode(crop, "jpg", synthetic=False))
            if place == 0 and person.number is not None:
                portray(person, FaceBatch(images, index[[n]], landmarks[[n]]))

    firsts = [place == 0 and person.number is not None for person, place in wanted]
    zooms = np.where(firsts, FRAMING.zoom(SIDE), 1)
    list(sources.map_faces(work, rows, sources.roots_of(out.parent, record), zooms))

    read, turned = view_reader(out.parent), record["settings"]["turned"]
    lacking = [person for person in people if person.number is not None and not person.portrait]
    for person in sorted(lacking, key=lambda person: person.rows[0]["output"]):
        with suppress(FileNotFoundError):
            view = read(person.rows[0]["output"])
            save(out / person.portrait_path, views.encode(view, "jpg", turned))
            person.portrait = "view"
