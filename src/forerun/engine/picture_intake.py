"""What pictures need on the caller's thread: the model's vision half, and a place for it in the budget."""

import threading
from collections.abc import Sequence
from itertools import groupby
from time import monotonic

from forerun.engine.driver import Driver
from forerun.engine.picture_queue import PictureQueue
from forerun.engine.pictures import PicturePrompt, PlacedPicture, Viewable
from forerun.errors import ForerunError, context_overflow
from forerun.load import Checkpoint
from forerun.models import Vision, record_vision
from forerun.models.sight import sees_at
from forerun.options import Options
from forerun.runtime.tower import VisionTower, tower_room

_HUB_REST = 60.0  # seconds after a refusal in which the hub is not asked again
_LEAST_RUN = 4  # of the token that stands for a picture's rows; text may spell fewer


class PictureIntake:
    """It reads nothing until the first picture comes. Any thread may call it."""

    def __init__(self, checkpoint: Checkpoint, options: Options, driver: Driver) -> None:
        self._checkpoint: Checkpoint | None = checkpoint  # until it is closed
        self._name, self._path = checkpoint.name, checkpoint.folder or checkpoint.path
        self._options, self._driver = options, driver
        self._mmproj = None if options.mmproj is None else str(options.mmproj)
        self.granted = 0  # bytes that the tower has outside the budget
        self._lock = threading.Lock()
        self._refusal, self._rest_until = "", 0.0
        self._vision: Vision | None = None
        self._queue: PictureQueue | None = None

    @property
    def sees(self) -> bool:
        return self._path is not None and sees_at(self._path, self._mmproj)

    @property
    def context(self) -> int:
        """Of the model with its tower."""
        return self._planned().room.context

    def vision(self) -> Vision:
        self._driver.check_open()
        with self._lock:
            if self._checkpoint and not self._vision:
                self._vision = self._recorded(self._checkpoint)
            vision = self._vision
        self._driver.check_open()
        assert vision
        return vision

    def prompt(self, quoted: str, pictures: Sequence[Viewable]) -> PicturePrompt:
        vision, context = self.vision(), self.context
        tokens, places = vision.encode(quoted, [(x.width, x.height) for x in pictures], context)
        if len(tokens) > context:  # before any picture is decoded for its digest
            raise context_overflow(len(tokens), context)
        placed = [PlacedPicture.of(*pair, vision.identity) for pair in zip(pictures, places, strict=True)]
        return PicturePrompt(tokens, placed, vision.identity)

    def check(self, prompt: PicturePrompt) -> None:
        vision = self.vision()
        if prompt.tower != vision.identity:
            raise ForerunError(f"this prompt's pictures were placed for another model than {self._name}")
        if any(prompt[start:stop] != [vision.token] * (stop - start) for start, stop in prompt.runs):
            raise ForerunError("the tokens that stand for this prompt's pictures have been changed")
        if prompt.pictures[-1].stop == len(prompt):
            raise ForerunError("a prompt cannot end with a picture; add some text after it")

    def check_text(self, tokens: list[int]) -> None:
        """A copy of a `PicturePrompt` is only ids, and the model would answer about nothing."""
        if (vision := self._vision) and vision.token in tokens:
            runs = (len(list(run)) for token, run in groupby(tokens) if token == vision.token)
            if max(runs) >= _LEAST_RUN:
                raise ForerunError(
                    "the prompt has the tokens that stand for a picture, but token ids cannot hold the "
                    "picture itself; send the messages as a chat"
                )

    def enlist(self) -> None:
        """From now on the tower has its share of the budget."""
        self._driver.core.scheduler.pictures = self._planned()

    def close(self) -> None:
        """After the driver. It does not wait for the lock, which a download may hold."""
        queue, self._checkpoint, self._vision, self._queue = self._queue, None, None, None
        if queue:
            queue.tower.close()

    def _recorded(self, checkpoint: Checkpoint) -> Vision:
        """An agent's screenshots ask a model of text alone again and again, and only the disk is quick."""
        resting = monotonic() < self._rest_until
        try:
            return record_vision(checkpoint, self._options.weights, self._mmproj, cached_only=resting)
        except ForerunError as error:
            if resting:
                raise ForerunError(self._refusal) from None
            self._refusal, self._rest_until = str(error), monotonic() + _HUB_REST
            raise

    def _planned(self) -> PictureQueue:
        vision, options = self.vision(), self._options
        if options.attention_speculation is not None:
            raise ForerunError("attention speculation cannot read pictures; leave out attention_speculation")
        with self._lock:
            if not (queue := self._queue):
                runner = self._driver.core.runner
                room = tower_room(vision, runner, self._name, options, self.granted)
                queue = PictureQueue(VisionTower(vision, runner, options), room, options.prefill_chunk)
                self._queue = queue
            return queue
