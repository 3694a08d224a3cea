"""report.html's text: one file, with no script, that loads nothing."""

from collections import Counter
from collections.abc import Mapping
from html import escape
from typing import Any

from ..media.inputs import by_count

Row = dict[str, Any]
SIGNATURE = '<meta name="generator" content="ccfftool">'
LONGEST_TEXT = 300
_HEAD = f"""<!doctype html>
<html lang="en"><meta charset="utf-8">{SIGNATURE}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>ccfftool report</title>
<style>
:root {{ color-scheme: light dark }}
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: auto; padding: 1em }}
h2 {{ margin: 1.6em 0 .3em }} h3 {{ margin: 1em 0 .3em; font-size: 1em }}
p, figcaption {{ margin: .2em 0 .6em; opacity: .8 }}
.row {{ display: flex; flex-wrap: wrap; gap: 8px 16px }} .row > section {{ flex: 1 1 300px }}
figure {{ margin: 0; width: 256px }} figure > div {{ display: flex }}
figure img, figure i {{ width: 128px; height: 128px; background: #8883; font-size: 12px }}
figure i {{ display: grid; place-items: center }} figcaption {{ font-size: 12px }}
bdi {{ overflow-wrap: anywhere }} table {{ border-collapse: collapse; width: 100% }}
td {{ padding: 1px 10px 1px 0; vertical-align: top }}
.bars td {{ white-space: nowrap; text-align: right }} .bars td:last-child {{ width: 70% }}
.bars div {{ height: 14px; margin-top: 4px; background: #47a }}
</style>
<h1>ccfftool report</h1>
"""


def render(
    counts: Mapping[str, int],
    yaws: list[int],
    seconds: dict[str, float],
    bands: dict[int, list[Row]],
    lowest: list[Row],
    errors: list[Row],
    passed_over: Counter[str],
) -> str:
    turns = {f"{15 * n - 90} to {15 * n - 75}": count for n, count in enumerate(yaws)}
    parts = [
        _HEAD,
        f"<p>Faces: <b>{counts['ok']:,}</b>. Inputs with no face: <b>{counts['no_face']:,}</b>. ",
        f"Errors: <b>{counts['error']:,}</b>.</p>",
        f"<p>Passed over, as not supported: {_text(by_count(passed_over))}.</p>"
        if passed_over
        else "",
        "<p>The views are synthetic. What a photo did not show is a guess, and no evidence of who ",
        "someone is.</p><div class=row>",
        "<section><h2>Yaw</h2><p>Faces, by degrees toward the picture's right.</p>",
        f"{_bars(turns, ',')}</section>",
        "<section><h2>Time by stage</h2><p>Seconds, summed over the workers of the last job to ",
        f"write here.</p>{_bars(seconds, ',.2f')}</section></div>",
    ]
    if lowest:
        parts.append("<h2>Before and after</h2>")
        for low, rows in bands.items():
            parts += [f"<h3>Turned {low} to {low + 15} degrees</h3>", _pairs(rows)] * bool(rows)
        parts += [
            "<h2>Lowest identity</h2><p>The views that are least like their photos.</p>",
            _pairs(lowest),
        ]
    if errors:
        parts.append(f"<h2>Errors</h2><p>{len(errors):,} of {counts['error']:,}.</p><table>")
        parts += [f"<tr><td>{_text(row['source'])}<td>{_text(row['error'])}" for row in errors]
        parts.append("</table>")
    return "\n".join(parts) + "\n</html>\n"


def _text(text: str) -> str:
    if len(text) > LONGEST_TEXT:
        text = f"{text[: LONGEST_TEXT // 2]}…{text[-LONGEST_TEXT // 2 :]}"
    return f"<bdi>{escape(''.join(c if c.isprintable() else ascii(c)[1:-1] for c in text))}</bdi>"


def _bars(values: Mapping[str, float], style: str) -> str:
    most = max(values.values(), default=0) or 1
    rows = (
        f'<tr><td>{name}<td>{value:{style}}<td><div style="width:{100 * value / most:.1f}%"></div>'
        for name, value in values.items()
    )
    return f"<table class=bars>{''.join(rows)}</table>"


def _pairs(rows: list[Row]) -> str:
    def picture(uri: str | None, name: str) -> str:
        return f'<img alt="{name}" src="{uri}">' if uri else "<i>not at hand</i>"

    figures = []
    for row in rows:
        where = "" if row["frame"] is None else f", frame {row['frame']}"
        figures.append(
            f"<figure><div>{picture(row['before'], 'photo')}"
            f"{picture(row['after'], 'view')}</div>"
            f"<figcaption>{_text(row['source'])}{where}<br>"
            f"yaw {row['yaw']:.0f}, identity {row['identity']:.2f}</figcaption></figure>"
        )
    return f"<div class=row>{''.join(figures)}</div>"
