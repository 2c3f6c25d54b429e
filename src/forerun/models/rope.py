"""Rotary position embedding. Decimal's power and log are the same on every machine; libm's are not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.models.reader import CheckpointReader
from forerun.plan.ops import Rope

_EXACT = Context(prec=24)
_TERMS = 80  # enough for angles up to 16 radians
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


@np.errstate(all="ignore")  # what overflows is refused below
def read_rope(reader: CheckpointReader, head_size: int, key: str = "rope_parameters") -> Rope:
    rope = {name: value for name, value in (reader.config.get(key) or {}).items() if value is not None}
    kind = rope.get("rope_type", "default")
    if kind not in _KINDS:
        raise reader.refusal(f"forerun lacks the rope scaling {kind!r}; it runs {', '.join(_KINDS)}")
    if rope.get("llama_4_scaling_beta"):
        raise reader.refusal("forerun lacks llama_4_scaling_beta, which scales queries by their position")
    main = key == "rope_parameters"  # the other is for sliding layers, and takes nothing from outside itself
    share = reader.number("partial_rotary_factor", 1, None if main else rope)
    turned = int(head_size * share + 1e-9)
    if not 0 < turned <= head_size or turned % 2:
        raise reader.refusal(f"its partial_rotary_factor of {share} does not cut a head into pairs")
    moving = turned // 2
    if kind == "proportional":  # the pairs are those of a whole head, and the slow ones stand still
        turned = head_size

    assumed = reader.config.get("rope_theta", 10000.0) if main else 10000.0
    theta, scale = reader.number("rope_theta", assumed, rope), 1.0
    frequencies = _frequencies(theta, turned // 2)
    frequencies[moving:] = 0

    # Each scaling stretches slow waves by its factor, keeps fast ones, and blends those between.
    if kind in ("linear", "proportional"):
        frequencies /= reader.number("factor", None if kind == "linear" else 1, rope)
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
    elif kind == "longrope":
        factors, scale = _longrope(reader, rope, turned // 2)
        frequencies /= factors

    if main and reader.has("rope_freqs.weight"):  # how GGUF states llama3's and the proportional scaling
        frequencies /= reader.weight("rope_freqs.weight", turned // 2).floats()
    if not (np.all(np.abs(frequencies) <= 1024) and 0 < scale <= 1024):
        raise reader.refusal("its rope settings give frequencies out of range; the checkpoint is damaged")
    return Rope(frequencies, scale)


def on_three_axes(rope: Rope, reader: CheckpointReader, usual: Sequence[int]) -> Rope:
    """Qwen's interleaved M-RoPE: pairs take time, down and across in turn, and time takes any left over.

    Text has the same position on every axis, so only pictures feel this.
    """
    sections = reader.counts("mrope_section", reader.config.get("rope_parameters") or {}) or usual
    if len(sections) < 3:
        raise reader.refusal(f"its rope's mrope_section must list three sizes, not {sections}")
    pairs = range(len(rope.frequencies))
    return replace(rope, axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in pairs))


def axial_rope(reader: CheckpointReader, head_size: int, theta: float) -> Rope:
    """A tower's: the first half of the pairs turn by axis 0, and the rest by axis 1. `theta` is a default."""
    stated = reader.config.get("rope_parameters") or {}
    if not isinstance(stated, dict) or stated.get("rope_type") not in (None, "default", "axial"):
        raise reader.refusal(f"forerun lacks the rope {stated!r:.60} in a tower")
    theta = reader.number("rope_theta", reader.number("rope_theta", theta), stated)
    if head_size % 4 or theta < 1:
        raise reader.refusal(f"its tower's heads of {head_size} and rope_theta of {theta} make no axial rope")
    pairs = head_size // 4
    return Rope(np.tile(_frequencies(theta, pairs), 2), axes=(0,) * pairs + (1,) * pairs)


def _frequencies(theta: float, pairs: int) -> NDArray[np.float64]:
    ratio = _EXACT.power(Decimal(theta), _EXACT.divide(-1, pairs))
    return np.array([float(_EXACT.power(ratio, i)) for i in range(pairs)])


def turning(rope: Rope, size: int, positions: int) -> NDArray[np.float64]:
    """The matrix that moves a head of this size by a few positions, without the rope's scale."""
    half, out = len(rope.frequencies), np.eye(size)
    for i, angle in enumerate(positions * rope.frequencies):
        terms = [1.0]  # of exp's series, which the sine and the cosine share out
        for n in range(1, _TERMS):
            terms.append(terms[-1] * angle / n)
        cos, sin = (math.fsum(terms[n::4]) - math.fsum(terms[n + 2 :: 4]) for n in (0, 1))
        out[np.ix_([i, half + i], [i, half + i])] = [[cos, -sin], [sin, cos]]
    return out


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

    scale = sharpening(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (reader.number(name, within=rope) for name in ("mscale", "mscale_all_dim"))
        scale = sharpening(factor, above) / sharpening(factor, below)
    return 1 - stretched + stretched / factor, reader.number("attention_factor", scale, rope)


def sharpening(factor: float, weight: float = 1) -> float:
    """YaRN's scale of q and k."""
    return 1 + 0.1 * weight * _log(max(factor, 1))


def _longrope(
    reader: CheckpointReader, rope: Mapping[str, Any], pairs: int
) -> tuple[NDArray[np.floating], float]:
    """Ding et al., 2024: what divides each frequency, and the scale of q and k.

    transformers changes the factors, and reads the text again, when it outgrows the original context.
    Here they are chosen once, by the context that is asked for, as in llama.cpp and vLLM.
    """
    context, key = reader.count("max_position_embeddings", 4096), "original_max_position_embeddings"
    trained = reader.count(key, rope.get(key, context), least=2)
    length = "long" if min(reader.context or context, context) > trained else "short"
    scale = math.sqrt(1 + _log(max(reader.number("factor", context / trained, rope), 1)) / _log(trained))
    if reader.format == "gguf":
        reader.skip("rope_factors_")
        factors = reader.weight(f"rope_factors_{length}.weight", pairs).floats().tolist()
    else:
        factors = rope.get(f"{length}_factor")
    if not isinstance(factors, list) or len(factors) != pairs:
        raise reader.refusal(f"its rope's {length}_factor must list {pairs} numbers")
    checked = [reader.number(f"{length}_factor", x, within={}) for x in factors]
    return np.array(checked), reader.number("attention_factor", scale, rope)


def pairs_in_halves(heads: int, size: int) -> NDArray[np.intp]:
    """The order of rows that makes a rope of neighbouring pairs into ours, which pairs a head's halves."""
    return np.arange(heads * size).reshape(heads, size // 2, 2).swapaxes(1, 2).ravel()


def _log(x: float) -> float:
    return float(_EXACT.ln(Decimal(x)))
