"""What each benchmark, the tuner and the evaluation may be asked. A field is a flag; a docstring is help."""

from forerun.measure.flags.answers import (
    LIBRARY,
    DraftingSettings,
    EmbedSettings,
    FirstTokenSettings,
    GrammarSettings,
    LibrarySettings,
    PictureSettings,
    RestartSettings,
    ServingSettings,
)
from forerun.measure.flags.base import BUILTIN, ROUNDS, BenchSettings, given, refuse, unused
from forerun.measure.flags.parsers import Heads, listed, one_depth
from forerun.measure.flags.quality import ASKING, RECORDED, EvalSettings, GateSettings, MeshSettings
from forerun.measure.flags.speed import (
    SWITCHES,
    AttentionSettings,
    CoresSettings,
    DeepSettings,
    DepthSettings,
    GpuSettings,
    SpeedSettings,
    SwitchSettings,
)
from forerun.measure.flags.tuning import LEAST_TUNED_DEPTH, TUNED_DEPTH, TuneSettings

__all__ = [
    "ASKING",
    "BUILTIN",
    "LEAST_TUNED_DEPTH",
    "LIBRARY",
    "RECORDED",
    "ROUNDS",
    "SWITCHES",
    "TUNED_DEPTH",
    "AttentionSettings",
    "BenchSettings",
    "CoresSettings",
    "DeepSettings",
    "DepthSettings",
    "DraftingSettings",
    "EmbedSettings",
    "EvalSettings",
    "FirstTokenSettings",
    "GateSettings",
    "GpuSettings",
    "GrammarSettings",
    "Heads",
    "LibrarySettings",
    "MeshSettings",
    "PictureSettings",
    "RestartSettings",
    "ServingSettings",
    "SpeedSettings",
    "SwitchSettings",
    "TuneSettings",
    "given",
    "listed",
    "one_depth",
    "refuse",
    "unused",
]
