from types import SimpleNamespace

import gguf
import pytest

from forerun.measure.speed import _file_bytes
from forerun.plan.weights import QuantType, Weight


@pytest.mark.parametrize("name", ["IQ3_S", "IQ2_XS", "MXFP4", "Q4_K", "Q6_K", "BF16"])
def test_memory_is_set_against_the_stored_size_and_not_the_repacked_one(name):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    weight = Weight(name="w", shape=(8, 512), stored=QuantType[name], form=QuantType[name], read=None)
    assert _file_bytes(SimpleNamespace(tensors={"w": weight}, path=None)) == 8 * 512 // block * size
