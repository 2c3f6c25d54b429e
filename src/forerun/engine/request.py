"""A request, checked and made ready on the caller's thread."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from forerun.engine.pictures import PicturePrompt
from forerun.load import Checkpoint
from forerun.load.tokenizer import Tokenizer
from forerun.options import check_fields, option
from forerun.sampling.bans import BannedStrings
from forerun.sampling.constraint import Constraint, Rules
from forerun.sampling.grammar import Grammars
from forerun.sampling.lexicon import Lexicon
from forerun.sampling.matcher import Session
from forerun.sampling.params import SamplingParams, complete
from forerun.sampling.sampler import Sampler
from forerun.sampling.thinking import Tags, Thinking
from forerun.speculate.tree import without_runs

_CHARACTERS_PER_TOKEN = 6  # more than prose or code has


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a server may ask for, beyond `SamplingParams`."""

    stream: bool = False
    keep_logprobs: bool = True  # for the output; without this, only a stream's pieces have them
    choices: int = option(1, int, "Answers, each with noise of its own.", low=1)
    prompt_logprobs: int | None = option(None, int, "Score the prompt, with this many top tokens.", low=0)
    use_cache: bool = True
    cold: bool = False  # without `use_cache`: its drafting owes nothing to any other request
    draft: bool = True
    keep_special: Collection[str] = ()  # control tokens whose spelling stays in the text
    thinking: Thinking | None = None

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A prompt with its settings worked out, which its choices share."""

    prompt: list[int]
    params: SamplingParams  # completed
    extras: Extras
    limit: int  # the most tokens in the prompt and the answer together
    prediction: list[int]
    end_tokens: set[int]
    shown: set[int]  # control tokens that are text all the same
    rules: Rules | None
    bans: BannedStrings | None
    tokenizer: Tokenizer
    vocabulary: int
    prefilter: bool

    @property
    def picture_runs(self) -> list[tuple[int, int]]:
        return self.prompt.runs if isinstance(self.prompt, PicturePrompt) else []

    def sampler(self, choice: int) -> Sampler:
        """A picture's rows are no text, so they push no word out of a penalty's window."""
        constraint = Constraint(self.rules) if self.rules else None
        text, spell = without_runs(self.prompt, self.picture_runs), self.tokenizer.token_bytes
        return Sampler(
            self.params, text, self.vocabulary, self.prefilter, choice, constraint, self.bans, spell
        )


class Intake:
    """Makes one model's requests. It shares nothing with the engine, so any thread may call it."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int, prefilter: bool) -> None:
        self.prefilter = prefilter
        self._tokenizer, self._end_tokens = checkpoint.tokenizer, checkpoint.end_tokens
        self._defaults = checkpoint.sampling_defaults
        self._banned = {token: -math.inf for token in checkpoint.suppressed if 0 <= token < vocabulary}
        self._lexicon = Lexicon(checkpoint, vocabulary)
        self._grammars = Grammars(self._lexicon)
        self._tags = lru_cache(16)(partial(Tags, lexicon=self._lexicon))
        self._banned_strings = lru_cache(8)(BannedStrings)

    def request(
        self, prompt: list[int], params: SamplingParams | None, extras: Extras, context: int
    ) -> GenerationRequest:
        tokenizer, vocabulary = self._tokenizer, self._lexicon.size
        params = complete(SamplingParams() if params is None else params, self._defaults, vocabulary)
        if self._banned:
            biases = {**self._banned, **(params.logit_bias or {})}
            params = complete(replace(params, logit_bias=biases), {}, vocabulary)
        # The engine searches it in every step, and no answer could use more. The text is the same.
        predicted = (params.prediction or "")[: _CHARACTERS_PER_TOKEN * context]
        prediction = tokenizer.encode_quoted(tokenizer.quote(predicted)) if predicted else []
        ends = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._end_tokens)}
        # A control token adds no text, so a stop string that spells one could never match.
        ends.update(tokenizer.controls[stop] for stop in params.stop or () if stop in tokenizer.controls)
        room = context if params.max_tokens is None else len(prompt) + params.max_tokens
        return GenerationRequest(
            prompt=prompt,
            params=params,
            extras=extras,
            limit=min(room, context),
            prediction=[token for token in prediction if token < vocabulary],
            end_tokens=ends,
            shown=self._shown(extras),
            rules=self._rules(params, extras.thinking, ends),
            bans=self._bans(params, extras, ends),
            tokenizer=tokenizer,
            vocabulary=vocabulary,
            prefilter=self.prefilter,
        )

    def close(self) -> None:
        self._grammars.close()

    def _shown(self, extras: Extras) -> set[int]:
        controls, thinking = self._tokenizer.controls, extras.thinking
        shown = {controls[text] for text in extras.keep_special if text in controls}
        if thinking:
            shown.update(i for text, i in controls.items() if text in thinking.open or text in thinking.close)
        return shown

    def _bans(self, params: SamplingParams, extras: Extras, ends: set[int]) -> BannedStrings | None:
        if not params.banned_strings:
            return None
        lexicon, thinking = self._lexicon, extras.thinking
        shown = {token for token in self._shown(extras) if token < lexicon.size}
        silent = {x for x in self._tokenizer.controls.values() if x < lexicon.size} - shown
        silent.update(token for token in ends if token < lexicon.size)
        tags = [tag.strip().encode() for tag in (thinking.open, thinking.close)] if thinking else []
        markers = shown | {lexicon.ids[tag] for tag in tags if tag in lexicon.ids}
        texts = tuple(params.banned_strings)
        return self._banned_strings(lexicon.index, texts, frozenset(silent), frozenset(markers))

    def _rules(self, params: SamplingParams, thinking: Thinking | None, ends: set[int]) -> Rules | None:
        grammar = self._grammars.compile(params)
        if grammar is None and thinking is None:
            return None
        tags = self._tags(thinking) if thinking else None
        session = Session(self._grammars, grammar) if grammar else None
        return Rules(session, tags, ends & self._lexicon.special, self._lexicon.size)
