"""Mistral 3's vision half: Pixtral's tower (Agrawal et al., 2024), which reads a picture in its own shape.

From GGUF, the limit on its size is the mmproj's image size. llama.cpp stops at 1,024 tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from forerun.load.derived import rearranged, reordered
from forerun.load.gguf_file import Metadata
from forerun.load.mmproj import IN_OLLAMA, projector_type
from forerun.load.pixels import BICUBIC, Pixels, block_order
from forerun.models.reader import CheckpointReader
from forerun.models.rope import pairs_in_halves, read_rope
from forerun.models.tower import PIXELS, TowerRecorder, tile
from forerun.models.vision import PictureLayout, Vision, VisionFamily, VisionSource
from forerun.plan.batch import Segment
from forerun.plan.ops import HIDDEN, Plan, Rope, Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE, _BREAK, _END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_EPS = 1e-5
_MERGER = "patch_merger.merging_layer.weight"


@dataclass(frozen=True)
class _PixtralTiler:
    pixels: Pixels
    longest: int
    patch: int
    block: int

    def layout(self, width: int, height: int) -> PictureLayout:
        columns, rows = self._grid(width, height)
        parts = (*(columns, _BREAK) * (rows - 1), columns, _END)
        return PictureLayout(parts, (rows * columns * self.block**2,))

    def tiles(self, image: "Image") -> Iterator[Segment]:
        across, down = (count * self.block for count in self._grid(*image.size))
        patches = self.pixels.patches(image, (across * self.patch, down * self.patch), self.patch, self.block)
        y, x = np.divmod(block_order(down, across, self.block), across)
        yield tile({PIXELS: patches}, np.stack([y, x, 0 * x], axis=1))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """A picture is shrunk to fit, and then stretched to whole blocks."""
        ratio, cell = max(width / self.longest, height / self.longest, 1), self.patch * self.block
        columns, rows = (max(-(-int(side / ratio) // cell), 1) for side in (width, height))
        return columns, rows


def _record(source: VisionSource) -> Vision:
    reader = source.reader
    reader.require(num_channels=3, vision_feature_layer=-1)
    patch, block = reader.count("patch_size", 16), reader.count("spatial_merge_size", 2)
    width = reader.whole_groups("hidden_size", 1024)
    tiler = _PixtralTiler(source.pixels(BICUBIC, _MEAN, _DEVIATION), source.edge("size", 1024), patch, block)
    return Vision(
        tokenizer=source.text.tokenizer,
        placeholder=_IMAGE,
        token=source.token(_IMAGE),
        tower=_tower(reader, width, patch),
        projector=_projector(source, width, block**2),
        merge=block**2,
        most_patches=tiler.layout(tiler.longest, tiler.longest).patches[0],
        layout=tiler.layout,
        tiles=tiler.tiles,
    )


def _tower(reader: CheckpointReader, width: int, patch: int) -> Plan:
    f, heads = TowerRecorder(reader), reader.count("num_attention_heads", 16)
    size, inner = f.head_size(width, heads), reader.count("intermediate_size", 4096)
    rope, function = _rope(reader, size), f.activation("hidden_act", "gelu")

    def norm(x: Tensor, name: str) -> Tensor:
        return f.norm(x, reader.weight(f"{name}.weight", width), _EPS)

    def project(x: Tensor, name: str) -> Tensor:
        weight = reader.weight(f"{name}.weight", width, width)
        if reader.config.get("pairs_neighbours") and not name.endswith("v_proj"):
            weight = reordered(weight, pairs_in_halves(heads, size))
        return f.heads(x, weight, None, size)

    x = norm(f.embedded("patch_conv", 3 * patch**2, width, bias=False), "ln_pre")
    for number in range(reader.count("num_hidden_layers", 24, most=256)):
        name = f"transformer.layers.{number}"
        h, mlp = norm(x, f"{name}.attention_norm"), f"{name}.feed_forward"
        q, k, v = (project(h, f"{name}.attention.{part}_proj") for part in "qkv")
        x = f.linear(f.attend(q, k, v, size, rope), f"{name}.attention.o_proj", width, bias=False, residual=x)
        h = f.gated_linear(norm(x, f"{name}.ffn_norm"), f"{mlp}.gate_proj", f"{mlp}.up_proj", inner, function)
        x = f.linear(h, f"{mlp}.down_proj", width, bias=False, residual=x, inputs=inner)
    return f.plan(x)


def _rope(reader: CheckpointReader, size: int) -> Rope:
    """An ordinary rope's even frequencies turn with a patch's row, and its odd ones with the column."""
    stated = reader.config.get("rope_parameters")
    theta = {"rope_theta": stated.get("rope_theta")} if isinstance(stated, dict) else {}
    plain = read_rope(reader.altered(rope_parameters=theta), size).frequencies
    down, across = plain[::2], plain[1::2]
    return Rope(np.concatenate([down, across]), axes=(0,) * len(down) + (1,) * len(across))


def _projector(source: VisionSource, width: int, merge: int) -> Plan:
    reader, f = source.reader, TowerRecorder(source.reader)
    x, bias = f.input(HIDDEN, merge * width), reader.has("linear_1.bias")
    if merge > 1 or reader.has(_MERGER):  # the first Pixtral has none
        eps = CheckpointReader(source.text).number("rms_norm_eps", _EPS)
        # The stored matrix reads one channel of each patch in turn, and ours one patch at a time.
        stored = reader.weight(_MERGER, width, x.width)
        merger = rearranged(stored, (width, x.width), lambda w: w.reshape(width, width, merge).swapaxes(1, 2))
        x = f.matmul(f.norm(x, reader.weight("norm.weight", width), eps), merger)
    x = f.elementwise(
        f.linear(x, "linear_1", source.width, bias), f.activation("projector_hidden_act", "gelu")
    )
    return f.finish(None, **{HIDDEN: f.linear(x, "linear_2", source.width, bias)})


def _gguf_config(metadata: Metadata) -> tuple[dict[str, Any], dict[str, Any]]:
    config: dict[str, Any]
    if projector_type(metadata) == "pixtral":  # llama.cpp's rope pairs neighbouring rows of q and k
        block = metadata.get("clip.vision.spatial_merge_size", int) or 1
        config = {"spatial_merge_size": block, "pairs_neighbours": True}
    else:
        config = {"spatial_merge_size": metadata.get("clip.spatial_merge_size", int), "hidden_act": "silu"}
        config["rope_theta"] = metadata.get("clip.vision.rope.freq_base", float) or 10000.0
    longest = metadata.get("clip.vision.preproc_image_size", int)
    return config, {"size": longest or metadata.need("clip.vision.image_size", int)}


VISION = VisionFamily(
    model_types=("mistral3",),
    projector_types=("pixtral", f"mistral3 {IN_OLLAMA}"),
    record=_record,
    renamed={r"^(vision_tower|multi_modal_projector)\.": ""},
    gguf_renamed={
        r"^v\.token_embd\.img_break": None,  # a copy of a row of the decoder's table
        r"^v\.patch_(embd|conv)\.": "patch_conv.",  # each second name is Ollama's
        r"^v\.(pre_ln|encoder_norm)\.": "ln_pre.",
        r"^v\.blk\.": "transformer.layers.",
        r"\.ffn_(gate|up|down)\.": r".feed_forward.\1_proj.",
        r"\.attn_(q|k|v|o)(?:ut|utput)?\.": r".attention.\1_proj.",
        r"\.(ln1|attn_norm)\.": ".attention_norm.",
        r"\.ln2\.": ".ffn_norm.",
        r"^mm\.input_norm\.": "norm.",
        r"^mm\.patch_merger\.weight$": _MERGER,
        r"^mm\.([12])\.": r"linear_\1.",
        r"^mm\.": "",
    },
    gguf_config=_gguf_config,
)
