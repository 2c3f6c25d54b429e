"""The prompt in which a language model reads a query and a document, to judge whether they match."""

from typing import NamedTuple

from forerun.errors import ForerunError
from forerun.load.checkpoint import Checkpoint
from forerun.load.pipeline import Pipeline
from forerun.load.sandbox import compile_template
from forerun.load.text import one_line

_QUERY, _DOCUMENT = "{query}", "{document}"


class PairPrompt(NamedTuple):
    before: str  # the query
    between: str
    after: str  # the document


def pair_prompt(checkpoint: Checkpoint, usual: str | None) -> PairPrompt | None:
    """The checkpoint's own, or its family's `usual` one. None if the tokenizer's marks join the texts."""
    pipeline = checkpoint.pipeline
    if pipeline is None or pipeline.task != "rerank" or not pipeline.templated:
        return None
    text = pipeline.pair_prompt or _rendered(checkpoint, pipeline) or usual
    if text is None:
        return None
    before, _, rest = text.partition(_QUERY)
    between, found, after = rest.partition(_DOCUMENT)
    if not found or text.count(_QUERY) + text.count(_DOCUMENT) != 2:
        raise ForerunError(f"{checkpoint.name}: its template must hold the query once, and then the document")
    return PairPrompt(before, between, after)


def _rendered(checkpoint: Checkpoint, pipeline: Pipeline) -> str | None:
    """From a chat template that knows the roles which sentence-transformers gives to the two texts."""
    source = checkpoint.chat_template
    if not source or not any(f"{mark}document{mark}" in source for mark in "'\""):
        return None
    turns = {"system": pipeline.default_prompt, "query": _QUERY, "document": _DOCUMENT}
    messages = [{"role": role, "content": content} for role, content in turns.items() if content]
    try:
        return compile_template(source)(
            {**checkpoint.tokenizer.named, **pipeline.template_variables, "messages": messages}
        )
    except Exception as error:  # a template can raise anything
        raise ForerunError(
            f"{checkpoint.name}: its chat template fails on a pair: {one_line(error)}"
        ) from error
