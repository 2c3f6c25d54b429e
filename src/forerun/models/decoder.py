"""What decoders share: an embedding, a stack of blocks and a head, and the parts that blocks are made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from forerun.load.checkpoint import EMBEDDING, LM_HEAD
from forerun.load.derived import vector
from forerun.models.reader import MOST_PARTS, CheckpointReader
from forerun.models.rope import read_rope
from forerun.plan.ops import Activation, Mask, Plan, Rope, Tensor
from forerun.plan.record import Recorder
from forerun.plan.weights import Weight


class Decoder:
    def __init__(self, reader: CheckpointReader, *, zero_centred: bool = False) -> None:
        """A `zero_centred` norm scales by 1 + its weight."""
        self.reader = reader
        self.width, self.heads = reader.count("hidden_size"), reader.count("num_attention_heads")
        self.kv_heads = reader.count("num_key_value_heads", self.heads, most=MOST_PARTS)
        self.head_size = reader.head_size("head_dim", self.width // self.heads)
        self.eps = reader.number("rms_norm_eps", 1e-6)
        if self.heads % self.kv_heads:
            raise reader.refusal(
                f"its {self.heads} attention heads do not divide among {self.kv_heads} KV heads"
            )
        reader.require(is_causal=True)
        self.adds_one = zero_centred and reader.format != "gguf"  # whose converter has added it
        self.rope = read_rope(reader, self.head_size)
        self.f = Recorder()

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
        x = f.embed(self.table(), embedding_scale)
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

    def weight(self, name: str, *shape: int) -> Weight:
        return self.model.reader.weight(self.prefix + name, *shape)

    def norm(self, x: Tensor, name: str, size: int | None = None) -> Tensor:
        stored = gain = self.weight(f"{name}.weight", size or x.width)
        if self.model.adds_one:
            gain = vector(stored.name, stored.columns, lambda: stored.floats() + 1)
        return self.model.f.norm(x, gain, self.model.eps)

    def linear(self, x: Tensor, name: str, outputs: int, bias: bool = False) -> Tensor:
        weight = self.weight(f"{name}.weight", outputs, x.width)
        return self.model.f.matmul(x, weight, bias=self.weight(f"{name}.bias", outputs) if bias else None)

    def output(self, x: Tensor, name: str, residual: Tensor | None = None) -> Tensor:
        """Back to the width of the residual stream."""
        return self.model.f.matmul(x, self.weight(f"{name}.weight", self.model.width, x.width), residual)

    def qkv(self, x: Tensor, bias: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        model = self.model
        q, k, v = (
            self.linear(x, f"self_attn.{name}_proj", heads * model.head_size, bias)
            for name, heads in (("q", model.heads), ("k", model.kv_heads), ("v", model.kv_heads))
        )
        return q, k, v

    def qk_norm(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = self.model.head_size
        return self.norm(q, "self_attn.q_norm", size), self.norm(k, "self_attn.k_norm", size), v

    def attention(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        window: int | None = None,
        rope: Rope | bool = True,
        scale: float | None = None,
    ) -> Tensor:
        """`rope` is the layer's own, or True for the model's, or False for no positions at all."""
        model = self.model
        turn = rope if isinstance(rope, Rope) else model.rope if rope else None
        scale = scale or 1 / math.sqrt(model.head_size)
        return model.f.attention(*qkv, model.head_size, scale, turn, Mask(window))

    def gated(self, x: Tensor, function: Activation = Activation.SILU) -> Tensor:
        """The first half of the MLP."""
        inner = self.model.reader.count("intermediate_size")
        gate, up = (self.weight(f"mlp.{name}_proj.weight", inner, x.width) for name in ("gate", "up"))
        return self.model.f.gated_matmul(x, gate, up, function)

    def swiglu(self, x: Tensor) -> Tensor:
        """Llama's second sublayer, with its norm and its residual."""
        return self.output(self.gated(self.norm(x, "post_attention_layernorm")), "mlp.down_proj", residual=x)
