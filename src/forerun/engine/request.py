"""A request, checked and made ready on the caller's thread."""

from collections.abc import Collection
from dataclasses import dataclass

from forerun.load import Checkpoint
from forerun.options import check_fields, option
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler
from forerun.sampling.thinking import Thinking


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a server may ask for, beyond `SamplingParams`."""

    stream: bool = False
    choices: int = option(1, int, "Answers, each with noise of its own.", low=1)
    prompt_logprobs: int | None = option(None, int, "Score the prompt, with this many top tokens.", low=0)
    use_cache: bool = True
    draft: bool = True
    keep_special: Collection[str] = ()  # control tokens whose spelling stays in the text
    thinking: Thinking | None = None

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: list[int]
    params: SamplingParams  # completed
    extras: Extras
    prediction: list[int]
    checkpoint: Checkpoint
    vocabulary: int
    context: int
    prefilter: bool

    @property
    def limit(self) -> int:
        """The most tokens in the prompt and the answer together."""
        most = self.params.max_tokens
        return self.context if most is None else min(self.context, len(self.prompt) + most)

    def sampler(self, choice: int) -> Sampler:
        return Sampler(self.params, self.prompt, self.vocabulary, self.prefilter, choice)

    def end_tokens(self) -> set[int]:
        params, controls = self.params, self.checkpoint.tokenizer.controls
        ends = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self.checkpoint.end_tokens)}
        # A control token adds no text, so a stop string that spells one could never match.
        return ends | {controls[stop] for stop in params.stop or () if stop in controls}

    def shown_controls(self) -> set[int]:
        controls, thinking = self.checkpoint.tokenizer.controls, self.extras.thinking
        shown = {controls[text] for text in self.extras.keep_special if text in controls}
        if thinking:
            shown.update(id_ for text, id_ in controls.items() if text in thinking.open + thinking.close)
        return shown
