"""A request that generates: where its text ends, and what its caller hears."""

from collections.abc import Callable, Iterator
from functools import cached_property
from time import perf_counter

from forerun.engine.lines import LineLimits
from forerun.engine.request import GenerationRequest
from forerun.engine.results import Echo, Output, Piece
from forerun.engine.sequence import Event, Sequence
from forerun.engine.text import TextStream
from forerun.plan.batch import Logits
from forerun.sampling.sampler import TokenLogprob
from forerun.speculate.tree import DraftContext, DraftTree
from forerun.speculate.verify import Draw, walk

_MESSAGES = 3  # the last boundaries of a prompt at which a recurrent state is kept
_LEAST_MESSAGE = 8  # tokens; control tokens that are closer make one boundary, after the first of them


class Generation(Sequence):
    def __init__(self, request: GenerationRequest, deliver: Callable[[Event], None], choice: int = 0) -> None:
        super().__init__(request.prompt, deliver)
        params, extras = request.params, request.extras
        self.may_draft, self.use_cache = extras.draft, extras.use_cache
        self.sampler = request.sampler(choice)
        self.limit = request.limit
        self.started = perf_counter()
        self._request = request
        self._guessed_by: list[str | None] = []
        self._tokenizer = request.tokenizer
        self._stops = params.stop or ()
        self._text = TextStream(self._stops)
        self._lines = LineLimits(params.n_indent, params.t_max_predict_ms)
        self._texts: list[str] = []
        wants_logprobs = params.logprobs is not None or params.post_sampling_probs
        self._logprobs: list[TokenLogprob] | None = [] if wants_logprobs else None
        self._first_token: float | None = None
        if len(self.tokens) >= self.limit:
            self._finish("length", [], "")
        elif self.sampler.constraint and self.sampler.constraint.complete:
            self._finish("stop", [], "")

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    @cached_property
    def boundaries(self) -> list[int]:
        """Where its last messages end, since templates rewrite earlier turns, and where a repeat resumes."""
        last = self.stats.prompt_tokens - 1
        controls = set(self._tokenizer.controls.values())
        seen = [self.pictured.pictures[-1].stop] if self.pictured else []  # for another question about it
        ends = [0]
        for length, token in enumerate(self.keys[: max(last - 1, 0)], 1):
            if length in seen or (token in controls and length >= ends[-1] + _LEAST_MESSAGE):
                ends.append(length)
        return sorted({*seen, *ends[1:][-_MESSAGES:], last}) if last >= _LEAST_MESSAGE else seen

    def confine(self, context: int) -> None:
        super().confine(context)
        self.limit = min(self.limit, context)

    def open(self) -> bool:
        return self.sampler.constraint is None or self.sampler.constraint.open()

    def close(self) -> None:
        if self.sampler.constraint:
            self.sampler.constraint.close()

    def verify(self, tree: DraftTree, logits: Logits, first_row: int, count: int) -> Iterator[Draw]:
        stats = self.stats
        stats.steps += 1
        stats.drafted += len(tree)
        stats.prediction_rejected += len(tree.predicted)  # until they are accepted
        for name in tree.proposers:
            stats.drafted_by[name] = stats.drafted_by.get(name, 0) + 1
        return walk(self.sampler, tree, logits, first_row)

    def commit(self, draw: Draw, logits: Logits) -> None:
        token, request = draw.token, self._request
        if self._logprobs is not None:
            if not request.extras.keep_logprobs:
                self._logprobs.clear()
            self._logprobs.append(self.sampler.logprob(logits, draw.row, token))
        if self._first_token is None:
            self._first_token = perf_counter()
            self.context = DraftContext(
                self.tokens,
                self.table,
                self.sampler,
                len(self.tokens),
                self.limit,
                request.prediction,
                request.extras.use_cache,
                request.picture_runs,
                request.extras.cold,
            )
        self.tokens.append(token)
        self.sampler.observe(token)
        self._guessed_by.append(draw.proposer)
        if draw.node is not None:
            self._count_accepted(draw)

        ended = token in request.end_tokens
        silent = ended or (self._tokenizer.is_control(token) and token not in request.shown)
        text = ""
        if not silent:
            data = self._lines.take(self._tokenizer.token_bytes(token), perf_counter() - self._first_token)
            text = self._text.push(data)
        if ended:
            spelling = self._tokenizer.token_bytes(token).decode(errors="replace")
            self._finish("stop", [token], text, spelling if spelling in self._stops else token)
        elif self._text.stopped:
            self._finish("stop", [token], text, self._text.stop)
        elif self.sampler.constraint and self.sampler.constraint.complete:
            self._finish("stop", [token], text)
        elif len(self.tokens) >= self.limit or self._lines.reached:
            self._finish("length", [token], text)
        else:
            self._texts.append(text)
            if request.extras.stream:
                self.deliver(self._piece([token], text, None))

    def _count_accepted(self, draw: Draw) -> None:
        stats = self.stats
        stats.accepted += 1
        stats.prediction_accepted += draw.predicted
        stats.prediction_rejected -= draw.predicted
        if draw.proposer:
            stats.accepted_by[draw.proposer] = stats.accepted_by.get(draw.proposer, 0) + 1

    def _finish(self, reason: str, tokens: list[int], text: str, cause: str | int | None = None) -> None:
        text += self._text.flush()
        if self._first_token is not None:
            self.stats.prefill_seconds = self._first_token - self.started
            self.stats.decode_seconds = perf_counter() - self._first_token
        output = Output(
            text="".join(self._texts) + text,
            token_ids=self.tokens[self.stats.prompt_tokens :],
            finish_reason=reason,
            stopped_by=cause,
            seed=self.sampler.params.seed or 0,
            logprobs=self._logprobs if self._request.extras.keep_logprobs else None,
            guessed_by=self._guessed_by,
            stats=self.stats,
        )
        self.result = self._piece(tokens, text, output) if self._request.extras.stream else output

    def _piece(self, tokens: list[int], text: str, output: Output | None) -> Piece:
        logprobs = None if self._logprobs is None else self._logprobs[-1:]
        return Piece(
            text=text, token_ids=tokens, logprobs=logprobs, guessed_by=self._guessed_by[-1:], output=output
        )


