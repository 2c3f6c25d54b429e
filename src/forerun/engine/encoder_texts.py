"""From the texts of a call to the tokens that an encoder reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from forerun.errors import ContextOverflowError, ForerunError
from forerun.load import Tokenizer
from forerun.load.pair_prompt import PairPrompt
from forerun.sampling.params import check_tokens

_AT_ONCE = 1 << 16  # characters that are tokenized together
_COUNTED = 1 << 15  # a text of up to so many characters is counted exactly before it is refused
_MOST_PER_TOKEN = 64  # characters; no more of a text is read than this for each token of the context
_CUT = 128  # tokens; cutting a text changes only those beside the cut, which are far fewer


class EncoderText(NamedTuple):
    tokens: list[int]
    second: int  # where the second token type starts, which may be the end
    pooled_from: int = 0  # the rows before it are a prompt's, and are left out of the pooling


class _Start(NamedTuple):
    """A text's tokens, or enough of them to fill the context."""

    tokens: list[int]
    read: int  # characters
    length: int

    @property
    def total(self) -> int:
        """The count of the whole text's tokens: an estimate, unless all was read."""
        return len(self.tokens) * max(self.length, 1) // max(self.read, 1)


class EncoderIntake:
    """Tokenizes, checks and truncates, on the caller's thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        context: int,
        remedy: str,
        pair_prompt: PairPrompt | None,
    ) -> None:
        self._tokenizer, self._vocabulary, self._context = tokenizer, vocabulary, context
        self._remedy, self._pair_prompt = remedy, pair_prompt
        self._single, self._pair = tokenizer.frame(1), tokenizer.frame(2)

    def within(self, context: int) -> "EncoderIntake":
        return EncoderIntake(self._tokenizer, self._vocabulary, context, self._remedy, self._pair_prompt)

    def texts(
        self,
        texts: Sequence[str | Sequence[int]],
        prompt: str,
        include_prompt: bool,
        truncate: bool,
        check: Callable[[], None],
    ) -> list[EncoderText]:
        """A list of ids is taken as it is. `check` is called now and then, and may raise to give up."""
        before, after = self._single.marks
        room = self._room(len(before) + len(after))
        marked = self._tokenizer.verbatim
        skipped = 0
        if prompt and not include_prompt:
            skipped = len(before) + len(self._encode([marked(prompt)])[0])
        words = (x for x in texts if isinstance(x, str))
        starts = self._starts(words, lambda text: marked(prompt + text), truncate, check)
        made = []
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                made.append(self._ids(text, f"text {number}", truncate))
                continue
            start = next(starts)
            if not truncate:
                self._refuse_if_over(f"text {number}", len(before) + len(after), start)
            tokens = before + start.tokens[:room] + after
            if not tokens:
                raise ForerunError(f"text {number} is empty, and this model needs at least one token")
            made.append(EncoderText(tokens, len(tokens), min(skipped, len(tokens) - 1)))
        return made

    def pairs(
        self, query: str, documents: Sequence[str], prompt: str, truncate: bool, check: Callable[[], None]
    ) -> list[EncoderText]:
        if self._pair_prompt:
            return self._prompted(self._pair_prompt, query, documents, truncate, check)
        (before, between, after), first_type = self._pair
        marked, marks = self._tokenizer.verbatim, len(before) + len(between) + len(after)
        [first] = self._starts([query], lambda text: marked(prompt + text), truncate, check)
        made = []
        for number, second in enumerate(self._starts(documents, marked, truncate, check)):
            if not truncate:
                self._refuse_if_over(f"the query with document {number}", marks, first, second)
            kept, more = _longest_first(len(first.tokens), len(second.tokens), self._room(marks))
            tokens = before + first.tokens[:kept] + between + second.tokens[:more] + after
            if not tokens:
                raise ForerunError(f"the query and document {number} are both empty")
            made.append(EncoderText(tokens, len(tokens) if first_type is None else first_type + kept))
        return made

    def _prompted(
        self,
        prompt: PairPrompt,
        query: str,
        documents: Sequence[str],
        truncate: bool,
        check: Callable[[], None],
    ) -> list[EncoderText]:
        """Only the prompt makes control tokens. A pair that is cut keeps all of the prompt's own text."""
        quote = self._tokenizer.quote
        before, between, after = map(self._tokenizer.verbatim, prompt)
        # A space goes with the word after it.
        spaces = [part[len(part.rstrip(" ")) :] for part in (before, between)]
        opening, joint, closing = self._encode([before.rstrip(" "), between.rstrip(" "), after])
        marks = len(opening) + len(joint) + len(closing)
        [first] = self._starts([query], lambda text: spaces[0] + quote(text), truncate, check)
        lead = before + quote(query[: first.read]) + between
        [whole_lead] = self._encode([lead.rstrip(" ")])
        seconds = self._starts(documents, lambda text: spaces[1] + quote(text), truncate, check)
        made = []
        for number, (document, second) in enumerate(zip(documents, seconds, strict=True)):
            # Tokens may span the joints, so a pair that may fit is tokenized as one text.
            tokens, read = [], first.read + second.read == len(query) + len(document)
            if read and marks + first.total + second.total <= self._context + _CUT:
                [tokens] = self._encode([lead + quote(document) + after])
            if not 0 < len(tokens) <= self._context:
                if not truncate:
                    extra = len(tokens) - first.total - second.total if tokens else marks
                    self._refuse_if_over(f"the query with document {number}", extra, first, second)
                kept, _ = _longest_first(len(first.tokens), len(second.tokens), self._room(marks))
                start = whole_lead if kept == len(first.tokens) else opening + first.tokens[:kept] + joint
                tokens = (start + second.tokens)[: self._context - len(closing)] + closing
            made.append(EncoderText(tokens, len(tokens)))
        return made

    def _ids(self, text: Sequence[int], what: str, truncate: bool) -> EncoderText:
        if isinstance(text, bytes) or not (isinstance(text, Sequence) or getattr(text, "ndim", 0) == 1):
            raise ForerunError(f"{what} must be a string or a list of token ids, not {type(text).__name__}")
        if not len(text):
            raise ForerunError(f"{what} is an empty list; give at least one token")
        if len(text) > self._context and not truncate:
            raise self._overflow(f"{what} has {len(text)} tokens", len(text), False)
        tokens = check_tokens(what, text[: self._context], self._vocabulary)
        closing = self._single.marks[1]
        if len(text) > self._context > len(closing) > 0 and list(text[-len(closing) :]) == closing:
            tokens[-len(closing) :] = closing
        return EncoderText(tokens, len(tokens))

    def _starts(
        self, texts: Iterable[str], marked: Callable[[str], str], truncate: bool, check: Callable[[], None]
    ) -> Iterator[_Start]:
        """The work is in proportion to the context, and not to a text's length."""
        first = max(6 * (self._context + _CUT), 0 if truncate else _COUNTED)
        most = max(_MOST_PER_TOKEN * self._context, _COUNTED)
        for group in _groups(texts, first):
            check()
            for text, tokens in zip(group, self._encode([marked(x[:first]) for x in group]), strict=True):
                end = first
                while end < min(len(text), most) and len(tokens) <= self._context + _CUT:
                    end = min(4 * end, most)
                    [tokens] = self._encode([marked(text[:end])])
                yield _Start(tokens, min(end, len(text)), len(text))

    def _encode(self, quoted: list[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode_many(quoted)
        if self._tokenizer.size > self._vocabulary:  # some tokenizers list more than the model has learned
            for tokens in encoded:
                check_tokens("a text", tokens, self._vocabulary)
        return encoded

    def _room(self, marks: int) -> int:
        if marks >= self._context:
            raise ForerunError(
                f"a context of {self._context} tokens has no room beside the {marks} that the model adds"
            )
        return self._context - marks

    def _refuse_if_over(self, what: str, marks: int, *parts: _Start) -> None:
        count, partly = marks + sum(x.total for x in parts), [x for x in parts if x.read < x.length]
        if marks + sum(len(x.tokens) for x in parts) > self._context:
            guessed = " (estimated from its start)" if partly else ""
            raise self._overflow(f"{what} has {count} tokens{guessed}", count, bool(partly))
        if partly:
            cause = f"{what} has {partly[0].length} characters, of which at most {partly[0].read} are read"
            raise self._overflow(cause, max(count, self._context + 1), True)

    def _overflow(self, cause: str, tokens: int, estimated: bool) -> ContextOverflowError:
        error = ContextOverflowError(f"{cause}, and the context holds {self._context} tokens; {self._remedy}")
        error.tokens, error.context, error.estimated = tokens, self._context, estimated
        return error


def _groups(texts: Iterable[str], each: int) -> Iterator[list[str]]:
    """Runs of about `_AT_ONCE` characters, counting at most `each` of a text."""
    group: list[str] = []
    size = 0
    for text in texts:
        group.append(text)
        size += min(len(text), each) + 1
        if size >= _AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps. As in transformers, the longer gives way first."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
