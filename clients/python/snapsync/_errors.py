"""The package's exceptions and its logger."""

import logging

log = logging.getLogger("snapsync")

# What we catch from a program's callbacks. A `sys.exit()` there would only end our thread.
CALLBACK_ERRORS = (Exception, SystemExit)

# A reason names at most this much of a key, so that there is room left for the cause.
MAX_KEY_BYTES_IN_REASON = 128


class LoadError(Exception):
    """A dataset could not be loaded. The message has the cause for each node."""


class AnswerError(Exception):
    """An answer or a cache file is cut or damaged, or cannot be used for another reason."""


class SizeError(AnswerError):
    """The copy would not have as many records as the answer says."""


class RejectedError(Exception):
    """The program's `decode`, `validate` or index function refused a version."""


def describe(error: BaseException) -> str:
    """Returns the cause in one phrase, with the exception's type if it is not one of ours."""
    if isinstance(error, AnswerError | RejectedError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def describe_record_failure(callback: str, key: str, error: BaseException) -> str:
    """Returns the reason for a rejection when a callback has failed on one record."""
    short_key = key.encode(errors="replace")[:MAX_KEY_BYTES_IN_REASON].decode(errors="ignore")
    return f"{callback} failed for key '{short_key}': {describe(error)}"
