"""The errors that ccfftool reports in words, with no traceback."""


class CcffError(Exception):
    """The job cannot run or go on. The message names the cause."""


class PhotoError(CcffError):
    """One input cannot be used. It gets an `error` row, and the job goes on."""


class Unsupported(CcffError):
    """This back end cannot run here, or cannot run this model. Another one may."""
