"""The list of benchmarks, and how a `forerun bench` line that names none chooses one by its flags."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import typer

from forerun.errors import ForerunError
from forerun.measure import settings
from forerun.measure.settings import ASKING, BenchSettings, given, listed, refuse, unused
from forerun.options import Options, option

# Each has its flags, and the module under `measure` whose `run` it is.
BENCHMARKS: dict[str, tuple[type[BenchSettings], str]] = {
    "speed": (settings.SpeedSettings, "speed"),
    "depth": (settings.DepthSettings, "depth"),
    "cores": (settings.CoresSettings, "cores"),
    "drafting": (settings.DraftingSettings, "drafting.bench"),
    "first-token": (settings.FirstTokenSettings, "drafting.first_token"),
    "grammar": (settings.GrammarSettings, "grammar"),
    "restart": (settings.RestartSettings, "restart"),
    "embed": (settings.EmbedSettings, "embed"),
    "picture": (settings.PictureSettings, "picture"),
    "serving": (settings.ServingSettings, "serving.bench"),
    "attention": (settings.AttentionSettings, "attention"),
    "switch": (settings.SwitchSettings, "switches"),
    "mesh": (settings.MeshSettings, "mesh.bench"),
    "gate": (settings.GateSettings, "gate.verdict"),
    "gpu": (settings.GpuSettings, "gpu.bench"),
}
MODELLESS = ("attention", "gpu")
RENAMED = ("baseline", "report")  # a line without a name spells them --gate and --gpu

# For each benchmark, the flags that it knows by another name, or by none since they change nothing in it.
_KNOWN_AS: dict[str, dict[str, str | None]] = {
    "drafting": {"decode_tokens": None, "prefill_tokens": None},
    "first-token": {"only": None, "decode_tokens": None},
    "serving": {"serving": "only"},
    "attention": {"attention": None},
    "mesh": {"mesh": "only"},
    "gate": {"gate": "baseline"},
    "gpu": {"gpu": "report"},
}
# What to say of a flag that is given without the one that chooses its benchmark.
_NEEDS = {
    "serving clients long_prompt": "{} needs a server; add --url URL",
    "text tolerances windows scored_tokens facts plot": "{} has no effect without --mesh; leave it out",
    "shape kv_types": "--shape and --kv-types need --attention",
    "fill": "--no-fill needs --depth, with neither --attention nor --ab",
    "bound": "--bound needs a record; add --gate FILE",
}
_NEEDS_PROMPTS = "{} needs prompts; add --prompts FILE or --prompts builtin"


@dataclass(frozen=True, kw_only=True)
class SelectingFlags(
    settings.SpeedSettings,
    settings.DepthSettings,
    settings.SwitchSettings,
    settings.AttentionSettings,
    settings.FirstTokenSettings,
    settings.DraftingSettings,
    settings.MeshSettings,
    settings.ServingSettings,
    settings.GateSettings,
):
    """The flags of every benchmark, and those that only choose one."""

    SECTIONS: ClassVar[Any] = ()

    prompts: str | None = option(None, str, "Measure drafting on these prompts.")  # type: ignore[assignment]
    attention: bool = option(False, bool, "Measure the attention op alone.")
    mesh: str | None = option(
        None, str, "Measure attention speculation.", choices=("all", "quality", "speed")
    )
    serving: Sequence[str] | None = option(None, list[str], "With --url, the sections to run.")
    gate: str | None = option(None, str, "Hold this build to the record in this file.")
    gpu: str | None = option(None, str, "Check and time the CUDA backend, and write the report to this file.")


def translate(model: str | None, flags: SelectingFlags, options: Options) -> tuple[str, BenchSettings]:
    """The benchmark, with its settings. A flag that would have no effect on it is refused."""
    (name, mode), only = _choose(flags, options), set(listed(flags.only))
    kind, known_as = BENCHMARKS[name][0], _KNOWN_AS.get(name, {})
    if "first-token" in only and (len(only) > 1 or flags.peer):
        raise ForerunError("first-token runs by itself; leave out other sections and peers")
    if name == "drafting" and only:
        raise ForerunError("with --prompts, --only takes first-token alone; leave one of them out")
    if name in ("depth", "switch") and not only <= {*kind.SECTIONS}:
        raise ForerunError(f"{mode}, --only takes decode or prefill")
    if name == "gate" and "draft" in given(options):
        raise ForerunError(
            "the gate's drafters are chosen as it is saved, with --drafters; leave out --draft"
        )
    if flags.gate is not None:
        refuse(given(flags, options, among=ASKING), f"{mode}, whose record holds the questions")

    own = {item.name for item in fields(kind)} - {*known_as.values()}
    strays = [x for x in given(flags) if x not in own and x not in known_as]
    for flag in ["mesh"] if "mesh" in strays else strays:  # not its own flags, which would ask for --mesh
        needs = next((text for names, text in _NEEDS.items() if flag in names.split()), None)
        if needs or name == "speed":
            raise ForerunError((needs or _NEEDS_PROMPTS).format("--" + flag.replace("_", "-")))
        refuse([flag], mode)
    refuse(unused(options, kind.OPTIONS, undrafted=name in ("depth", "switch", "mesh")), mode)
    if name in MODELLESS and model is not None:
        raise ForerunError(f"--{name} runs on random numbers, and not on a model; leave out MODEL")
    if name not in MODELLESS and model is None:
        raise typer.BadParameter("give a model, or name a benchmark", param_hint="'MODEL'")

    values = {new: getattr(flags, x) for x in given(flags) if (new := known_as.get(x, x))}
    if flags.mesh:
        values["only"] = None if flags.mesh == "all" else [flags.mesh]
    return name, kind(**values)


def _choose(flags: SelectingFlags, options: Options) -> tuple[str, str]:
    """The benchmark, and words for what chose it."""
    first_token, prompts = "first-token" in listed(flags.only), flags.prompts is not None
    guesses = options.attention_speculation is not None
    choices = [
        (flags.gate is not None, "gate", "--gate"),
        (flags.save is not None, "gate", "--save"),
        (flags.gpu is not None, "gpu", "--gpu"),
        (flags.url, "serving", "--url"),
        (flags.mesh, "mesh", f"--mesh {flags.mesh}"),
        (flags.attention, "attention", "--attention"),
        (flags.ab, "switch", "--ab"),
        (flags.depth, "depth", "--attention-speculation" if guesses else "--depth"),
        (first_token, "first-token", "--only first-token"),
        (prompts, "drafting", "--prompts"),
        (guesses or flags.trace is not None, "depth", "--attention-speculation"),  # speed is too shallow
    ]
    return next(((name, f"with {flag}") for chosen, name, flag in choices if chosen), ("speed", ""))
