"""From a name to a draft for one target, and the drafts that `auto` can find for it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.load.hub import HubError
from forerun.models import Head, open_checkpoint, record_head, record_side_head
from forerun.models.nearby import heads_beside, listed_heads
from forerun.models.registry import head_formats
from forerun.runtime.runner import Model
from forerun.speculate.draft_models import SmallModel, shrunk
from forerun.speculate.late import obtainable

WORDS = "auto, off, lookup, suffix, recycle, grammar, mtp, window"


class Draft(NamedTuple):
    name: str | os.PathLike[str]  # as the `draft` option takes it
    guesser: SmallModel | Head

    @property
    def label(self) -> str:
        """What its guesses are named."""
        if isinstance(self.guesser, Head):
            return self.guesser.kind
        return "self" if self.name == "self" else "model"


# A title for messages, and a call that makes the draft, or finds that it is not there.
Candidate = tuple[str, Callable[[], Draft | None]]


@dataclass(frozen=True)
class DraftFinder:
    checkpoint: Checkpoint
    target: Model
    weights: str

    def named(self, name: str | os.PathLike[str]) -> Draft:
        if name == "mtp":
            found = self._own_head() or next(
                (x for x in map(self.named, heads_beside(self.checkpoint)) if x.label == "mtp"), None
            )
            if found is None:
                raise ForerunError(
                    "draft=mtp needs a model with a multi-token-prediction head, and this one has none"
                )
            return found
        try:
            draft = self.checkpoint if name == "self" else open_checkpoint(name, self.checkpoint)
        except ForerunError as error:
            raise ForerunError(f"the draft is not {WORDS} or self, and as a model: {error}") from error
        return self._made(name, draft)

    def heads(self, apart: bool) -> Iterator[Candidate]:
        """The checkpoint's own, and with `apart` the others that are on this machine."""
        yield "the model's MTP head", self._own_head
        if apart:
            for name in (*map(str, heads_beside(self.checkpoint)), *listed_heads(self.checkpoint)):
                yield name, partial(self._cached, name)

    def small_models(self, names: list[str]) -> Iterator[Candidate]:
        """It waits for each one's download."""
        for draft in obtainable(names, self.checkpoint):
            yield draft.name, partial(self._made, draft.name, draft)

    def hub_may_have_head(self) -> bool:
        """One that the family lists, or a side file in the repository of a GGUF model."""
        checkpoint = self.checkpoint
        from_hub = checkpoint.format == "gguf" and not os.path.exists(os.path.expanduser(checkpoint.name))
        return from_hub or bool(listed_heads(checkpoint))

    def _own_head(self) -> Draft | None:
        head = record_head(self.checkpoint)
        return Draft("mtp", head) if head else None

    def _cached(self, name: str) -> Draft | None:
        try:
            return self._made(name, open_checkpoint(name, self.checkpoint, cached_only=True))
        except HubError:
            return None

    def _made(self, name: str | os.PathLike[str], draft: Checkpoint) -> Draft:
        if draft.config.get("model_type") in head_formats():
            return Draft(name, cast(Head, record_side_head(shrunk(draft, self.weights), self.checkpoint)))
        return Draft(name, SmallModel.of(draft, self.checkpoint, self.target, self.weights))
