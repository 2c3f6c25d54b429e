"""What a model that sees does with a picture, whatever its family.

A tower is a plan with inputs, no logits, and one span in which all rows see each other. Its results reach the
decoder as stand-ins, rows that take the place of some tokens' embeddings:

- `Decoder` records `f.stand_in(x)` after the embedding, and `f.stand_in(x, k)` adds a stand-in's part `k`
  after a layer, as in Qwen3-VL.
- `f.embed(table, scale, stand_in_token)` keeps the picture from a second table, as in Gemma 4.
- `Rope.axes` names the axis of each frequency. A `Segment` then has `positions` for each row, or one `shift`
  for what follows a picture. Only ropes read those; masks and pages follow the slots.
- `Mask(window, spans=True)` lets the tokens of a segment's `spans` see each other.

A step has at most 16,384 rows. A matrix's columns are a multiple of 32 and a head's size one of 16, so
loading pads other sizes with zeros. A tower is computed in q8, under `weights=q4` too, but the matrix that
reads the pixels is never quantized.

Resizing is Pillow's, as in transformers' `backend="pil"`; its torchvision backend and llama.cpp give slightly
different pixels. A picture so thin that transformers would refuse it is read.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load import Checkpoint, Tokenizer
from forerun.load.gguf_file import Metadata
from forerun.load.pixels import Pixels
from forerun.load.safetensors import Renames
from forerun.models.reader import CheckpointReader
from forerun.plan.batch import Segment
from forerun.plan.blocks import Floats
from forerun.plan.ops import Plan

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PATCHES = 1 << 14  # in a tile, which is one batch


@dataclass(frozen=True)
class PictureLayout:
    """What a picture of some size becomes. A tile is a part of it that the tower reads by itself."""

    parts: tuple[str | int, ...]  # in place of the placeholder: text, and runs of so many rows
    patches: tuple[int, ...]  # of each tile
    grid: tuple[int, int] | None = None  # its rows' rows and columns, if they have positions on three axes

    @property
    def rows(self) -> int:
        return sum(part for part in self.parts if isinstance(part, int))

    def offsets(self) -> NDArray[np.int32]:
        """[rows, 3]: how far each row of a grid lies from the first, in time, down and across."""
        assert self.grid
        return np.indices((1, *self.grid), np.int32).reshape(3, -1).T


@dataclass(frozen=True)
class PictureRuns:
    """Where a picture lies in a prompt. Its tiles' rows, end to end, fill the runs in order."""

    runs: tuple[tuple[int, int], ...]  # [start, stop)
    layout: PictureLayout


@dataclass(frozen=True, kw_only=True)
class Vision:
    """A model's tower, projector and processor, with no memory yet."""

    tokenizer: Tokenizer
    placeholder: str  # the control token that the chat template writes for a picture
    token: int  # stands in the prompt for each row
    bidirectional: bool = False  # whether the rows of a run see each other
    tower: Plan  # from a tile's patches to the projector's inputs
    projector: Plan  # its outputs are HIDDEN, which stands in for embeddings, and then any deep stack
    merge: int  # how many neighbouring patches make a row
    most_patches: int  # in a tile
    layout: Callable[[int, int], PictureLayout]  # from a width and a height
    tiles: Callable[["Image"], Iterable[Segment]]  # each is one batch for the tower
    identity: str = ""  # changes with whatever would change a picture's rows

    def merged(self, named: Mapping[str, Floats], patches: int) -> Segment:
        """The projector's batch, from the tower's outputs for a tile of so many patches."""
        rows = patches // self.merge
        inputs = {name: named[name][:patches].reshape(rows, -1) for name in self.tower.outputs}
        return Segment([0] * rows, 0, [], [], 0, inputs=inputs)

    def encode(
        self, quoted: str, sizes: Sequence[tuple[int, int]], limit: int | None = None
    ) -> tuple[list[int], list[PictureRuns]]:
        """A template's output, which has a placeholder for each of the pictures of these sizes."""
        first, *others = quoted.split(self.placeholder)
        if len(others) != len(sizes):
            raise ForerunError(
                f"the prompt has {len(others)} of {self.placeholder} for {len(sizes)} pictures; "
                "the chat template must write one for each"
            )
        layouts = [self.layout(*size) for size in sizes]
        parts: list[str | int] = [first]
        for layout, after in zip(layouts, others, strict=True):
            parts += [*layout.parts, after]

        tokens, runs = list[int](), list[tuple[int, int]]()
        for is_text, alike in groupby(parts, lambda part: isinstance(part, str)):
            if is_text:  # as one text, since a marker's newlines merge with those beside it
                tokens += self.tokenizer.encode_quoted("".join(map(str, alike)), limit)
                continue
            for count in map(int, alike):
                runs.append((len(tokens), len(tokens) + count))
                tokens += [self.token] * count
        left = iter(runs)
        own = (tuple(next(left) for part in x.parts if isinstance(part, int)) for x in layouts)
        return tokens, list(map(PictureRuns, own, layouts))


