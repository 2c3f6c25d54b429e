"""A request as the engine holds it: one that generates, or one that scores its prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from time import perf_counter

from forerun.cache.prefix import PageTable
from forerun.engine.results import Output, Piece, Stats
from forerun.engine.text import TextStream
from forerun.load import Checkpoint
from forerun.plan.batch import Logits
from forerun.sampling.sampler import Sampler, TokenLogprob, check_finite
from forerun.speculate.tree import DraftTree, Subject
from forerun.speculate.verify import Draw, walk

Event = Piece | Output | list[float] | Exception


class Sequence(ABC):
    def __init__(self, prompt: list[int], deliver: Callable[[Event], None]) -> None:
        self.tokens = list(prompt)
        self.table = PageTable(prompt=len(prompt))
        self.stats = Stats(prompt_tokens=len(prompt))
        self.deliver = deliver
        self.result: Event | None = None  # delivered once the pages are back
        self.subject: Subject | None = None  # once its next tokens may be guessed
        self.cancelled = False  # any thread may set it

    @property
    def pending(self) -> int:
        """Tokens that the model has not run yet."""
        return len(self.tokens) - self.table.length

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. All before it may come from the cache."""

    @abstractmethod
    def verify(self, tree: DraftTree, logits: Logits, first_row: int, count: int) -> Iterator[Draw]:
        """The tokens that follow from `count` rows of logits and the tree's rows after them."""

    @abstractmethod
    def commit(self, draw: Draw, logits: Logits) -> None:
        """Makes one token real. Sets `result` if it is the last."""


class Generation(Sequence):
    def __init__(
        self,
        prompt: list[int],
        deliver: Callable[[Event], None],
        sampler: Sampler,
        checkpoint: Checkpoint,
        context: int,
        stream: bool,
        prediction: list[int],
    ) -> None:
        super().__init__(prompt, deliver)
        params = sampler.params
        self.sampler = sampler
        self.limit = context if params.max_tokens is None else min(context, len(prompt) + params.max_tokens)
        self._stream = stream
        self._prediction = prediction
        self._guessed_by: list[str | None] = []
        self._tokenizer = checkpoint.tokenizer
        self._end_tokens = {
            *(params.stop_token_ids or ()),
            *(() if params.ignore_eos else checkpoint.end_tokens),
        }
        # A control token adds no text, so a stop string that spells one could never match.
        controls = self._tokenizer.controls
        self._end_tokens.update(controls[stop] for stop in params.stop or () if stop in controls)
        self._text = TextStream(params.stop or ())
        self._texts: list[str] = []
        wants_logprobs = params.logprobs is not None or params.post_sampling_probs
        self._logprobs: list[TokenLogprob] | None = [] if wants_logprobs else None
        self._started = perf_counter()
        self._first_token: float | None = None
        if len(prompt) >= self.limit:
            self._finish("length", [], "")

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    def verify(self, tree: DraftTree, logits: Logits, first_row: int, count: int) -> Iterator[Draw]:
        self.stats.steps += 1
        self.stats.drafted += len(tree)
        return walk(self.sampler, tree, logits, first_row)

    def commit(self, draw: Draw, logits: Logits) -> None:
        token = draw.token
        if self._logprobs is not None:
            self._logprobs.append(self.sampler.logprob(logits, draw.row, token))
        if self._first_token is None:
            self._first_token = perf_counter()
            self.subject = Subject(
                self.tokens, self.table, self.sampler, len(self.tokens), self.limit, self._prediction
            )
        self.tokens.append(token)
        self.sampler.observe(token)
        self._guessed_by.append(draw.source)
        self.stats.accepted += draw.node is not None

        ended = token in self._end_tokens
        silent = ended or self._tokenizer.is_control(token)
        text = "" if silent else self._text.push(self._tokenizer.token_bytes(token))
        if ended or self._text.stopped:
            self._finish("stop", [token], text)
        elif len(self.tokens) >= self.limit:
            self._finish("length", [token], text)
        else:
            self._texts.append(text)
            if self._stream:
                self.deliver(self._piece([token], text, None))

    def _finish(self, reason: str, tokens: list[int], text: str) -> None:
        text += self._text.flush()
        if self._first_token is not None:
            self.stats.prefill_seconds = self._first_token - self._started
            self.stats.decode_seconds = perf_counter() - self._first_token
        output = Output(
            text="".join(self._texts) + text,
            token_ids=self.tokens[self.stats.prompt_tokens :],
            finish_reason=reason,
            seed=self.sampler.params.seed or 0,
            logprobs=self._logprobs,
            guessed_by=self._guessed_by,
            stats=self.stats,
        )
        self.result = self._piece(tokens, text, output) if self._stream else output

    def _piece(self, tokens: list[int], text: str, output: Output | None) -> Piece:
        logprobs = None if self._logprobs is None else self._logprobs[-1:]
        return Piece(
            text=text, token_ids=tokens, logprobs=logprobs, guessed_by=self._guessed_by[-1:], output=output
        )


class Scoring(Sequence):
    """Reads off each next token's log-probability as the text runs, a chunk of rows at a time."""

    def __init__(self, text: list[int], deliver: Callable[[Event], None]) -> None:
        super().__init__(text[:-1], deliver)
        self._targets = text[1:]
        self._scores: list[float] = []
        if not self._targets:
            self.result = self._scores

    @property
    def first_wanted(self) -> int:
        return len(self._scores)

    def verify(self, tree: DraftTree, logits: Logits, first_row: int, count: int) -> Iterator[Draw]:
        targets = self._targets[len(self._scores) : len(self._scores) + count]
        return (Draw(token, first_row + i, None) for i, token in enumerate(targets))

    def commit(self, draw: Draw, logits: Logits) -> None:
        check_finite(logits, draw.row)
        self._scores.append(logits.whole.item(draw.row, draw.token) - logits.log_sums.item(draw.row))
        if len(self._scores) == len(self._targets):
            self.result = self._scores
