"""The settings of the benchmarks that time whole answers, to prompts, pictures or texts to embed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from forerun.errors import ForerunError
from forerun.measure.flags.base import (
    BUILTIN,
    DECODE_TOKENS,
    DRAFTERS,
    MAX_TOKENS,
    MESH,
    MODEL_OPTIONS,
    PEER,
    PREFILL_TOKENS,
    UNDRAFTED,
    BenchSettings,
    given,
    only_option,
    refuse,
)
from forerun.measure.flags.parsers import listed
from forerun.options import Options, option

LIBRARY = "library"
_TASK = option(None, list[str], "Take only these tasks, separated by commas.")
_PER_TASK = option(None, int, "Take only the first N prompts of each task.", low=1)


@dataclass(frozen=True, kw_only=True)
class DraftingSettings(BenchSettings):
    """Decoding with each drafter and peer, on the same prompts."""

    prompts: str = option(BUILTIN, str, f"A JSON Lines file of prompts, or forerun's own: {BUILTIN}.")
    task: Sequence[str] | None = _TASK
    per_task: int | None = _PER_TASK
    max_tokens: int = MAX_TOKENS
    temperature: float | None = option(
        None, float, "Default: 0, or both 0.7 and 1 with --compare-verify.", low=0, high=1000
    )
    seed: int = option(0, int, "The first round's seed; each round adds one.", low=0, high=2**31)
    concurrency: int | None = option(
        None, int, "Prompts at once. Default: 1, or up to 8 with --compare-verify.", low=1, high=64
    )
    drafters: Sequence[str] | None = DRAFTERS
    compare_verify: bool = option(
        False, bool, "Compare coupled, specinfer and naive, with one drafter and one shape of tree."
    )
    peer: Sequence[str] | None = PEER

    def check(self, options: Options) -> None:
        if self.peer and (self.compare_verify or (self.concurrency or 1) > 1):
            raise ForerunError("a peer runs one prompt at a time; leave out --concurrency, --compare-verify")


@dataclass(frozen=True, kw_only=True)
class FirstTokenSettings(BenchSettings):
    """Whether drafting delays the first token."""

    prompts: str | None = option(
        None, str, f"A JSON Lines file of prompts, or {BUILTIN}. Default: a passage."
    )
    task: Sequence[str] | None = _TASK
    per_task: int | None = _PER_TASK
    prefill_tokens: int = PREFILL_TOKENS
    drafters: Sequence[str] | None = DRAFTERS

    def check(self, options: Options) -> None:
        if not self.prompts:
            refuse(given(self, among=["task", "per_task"]), "without --prompts")


@dataclass(frozen=True, kw_only=True)
class GrammarSettings(BenchSettings):
    """Decoding under a schema or tools, against the same tokens with no grammar."""

    OPTIONS = UNDRAFTED - MESH | {"chat_template", "chat_template_kwargs"}
    SECTIONS = ("schema", "tools", "call")

    only: Sequence[str] | None = only_option(SECTIONS)
    max_tokens: int = MAX_TOKENS
    temperature: float = option(0.0, float, "Sampling is from the whole distribution.", low=0, high=1000)


@dataclass(frozen=True, kw_only=True)
class RestartSettings(BenchSettings):
    """The first token of a new process, with and without its prompt in the disk cache."""

    prefill_tokens: int = option(8000, int, "Tokens in the prompt.", low=2)


@dataclass(frozen=True, kw_only=True)
class LibrarySettings(BenchSettings):
    """What the benchmarks share whose peers are given texts or pictures, and not tokens."""

    LIBRARY: ClassVar[str]  # the peer that is not llama.cpp

    peer: Sequence[str] | None = option(
        None,
        list[str],
        "Compare with a package that is installed here, by its name, or with the llama_cpp of the Python at "
        "this path.",
    )
    peer_file: Sequence[str] | None = option(None, list[str], "A GGUF file of the model, for llama.cpp.")

    def check(self, options: Options) -> None:
        super().check(options)
        if self.peer_file and {*(self.peer or ())} <= {self.LIBRARY}:
            raise ForerunError("--peer-file is for llama.cpp; add --peer llama.cpp")


@dataclass(frozen=True, kw_only=True)
class PictureSettings(LibrarySettings):
    """The time to the first token after a picture, beside transformers and llama.cpp."""

    LIBRARY = "transformers"
    OPTIONS = MODEL_OPTIONS - MESH

    image: str | None = option(None, str, "A picture's file. Default: a drawing of 1024 by 768 pixels.")


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(LibrarySettings):
    """Texts embedded a second, beside sentence-transformers and llama.cpp."""

    LIBRARY = "sentence-transformers"
    OPTIONS = ("weights", "threads", "device", "memory", "context")
    SECTIONS = ("batch", "passages", "single")

    only: Sequence[str] | None = only_option(SECTIONS)
    texts: str | None = option(None, str, "A file with a text on each line. Default: some that ship.")
    count: int = option(128, int, "Texts in the batch. The other sections take a quarter as many.", low=1)

    def check(self, options: Options) -> None:
        super().check(options)
        if self.texts is not None and "passages" in listed(self.only):
            raise ForerunError("the passages are the shipped ones; with --texts, ask for batch or single")


@dataclass(frozen=True, kw_only=True)
class ServingSettings(BenchSettings):
    """Servers, as their clients see them."""

    SECTIONS = ("one", "many", "turn", "pause")

    url: Sequence[str] | None = option(
        None,
        list[str],
        f"An OpenAI-compatible server on this machine; the word {LIBRARY} stands for MODEL loaded here. "
        "After either, +off turns speculation off and +logprobs asks for five log-probabilities.",
    )
    only: Sequence[str] | None = only_option(SECTIONS)
    decode_tokens: int = DECODE_TOKENS
    clients: int = option(8, int, "How many clients ask at once.", low=2, high=256)
    long_prompt: int = option(1024, int, "Tokens in the prompt that interrupts a stream.", low=16)

    def check(self, options: Options) -> None:
        super().check(options)
        if not self.url:
            raise ForerunError(f"give a server's --url, or --url {LIBRARY}")