@dataclass(frozen=True)
class VisionSource:
    """The vision half of a checkpoint, as a family reads it."""

    reader: CheckpointReader  # the tower's tensors, with vision_config laid over the outer config
    processor: CheckpointReader  # no tensors, and the processor's settings as its config
    text: Checkpoint

    @property
    def width(self) -> int:
        """Of the decoder's rows."""
        return CheckpointReader(self.text).count("hidden_size")

    def token(self, spelling: str) -> int:
        token = self.text.tokenizer.token_id(spelling)
        if token is None:
            raise self.reader.refusal(f"its vocabulary lacks {spelling}, which it needs for pictures")
        return token

    def edge(self, key: str, default: int, within: str = "longest_edge") -> int:
        """One of the processor's sizes, which is a number or lies in an object."""
        stated = self.processor.config.get(key)
        size = stated.get(within, 0) if isinstance(stated, dict) else stated
        return self.processor.altered(**{f"{key}.{within}": size}).count(
            f"{key}.{within}", default, most=8192
        )

    def pixels(
        self, resample: int, mean: Sequence[float] = (0.5,) * 3, deviation: Sequence[float] = (0.5,) * 3
    ) -> Pixels:
        """The arguments are the family's defaults."""
        processor = self.processor
        processor.require(do_resize=True, do_center_crop=False)
        rescales, normalizes = (processor.config.get(x) is not False for x in ("do_rescale", "do_normalize"))
        return Pixels(
            processor.count("resample", resample, least=0, most=5),
            processor.number("rescale_factor", 1 / 255) if rescales else 1,
            self._by_channel("image_mean", mean, least=-1e6) if normalizes else (0,) * 3,
            self._by_channel("image_std", deviation, least=1e-6) if normalizes else (1,) * 3,
        )

    def _by_channel(self, key: str, default: Sequence[float], least: float) -> tuple[float, ...]:
        stated = self.processor.config.get(key)
        values = list(default) if stated is None else stated if isinstance(stated, list) else [stated] * 3
        if len(values) != 3 or not all(type(x) in (int, float) and least <= x <= 1e6 for x in values):
            raise self.processor.refusal(f"its processor's {key} must be three numbers, not {stated!r:.40}")
        return tuple(values)


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    """One kind of tower and projector. A module of this package defines it as VISION."""

    model_types: tuple[str, ...]  # in config.json itself, not in its text_config
    projector_types: tuple[str, ...]  # in an mmproj file
    record: Callable[[VisionSource], Vision]
    # To the names that `record` reads, from those of safetensors files less "model.", and from an mmproj's.
    renamed: Renames = field(default_factory=dict)
    gguf_renamed: Renames = field(default_factory=dict)
    # What an mmproj states of the config and of the processor, beyond the keys that all families have.
    gguf_config: Callable[[Metadata], tuple[dict[str, Any], dict[str, Any]]] = lambda metadata: ({}, {})
