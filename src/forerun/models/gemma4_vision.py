"""Gemma 4's tower, which reads a picture whole, scaled to a set number of rows and near its own shape.

An mmproj does not state `max_soft_tokens`, and gets 280. llama.cpp picks from 70 to 1,120 by the picture.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from forerun.load.derived import matrix, padded_rows, reordered, vector
from forerun.load.gguf_file import Metadata
from forerun.load.mmproj import IN_OLLAMA
from forerun.load.pixels import BICUBIC, block_order
from forerun.models.encoding import PLACES
from forerun.models.gemma4 import pictures_see_themselves
from forerun.models.rope import axial_rope
from forerun.models.tower import PIXELS, TowerRecorder, tile
from forerun.models.vision import PictureLayout, Vision, VisionFamily, VisionSource
from forerun.plan.batch import Segment
from forerun.plan.blocks import Floats
from forerun.plan.ops import HIDDEN, Plan, Tensor
from forerun.plan.weights import Weight

if TYPE_CHECKING:
    from PIL.Image import Image

_PLACEHOLDER, _START, _END = "<|image|>", "<|image>", "<image|>"
_MOST_ROWS = 1120  # that the models were trained on
_ENDS = ("min", "max")


class Gemma4Processor:
    """What all forms of Gemma 4 do with a picture. A row is a square of `block` by `block` patches."""

    def __init__(self, source: VisionSource) -> None:
        reader, processor = source.reader, source.processor
        self._source = source
        self.patch = reader.count("patch_size", 16, most=256)
        self.block = reader.count("pooling_kernel_size", 3, most=8)
        processor.require(patch_size=self.patch, pooling_kernel_size=self.block)
        self.rows = processor.count("max_soft_tokens", 280, most=_MOST_ROWS)
        processor = processor.altered(do_normalize=bool(processor.config.get("do_normalize")))
        self._pixels = replace(source, processor=processor).pixels(BICUBIC, (0, 0, 0), (1, 1, 1))

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows down and across. The arithmetic is in transformers' order, so that it rounds alike."""
        step = self.patch * self.block
        scale = math.sqrt(self.rows * step**2 / (height * width))
        down, across = (math.floor(scale * side / step) for side in (height, width))
        if not down or not across:
            length = min(max(width, height) // min(width, height), self.rows)
            return (1, length) if height < width else (length, 1)
        return down, across

    def patches(self, image: "Image", patch: int, block: int) -> tuple[Floats, NDArray[np.intp]]:
        """The patches, and their positions: across, down and 0."""
        height, width = (side * self.patch * self.block for side in self.grid(*image.size))
        patches = self._pixels.patches(image, (width, height), patch, block)
        if self._source.reader.format != "gguf":  # whose converter has put the channels first
            patches = patches.reshape(len(patches), 3, -1).swapaxes(1, 2).reshape(patches.shape)
        down, across = np.divmod(block_order(height // patch, width // patch, block), width // patch)
        return patches, np.stack([across, down, np.zeros_like(down)], axis=1)

    def vision(
        self,
        tower: Plan,
        projector: Plan,
        block: int,
        table: Weight,
        tiles: Callable[["Image"], list[Segment]],
    ) -> Vision:
        """A row merges `block` by `block` of the tower's. `table` has the learned positions of both axes."""
        source, merge = self._source, block**2
        if not str(source.text.config.get("model_type")).startswith("gemma4"):
            raise source.reader.refusal(f"its tower is Gemma 4's, and {source.text.name} is no such model")
        for marker in (_START, _END):
            source.token(marker)  # or it would be spelled out as text

        def layout(width: int, height: int) -> PictureLayout:
            down, across = self.grid(width, height)
            if max(down, across) * block > table.rows // 2:
                cause = f"a picture of {width} by {height} pixels is too narrow for its learned positions"
                raise source.reader.refusal(cause)
            return PictureLayout((_START, down * across, _END), (down * across * merge,))

        return Vision(
            tokenizer=source.text.tokenizer,
            placeholder=_PLACEHOLDER,
            token=source.token(_PLACEHOLDER),
            bidirectional=pictures_see_themselves(source.text.config),
            tower=tower,
            projector=projector,
            merge=merge,
            most_patches=self.rows * merge,
            layout=layout,
            tiles=tiles,
        )


def places(table: Weight, across: NDArray[np.intp], down: NDArray[np.intp]) -> Floats:
    """The sums of these pairs of rows. A picture needs few of the table's, so only those are read."""
    needed, found = np.unique(np.concatenate([across, down]), return_inverse=True)
    rows = reordered(table, needed).floats()
    return np.asarray(rows[found[: len(across)]] + rows[found[len(across) :]])


def projection(f: TowerRecorder, x: Tensor, source: VisionSource) -> Plan:
    """The end of every form's projector."""
    ones = vector("embedding_pre_projection_norm", x.width, lambda: np.ones(x.width))
    x = f.norm(x, ones, source.reader.number("rms_norm_eps", 1e-6))
    return f.finish(None, **{HIDDEN: f.linear(x, "embedding_projection", source.width, bias=False)})


class Gemma4Tower(TowerRecorder):
    """Gemma's blocks, with a rope on two axes. The small models bound what enters and leaves each matrix."""

    def __init__(self, source: VisionSource, patch: int) -> None:
        reader = source.reader.altered(hidden_size=source.reader.count("hidden_size", 768))
        super().__init__(reader)
        self._patch, self.width = patch, reader.whole_groups("hidden_size")
        self._heads = reader.count("num_attention_heads", 12)
        self._size = reader.count(
            "head_dim", self.width // self._heads if reader.format == "gguf" else 64, most=512
        )
        self._eps, self._rope = reader.number("rms_norm_eps", 1e-6), axial_rope(reader, self._size, 100)
        reader.require(num_key_value_heads=self._heads)

    def record(self) -> Plan:
        if self.reader.has("layers.0.self_attn.q_proj.input_min"):
            self.reader.skip("v.clamp_data")  # Ollama's second copy of the bounds
        x = self.embedded("input_proj", 3 * self._patch**2, self.width, bias=False)
        x = self.add(x, self.input(PLACES, self.width))
        for number in range(self.reader.count("num_hidden_layers", 16, most=256)):
            name = f"layers.{number}"
            h = self._attended(self._normed(x, f"{name}.input_layernorm"), f"{name}.self_attn")
            x = self.add(x, self._normed(h, f"{name}.post_attention_layernorm"))
            h = self._mlp(self._normed(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
            x = self.add(x, self._normed(h, f"{name}.post_feedforward_layernorm"))
        return self.plan(x)

    def _normed(self, x: Tensor, name: str) -> Tensor:
        return self.norm(x, self.reader.weight(f"{name}.weight", x.width), self._eps)

    def _attended(self, x: Tensor, name: str) -> Tensor:
        q, k, v = (self._heads_of(x, name, part) for part in "qkv")
        h = self.attend(q, k, v, self._size, self._rope, scale=1)
        return self._bounded_linear(h, f"{name}.o_proj", self.width)

    def _heads_of(self, x: Tensor, module: str, part: str) -> Tensor:
        """Normed queries, keys or values."""
        size, name = self._size, f"{module}.{part}_proj"
        weight = self.reader.weight(f"{name}.weight", self._heads * size, x.width)
        gain = vector(f"{module}.v_norm", size, lambda: np.ones(size))
        if part != "v":  # each axis pairs the halves of its own half of a head, and ours those of the whole
            order = np.arange(weight.rows).reshape(-1, 2, 2, size // 4).swapaxes(1, 2).ravel()
            weight = reordered(weight, order)
            gain = reordered(self.reader.weight(f"{module}.{part}_norm.weight", size), order[:size])
        h = self.heads(self.clamp(x, *self._bounds(name, "input")), weight, None, size)
        wider, (low, high) = h.width // self._heads, self._bounds(name, "output")
        if wider > size and not low <= 0 <= high:
            raise self.reader.refusal(f"forerun needs the bounds of {name} to take in 0, for heads of {size}")
        share = size / wider  # the padding's zeros lower the mean square by so much
        scaled = vector(gain.name, size, lambda: gain.floats() * math.sqrt(share))
        return self.norm(self.clamp(h, low, high), padded_rows(scaled, size, wider), self._eps * share)

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        inner, names = self.reader.count("intermediate_size", 3072), (f"{name}.gate_proj", f"{name}.up_proj")
        function = self.activation("hidden_activation", "gelu_pytorch_tanh")
        if self.reader.has(f"{name}.gate_proj.input_min"):
            gate, up = (self._bounded_linear(x, own, inner) for own in names)
            h = self.gated(up, gate, function)
        else:
            h = self.gated_linear(x, *names, inner, function)
        return self._bounded_linear(h, f"{name}.down_proj", self.width, inner)

    def _bounded_linear(self, x: Tensor, name: str, outputs: int, inputs: int | None = None) -> Tensor:
        h = self.linear(self.clamp(x, *self._bounds(name, "input")), name, outputs, bias=False, inputs=inputs)
        return self.clamp(h, *self._bounds(name, "output"))

    def _bounds(self, name: str, side: str) -> tuple[float, float]:
        if not (self.reader.config.get("use_clipped_linears") or self.reader.has(f"{name}.{side}_min")):
            return -math.inf, math.inf
        low, high = (self.reader.weight(f"{name}.{side}_{end}", 1).floats().item() for end in _ENDS)
        if not (low <= high and low < math.inf and high > -math.inf):
            raise self.reader.refusal(f"{name} has the bounds {low} and {high}; the checkpoint is damaged")
        return low, high


def _projector(source: VisionSource, width: int, merge: int) -> Plan:
    f, reader = TowerRecorder(source.reader), source.reader
    x = f.scale(f.pooled(f.input(HIDDEN, merge * width), merge), math.sqrt(width))
    if reader.config.get("standardize") or reader.has("std_scale"):
        bias, scale = (reader.weight(name, width).floats() for name in ("std_bias", "std_scale"))
        x = f.matmul(
            x, matrix("std_scale", np.diag(scale)), bias=vector("std_bias", width, lambda: -bias * scale)
        )
    return projection(f, x, source)


def _record(source: VisionSource) -> Vision:
    processor = Gemma4Processor(source)
    tower = Gemma4Tower(source, processor.patch)
    table = source.reader.unloaded("position_embedding_table", tower.width)

    def tiles(image: "Image") -> list[Segment]:
        patches, positions = processor.patches(image, processor.patch, processor.block)
        learned = places(table, positions[:, 0], table.rows // 2 + positions[:, 1])
        return [tile({PIXELS: 2 * (patches - 0.5), PLACES: learned}, positions)]

    plans = tower.record(), _projector(source, tower.width, processor.block**2)
    return processor.vision(*plans, processor.block, table, tiles)


def gguf_config(metadata: Metadata) -> tuple[dict[str, Any], dict[str, Any]]:
    config = {
        "rms_norm_eps": metadata.values.get("clip.vision.attention.layer_norm_epsilon"),
        "pooling_kernel_size": metadata.values.get("clip.vision.projector.scale_factor"),
    }
    return config, {"do_normalize": True}


VISION = VisionFamily(
    model_types=("gemma4",),
    projector_types=("gemma4v", f"gemma4 {IN_OLLAMA}"),
    record=_record,
    renamed={
        r"^(audio_tower|embed_audio)\.": None,
        r"^(vision_tower\.(encoder\.|patch_embedder\.)?|embed_vision\.)": "",
        r"\.linear\.": ".",
    },
    gguf_renamed={
        r"^v\.patch_embd\.": "input_proj.",
        r"^v\.position_embd\.weight": "position_embedding_table",
        r"^v\.std_": "std_",
        r"^mm\.input_projection\.": "embedding_projection.",
        r"^v\.blk\.": "layers.",
        r"\.ln1\.": ".input_layernorm.",
        r"\.ln2\.": ".pre_feedforward_layernorm.",
        r"\.attn_post_norm\.": ".post_attention_layernorm.",
        r"\.ffn_post_norm\.": ".post_feedforward_layernorm.",
        r"\.attn_([qk])_norm\.": r".self_attn.\1_norm.",
        r"\.attn_([qkvo])(ut)?\.": r".self_attn.\1_proj.",
        r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
    },
    gguf_config=gguf_config,
)
