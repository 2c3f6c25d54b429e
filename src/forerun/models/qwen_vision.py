"""The tower of Qwen3-VL and Qwen3.5. It reads a picture whole, near its own size and shape."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from forerun.load.derived import reordered, row_range
from forerun.load.gguf_file import Metadata
from forerun.load.mmproj import IN_OLLAMA
from forerun.load.pixels import BICUBIC, block_order
from forerun.models.encoding import PLACES
from forerun.models.qwen3_vl import STACKED, USUALLY_STACKED, stack_depth
from forerun.models.reader import CheckpointReader
from forerun.models.rope import axial_rope
from forerun.models.tower import PIXELS, TowerRecorder, tile
from forerun.models.vision import PictureLayout, Vision, VisionFamily, VisionSource
from forerun.plan.batch import Segment
from forerun.plan.blocks import Floats
from forerun.plan.ops import HIDDEN, Activation, Plan, Tensor
from forerun.plan.weights import GROUP, QuantType, Weight, decode

if TYPE_CHECKING:
    from PIL.Image import Image

# A screen of 1920 by 1080 fits. The published processors allow eight times as many, which takes 64 times
# the work in attention.
_MOST_PATCHES = 8192
_LEAST_ROWS = 64  # as the published processors state it, for an mmproj file that does not
_USUAL_AREAS = 56 * 56, 28 * 28 * 1280  # in transformers
_PLACEHOLDER = "<|image_pad|>"
_EPS = 1e-6
_CLIP_MEAN, _CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_DECODERS = {  # and whether each takes a deep stack
    "qwen3_vl_text": True,
    "qwen3_vl_moe_text": True,
    "qwen3_5_text": False,
    "qwen3_5_moe_text": False,
}


class QwenTower:
    def __init__(self, source: VisionSource) -> None:
        self._source, self._reader = source, source.reader
        reader = source.reader.altered(hidden_size=source.reader.count("hidden_size", 1152))
        reader.require(in_channels=3)
        self._width, self._layers = reader.whole_groups("hidden_size"), reader.count("depth", 27, most=256)
        self._patch = reader.count("patch_size", 16, most=256)
        self._block = reader.count("spatial_merge_size", 2, most=8)
        self.merge = self._block**2
        source.processor.require(patch_size=self._patch, merge_size=self._block)
        self._pixels = source.pixels(BICUBIC, _CLIP_MEAN, _CLIP_DEVIATION)
        self._areas = self._read_areas(source.processor)
        # Rounding up may add a line of blocks each way, and transformers takes shapes up to 200 to 1.
        rows = max(self._areas) // (self.merge * self._patch**2)
        self.most_rows = min(rows + 15 * (math.isqrt(rows) + 2), _MOST_PATCHES // self.merge)
        self._stacked = self._read_stack()

        self._table = reader.unloaded("pos_embed.weight", self._width)
        if not self._table.rows or math.isqrt(self._table.rows) ** 2 != self._table.rows:
            raise reader.refusal(f"its tower's {self._table.rows} learned positions make no square")

    def _read_areas(self, processor: CheckpointReader) -> tuple[int, int]:
        """The fewest and the most pixels of a resized picture."""
        area, size = self._patch**2, processor.config.get("size")
        cap, size = _MOST_PATCHES * area, size if isinstance(size, dict) else {}
        stated = processor.altered(**{key: size.get(key) for key in ("shortest_edge", "longest_edge")})
        usual = (_LEAST_ROWS * self.merge * area, cap) if self._reader.format == "gguf" else _USUAL_AREAS
        least = stated.count("min_pixels", stated.count("shortest_edge", usual[0]))
        most = stated.count("max_pixels", stated.count("longest_edge", usual[1]))
        return min(least, cap), min(most, cap)

    def _read_stack(self) -> dict[int, str]:
        """The layers that make the deep stack, in order, each with the name of its merger."""
        reader, text = self._reader, self._source.text
        kind = text.config.get("model_type")
        if kind not in _DECODERS:
            raise reader.refusal(f"forerun runs this tower with {', '.join(_DECODERS)}, and not with {kind}")
        usual = USUALLY_STACKED if _DECODERS[kind] else []
        listed = reader.counts(STACKED) if STACKED in reader.config else usual
        depth = stack_depth(CheckpointReader(text)) if _DECODERS[kind] else 0
        numbers = sorted(set(listed) & set(range(self._layers)))
        if len(numbers) != depth:
            raise reader.refusal(f"its tower has {len(numbers)} deep stacks, but {text.name} takes {depth}")
        if numbers and reader.has(f"deepstack.{numbers[0]}.norm.weight"):  # llama.cpp numbers them by layer
            return {number: f"deepstack.{number}" for number in numbers}
        return {number: f"deepstack_merger_list.{listed.index(number)}" for number in numbers}

    def tower(self) -> Plan:
        f, stack = TowerRecorder(self._reader), {}
        kernel, bias = self._kernel(), self._reader.weight("patch_embed.proj.bias", self._width)
        x = f.product(f.input(PIXELS, kernel.columns + -kernel.columns % GROUP), kernel, bias)
        x = f.add(x, f.input(PLACES, self._width))
        for number in range(self._layers):
            x = self._layer(f, x, f"blocks.{number}")
            if number in self._stacked:
                stack[self._stacked[number]] = x
        return f.plan(x, **stack)

    def _kernel(self) -> Weight:
        """A picture is a clip whose frames are all the same, so the frames' kernels are added up."""
        reader, name, area = self._reader, "patch_embed.proj.weight", self._patch**2
        if reader.has(f"{name}.1"):  # llama.cpp has a tensor for each frame
            frames, parts = 1, [reader.unaligned(x, self._width, 3 * area) for x in (name, f"{name}.1")]
        else:  # and Ollama a row for each channel
            frames, each = reader.count("temporal_patch_size", 2), 3 if reader.format == "gguf" else 1
            parts = [reader.unaligned(name, each * self._width, 3 // each * frames * area)]

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            total = np.zeros((stop - start, 3, area), np.float32)
            for part in parts:
                each = part.rows // self._width
                kernels = decode(part.read(each * start, each * stop), part.stored).reshape(
                    -1, 3, frames, area
                )
                for frame in range(frames):
                    total += kernels[:, :, frame]
            return total.reshape(-1, 3 * area).view(np.uint8)

        return Weight(name, (self._width, 3 * area), QuantType.F32, QuantType.F32, read)

    def _layer(self, f: TowerRecorder, x: Tensor, name: str) -> Tensor:
        reader, width = self._reader, self._width
        size, h = f.head_size(width, reader.count("num_heads", 16)), f.normed(x, f"{name}.norm1", _EPS)
        q, k, v = (f.heads(h, weight, bias, size) for weight, bias in self._qkv(f, f"{name}.attn"))
        h = f.attend(q, k, v, size, axial_rope(reader, size, 10000))
        x = f.linear(h, f"{name}.attn.proj", width, residual=x)

        stored = reader.shape(f"{name}.mlp.linear_fc1.bias") or (1,)  # Ollama's older files do not state it
        inner = reader.count("intermediate_size", stored[0])
        h = f.linear(f.normed(x, f"{name}.norm2", _EPS), f"{name}.mlp.linear_fc1", inner)
        h = f.elementwise(h, f.activation("hidden_act", "gelu_pytorch_tanh"))
        return f.linear(h, f"{name}.mlp.linear_fc2", width, residual=x, inputs=inner)

    def _qkv(self, f: TowerRecorder, name: str) -> list[tuple[Weight, Weight | None]]:
        width = self._width
        if self._reader.has(f"{name}.q.weight"):
            return [f.pair(f"{name}.{part}", width, width) for part in "qkv"]
        fused, bias = f.pair(f"{name}.qkv", 3 * width, width)
        starts = range(0, 3 * width, width)
        return [
            (row_range(fused, x, width), bias and reordered(bias, np.arange(x, x + width))) for x in starts
        ]

    def projector(self) -> Plan:
        f, wide = TowerRecorder(self._reader), self.merge * self._width

        def merged(source: str, name: str, normed: int) -> Tensor:
            h = f.linear(
                f.normed(f.input(source, wide), f"{name}.norm", _EPS, normed), f"{name}.linear_fc1", wide
            )
            return f.linear(f.elementwise(h, Activation.GELU_ERF), f"{name}.linear_fc2", self._source.width)

        outputs = {HIDDEN: merged(HIDDEN, "merger", self._width)}
        return f.finish(
            None, **outputs, **{name: merged(name, name, wide) for name in self._stacked.values()}
        )

    def layout(self, width: int, height: int) -> PictureLayout:
        rows, columns = self._grid(width, height)
        return PictureLayout((rows * columns,), (rows * columns * self.merge,), (rows, columns))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """transformers' smart_resize, in blocks. A strip that it would refuse is squeezed until it fits."""
        step, (least, most) = self._patch * self._block, self._areas
        rows, columns = (round(side / step) for side in (height, width))
        if rows * columns * step**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(side / shrink / step)) for side in (height, width))
        elif rows * columns * step**2 < least:
            stretch = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(side * stretch / step) for side in (height, width))
        longest = self.most_rows // min(rows, columns)
        return min(rows, longest), min(columns, longest)

    def tiles(self, image: "Image") -> list[Segment]:
        rows, columns = (self._block * side for side in self._grid(*image.size))
        patches = self._pixels.patches(
            image, (columns * self._patch, rows * self._patch), self._patch, self._block
        )
        order = block_order(rows, columns, self._block)
        places = _stretched(_stretched(self._square, rows).swapaxes(0, 1), columns)  # [columns, rows, width]
        down, across = np.divmod(order, columns)
        positions = np.stack([down, across, np.zeros_like(order)], axis=1)
        return [tile({PIXELS: patches, PLACES: places[across, down]}, positions)]

    @cached_property
    def _square(self) -> Floats:
        return self._table.floats().reshape(math.isqrt(self._table.rows), -1, self._width)


