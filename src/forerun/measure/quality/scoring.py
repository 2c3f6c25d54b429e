"""A model's logits at each place of a text that it is made to follow, a row at a time."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.cache.prefix import PageTable
from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.load import Tokenizer

Row = NDArray[np.float32]  # [vocabulary]


@dataclass(frozen=True)
class Window:
    """Tokens that share one context. Those from `depth` on are predicted."""

    tokens: list[int]
    depth: int = 1

    @property
    def targets(self) -> list[int]:
        return self.tokens[self.depth :]


def plain_tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    """With nothing added, and no control token made of what the text spells."""
    return tokenizer.encode_quoted(tokenizer.quote(text))


def opening(tokenizer: Tokenizer) -> list[int]:
    """BOS, if the model wants it."""
    return [token for token in tokenizer.encode("")[:1] if token == tokenizer.named_id("bos_token")]


def cut_windows(tokens: list[int], start: list[int], context: int, depth: int) -> list[Window]:
    """Windows that each open with `start`. They overlap by their depth, so no later token goes unscored."""
    depth = max(depth, len(start))
    for what, size, remedy in (
        ("the context holds", context, "a larger context"),
        ("the text has", len(start) + len(tokens), "a longer text"),
    ):
        if size <= depth:
            raise ForerunError(
                f"{what} {size} tokens, and scoring starts after {depth}; give {remedy}"
                + (" or a smaller --depth" if depth > 1 else "")
            )
    room = context - len(start)
    firsts = range(0, len(start) + len(tokens) - depth, context - depth)
    return [Window(start + tokens[first : first + room], depth) for first in firsts]


def logit_rows(
    llm: LLM, window: Window, stepwise: bool = False, hits: list[NDArray[np.uint8]] | None = None
) -> Generator[Row, None, None]:
    """The row that predicts each target. The next row may overwrite it, so memory holds one chunk's worth.

    This drives the runner, so nothing else may use `llm` meanwhile. No cached prefix is used or left.
    Rows past the depth count as decoded, so they may take guesses of attention; `hits` gathers those.
    """
    runner, chunk = llm._runner, llm._options.prefill_chunk
    inputs, first = window.tokens[:-1], window.depth - 1  # row i predicts token i + 1
    guesses = llm._options.attention_speculation is not None
    prompt = window.depth if stepwise or guesses else len(inputs)
    table = PageTable(prompt=prompt)
    try:
        if not runner.cache.reserve(table, len(inputs)):
            raise ForerunError(f"the cache has no room for {len(inputs)} tokens; try a smaller context")
        start = 0
        while start < len(inputs):
            end = min(start + chunk, prompt if start < prompt else start + 1 if stepwise else len(inputs))
            wanted = max(end - max(start, first), 0)
            segment = runner.segment(table, inputs[start:end], logits=wanted, start=start)
            logits = runner.run([segment])
            if hits is not None and logits.hits is not None and segment.speculative:
                hits.append(logits.hits[:, end - start - segment.speculative : end - start].copy())
            yield from logits.whole[:wanted]
            start = end
    finally:
        runner.cache.release(table, keep=False)
