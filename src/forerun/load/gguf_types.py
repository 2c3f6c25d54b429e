"""GGUF's tensor types: those that are forms, and those that are read through q8."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.load.weight_file import WeightFile
from forerun.plan.weights import QuantType, Weight

FORMS = {
    0: QuantType.F32,
    1: QuantType.F16,
    2: QuantType.Q4,
    3: QuantType.Q4_1,
    6: QuantType.Q5_0,
    7: QuantType.Q5_1,
    8: QuantType.Q8,
    10: QuantType.Q2_K,
    11: QuantType.Q3_K,
    12: QuantType.Q4_K,
    13: QuantType.Q5_K,
    14: QuantType.Q6_K,
    16: QuantType.IQ2_XXS,
    17: QuantType.IQ2_XS,
    18: QuantType.IQ3_XXS,
    19: QuantType.IQ1_S,
    20: QuantType.IQ4_NL,
    21: QuantType.IQ3_S,
    22: QuantType.IQ2_S,
    23: QuantType.IQ4_XS,
    29: QuantType.IQ1_M,
    30: QuantType.BF16,
    34: QuantType.TQ1_0,
    35: QuantType.TQ2_0,
    39: QuantType.MXFP4,
    42: QuantType.Q2_0,
    142: QuantType.PQ2_0,
    143: QuantType.PTQ1_0,
}


def tensor(file: WeightFile, name: str, shape: tuple[int, ...], number: int, offset: int) -> Weight:
    """The tensor of this type that starts at `offset`."""
    form = FORMS.get(number)
    if form is None:
        return _through_q8(file, name, shape, number, offset)
    _check_shape(file, name, shape, form.block if form.quantized else 1)
    return file.weight(name, shape, form, offset)


def _check_shape(file: WeightFile, name: str, shape: tuple[int, ...], block: int) -> None:
    if not shape or 0 in shape or shape[-1] % block:
        raise file.damaged(f"tensor {name!r} has the impossible shape {shape}")


def _through_q8(file: WeightFile, name: str, shape: tuple[int, ...], number: int, offset: int) -> Weight:
    from gguf import constants, quants  # slow to import, and few files need it

    types = constants.GGMLQuantizationType
    try:
        kind = types(number)
        block, size = constants.GGML_QUANT_SIZES[kind]
        # This also builds the type's tables, before threads can race to.
        quants.dequantize(np.zeros((1, size), np.uint8), kind)
    except (ValueError, NotImplementedError):
        named = next((kind.name for kind in types if kind == number), number)
        raise ForerunError(
            f"{file.path}: tensor {name!r} has type {named}, which is not supported; "
            "use a file of another type, such as Q4_K_M or Q8_0, or the original checkpoint"
        ) from None
    _check_shape(file, name, shape, block)
    stored = file.weight(name, shape, QuantType.Q8, offset, lambda count: count // block * size)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        with np.errstate(all="ignore"):
            values = quants.dequantize(stored.read(start, stop), kind)
            return np.asarray(quants.quantize(values, types.Q8_0), np.uint8)

    return replace(stored, read=read, origin=kind.name.lower())
