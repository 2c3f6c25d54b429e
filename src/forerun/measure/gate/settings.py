"""What a run of the gate is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from forerun.errors import ForerunError
from forerun.measure.settings import refuse
from forerun.options import Spec

# The options that a record of the gate fixes, and those that must change nothing in it.
RECORDED = (
    *("weights", "kv", "recurrent_state", "prefill_chunk", "verify", "attention_window"),
    *("draft_weights", "draft_rows", "draft_depth", "draft_branches", "draft_split"),
)
_FREE = ("threads", "device", "memory", "kv_layout", "compute_layout")


@dataclass(frozen=True, kw_only=True)
class Gate:
    """A run of the gate: against a record, to make one, or both."""

    baseline: Path | None = None
    save: Path | None = None
    bound: float = 0.0
    rounds: int = 1
    depth: int | None = None

    def __post_init__(self) -> None:
        Spec(float, "", low=0, high=100).check("bound", self.bound)

    def check_flags(self, names: Sequence[str]) -> None:
        """Refuses those of the given flags that would have no effect, or that the baseline decides."""
        asking = ("depth", "max_tokens", "drafters", "chat_template", "chat_template_kwargs")
        if "draft" in names:
            raise ForerunError(
                "the gate's drafters are chosen as it is saved, with --drafters; leave out --draft"
            )
        if self.baseline:
            refuse(
                [x for x in names if x in asking], "with --gate, whose record holds the questions and arms"
            )
        refuse(
            names, "with --gate" if self.baseline else "with --save", ("rounds", *asking, *RECORDED, *_FREE)
        )
