"""Rotary position embedding. Decimal's power and log are the same on every machine; libm's are not."""

import math
from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Rope

_EXACT = Context(prec=24)
_KINDS = ("default", "linear", "llama3", "yarn")


@np.errstate(all="ignore")  # what overflows is refused below
def read_rope(reader: CheckpointReader, head_size: int, key: str = "rope_parameters") -> Rope:
    """Text has one position on every axis, so a multimodal rope's sections change nothing."""
    rope = {name: value for name, value in (reader.config.get(key) or {}).items() if value is not None}
    kind = rope.get("rope_type", "default")
    if kind not in _KINDS:
        raise reader.refusal(f"forerun lacks the rope scaling {kind!r}; it runs {', '.join(_KINDS)}")
    if rope.get("llama_4_scaling_beta"):
        raise reader.refusal("forerun lacks llama_4_scaling_beta, which scales queries by their position")
    share = reader.number("partial_rotary_factor", 1)
    turned = int(head_size * share + 1e-9)
    if not 0 < turned <= head_size or turned % 2:
        raise reader.refusal(f"its partial_rotary_factor of {share} does not cut a head into pairs")

    assumed = reader.config.get("rope_theta", 10000.0) if key == "rope_parameters" else 10000.0
    theta, scale = reader.number("rope_theta", assumed, rope), 1.0
    ratio = _EXACT.power(Decimal(theta), _EXACT.divide(-2, turned))
    frequencies = np.array([float(_EXACT.power(ratio, i)) for i in range(turned // 2)])

    # Each scaling stretches slow waves by its factor, keeps fast ones, and blends those between.
    if kind == "linear":
        frequencies /= reader.number("factor", within=rope)
    elif kind == "llama3":
        factor, low, high, trained = (
            reader.number(name, within=rope)
            for name in ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        )
        turns = trained * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns > low)
        frequencies *= kept + (1 - kept) / factor
    elif kind == "yarn":
        stretch, scale = _yarn(reader, rope, theta, turned)
        frequencies *= stretch

    if reader.has("rope_freqs.weight"):  # how GGUF states llama3's scaling
        frequencies /= reader.weight("rope_freqs.weight", turned // 2).floats()
    if not (np.all(np.abs(frequencies) <= 1024) and 0 < scale <= 1024):
        raise reader.refusal("its rope settings give frequencies out of range; the checkpoint is damaged")
    return Rope(frequencies, scale)


def _yarn(
    reader: CheckpointReader, rope: Mapping[str, Any], theta: float, turned: int
) -> tuple[NDArray[np.float64], float]:
    """Peng et al., 2023: what multiplies each frequency, and the scale of q and k."""
    if theta <= 1:
        raise reader.refusal(f"yarn needs a rope_theta above 1, not {theta}")
    context = reader.count("max_position_embeddings", 2048)
    trained = reader.number("original_max_position_embeddings", context, rope)
    factor = reader.number("factor", context / trained, rope)

    def pair_that_turns(times: float) -> float:
        return turned / 2 * (_log(trained) - _log(2 * math.pi * times)) / _log(theta)

    low = pair_that_turns(reader.number("beta_fast", 32, rope))
    high = pair_that_turns(reader.number("beta_slow", 1, rope))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, turned - 1)
    stretched = np.clip((np.arange(turned // 2) - low) / (high - low or 0.001), 0, 1)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * _log(max(factor, 1))

    scale = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (reader.number(name, within=rope) for name in ("mscale", "mscale_all_dim"))
        scale = sharpening(above) / sharpening(below)
    return 1 - stretched + stretched / factor, reader.number("attention_factor", scale, rope)


def _log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))