def _stretched(table: Floats, count: int) -> Floats:
    """Linear interpolation along the first axis, with the ends in place. It rounds alike on any CPU."""
    steps = max(count - 1, 1)
    below, rest = np.divmod(np.arange(count) * (len(table) - 1), steps)
    share = (rest / steps).astype(np.float32)[:, None, None]
    return np.asarray(table[below] * (1 - share) + table[np.minimum(below + 1, len(table) - 1)] * share)


def _record(source: VisionSource) -> Vision:
    own = QwenTower(source)
    return Vision(
        tokenizer=source.text.tokenizer,
        placeholder=_PLACEHOLDER,
        token=source.token(_PLACEHOLDER),
        tower=own.tower(),
        projector=own.projector(),
        merge=own.merge,
        most_patches=own.most_rows * own.merge,
        layout=own.layout,
        tiles=own.tiles,
    )


def _gguf_config(metadata: Metadata) -> tuple[dict[str, Any], dict[str, Any]]:
    def stated(key: str) -> Any:
        return metadata.values.get(f"clip.vision.{key}")

    flags = metadata.get("clip.vision.is_deepstack_layers", list) or []
    config = {
        "depth": stated("block_count"),
        "num_heads": stated("attention.head_count"),
        "spatial_merge_size": stated("spatial_merge_size"),
        STACKED: stated(STACKED) or [number for number, flag in enumerate(flags) if flag],
    }
    processor = {
        "min_pixels": stated("image_min_pixels") or stated("shortest_edge") or None,
        "max_pixels": stated("image_max_pixels") or stated("longest_edge") or None,
        **{key: stated(key) or 0.5 for key in ("image_mean", "image_std")},
    }
    return config, processor


VISION = VisionFamily(
    model_types=("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    projector_types=(
        "qwen3vl_merger",
        *(f"{kind} {IN_OLLAMA}" for kind in ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")),
    ),
    record=_record,
    renamed={r"^visual\.": ""},
    gguf_renamed={  # Ollama's names are nearer to transformers', and most of them need none of these
        r"^v\.": "",
        r"^patch_embe?d\.": "patch_embed.proj.",
        r"^position_embd\.": "pos_embed.",
        r"^post_ln\.": "merger.norm.",
        r"^mm\.0\.": "merger.linear_fc1.",
        r"^mm\.2\.": "merger.linear_fc2.",
        r"^deepstack_merger\.": "deepstack_merger_list.",
        r"\.fc([12])\.": r".linear_fc\1.",
        r"^blk\.": "blocks.",
        r"\.ln([12])\.": r".norm\1.",
        r"\.attn_out\.": ".attn.proj.",
        r"\.attn_(qkv|q|k|v)\.": r".attn.\1.",
        r"\.ffn_up\.": ".mlp.linear_fc1.",
        r"\.ffn_down\.": ".mlp.linear_fc2.",
    },
    gguf_config=_gguf_config,
)
