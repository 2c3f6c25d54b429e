"""The frequencies of rotary position embedding."""

import math
from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

from forerun.models.source import Source


def rope_frequencies(source: Source, head_size: int) -> NDArray[np.float64]:
    rope = source.config.get("rope_parameters") or {}
    kind = rope.get("rope_type", "default")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise source.refusal("forerun lacks partial_rotary_factor; it rotates whole heads")

    # Decimal's power is the same on every machine; libm's and NumPy's are not.
    exact, theta = Context(prec=24), Decimal(source.number("rope_theta", 10000.0, rope))
    ratio = exact.power(theta, exact.divide(-2, head_size))
    frequencies = np.array([float(exact.power(ratio, i)) for i in range(head_size // 2)])

    if kind == "linear":
        frequencies /= source.number("factor", within=rope)
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones are kept, and those between are blended.
        factor, low, high, trained = (
            source.number(key, within=rope)
            for key in ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        )
        turns = trained * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns > low)
        frequencies *= kept + (1 - kept) / factor
    elif kind != "default":
        raise source.refusal(f"forerun lacks the rope scaling {kind!r}; it runs default, linear and llama3")

    if source.has("rope_freqs.weight"):  # how GGUF states llama3's scaling
        with np.errstate(all="ignore"):
            frequencies /= source.weight("rope_freqs.weight", head_size // 2).floats()
    if not np.all(np.abs(frequencies) <= 1024):
        raise source.refusal("its rope settings give frequencies out of range; the checkpoint is damaged")
    return frequencies
