"""What `bench` measures, and for how long."""

from collections.abc import Sequence
from dataclasses import dataclass

from forerun.options import Spec, check_fields, option

SECTIONS = ("startup", "memory", "decode", "prefill", "rows", "python")


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    only: Sequence[str] | None = option(
        None, list[str], f"Run only these sections, separated by commas: {', '.join(SECTIONS)}."
    )
    rounds: int = option(5, int, "Timed rounds, after one to warm up.", low=1, high=1000)
    decode_tokens: int = option(64, int, "Tokens to time in decode, after the first.", low=1)
    prefill_tokens: int = option(512, int, "Tokens in the prompt that prefill times.", low=1)
    peer: str | None = option(
        None,
        str,
        "Compare with llama.cpp: the word llama.cpp for the llama_cpp package installed here, the path of a "
        "Python that has it, or the URL of a llama-server on this machine.",
    )

    def __post_init__(self) -> None:
        check_fields(self)
        section = Spec(str, "", choices=SECTIONS)
        names = (name.strip() for names in self.only or SECTIONS for name in names.split(","))
        object.__setattr__(self, "only", tuple(section.check("only", name) for name in names))

    def wants(self, *sections: str) -> bool:
        return any(section in (self.only or ()) for section in sections)
