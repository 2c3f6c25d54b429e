"""The errors that a user can cause, and mend."""


class ForerunError(Exception):
    """Something that the caller can put right. The message is one line: the cause, then the fix."""


class ContextOverflowError(ForerunError):
    """A prompt that the context cannot hold."""
