"""What ccfftool's pages share. They have no script, and load nothing from another machine."""

from html import escape
from pathlib import Path

SIGNATURE = '<meta name="generator" content="ccfftool">'
LONGEST_TEXT = 300


def opening(title: str, pictures: str, style: str) -> str:
    """`pictures` is where the page may take them from, as a Content-Security-Policy says it."""
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">{SIGNATURE}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src {pictures}; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark }}
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: auto; padding: 1em }}
h2 {{ margin: 1.6em 0 .3em }} p, figcaption {{ margin: .2em 0 .6em; opacity: .8 }}
.row {{ display: flex; flex-wrap: wrap; gap: 8px 16px }}
figure {{ margin: 0 }} figcaption {{ font-size: 12px }} bdi {{ overflow-wrap: anywhere }}
figure img, figure i {{ width: 128px; height: 128px; background: #8883; font-size: 12px }}
figure img {{ display: block }} figure i {{ display: grid; place-items: center }}
{style}</style>
<h1>{title}</h1>
"""


def text(words: str) -> str:
    """A user's words, which stay words."""
    if len(words) > LONGEST_TEXT:
        words = f"{words[: LONGEST_TEXT // 2]}…{words[-LONGEST_TEXT // 2 :]}"
    return f"<bdi>{escape(''.join(c if c.isprintable() else ascii(c)[1:-1] for c in words))}</bdi>"


def picture(address: str | None, name: str) -> str:
    return f'<img alt="{name}" src="{address}" loading=lazy>' if address else "<i>not at hand</i>"


def place(source: str, frame: int | None) -> str:
    return text(source) if frame is None else f"{text(source)}, frame {frame}"


def is_ours(page: Path) -> bool:
    return page.is_file() and SIGNATURE in page.read_text("utf-8", "replace")
