"""The errors that a user can cause, and mend."""


class ForerunError(Exception):
    """Something that the caller can put right. The message is one line: the cause, then the fix."""


class ContextOverflowError(ForerunError):
    """A prompt that the context cannot hold."""

    tokens = context = 0  # in the prompt, and the most that there may be


class GrammarError(ForerunError):
    """A schema, regex or grammar that cannot be compiled, or cannot be followed."""


class RunawayTemplateError(ForerunError):
    """A chat template that took too long, or made too much."""


class UnavailableError(ForerunError):
    """The system refused something that it may grant later."""


def missing_extra(use: str, package: str, extra: str) -> ForerunError:
    return ForerunError(f'{use} needs {package}; in the source of forerun, run `pip install ".[{extra}]"`')
