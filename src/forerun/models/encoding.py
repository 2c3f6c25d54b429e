"""What encoders share: layers that remember nothing, and the head that works on a pooled vector."""

import math
from dataclasses import dataclass, replace

import numpy as np

from forerun.load import Tokenizer
from forerun.load.checkpoint import EMBEDDING, LM_HEAD
from forerun.load.derived import matrix, reordered, vector
from forerun.load.pipeline import Pipeline, PipelineStep
from forerun.models.reader import CheckpointReader
from forerun.plan import ops
from forerun.plan.ops import CAUSAL, HIDDEN, Activation, CacheLayer, Mask, Plan, Rope, Tensor
from forerun.plan.record import Recorder
from forerun.plan.shapes import CacheShape, PagedGroup
from forerun.plan.weights import Weight

PLACES = "places"  # the input that holds each row's learned position and token type, added up
POOLER, CLASSIFIER = "classifier.dense", "classifier.out_proj"  # a reranker's head; the first is optional
# A decoder that was saved without its language head, or with a score in place of it.
HEADLESS_NAMES = {r"^(?=(embed_tokens|layers|norm)\.)": "model.", r"^score\.": f"{CLASSIFIER}."}
GGUF_HEAD_NAMES = {
    f"{theirs}.{part}": f"{ours}.{part}"
    for theirs, ours in (("cls", POOLER), ("cls.output", CLASSIFIER))
    for part in ("weight", "bias")
}

_ACTIVATIONS = {
    "Identity": None,
    "Tanh": Activation.SOFTCAP,  # at 1
    "Sigmoid": Activation.SIGMOID,
    "GELU": Activation.GELU_ERF,
    "SiLU": Activation.SILU,
}


