"""Multi-PIE's file names: person, session, recording, camera and light."""

import re
from typing import NamedTuple

LAST_TRAINING = 200
# Each camera's angle from the front. The other two look down from above.
_TURNS = {51: 0, 50: 15, 140: 15, 41: 30, 130: 30, 190: 45, 80: 45, 200: 60, 90: 60}
_TURNS |= {10: 75, 120: 75, 240: 90, 110: 90}


class Shot(NamedTuple):
    person: int
    session: int
    recording: int
    turn: int | None
    light: int


def parse(stem: str) -> Shot | None:
    if not (match := re.match(r"(\d{3})_(\d\d)_(\d\d)_(\d{3})_(\d\d)", stem)):
        return None
    person, session, recording, camera, light = map(int, match.groups())
    return Shot(person, session, recording, _TURNS.get(camera), light)
