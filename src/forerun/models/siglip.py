"""SigLIP's vision tower (Zhai et al., 2023): a transformer over a square of patches, with learned places."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from forerun.load.pixels import Pixels, block_order
from forerun.models.encoding import PLACES
from forerun.models.reader import CheckpointReader
from forerun.models.tower import PIXELS, TowerRecorder, tile
from forerun.plan.batch import Segment
from forerun.plan.blocks import Floats
from forerun.plan.ops import Plan, Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

NAMES = {r"^(vision_tower\.)?(vision_model\.)?": "", r"^head\.": None}
GGUF_NAMES = {
    r"^v\.(patch|position)_emb(?:d|edding)\.": r"embeddings.\1_embedding.",  # the longer names are Ollama's
    r"^v\.post_(ln|layernorm)\.": "post_layernorm.",
    r"^v\.blk\.": "encoder.layers.",
    r"\.ln([12])\.": r".layer_norm\1.",
    r"\.attn_(q|k|v|out)(?:put)?\.": r".self_attn.\1_proj.",
    r"\.ffn_up\.": ".mlp.fc1.",
    r"\.ffn_down\.": ".mlp.fc2.",
}


@dataclass(frozen=True)
class SiglipShape:
    """What a family's config means by the sizes that it leaves out."""

    width: int
    heads: int
    patch: int


class SiglipTower:
    """Its patches come in squares of `block` by `block`, each of which a projector makes one row."""

    def __init__(self, reader: CheckpointReader, usual: SiglipShape, pixels: Pixels, block: int) -> None:
        reader.require(num_channels=3)
        self._reader, self._pixels, self._block = reader, pixels, block
        self.width = reader.whole_groups("hidden_size", usual.width)
        self._heads = reader.count("num_attention_heads", usual.heads)
        self.size, self._patch = reader.count("image_size", 224), reader.count("patch_size", usual.patch)
        self._side = self.size // self._patch
        if not self._side or self._side % block:
            raise reader.refusal(f"its tower's {self._side} patches a side do not merge {block} at a time")
        self.eps = reader.number("layer_norm_eps", 1e-6)
        self.patches, self.rows = self._side**2, (self._side // block) ** 2
        self._table = reader.weight("embeddings.position_embedding.weight", self.patches, self.width)

    def plan(self) -> Plan:
        f = TowerRecorder(self._reader)
        x = f.embedded("embeddings.patch_embedding", 3 * self._patch**2, self.width)
        x = f.add(x, f.input(PLACES, self.width))
        for number in range(self._reader.count("num_hidden_layers", 12, most=256)):
            x = self._layer(f, x, f"encoder.layers.{number}")
        return f.plan(f.normed(x, "post_layernorm", self.eps))

    def _layer(self, f: TowerRecorder, x: Tensor, name: str) -> Tensor:
        width, inner = self.width, self._reader.count("intermediate_size", 3072)
        size, h = f.head_size(width, self._heads), f.normed(x, f"{name}.layer_norm1", self.eps)
        q, k, v = (f.heads(h, *f.pair(f"{name}.self_attn.{part}_proj", width, width), size) for part in "qkv")
        x = f.linear(f.attend(q, k, v, size), f"{name}.self_attn.out_proj", width, residual=x)

        h = f.linear(f.normed(x, f"{name}.layer_norm2", self.eps), f"{name}.mlp.fc1", inner)
        h = f.elementwise(h, f.activation("hidden_act", "gelu_pytorch_tanh"))
        return f.linear(h, f"{name}.mlp.fc2", width, residual=x, inputs=inner)

    def tile(self, image: "Image") -> Segment:
        """The picture, stretched to the tower's square."""
        patches = self._pixels.patches(image, (self.size, self.size), self._patch, self._block)
        return tile({PIXELS: patches, PLACES: self._places})

    @cached_property
    def _places(self) -> Floats:
        return self._table.floats()[block_order(self._side, self._side, self._block)]
