"""How Gemma 4's 12B sees. It has no tower: each square of pixels becomes a row by itself.

Only its sliding layers let a picture's tokens see each other, as in llama.cpp and in transformers'
`generate`. A bare `forward` there lets all layers.
"""

from typing import TYPE_CHECKING

from forerun.models.encoding import PLACES
from forerun.models.gemma4_vision import Gemma4Processor, gguf_config, places, projection
from forerun.models.tower import PIXELS, TowerRecorder, precise, tile
from forerun.models.vision import Vision, VisionFamily, VisionSource
from forerun.plan.batch import Segment
from forerun.plan.ops import HIDDEN

if TYPE_CHECKING:
    from PIL.Image import Image

_EPS = 1e-5


def _record(source: VisionSource) -> Vision:
    reader, processor, converted = source.reader, Gemma4Processor(source), source.reader.format == "gguf"
    width = reader.count("hidden_size") if converted else reader.count("mm_embed_dim", 3840)
    side = processor.patch * processor.block
    kernel = precise(reader.weight("patch_dense.weight", width, 3 * side**2))
    table = reader.unloaded("pos_embedding", width)

    f = TowerRecorder(reader)
    x = f.normed(f.input(PIXELS, kernel.columns), "patch_ln1", _EPS)
    x = f.normed(f.product(x, kernel, reader.weight("patch_dense.bias", width)), "patch_ln2", _EPS)
    tower = f.plan(f.normed(f.add(x, f.input(PLACES, width)), "pos_norm", _EPS))

    def tiles(image: "Image") -> list[Segment]:
        patches, positions = processor.patches(image, side, 1)
        across, down = positions[:, 0], positions[:, 1]
        rows = (across, table.rows // 2 + down) if converted else (2 * across, 2 * down + 1)
        return [tile({PIXELS: patches, PLACES: places(table, *rows)})]

    f = TowerRecorder(reader)
    return processor.vision(tower, projection(f, f.input(HIDDEN, width), source), 1, table, tiles)


VISION = VisionFamily(
    model_types=("gemma4_unified",),
    projector_types=("gemma4uv",),
    record=_record,
    renamed={r"^embed_audio\.": None, r"^(vision_embedder|embed_vision)\.(multimodal_embedder\.)?": ""},
    gguf_renamed={
        r"^v\.patch_embd\.": "patch_dense.",
        r"^v\.position_embd\.weight": "pos_embedding",
        r"^v\.patch_norm\.([12])\.": r"patch_ln\1.",
        r"^v\.patch_norm\.3\.": "pos_norm.",
        r"^mm\.input_projection\.": "embedding_projection.",
    },
    gguf_config=gguf_config,
)
