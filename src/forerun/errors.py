"""The errors that a user can cause, and mend."""


class ForerunError(Exception):
    """Something that the caller can put right. The message is one line: the cause, then the fix."""


class ContextOverflowError(ForerunError):
    """A prompt that the context cannot hold."""

    tokens = context = 0  # in the prompt, and the most that there may be
    estimated = False  # `tokens` goes by the prompt's start, which alone is too long


class GrammarError(ForerunError):
    """A schema, regex or grammar that cannot be compiled, or cannot be followed."""


class RunawayTemplateError(ForerunError):
    """A chat template that took too long, or made too much."""


class UnavailableError(ForerunError):
    """The system refused something that it may grant later."""


class GpuMemoryError(UnavailableError, MemoryError):
    """The card is out of memory. What it holds is unharmed."""


def context_overflow(
    tokens: int, context: int, estimated: bool = False, remedy: str = "shorten it"
) -> ContextOverflowError:
    count = f"{tokens} tokens (estimated from its start)" if estimated else f"{tokens} tokens"
    error = ContextOverflowError(f"the prompt has {count}, and the context holds {context}; {remedy}")
    error.tokens, error.context, error.estimated = tokens, context, estimated
    return error


def missing_extra(use: str, package: str, extra: str) -> ForerunError:
    return ForerunError(f'{use} needs {package}; in the source of forerun, run `pip install ".[{extra}]"`')
