"""What `bench` measures, and for how long."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from forerun.errors import ForerunError
from forerun.options import Spec, check_fields, option

SECTIONS = ("startup", "memory", "decode", "prefill", "rows", "python")
FIRST_TOKEN = "first-token"
ROUNDS = 5


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    only: Sequence[str] | None = option(
        None,
        list[str],
        f"Run only these sections, separated by commas: {', '.join(SECTIONS)}. Or, by itself, {FIRST_TOKEN}.",
    )
    rounds: int | None = option(
        None, int, f"Timed rounds, after a warm-up. Default: {ROUNDS}, or 1 with --prompts.", low=1, high=1000
    )
    decode_tokens: int = option(64, int, "Tokens to time in decode, after the first.", low=1)
    prefill_tokens: int = option(512, int, "Tokens in the prompt that prefill times.", low=1)
    peer: str | Sequence[str] | None = option(
        None,
        list[str],
        "Compare with llama.cpp: the word llama.cpp for the llama_cpp package installed here, the path of a "
        "Python that has it, or the URL of a llama-server on this machine. With --prompts, +lookup after "
        "the first two turns on the package's prompt lookup.",
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if self.only:
            section = Spec(str, "", choices=(*SECTIONS, FIRST_TOKEN))
            names = (name.strip() for names in self.only for name in names.split(","))
            object.__setattr__(self, "only", tuple(section.check("only", name) for name in names))
            if FIRST_TOKEN in self.only and (self.wants(*SECTIONS) or self.peer):
                raise ForerunError(f"{FIRST_TOKEN} runs by itself; leave out other sections and peers")

    @property
    def peers(self) -> list[str]:
        return [self.peer] if isinstance(self.peer, str) else list(dict.fromkeys(self.peer or ()))

    def wants(self, *sections: str) -> bool:
        return any(section in (self.only or SECTIONS) for section in sections)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The benchmark of drafting."""

    prompts: str | None = option(
        None, str, "Measure drafting on the prompts of a JSON Lines file, or on forerun's own: builtin."
    )
    task: Sequence[str] | None = option(None, list[str], "Take only these tasks, separated by commas.")
    per_task: int | None = option(None, int, "Take only the first N prompts of each task.", low=1)
    max_tokens: int = option(128, int, "Most tokens in an answer.", low=2)
    temperature: float | None = option(
        None, float, "Default: 0, or both 0.7 and 1 with --compare-verify.", low=0, high=1000
    )
    seed: int = option(0, int, "The first round's seed; each round adds one.", low=0, high=2**31)
    concurrency: int | None = option(
        None, int, "Prompts at once. Default: 1, or up to 8 with --compare-verify.", low=1, high=64
    )
    drafters: Sequence[str] | None = option(
        None, list[str], "An arm to compare with off, such as auto or lookup+recycle. Default: --draft."
    )
    compare_verify: bool = option(
        False, bool, "Compare coupled, specinfer and naive, with one drafter and one shape of tree."
    )

    def __post_init__(self) -> None:
        check_fields(self)

    def check_against(self, settings: BenchSettings) -> None:
        """Refuses a flag that would have no effect."""
        given = [item.name for item in fields(self) if getattr(self, item.name) != item.default]
        if settings.wants(FIRST_TOKEN):
            usable = ("prompts", "task", "per_task", "drafters") if self.prompts else ("drafters",)
            given, remedy = [x for x in given if x not in usable], f"has no effect on {FIRST_TOKEN} here"
        elif self.prompts is None:
            remedy = "needs prompts; add --prompts FILE or --prompts builtin"
        elif settings.only:
            raise ForerunError(f"with --prompts, --only takes {FIRST_TOKEN} alone; leave one of them out")
        elif settings.peer and (self.compare_verify or (self.concurrency or 1) > 1):
            raise ForerunError("a peer runs one prompt at a time; leave out --concurrency, --compare-verify")
        else:
            return
        if given:
            raise ForerunError(f"--{given[0].replace('_', '-')} {remedy}")
