"""The NAME.json and NAME.png that a measuring command leaves in its --out folder."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import CcffError
from ..files import atomic
from .console import say


def claim_reports(out: Path | None, name: str) -> None:
    """Refuse, before the work, to replace anything but an earlier report."""
    if not out:
        return
    with suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((out / f"{name}.json").read_bytes())["tool"] == "ccfftool":
            return
    for path in (out / f"{name}.json", out / f"{name}.png"):
        if os.path.lexists(path):
            raise CcffError(f"{path} is not a report of ccfftool's. Use another --out folder.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CcffError(f"cannot write to {out}: {error.strerror}") from error


def save_reports(
    out: Path | None, name: str, figures: dict[str, Any], picture: Image.Image
) -> None:
    if not out:
        return
    try:
        with atomic(out / f"{name}.json") as draft:
            draft.write_text(json.dumps({"tool": "ccfftool"} | figures, indent=2) + "\n")
        with atomic(out / f"{name}.png") as draft:
            picture.save(draft, "PNG")
    except OSError as error:
        raise CcffError(f"cannot write to {out}: {error.strerror or error}") from error
    say(f"Wrote {out / name}.json and .png")