class EncoderRecorder(Recorder):
    """Records layers that see each text whole in one step, so that nothing is cached.

    Attention reads keys and values from pages, and so all layers take turns in the pages of one.
    """

    def __init__(self, bidirectional: bool) -> None:
        super().__init__()
        self._bidirectional = bidirectional
        self._scratch: set[PagedGroup] = set()

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        head_size: int,
        scale: float,
        rope: Rope | None,
        mask: Mask = CAUSAL,
        sinks: Weight | None = None,
    ) -> Tensor:
        if self._bidirectional:  # half of a window lies on either side
            mask = Mask(mask.window and mask.window // 2 + 1, spans=True, symmetric=bool(mask.window))
        self._scratch.add(PagedGroup(1, k.width // head_size, head_size))
        turned = self.append(ops.RopeCache(q, k, v, CacheLayer(0, 0), rope))
        return self.append(ops.Attention(turned, CacheLayer(0, 0), scale, mask, sinks))

    def plan(self, hidden: Tensor, **others: Tensor) -> Plan:
        assert len(self._scratch) <= 1
        return replace(
            self.finish(None, **{HIDDEN: hidden}, **others), cache=CacheShape(tuple(self._scratch))
        )


@dataclass(frozen=True, kw_only=True)
class EncoderBody:
    """A family's layers, from tokens to the last hidden state of each."""

    plan: Plan  # its output is HIDDEN
    reach: int  # the most tokens that it has positions for
    scored: str  # the pooling that its reranking head reads
    positions: Weight | None = None  # these two tables make the input PLACES
    types: Weight | None = None
    pair_prompt: str | None = None  # what its rerankers read, with {query} and {document} in it


@dataclass(frozen=True, kw_only=True)
class EncoderModel:
    """All of an encoder, with no memory yet."""

    body: EncoderBody
    pipeline: Pipeline
    pooling: tuple[str, ...]
    head: Plan | None  # from the pooled vectors to the results, both as HIDDEN
    normalizes: bool  # after the head
    width: int  # of a result
    context: int  # the most tokens that it was trained on

    @property
    def plan(self) -> Plan:
        return self.body.plan

    @property
    def vocabulary(self) -> int:
        return self.plan.ops_of(ops.Embed)[0].table.rows


def encoder_model(
    body: EncoderBody, reader: CheckpointReader, pipeline: Pipeline, tokenizer: Tokenizer
) -> EncoderModel:
    pooling, steps, f = pipeline.pooling or (body.scored,), pipeline.steps, Recorder()
    x = pooled = f.input(HIDDEN, body.plan.outputs[HIDDEN].width * len(pooling))
    if pipeline.answers:
        x = f.matmul(x, _answer_row(reader, pipeline.answers, tokenizer, x.width))
    elif not pipeline.pooling:
        x = _classified(f, reader, x)
    reader.skip(LM_HEAD, POOLER, CLASSIFIER)

    normalizes = pipeline.task == "embed" and bool(steps) and steps[-1].kind == "Normalize"
    for step in steps[: len(steps) - normalizes]:
        x = _step(f, reader, x, step)
    if pipeline.task == "rerank":
        if x.width != 1:
            raise reader.refusal(f"it gives {x.width} numbers for a pair of texts, and a reranker gives one")
        x = _activated(f, reader, x, pipeline.activation)
    stated = pipeline.max_length or 0
    return EncoderModel(
        body=body,
        pipeline=pipeline,
        pooling=pooling,
        head=None if x is pooled else f.finish(None, **{HIDDEN: x}),
        normalizes=normalizes,
        width=x.width,
        context=stated if 0 < stated < body.reach else body.reach,
    )


def _answer_row(
    reader: CheckpointReader, answers: tuple[int | str, ...], tokenizer: Tokenizer, width: int
) -> Weight:
    """The language head's row for yes, less its row for no."""
    vocabulary = reader.count("vocab_size")
    ids = [tokenizer.token_id(x) if isinstance(x, str) else x for x in answers]
    if not all(token is not None and 0 <= token < vocabulary for token in ids):
        raise reader.refusal(f"its vocabulary lacks the tokens {answers}, which a reranker answers with")
    head = reader.weight(
        EMBEDDING if reader.config.get("tie_word_embeddings") else LM_HEAD, vocabulary, width
    )
    return _difference(reordered(head, np.array(ids)))


def _difference(rows: Weight) -> Weight:
    values = rows.floats()
    return matrix(rows.name, values[:1] - values[1:].sum(axis=0))


def _classified(f: Recorder, reader: CheckpointReader, x: Tensor) -> Tensor:
    labels = reader.config.get("id2label")
    if labels == {"0": "yes", "1": "no"}:  # as llama.cpp's converter writes a reranker that answers
        return f.matmul(x, _difference(reader.weight(f"{CLASSIFIER}.weight", 2, x.width)))
    if isinstance(labels, dict) and len(labels) > 1:
        raise reader.refusal(f"it is a classifier of {len(labels)} labels, and a reranker has one score")
    if reader.has(f"{POOLER}.weight"):
        x = _activated(f, reader, _linear(f, reader, x, POOLER, x.width, bias=True), "Tanh")
    return _linear(f, reader, x, CLASSIFIER, 1, bias=reader.has(f"{CLASSIFIER}.bias"))


def _step(f: Recorder, reader: CheckpointReader, x: Tensor, step: PipelineStep) -> Tensor:
    width = x.width
    if step.kind == "Normalize":  # a length of 1 is a root mean square of 1 / sqrt(width)
        return f.norm(x, vector(step.path, width, lambda: np.full(width, 1 / math.sqrt(width))), 1e-24)
    if step.kind == "LayerNorm":
        gain, bias = (reader.weight(f"{step.path}.{part}", width) for part in ("weight", "bias"))
        return f.layer_norm(x, gain, 1e-5, bias)
    out = _linear(f, reader, x, step.path, step.outputs, step.bias)
    out = _activated(f, reader, out, step.activation)
    if not step.residual:
        return out
    return f.add(out, x if out.width == width else _linear(f, reader, x, f"{step.path}.residual", out.width))


def _linear(
    f: Recorder, reader: CheckpointReader, x: Tensor, name: str, outputs: int, bias: bool = False
) -> Tensor:
    """In the file's own type: it runs once a text, and no later layer evens out its rounding."""
    if outputs == 1:  # which a GGUF file holds as a vector
        weight = matrix(f"{name}.weight", reader.flat(f"{name}.weight", 1, x.width).floats()[None])
    else:
        weight = reader.weight(f"{name}.weight", outputs, x.width)
    added = reader.weight(f"{name}.bias", outputs) if bias else None
    return f.matmul(x, replace(weight, form=weight.stored), bias=added)


def _activated(f: Recorder, reader: CheckpointReader, x: Tensor, name: str) -> Tensor:
    if name not in _ACTIVATIONS:
        raise reader.refusal(f"forerun lacks the activation {name!r:.60}; it runs {', '.join(_ACTIVATIONS)}")
    function = _ACTIVATIONS[name]
    return f.elementwise(x, function) if function else x
