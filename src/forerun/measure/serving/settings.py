"""What `bench --url` measures, and on which arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError
from forerun.measure.settings import given, listed
from forerun.options import Spec, check_fields, option

SECTIONS = ("one", "many", "turn", "pause")
LIBRARY = "library"
_VARIANTS = ("off", "logprobs")
_ALSO_READ = ("rounds", "decode_tokens")  # of the benchmark's other flags


@dataclass(frozen=True)
class Target:
    """An arm: a URL or the library, and how it is asked."""

    name: str
    place: str
    drafts: bool = True
    logprobs: bool = False

    @classmethod
    def parse(cls, name: str) -> "Target":
        place, *variants = name.split("+")
        for variant in variants:
            Spec(str, "", choices=_VARIANTS).check("what follows + in --url", variant)
        return cls(name, place, "off" not in variants, "logprobs" in variants)


@dataclass(frozen=True, kw_only=True)
class Serving:
    url: Sequence[str] | None = option(
        None,
        list[str],
        f"Measure an OpenAI-compatible server on this machine; the word {LIBRARY} stands for MODEL loaded "
        "here. After either, +off turns speculation off and +logprobs asks for five log-probabilities.",
    )
    serving: Sequence[str] | None = option(
        None, list[str], f"With --url, run only these sections, separated by commas: {', '.join(SECTIONS)}."
    )
    clients: int = option(8, int, "With --url, how many clients ask at once.", low=2, high=256)
    long_prompt: int = option(1024, int, "With --url, tokens in the prompt that interrupts a stream.", low=16)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.serving:
            section = Spec(str, "", choices=SECTIONS)
            names = listed(self.serving)
            object.__setattr__(self, "serving", tuple(section.check("serving", name) for name in names))

    @property
    def targets(self) -> list[Target]:
        return [Target.parse(name) for name in dict.fromkeys(self.url or ())]

    def wants(self, section: str) -> bool:
        return section in (self.serving or SECTIONS)

    def check_against(self, *groups: Any) -> None:
        """Refuses a flag that would have no effect. `groups` are the benchmark's other flags."""
        for group in groups if self.url else [self]:
            for name in given(group):
                if name not in _ALSO_READ:
                    fault = "has no effect with --url" if self.url else "needs a server; add --url URL"
                    raise ForerunError(f"--{name.replace('_', '-')} {fault}")
