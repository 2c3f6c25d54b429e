"""Errors with an HTTP status. Each protocol gives them its own shape."""

import errno
import logging
import traceback

from forerun.errors import ContextOverflowError, ForerunError, UnavailableError, context_overflow
from forerun.host.entry import ReadOnlyModelError, UnknownModelError

_log = logging.getLogger("forerun.server")
_SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)
_LONGEST = 600  # characters: a message may quote the request


class ApiError(ForerunError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        if len(message) > _LONGEST:
            message = f"{message[: _LONGEST // 2]} ... {message[-_LONGEST // 2 :]}"
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code


class Overflow(ApiError):
    """Agents know it by each provider's wording, and then shorten their history."""

    def __init__(self, error: ContextOverflowError, param: str | None = None) -> None:
        message = str(
            context_overflow(error.tokens, error.context, error.estimated)
        )  # with a client's remedy
        super().__init__(400, message, param, "context_length_exceeded")
        self.prompt_tokens, self.context = error.tokens, error.context


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextOverflowError):
        return Overflow(error)
    if isinstance(error, UnknownModelError):
        return ApiError(404, str(error), "model", "model_not_found")
    if isinstance(error, ReadOnlyModelError):
        return ApiError(403, str(error), "model")
    if isinstance(error, ForerunError):
        return ApiError(503 if isinstance(error, UnavailableError) else 400, str(error))
    if isinstance(error, MemoryError):
        return ApiError(503, "the server is out of memory; try again later")
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return ApiError(503, f"the system refused the server a resource ({error.strerror}); try again later")
    # One line of ASCII, since the error may quote a user's text.
    frames = traceback.extract_tb(error.__traceback__, limit=-1)
    place = f"{frames[0].filename}:{frames[0].lineno}" if frames else "an unknown place"
    _log.error("a request failed at %s with %.600a", place, error)
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has more")
