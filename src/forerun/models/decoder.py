"""What decoders share: an embedding, a stack of blocks and a head, and the parts that blocks are made of."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from forerun.load.checkpoint import EMBEDDING, LM_HEAD
from forerun.load.derived import reordered, row_range, vector
from forerun.models.reader import MOST_PARTS, CheckpointReader
from forerun.models.rope import read_rope
from forerun.plan.ops import Activation, Mask, Plan, Rope, Tensor
from forerun.plan.record import Recorder
from forerun.plan.weights import Weight


class Decoder:
    def __init__(
        self,
        reader: CheckpointReader,
        *,
        zero_centred: bool = False,
        eps: str = "rms_norm_eps",
        head_size: str = "head_dim",
        f: Recorder | None = None,
    ) -> None:
        """A `zero_centred` norm scales by 1 + its weight. `eps` and `head_size` are the config's keys."""
        self.reader = reader
        self.width, self.heads = reader.count("hidden_size"), reader.count("num_attention_heads")
        self.kv_heads = reader.count("num_key_value_heads", self.heads, most=MOST_PARTS)
        self.head_size = reader.head_size(head_size, self.width // self.heads)
        self.eps = reader.number("rms_norm_eps" if reader.format == "gguf" else eps, 1e-6)
        if self.heads % self.kv_heads:
            raise reader.refusal(
                f"its {self.heads} attention heads do not divide among {self.kv_heads} KV heads"
            )
        reader.require(is_causal=True, per_layer_config={})
        self.adds_one = zero_centred and reader.format != "gguf"  # whose converter has added it
        self.f = f or Recorder()

    @cached_property
    def rope(self) -> Rope:
        return read_rope(self.reader, self.head_size)

    def table(self) -> Weight:
        return self.reader.weight(EMBEDDING, self.reader.count("vocab_size"), self.width)

    def head(self) -> Weight:
        if self.reader.config.get("tie_word_embeddings"):
            self.reader.skip(LM_HEAD)
            return self.table()
        return self.reader.weight(LM_HEAD, self.reader.count("vocab_size"), self.width)

    def stack(self, block: Callable[[Tensor, "Layer"], Tensor], embedding_scale: float = 1.0) -> Tensor:
        """From the tokens to the normed last hidden state."""
        f = self.f
        x = f.stand_in(f.embed(self.table(), embedding_scale))
        for number in range(self.reader.layers):
            x = block(f.mark(f"layer {number}", x), Layer(self, f"model.layers.{number}.", number))
        return f.mark("final", Layer(self, "model.").norm(x, "norm"))

    def record(self, block: Callable[[Tensor, "Layer"], Tensor], embedding_scale: float = 1.0) -> Plan:
        return self.f.finish(self.f.matmul(self.stack(block, embedding_scale), self.head()))


@dataclass(frozen=True)
class Layer:
    """Ops on the tensors whose names start with `prefix`."""

    model: Decoder
    prefix: str
    number: int = 0

    def within(self, module: str) -> "Layer":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def has(self, name: str) -> bool:
        return self.model.reader.has(self.prefix + name)

    def weight(self, name: str, *shape: int) -> Weight:
        return self.model.reader.weight(self.prefix + name, *shape)

    def flat(self, name: str, *shape: int) -> Weight:
        return self.model.reader.flat(self.prefix + name, *shape)

    def parts(self, fused: str, rows: Mapping[str, int], columns: int) -> list[Weight]:
        """The matrices of these modules, with so many rows each. A file may hold them as one, `fused`."""
        if not self.has(f"{fused}.weight"):
            return [self.weight(f"{name}.weight", count, columns) for name, count in rows.items()]
        return self.cut(fused, list(rows.values()), columns)

    def cut(self, name: str, rows: list[int], columns: int) -> list[Weight]:
        whole = self.weight(f"{name}.weight", sum(rows), columns)
        return [
            row_range(whole, end - count, count) for count, end in zip(rows, accumulate(rows), strict=True)
        ]

    def norm(self, x: Tensor, name: str, size: int | None = None, groups: int = 1) -> Tensor:
        stored = gain = self.weight(f"{name}.weight", size or x.width)
        if self.model.adds_one:
            gain = vector(stored.name, stored.columns, lambda: stored.floats() + 1)
        return self.model.f.norm(x, gain, self.model.eps, groups)

    def linear(self, x: Tensor, name: str, outputs: int, bias: bool = False) -> Tensor:
        weight = self.weight(f"{name}.weight", outputs, x.width)
        return self.model.f.matmul(x, weight, bias=self.weight(f"{name}.bias", outputs) if bias else None)

    def output(self, x: Tensor, name: str, residual: Tensor | None = None, bias: bool = False) -> Tensor:
        """Back to the width of the residual stream."""
        width = self.model.width
        weight = self.weight(f"{name}.weight", width, x.width)
        return self.model.f.matmul(x, weight, residual, self.weight(f"{name}.bias", width) if bias else None)

    def qkv(self, x: Tensor, bias: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        model, own = self.model, self.within("self_attn")
        heads = {"q_proj": model.heads, "k_proj": model.kv_heads, "v_proj": model.kv_heads}
        rows = {name: count * model.head_size for name, count in heads.items()}
        biases = own.biases("qkv_proj", rows) if bias else [None] * 3
        pairs = zip(own.parts("qkv_proj", rows, x.width), biases, strict=True)
        q, k, v = (model.f.matmul(x, weight, bias=added) for weight, added in pairs)
        return q, k, v

    def biases(self, fused: str, sizes: Mapping[str, int]) -> list[Weight]:
        if not self.has(f"{fused}.bias"):
            return [self.weight(f"{name}.bias", size) for name, size in sizes.items()]
        whole = self.weight(f"{fused}.bias", sum(sizes.values()))
        ends = accumulate(sizes.values())
        return [
            reordered(whole, np.arange(end - size, end))
            for size, end in zip(sizes.values(), ends, strict=True)
        ]

    def qk_norm(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = self.model.head_size
        return self.norm(q, "self_attn.q_norm", size), self.norm(k, "self_attn.k_norm", size), v

    def attention(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        window: int | None = None,
        rope: Rope | bool = True,
        scale: float | None = None,
        sinks: Weight | None = None,
        spans: bool = False,
    ) -> Tensor:
        """`rope` is the layer's own, or True for the model's, or False for no positions at all.

        With `spans`, the rows of a picture see each other.
        """
        model = self.model
        turn = rope if isinstance(rope, Rope) else model.rope if rope else None
        scale = scale or 1 / math.sqrt(model.head_size)
        return model.f.attention(*qkv, model.head_size, scale, turn, Mask(window, spans=spans), sinks)

    def gated(
        self, x: Tensor, function: Activation = Activation.SILU, module: str = "mlp", inner: int | None = None
    ) -> Tensor:
        """The first half of an MLP."""
        rows = dict.fromkeys(("gate_proj", "up_proj"), inner or self.model.reader.count("intermediate_size"))
        gate, up = self.within(module).parts("gate_up_proj", rows, x.width)
        return self.model.f.gated_matmul(x, gate, up, function)

    def mlp(
        self, x: Tensor, module: str = "mlp", inner: int | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self.output(self.gated(x, module=module, inner=inner), f"{module}.down_proj", residual)

    def swiglu(self, x: Tensor) -> Tensor:
        """Llama's second sublayer, with its norm and its residual."""
        return self.mlp(self.norm(x, "post_attention_layernorm"), residual=x)
