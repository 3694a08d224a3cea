"""What the command line shows on stderr: a live bar on a terminal, and plain lines in a pipe."""

import logging
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..media.inputs import by_count
from ..results import Result, Summary

SHOWN_ERRORS, PLAIN_SECONDS = 10, 10
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Text may hold file names, whose control characters must not reach a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style)


def say_failure(source: str, cause: str) -> None:
    say(f"{source}: {cause}".replace("\n", "\\n"), "yellow")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno > logging.INFO else None)


def show_notes() -> None:
    log = logging.getLogger("ccfftool")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [_Notes()], False


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _rate(summary: Summary) -> str:
    images = summary.done - summary.videos + summary.frames
    return f"{images / max(summary.seconds, 1e-6):,.1f} images/s"


class Reporter:
    """Shows how a job is going."""

    def __init__(self) -> None:
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("", total=None)
        self._interval = 0.1 if console.is_terminal else PLAIN_SECONDS
        self._shown_at = time.monotonic()

    def __enter__(self) -> Self:
        if console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def __call__(self, summary: Summary, result: Result) -> None:
        if result.error and summary.errors <= SHOWN_ERRORS:
            say_failure(result.source, result.error)
        if time.monotonic() - self._shown_at < self._interval:
            return
        self._shown_at = time.monotonic()
        if console.is_terminal:
            self._bar.update(
                self._task, total=summary.total, completed=summary.done, description=_rate(summary)
            )
        else:
            left = max(0, summary.total - summary.done) * summary.seconds / max(1, summary.done)
            more = f"{summary.frames:,} frames" if summary.frames else f"{left:,.0f} s left"
            say(f"{summary.done:,}/{summary.total:,}, {_rate(summary)}, {more}")


def say_summary(summary: Summary, out: str, causes: str = "") -> None:
    given = [count(summary.done - summary.videos, "photo")] * (
        not 0 < summary.videos == summary.done
    )
    given += [f"{count(summary.frames, 'frame')} of {count(summary.videos, 'video')}"] * bool(
        summary.videos
    )
    say(
        f"{count(summary.faces, 'face')} from {' and '.join(given)} "
        f"in {summary.seconds:.1f} s ({_rate(summary)}), in {out}"
    )
    if summary.skipped:
        say(f"{count(summary.skipped, 'input')} already done")
    if summary.no_face:
        say(f"{count(summary.no_face, 'input')} with no face")
    if summary.left_out:
        say(f"{count(summary.left_out, 'face')} left out, by quality, yaw or track length")
    if others := summary.passed_over:
        say(f"{count(others.total(), 'file')} passed over, as not supported: {by_count(others)}")
    if summary.errors:
        say(count(summary.errors, "error") + causes, "yellow")
