"""Errors with an HTTP status. Each protocol gives them its own shape."""

import logging
import traceback

from forerun.errors import ContextOverflowError, ForerunError, UnavailableError

_log = logging.getLogger("forerun.server")
_LONGEST = 600  # characters: a message may quote the request


class ApiError(ForerunError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        if len(message) > _LONGEST:
            message = f"{message[: _LONGEST // 2]} ... {message[-_LONGEST // 2 :]}"
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code


class Overflow(ApiError):
    """Agents know it by each provider's wording, and then shorten their history."""

    def __init__(self, prompt_tokens: int, context: int, param: str | None = None) -> None:
        message = f"the prompt has {prompt_tokens} tokens, and the context holds {context}; shorten it"
        super().__init__(400, message, param, "context_length_exceeded")
        self.prompt_tokens, self.context = prompt_tokens, context


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextOverflowError):
        return Overflow(error.tokens, error.context)
    if isinstance(error, ForerunError):
        return ApiError(503 if isinstance(error, UnavailableError) else 400, str(error))
    if isinstance(error, MemoryError):
        return ApiError(503, "the server is out of memory; try again later")
    # One line of ASCII, since the error may quote a user's text.
    frames = traceback.extract_tb(error.__traceback__, limit=-1)
    place = f"{frames[0].filename}:{frames[0].lineno}" if frames else "an unknown place"
    _log.error("a request failed at %s with %.600a", place, error)
    return ApiError(500, f"the server failed with {type(error).__name__}; its log has more")