class Warming(Generation):
    """Runs its prompt even if the answer has no room, so that the cache holds it."""

    def __init__(self, request: GenerationRequest, deliver: Callable[[Event], None]) -> None:
        super().__init__(request, deliver)
        self._ending, self.result = self.result, None

    def verify(self, tree: DraftTree, logits: Logits, first_row: int, count: int) -> Iterator[Draw]:
        self.result = self._ending
        return super().verify(tree, logits, first_row, count) if self.result is None else iter(())


class Echoing(Warming):
    """Scores its prompt on the way, a chunk of rows at a time, and reports that before the first token."""

    def __init__(self, request: GenerationRequest, deliver: Callable[[Event], None]) -> None:
        super().__init__(request, deliver)
        self._listed = min(request.extras.prompt_logprobs or 0, request.vocabulary)
        self._scores: list[TokenLogprob] | None = []  # until they are delivered

    @property
    def first_wanted(self) -> int:
        return super().first_wanted if self._scores is None else len(self._scores)

    def verify(self, tree: DraftTree, logits: Logits, first_row: int, count: int) -> Iterator[Draw]:
        if self._scores is not None:
            targets = self.tokens[len(self._scores) + 1 : len(self._scores) + 1 + count]
            for row, token in enumerate(targets, first_row):
                self._scores.append(self.sampler.raw_logprob(logits, row, token, self._listed))
            if len(targets) == count:
                return
            self.deliver(Echo(self._scores))
            self._scores = None
        yield from super().verify(tree, logits, first_row + count - 1, 1)
