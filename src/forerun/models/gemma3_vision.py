"""Gemma 3's vision half: SigLIP on the whole picture, and with pan and scan on strips of a long one too.

`do_pan_and_scan` is taken from the processor's config, where transformers takes it only as an argument.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from forerun.load.checkpoint import EMBEDDING
from forerun.load.derived import rearranged, vector
from forerun.load.gguf_file import Metadata
from forerun.load.mmproj import IN_OLLAMA
from forerun.load.pixels import BILINEAR
from forerun.models import siglip
from forerun.models.reader import CheckpointReader
from forerun.models.siglip import SiglipShape, SiglipTower
from forerun.models.tower import TowerRecorder
from forerun.models.vision import PictureLayout, Vision, VisionFamily, VisionSource
from forerun.plan.batch import Segment
from forerun.plan.ops import HIDDEN, Plan

if TYPE_CHECKING:
    from PIL.Image import Image

_START, _END = "<start_of_image>", "<end_of_image>"
_NORM = "multi_modal_projector.mm_soft_emb_norm.weight"
_PROJECTION = "multi_modal_projector.mm_input_projection_weight"


@dataclass(frozen=True)
class _PanAndScan:
    tower: SiglipTower
    most: int  # crops; 0 if it is off
    least_side: int  # of a crop
    least_ratio: float  # of the sides of a picture that is cropped

    def layout(self, width: int, height: int) -> PictureLayout:
        crops, one = len(self._crops(width, height)), (f"\n\n{_START}", self.tower.rows, f"{_END}\n\n")
        between = " and here are some crops to help you see better"
        parts = ("Here is the original image ", *one, between, *(" ", *one) * crops) if crops else one
        return PictureLayout(parts, (self.tower.patches,) * (1 + crops))

    def tiles(self, image: "Image") -> Iterator[Segment]:
        yield self.tower.tile(image)
        for box in self._crops(*image.size):
            yield self.tower.tile(image.crop(box))

    def _crops(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        short, long = sorted((width, height))
        if not self.most or long / short < self.least_ratio:
            return []
        count = min(max(min(int(long / short + 0.5), long // self.least_side), 2), self.most)
        step = -(-long // count)
        if min(step, short) < self.least_side:
            return []
        strips = [(start, min(start + step, long)) for start in range(0, long, step)]
        return [(a, 0, b, short) if width >= height else (0, a, short, b) for a, b in strips]


def _record(source: VisionSource) -> Vision:
    reader, processor = source.reader, source.processor
    side = reader.count("image_size", 224) // reader.count("patch_size", 16)
    block = reader.count("scale_factor", max(side // math.isqrt(reader.count("mm_tokens_per_image", 256)), 1))
    tower = SiglipTower(reader, SiglipShape(width=768, heads=12, patch=16), source.pixels(BILINEAR), block)
    if any(source.edge("size", tower.size, within) != tower.size for within in ("width", "height")):
        raise reader.refusal(f"its processor's size is not the {tower.size} that its tower reads")
    most = processor.count("pan_and_scan_max_num_crops", 4, most=64)
    tiler = _PanAndScan(
        tower,
        most if processor.config.get("do_pan_and_scan") else 0,
        processor.count("pan_and_scan_min_crop_size", 256),
        processor.number("pan_and_scan_min_ratio_to_activate", 1.2),
    )
    # A GGUF file's table of embeddings ends just before this token.
    soft = source.text.tokenizer.token_id("<image_soft_token>") or 0
    return Vision(
        tokenizer=source.text.tokenizer,
        placeholder=_START,
        token=soft if soft < source.text.tensors[EMBEDDING].rows else 0,
        bidirectional=True,
        tower=tower.plan(),
        projector=_projector(reader, tower, block**2, source.width),
        merge=block**2,
        most_patches=tower.patches,
        layout=tiler.layout,
        tiles=tiler.tiles,
    )


def _projector(reader: CheckpointReader, tower: SiglipTower, merge: int, width: int) -> Plan:
    f, stored = TowerRecorder(reader), reader.weight(_NORM, tower.width)
    gain = stored if reader.format == "gguf" else vector(_NORM, tower.width, lambda: stored.floats() + 1)
    matrix = rearranged(reader.weight(_PROJECTION, tower.width, width), (width, tower.width), lambda x: x.T)
    pooled = f.pooled(f.input(HIDDEN, merge * tower.width), merge)
    return f.finish(None, **{HIDDEN: f.matmul(f.norm(pooled, gain, tower.eps), matrix)})


def _gguf_config(metadata: Metadata) -> tuple[dict[str, Any], dict[str, Any]]:
    return {"scale_factor": metadata.get("clip.vision.projector.scale_factor", int) or 4}, {}


VISION = VisionFamily(
    model_types=("gemma3",),
    projector_types=("gemma3", f"gemma3 {IN_OLLAMA}"),
    record=_record,
    renamed=siglip.NAMES,
    gguf_renamed={
        **siglip.GGUF_NAMES,
        r"^mm\.(mm_)?soft_emb_norm\.weight$": _NORM,
        r"^mm\.(mm_)?input_projection\.weight$": _PROJECTION,
    },
    gguf_config=_gguf_config,
)
