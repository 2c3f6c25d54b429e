"""Seeded integer matrices, and `packed.safetensors`, which holds them as the publishers' packers wrote them.

Running this file writes it again. That takes auto-gptq 0.7.1, autoawq 0.2.7 and compressed-tensors 0.21,
which `pip install --no-deps` gives. Each library must also read back the values that the tests expect.
"""

import importlib.util
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FILE = Path(__file__).with_suffix(".safetensors")


@dataclass(frozen=True)
class Case:
    method: str
    bits: int
    group: int
    symmetric: bool
    permuted: bool = False
    rows: int = 32
    columns: int = 64

    def numbers(self):
        """Codes, zero points, scales, and each column's group."""
        rng = np.random.RandomState(self.bits)
        groups = np.arange(self.columns) // (self.group if self.group > 0 else self.columns)
        shape = self.rows, groups.max() + 1
        codes = rng.randint(0, 2**self.bits, (self.rows, self.columns))
        zeros = rng.randint(self.method == "gptq", 2**self.bits, shape)  # AutoGPTQ cannot write a 0
        scales = (rng.randint(64, 256, shape) / 2 ** (11 + self.bits)).astype(np.float32)
        if self.symmetric:
            zeros[:] = 2 ** (self.bits - 1)
        return codes, zeros, scales, rng.permutation(groups) if self.permuted else groups

    def values(self):
        codes, zeros, scales, groups = self.numbers()
        return (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups]

    def config(self):
        plain = {"bits": self.bits, "group_size": self.group}
        if self.method == "awq":
            return plain | {"quant_method": "awq", "version": "GEMM", "zero_point": True}
        if self.method.startswith("gptq"):
            stated = {"checkpoint_format": self.method, "sym": self.symmetric, "desc_act": self.permuted}
            return plain | stated | {"quant_method": "gptq"}
        weights = {"num_bits": self.bits, "type": "int", "symmetric": self.symmetric, "strategy": "channel"}
        if self.group > 0:
            weights |= {"strategy": "group", "group_size": self.group}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "format": self.method, "config_groups": groups}


CASES = {
    "awq": Case("awq", 4, 32, False),
    "gptq_4": Case("gptq", 4, 32, True),
    "gptq_4_zeros": Case("gptq", 4, 64, False, rows=64, columns=96),
    "gptq_4_v2": Case("gptq_v2", 4, 32, False),
    "gptq_4_desc_act": Case("gptq", 4, 32, True, permuted=True),
    "gptq_4_by_16": Case("gptq", 4, 16, True),
    "gptq_2": Case("gptq", 2, 32, False),
    "gptq_3": Case("gptq", 3, 32, False),
    "gptq_8": Case("gptq", 8, -1, True, columns=32),
    "w4": Case("pack-quantized", 4, 32, True, rows=12),
    "w4_zeros": Case("pack-quantized", 4, 128, False, rows=12, columns=256),
    "w8": Case("pack-quantized", 8, -1, True, rows=6),
    "w8_zeros": Case("pack-quantized", 8, 32, False, rows=6),
    "w8a8": Case("int-quantized", 8, -1, True, rows=6),
}


def pack(case):
    """The library's tensors for a case, and the matrix that it reads from them."""
    _, zeros, scales, groups = map(torch.from_numpy, case.numbers())
    linear = torch.nn.Linear(case.columns, case.rows, bias=False)
    linear.weight.data = torch.from_numpy(case.values())
    if case.method == "awq":
        gemm = _without_its_package("awq.modules.linear.gemm")
        layer = gemm.WQLinear_GEMM.from_linear(linear, 4, case.group, False, scales.T.contiguous(), zeros.T)
        back = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, case.group)
        return layer.state_dict(), back.T
    if case.method.startswith("gptq"):
        gptq = _without_its_package("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        layer = gptq.QuantLinear(case.bits, case.group, case.columns, case.rows, False)
        extra = int(case.method == "gptq_v2")  # the packer subtracts one from zero points, and v2 does not
        linear.weight.data -= extra * scales[:, groups]
        layer.pack(linear, scales, zeros.float() + extra, groups.int())
        back = layer(torch.eye(case.columns)).T + extra * scales[:, groups]
        return layer.state_dict() | {"scales": layer.scales.half()}, back

    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(**case.config()["config_groups"]["group_0"])
    packer = BaseCompressor.get_value_from_registry(case.method)
    signed = (zeros - 2 ** (case.bits - 1)).to(torch.int8)
    tensors = {"weight": linear.weight.data, "weight_scale": scales, "weight_zero_point": signed}
    tensors = packer.compress(tensors, scheme)
    return tensors | {"weight_scale": scales.bfloat16()}, packer.decompress(tensors, scheme)["weight"]


def _without_its_package(name):
    """These packages' __init__ files import names that transformers no longer has."""
    parts = name.split(".")
    if parts[0] not in sys.modules:
        root = Path(importlib.util.find_spec(parts[0]).origin).parent
        for depth in range(1, len(parts)):
            package = sys.modules[".".join(parts[:depth])] = types.ModuleType(".".join(parts[:depth]))
            package.__path__ = [str(root.joinpath(*parts[1:depth]))]
    return importlib.import_module(name)


if __name__ == "__main__":
    everything = {}
    for label, each in CASES.items():
        written, read = pack(each)
        np.testing.assert_array_equal(read.numpy(), each.values(), label)
        everything |= {f"{label}.{name}": tensor.contiguous() for name, tensor in written.items()}
    save_file(everything, FILE)
