"""Fill-in-the-middle: the code before and after a gap, as the prompt from which a model writes the gap.

The tokens that mark the gap are those that a GGUF file names, or else are found by their spellings. Code that
spells one stays text. Unlike llama-server, nothing is cut while the context has room.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from forerun.errors import ForerunError
from forerun.load import Tokenizer
from forerun.sampling.params import SamplingParams

# Each family's tokens for the prefix, the suffix and the middle.
SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral
)
GGUF_ROLES = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))  # today's, and the older
_SUFFIX_FIRST = "[SUFFIX]"  # Codestral reads the suffix, then the prefix, and goes on from that with no token
_REPOSITORY = ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>")
_SEPARATOR = ("<|file_sep|>",)
_ENDS = (
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|endoftext|>", "<EOT>", "▁<EOT>"),
    *("<|file_separator|>", "<file_sep>", "<filename>", "<|filename|>", "<repo_name>", "<|reponame|>"),
)
_SNIPPET = "\n\n--- snippet ---\n\n"  # stands before a file where the model has no separator
_LEAD = "☺"  # no SentencePiece vocabulary joins it to what follows
_MOST_CHARACTERS = 16  # a token; text beyond this many times the context is cut before it is tokenized


@dataclass(frozen=True)
class SourceFile:
    """Other code of the project, which the model may draw on."""

    name: str
    text: str


class Infill:
    """One model's way of being asked for a gap. Code always stays text, whatever tokens it spells."""

    def __init__(self, tokenizer: Tokenizer, name: str) -> None:
        if (markers := _markers(tokenizer)) is None:
            raise ForerunError(
                f"{name} has no fill-in-the-middle tokens, so it cannot use a suffix; "
                "use a code model, such as Qwen2.5-Coder or Granite"
            )
        self._tokenizer = tokenizer
        self._prefix, self._suffix, self._middle = markers
        self._repository = _first_of(tokenizer, "fim_rep", _REPOSITORY)
        self._separator = _first_of(tokenizer, "fim_sep", _SEPARATOR)
        self._bos = [token for token in tokenizer.encode("")[:1] if token == tokenizer.named_id("bos_token")]
        ends = {*markers, self._repository, self._separator, tokenizer.named_id("fim_pad_token")}
        self._ends = sorted(
            token for token in ends.union(map(tokenizer.token_id, _ENDS)) if token is not None
        )

    def encode(self, prefix: str, suffix: str, limit: int | None = None) -> list[int]:
        """The prompt for a gap in one file. A text far over `limit` tokens raises `ContextOverflowError`."""
        return self._around(self._text(prefix, limit), self._continuation(suffix, limit))

    def fitted(
        self, prefix: str, suffix: str, files: Sequence[SourceFile], context: int, answer: int | None
    ) -> tuple[list[int], bool]:
        """The prompt for a gap in a project, as llama-server lays it out, and whether any text was cut.

        It leaves room for `answer` tokens, or for a quarter of the context if that is less.
        """
        room = context - min(context // 4, context if answer is None else answer)
        most = _MOST_CHARACTERS * context
        before, after = self._text(prefix[-most:]), self._continuation(suffix[:most])
        opening = [] if self._repository is None else [self._repository, *self._text("myproject\n")]
        heading = [] if self._separator is None else self._heading("filename")
        room = max(room - len(opening) - len(heading) - len(self._around([], [])), 0)

        others = self._last_files(files, room - len(before) - len(after))
        if len(others) < len(files) or len(before) + len(after) > room:
            # A share that does not depend on the cursor, so that the next request finds them in the cache.
            others = self._last_files(files, min(context // 3, room))
        room -= sum(map(len, others))
        head = min(len(after), max(room // 4, room - len(before)))
        tail = min(len(before), room - head)
        whole = (tail, head, len(others)) == (len(before), len(after), len(files))
        gap = self._around(before[len(before) - tail :], after[:head])
        tokens = [*opening, *(token for file in others for token in file), *heading, *gap]
        return tokens, not whole or max(len(prefix), len(suffix)) > most

    def ending(self, params: SamplingParams) -> SamplingParams:
        """The answer also ends where the model pads it, or starts another gap or file."""
        if params.ignore_eos:
            return params
        return replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *self._ends])

    def _around(self, prefix: list[int], suffix: list[int]) -> list[int]:
        if self._suffix == self._tokenizer.token_id(_SUFFIX_FIRST):
            return [*self._bos, self._suffix, *suffix, self._prefix, *prefix]
        return [*self._bos, self._prefix, *prefix, self._suffix, *suffix, self._middle]

    def _last_files(self, files: Sequence[SourceFile], room: int) -> list[list[int]]:
        """As many whole files as fit. Editors list the most recent last."""
        taken = []
        for file in reversed(files):
            if len(file.name) + len(file.text) > _MOST_CHARACTERS * room:
                break
            tokens = self._heading(file.name) + self._text(file.text)
            if (room := room - len(tokens)) < 0:
                break
            taken.append(tokens)
        return taken[::-1]

    def _heading(self, name: str) -> list[int]:
        return (
            self._text(_SNIPPET) if self._separator is None else [self._separator, *self._text(f"{name}\n")]
        )

    def _text(self, text: str, limit: int | None = None) -> list[int]:
        # Qwen's and DeepSeek's tokens for a gap are tags, and not control tokens.
        return self._tokenizer.encode_quoted(self._tokenizer.quote(text, tags=True), limit)

    def _continuation(self, text: str, limit: int | None = None) -> list[int]:
        """Without the space that SentencePiece puts first, as Code Llama and Codestral were trained."""
        lead = self._text(_LEAD)
        if not self._tokenizer.token_bytes(lead[0]).startswith(b" "):
            return self._text(text, limit)
        return self._text(_LEAD + text, limit)[len(lead) :]


def _markers(tokenizer: Tokenizer) -> list[int] | None:
    """The tokens that a GGUF file names, or else those of a known family."""
    stated = [[tokenizer.named_id(f"{role}_token") for role in roles] for roles in GGUF_ROLES]
    for tokens in (*stated, *(map(tokenizer.token_id, family) for family in SPELLINGS)):
        if len(found := [token for token in tokens if token is not None]) == 3:
            return found
    return None


def _first_of(tokenizer: Tokenizer, role: str, spellings: Sequence[str]) -> int | None:
    tokens = (tokenizer.named_id(f"{role}_token"), *map(tokenizer.token_id, spellings))
    return next((token for token in tokens if token is not None), None)
