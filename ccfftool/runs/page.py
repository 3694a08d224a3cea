"""report.html's text: one file, with no script, that loads nothing."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..media.inputs import by_count
from . import html

Row = dict[str, Any]
_STYLE = """h3 { margin: 1em 0 .3em; font-size: 1em } .row > section { flex: 1 1 300px }
figure { width: 256px } figure > div { display: flex }
table { border-collapse: collapse; width: 100% } td { padding: 1px 10px 1px 0; vertical-align: top }
.bars td { white-space: nowrap; text-align: right } .bars td:last-child { width: 70% }
.bars div { height: 14px; margin-top: 4px; background: #47a }
"""
_SYNTHETIC = (
    "<p>The views are synthetic. What a photo did not show is a guess, and no evidence of who "
    "someone is.</p>"
)


class Report(NamedTuple):
    counts: Counter[str]  # rows, by status
    yaws: list[int]  # faces, in bins of 15 degrees
    seconds: dict[str, float]  # by stage
    bands: dict[int, list[Row]]  # some faces, by the least yaw of their band
    least_alike: list[Row]
    poorest: list[Row]
    no_face: list[str]
    errors: list[Row]
    passed_over: Counter[str]
    turned: bool  # whether a generator made the views


def render(report: Report) -> str:
    counts = report.counts
    turns = {f"{15 * n - 90} to {15 * n - 75}": count for n, count in enumerate(report.yaws)}
    parts = [
        html.opening("ccfftool report", "data:", _STYLE),
        f"<p>Faces: <b>{counts['ok']:,}</b>. Inputs with no face: <b>{counts['no_face']:,}</b>. ",
        f"Errors: <b>{counts['error']:,}</b>.</p>",
    ]
    if counts["left_out"]:
        parts.append(f"<p>Inputs whose faces were all left out: <b>{counts['left_out']:,}</b>.</p>")
    if others := report.passed_over:
        parts.append(f"<p>Passed over, as not supported: {html.text(by_count(others))}.</p>")
    parts += [
        _SYNTHETIC if report.turned else "",
        "<div class=row><section><h2>Yaw</h2><p>Faces, by degrees toward the picture's right.</p>",
        f"{_bars(turns, ',')}</section>",
        "<section><h2>Time by stage</h2><p>Seconds, summed over the workers of the last job to ",
        f"write here.</p>{_bars(report.seconds, ',.2f')}</section></div>",
    ]
    if counts["ok"]:
        parts.append("<h2>Before and after</h2>")
    for low, rows in report.bands.items():
        if rows:
            parts += [f"<h3>Turned {low} to {low + 15} degrees</h3>", _pairs(rows, "identity")]
    if report.least_alike and report.turned:
        parts.append("<h2>Lowest identity</h2><p>The views that are least like their photos.</p>")
        parts.append(_pairs(report.least_alike, "identity"))
    if report.poorest:
        parts.append("<h2>Lowest quality</h2><p>The faces that can least be relied on.</p>")
        parts.append(_pairs(report.poorest, "quality"))
    if report.no_face:
        parts.append(_table("No face", [[name] for name in report.no_face], counts["no_face"]))
    if report.errors:
        errors = [[row["source"], row["error"]] for row in report.errors]
        parts.append(_table("Errors", errors, counts["error"]))
    return "\n".join(parts) + "\n</html>\n"


def _table(title: str, rows: list[list[str]], total: int) -> str:
    lines = ("<tr>" + "".join(f"<td>{html.text(cell)}" for cell in row) for row in rows)
    return f"<h2>{title}</h2><p>{len(rows):,} of {total:,}.</p><table>{''.join(lines)}</table>"


def _bars(values: Mapping[str, float], style: str) -> str:
    most = max(values.values(), default=0) or 1
    rows = (
        f'<tr><td>{name}<td>{value:{style}}<td><div style="width:{100 * value / most:.1f}%"></div>'
        for name, value in values.items()
    )
    return f"<table class=bars>{''.join(rows)}</table>"


def _pairs(rows: list[Row], measure: str) -> str:
    figures = (
        f"<figure><div>{html.picture(row['before'], 'photo')}{html.picture(row['after'], 'view')}"
        f"</div><figcaption>{html.place(row['source'], row['frame'])}<br>"
        f"yaw {row['yaw']:.0f}, {measure} {row[measure]:.2f}</figcaption></figure>"
        for row in rows
    )
    return f"<div class=row>{''.join(figures)}</div>"
