"""What a `quantization_config` asks for: the reader of its matrices, or a refusal that names the setting.

The readers were compared bit for bit with AutoGPTQ, AutoAWQ, compressed-tensors and transformers, on tiny
checkpoints.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from forerun.errors import ForerunError
from forerun.load.compressed_tensors import IntegerScheme, integer_weights
from forerun.load.fp8 import Block, fp8_weights
from forerun.load.gptq import GptqSettings, gptq_weights
from forerun.load.mxfp4 import mxfp4_weights
from forerun.load.stored import TensorTable
from forerun.load.ternary import ternary_weights
from forerun.plan.weights import Weight

# Takes a method's tensors out of the table, and gives the weights that they make.
Unpacker = Callable[[TensorTable], list[Weight]]

# For kernels that round activations or the KV cache by calibrated scales. Ours find scales as they run.
_CALIBRATION = re.compile(
    r"[._]activation_scale$|\.(input|output|q|k|v|kv|prob)_(scale|zero_point)$|\.(input_scale_ub|qscale_act)$"
)
_ADVICE = "use the full-precision checkpoint or a GGUF file"


class QuantizationSettings:
    """A part of the config, whose values are checked on the way out."""

    def __init__(self, values: Any, source: str, method: str) -> None:
        if not isinstance(values, Mapping):
            raise ForerunError(f"{source}: its quantization_config has {values!r:.40} in place of an object")
        self.values, self._source, self._method = values, source, method

    def part(self, values: Any) -> "QuantizationSettings":
        return QuantizationSettings(values, self._source, self._method)

    def parts(self, key: str) -> list["QuantizationSettings"]:
        """The objects in an object."""
        return [self.part(values) for values in self.part(self.values.get(key) or {}).values.values()]

    def lacked(self, key: str) -> ForerunError:
        value = self.values.get(key)
        return ForerunError(
            f"{self._source}: forerun lacks {self._method} with {key}={value!r:.60}; {_ADVICE}"
        )

    def choice(self, key: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.lacked(key)
        return allowed[allowed.index(value)]

    def forbid(self, *keys: str) -> None:
        for key in filter(self.values.get, keys):
            raise self.lacked(key)

    def group_size(self, default: int | None = None) -> int:
        size = self.values.get("group_size", default)
        if type(size) is not int or (size < 1 and size != -1):
            raise self.lacked("group_size")
        return size

    def block(self, key: str) -> Block:
        match self.values.get(key):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.lacked(key)


def unpacker(config: Mapping[str, Any], source: str) -> Unpacker:
    """`config` is the quantization_config. Nothing else is read, so a refusal can precede the download."""
    method = config.get("quant_method", "unnamed")
    known = _METHODS.get(name := str(method).lower())
    if known is None:
        raise ForerunError(
            f"{source} has a quantization_config ({method!r:.40}), which is not supported; {_ADVICE}"
        )
    return known(QuantizationSettings(config, source, name))


def _bitnet(settings: QuantizationSettings) -> Unpacker:
    kind = settings.choice("linear_class", ["bitlinear", "autobitlinear"], "bitlinear")
    modes = ["offline", "online"] if kind == "autobitlinear" else ["offline"]
    online = settings.choice("quantization_mode", modes, "offline") == "online"
    settings.forbid("use_rms_norm")
    if online:
        settings.choice("modules_to_not_convert", [None, ["lm_head"]])
    return partial(ternary_weights, online=online, divides=kind == "bitlinear")


def _fp8(settings: QuantizationSettings) -> Unpacker:
    settings.choice("fmt", [None, "e4m3", "float8_e4m3fn"])
    settings.choice("expert_dtype", [None, "fp8"])
    settings.forbid("weight_scale_semantics")  # GPTQModel's own FP8, whose scales divide
    stated = settings.values.get("weight_block_size") is not None
    return _calibrated([settings.block("weight_block_size") if stated else (128, 128)])


def _modelopt(settings: QuantizationSettings) -> Unpacker:
    inner = settings.part(settings.values.get("quantization", settings.values))
    inner.choice("quant_algo", ["fp8", "fp8_per_channel_per_token"])
    return _calibrated([])


def _compressed_tensors(settings: QuantizationSettings) -> Unpacker:
    formats = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
    settings.forbid("transform_config", "moe_sparsity_config")
    if settings.part(settings.values.get("sparsity_config") or {}).values.get("format", "dense") != "dense":
        raise settings.lacked("sparsity_config")
    groups = [group for group in settings.parts("config_groups") if group.values.get("weights")]
    if groups:  # else only the KV cache or the activations were calibrated
        settings.choice("format", [*formats, "mixed-precision"])
    blocks, schemes = [], []
    for group in groups:
        group.choice("format", [None, *formats])
        weights = group.part(group.values["weights"])
        weights.forbid("dynamic")
        if weights.choice("type", ["int", "float"], "int") == "int":
            schemes.append(_integer_scheme(weights))
            continue
        weights.choice("num_bits", [8], 8)
        weights.choice("symmetric", [True], True)
        strategy = weights.choice("strategy", [None, "tensor", "channel", "group", "block"])
        if strategy == "block":
            blocks.append(weights.block("block_structure"))
        elif strategy == "group" and weights.group_size() > 0:
            blocks.append((1, weights.group_size()))
    return _calibrated(blocks, schemes)


def _integer_scheme(weights: QuantizationSettings) -> IntegerScheme:
    grouped = weights.choice("strategy", ["channel", "group"]) == "group"
    order = weights.choice("actorder", [False, "weight", "static", True, "group", "dynamic"], False)
    return IntegerScheme(
        bits=weights.choice("num_bits", [2, 4, 8], 8),
        group_size=weights.group_size() if grouped else -1,
        symmetric=weights.choice("symmetric", [True, False], True),
        indexed=grouped and order in (True, "group", "dynamic"),
    )


def _calibrated(blocks: Sequence[Block], schemes: Sequence[IntegerScheme] = ()) -> Unpacker:
    """For the methods that may quantize activations too: FP8 matrices, and those of any integer schemes."""

    def unpack(table: TensorTable) -> list[Weight]:
        for name in list(filter(_CALIBRATION.search, table.left)):
            del table.left[name]
        return fp8_weights(table, blocks) + (integer_weights(table, schemes) if schemes else [])

    return unpack


def _gptq(settings: QuantizationSettings) -> Unpacker:
    key = "checkpoint_format" if settings.values.get("checkpoint_format") else "format"
    first = settings.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq"
    bits, sizes = _widths(settings, [2, 3, 4, 8])
    ordered = all(part.values.get("desc_act", True) for part in settings.parts("dynamic"))
    ordered = ordered and bool(settings.values.get("desc_act")) and -1 not in sizes
    return partial(gptq_weights, settings=GptqSettings(bits, sizes, zeros_less_one=first, desc_act=ordered))


def _awq(settings: QuantizationSettings) -> Unpacker:
    settings.choice("version" if settings.values.get("version") else "format", ["gemm"], "gemm")
    if settings.values.get("backend") == "llm-awq":
        raise settings.lacked("backend")
    return partial(gptq_weights, settings=GptqSettings(*_widths(settings, [4]), awq=True))


def _widths(settings: QuantizationSettings, allowed: Sequence[int]) -> tuple[list[int], list[int]]:
    """GPTQ's or AWQ's bits and group sizes, with those that `dynamic` gives to some layers."""
    bits, size = settings.choice("bits", allowed, 4), settings.group_size(128)
    parts = [settings, *settings.parts("dynamic")]
    for part in parts:
        part.forbid("is_marlin_format", "rotation", "adapter")
        part.choice("pack_dtype", [None, "int32"])
    return (
        sorted({part.choice("bits", allowed, bits) for part in parts}),
        sorted({part.group_size(size) for part in parts}),
    )


_METHODS: dict[str, Callable[[QuantizationSettings], Unpacker]] = {
    "awq": _awq,
    "bitnet": _bitnet,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda settings: _calibrated([]),
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda settings: mxfp4_weights,
}
