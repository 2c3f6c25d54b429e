"""Idefics3 and SmolVLM (Marafioti et al., 2025): SigLIP on each tile of a picture, and on the whole of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

from forerun.load.gguf_file import Metadata
from forerun.load.pixels import LANCZOS, Pixels
from forerun.models import siglip
from forerun.models.siglip import SiglipShape, SiglipTower
from forerun.models.tower import TowerRecorder
from forerun.models.vision import PictureLayout, Vision, VisionFamily, VisionSource
from forerun.plan.batch import Segment
from forerun.plan.ops import HIDDEN

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE, _AROUND = "<image>", "<fake_token_around_image>"
_PROJECTION = "connector.modality_projection.proj"
_LONGEST = 4096  # pixels, whatever the processor's config says


@dataclass(frozen=True)
class _Idefics3Tiler:
    tower: SiglipTower
    pixels: Pixels
    longest: int  # a picture's longer side is first made this long
    splits: bool

    def layout(self, width: int, height: int) -> PictureLayout:
        columns, rows = self._grid(*self._scaled(width, height))
        count, parts = self.tower.rows, list[str | int]()
        for row, column in product(range(1, rows + 1), range(1, columns + 1)):
            parts += [f"{_AROUND}<row_{row}_col_{column}>", count, "\n" * (column == columns)]
        parts += ["\n" * bool(rows), f"{_AROUND}<global-img>", count, _AROUND]
        return PictureLayout(tuple(parts), (self.tower.patches,) * (rows * columns + 1))

    def tiles(self, image: "Image") -> Iterator[Segment]:
        image, side = self.pixels.resized(image, self._scaled(*image.size)), self.tower.size
        columns, rows = self._grid(*image.size)
        if rows:
            image = self.pixels.resized(image, (columns * side, rows * side))
        for top, left in product(range(0, rows * side, side), range(0, columns * side, side)):
            yield self.tower.tile(image.crop((left, top, left + side, top + side)))
        yield self.tower.tile(image)

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """The shorter side is made even, before the limit."""
        size, shorter = _with_longest(width, height, self.longest), int(width >= height)
        size[shorter] = max(size[shorter] + size[shorter] % 2, 1)
        width, height = _with_longest(size[0], size[1], _LONGEST) if max(size) > _LONGEST else size
        return max(width, 1), max(height, 1)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of tiles. A picture that one tile holds has none."""
        side = self.tower.size
        stretched = _with_longest(width, height, -(-max(width, height) // side) * side)
        columns, rows = (max(-(-length // side), 1) for length in stretched)
        return (columns, rows) if self.splits and columns * rows > 1 else (0, 0)


def _with_longest(width: int, height: int, longest: int) -> list[int]:
    """Rounded down, through the floats that transformers goes through."""
    ratio = width / height
    return [longest, int(longest / ratio)] if width >= height else [int(longest * ratio), longest]


def _record(source: VisionSource) -> Vision:
    reader, pixels = source.reader, source.pixels(LANCZOS)
    block = reader.count("scale_factor", 2)
    tower = SiglipTower(reader, SiglipShape(width=1152, heads=16, patch=32), pixels, block)
    if source.edge("max_image_size", tower.size) != tower.size:
        raise reader.refusal(f"its processor's max_image_size is not the {tower.size} that its tower reads")
    splits = source.processor.config.get("do_image_splitting") is not False
    tiler = _Idefics3Tiler(tower, pixels, source.edge("size", 4 * 364), splits)

    f = TowerRecorder(reader)
    rows = f.linear(f.input(HIDDEN, tower.width * block**2), _PROJECTION, source.width, bias=False)
    return Vision(
        tokenizer=source.text.tokenizer,
        placeholder=_IMAGE,
        token=source.token(_IMAGE),
        tower=tower.plan(),
        projector=f.finish(None, **{HIDDEN: rows}),
        merge=block**2,
        most_patches=tower.patches,
        layout=tiler.layout,
        tiles=tiler.tiles,
    )


def _gguf_config(metadata: Metadata) -> tuple[dict[str, Any], dict[str, Any]]:
    """A file that states no longest edge is from before llama.cpp cut pictures into tiles."""
    longest = metadata.get("clip.vision.preproc_image_size", int)
    processor = {"size": longest or metadata.need("clip.vision.image_size", int)}
    return {"scale_factor": metadata.get("clip.vision.projector.scale_factor", int)}, processor


VISION = VisionFamily(
    model_types=("idefics3", "smolvlm"),
    projector_types=("idefics3",),
    record=_record,
    renamed=siglip.NAMES,
    gguf_renamed={**siglip.GGUF_NAMES, r"^mm\.model\.fc\.": f"{_PROJECTION}."},
    gguf_config=_gguf_config,
)
