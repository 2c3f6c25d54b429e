"""gpt-oss's experts: 4-bit floats in `X_blocks`, with a power of two for every 32 in `X_scales`."""

import numpy as np
from numpy.typing import NDArray

from forerun.load.grouped import join_fields, nibbles, unpack
from forerun.load.stored import TensorTable
from forerun.load.weight_file import check_rows
from forerun.plan.weights import GROUP, QuantType, Weight


def mxfp4_weights(table: TensorTable) -> list[Weight]:
    """Each stack as `X.weight`, one tall matrix [experts * outputs, inputs]."""
    return [_weight(table, stem) for stem in table.stems("_blocks", "_scales")]


def _weight(table: TensorTable, stem: str) -> Weight:
    codes = table.take(f"{stem}_blocks", ["U8"], axes=4)
    scales = table.take(f"{stem}_scales", ["U8", "F8_E8M0"])
    experts, outputs, groups, _ = codes.shape
    codes.require_shape(experts, outputs, groups, GROUP // 2)
    scales.require_shape(experts, outputs, groups)
    name, form, columns = f"{stem}.weight", QuantType.MXFP4, groups * GROUP

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        check_rows(name, experts * outputs, start, stop)
        if start == stop:
            return np.empty((0, form.nbytes(columns)), np.uint8)
        # Here a byte holds two neighbours, and in GGUF two codes that are 16 apart.
        fields = scales.read(start, stop), nibbles(unpack(codes.read(start * groups, stop * groups), 4))
        return join_fields((stop - start) * groups, fields).reshape(stop - start, -1)

    return Weight(name, (experts * outputs, columns), form, form, read)
