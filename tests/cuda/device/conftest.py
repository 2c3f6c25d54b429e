import os
from dataclasses import replace

import pytest


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """It patches Triton's modules again at every launch and call, which is most of its time. Once will do."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        yield
        return
    from triton.runtime import interpreter

    patch, seen = interpreter._patch_lang, set()

    def once(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(interpreter, "_patch_lang", once)
        builder = interpreter.interpreter_builder  # it also computes checks of overflow that it never reads
        patches.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield
