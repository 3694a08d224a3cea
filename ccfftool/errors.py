"""The errors that ccfftool reports in words, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class CcffError(Exception):
    """The job cannot run or go on. The message names the cause."""


class PhotoError(CcffError):
    """One input cannot be used. It gets an `error` row, and the job goes on."""


class Unsupported(CcffError):
    """This back end cannot run here, or cannot run this model. Another one may."""


def cause_of(error: Exception) -> str:
    """The words for an input's `error` row, whatever went wrong with it."""
    if isinstance(error, PhotoError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory for it"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot read it: {error.strerror}"
    return f"it could not be processed: {type(error).__name__}: {error}"


@contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise CcffError(f"this needs {error.name}: install the [{extra}] extra") from error
