"""A LoRA adapter as its files describe it: a PEFT folder, or a GGUF file. No weight is read.

As in PEFT, an update to a tied embedding or head changes only the one that it names, and the model then holds
both. Tensors in `modules_to_save` replace the model's; apart from the embedding, the head and biases, that
needs the model and the adapter in one format. So do Nemotron-H's `q_proj` and `k_proj`, latent attention's
`kv_b_proj`, and hyper-connections. Rotated weights take no adapter.
"""

import hashlib
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from forerun.errors import ForerunError
from forerun.load.derived import as_matrix
from forerun.load.gguf_file import TensorInfo, read_gguf
from forerun.load.hub import fetch_files, fetch_gguf, repository_files, snapshots
from forerun.load.lora_merge import Floats, WeightUpdate, low_rank
from forerun.load.lora_notice import ADAPTER_CONFIG
from forerun.load.safetensors import all_tensors
from forerun.load.text import printable, read_json
from forerun.load.weight_file import WeightFile
from forerun.plan.weights import Weight

_WEIGHTS, _TEMPLATE = "adapter_model.safetensors", "chat_template.jinja"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w./-]*))?", re.ASCII)
_PEFT_PART = re.compile(r"(.+)\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?")
# Settings under which the adapter is no fixed sum for each matrix, or needs more than forerun has.
_LACKING = (
    *("alora_invocation_tokens", "invocation_string", "arrow_config", "kasa_config", "layer_replication"),
    *("lora_bias", "target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
_ALTERED_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of init_lora_weights

_log = logging.getLogger("forerun")


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """Its tensors have the names that the base's would have in a file of the same format."""

    name: str  # as the user gave it, for messages
    format: Literal["safetensors", "gguf"]
    identity: str  # changes when its files do
    updates: Mapping[str, WeightUpdate]
    replacements: Mapping[str, Weight]  # tensors that were trained whole
    originals: Mapping[str, Weight] = field(default_factory=dict)  # copies of those that it updates
    base: str | None = None  # the model that it was trained on, if it says
    architecture: str | None = None  # GGUF's name
    template: Path | None = None  # a chat template that was saved with it


def open_adapter(name: str) -> Adapter:
    path = Path(os.path.expanduser(name))
    try:
        if not (name and path.exists()):
            path = _from_hub(name)
        if path.is_dir():
            return _open_peft(path, name)
        return (
            _open_peft(path.parent, name)
            if path.name in (ADAPTER_CONFIG, _WEIGHTS)
            else _open_gguf(path, name)
        )
    except OSError as error:
        raise ForerunError(f"cannot read {error.filename or name}: {error.strerror}") from error


def _from_hub(name: str) -> Path:
    if not (match := _HUB_NAME.fullmatch(name)) or (
        not match[2] and name.endswith((".gguf", ".safetensors"))
    ):
        raise ForerunError(
            f"lora: found no {name!r}; give a PEFT folder, a GGUF adapter or a hub name (owner/adapter)"
        )
    if match[2]:
        return fetch_gguf(match[1], match[2], lambda architecture: None)
    for folder in snapshots(name):
        if files := _adapter_files([x.name for x in folder.iterdir() if x.exists()]):
            return folder / files[0]
    if not (files := _adapter_files(repository_files(name))):
        raise ForerunError(
            f"{name} has neither {ADAPTER_CONFIG} with {_WEIGHTS}, nor just one GGUF file; "
            f"name one as {name}:FILE"
        )
    _log.info("downloading %s", name)
    return fetch_files(name, files) / files[0]


def _adapter_files(files: list[str]) -> list[str]:
    if ADAPTER_CONFIG in files and _WEIGHTS in files:
        return [file for file in (ADAPTER_CONFIG, _WEIGHTS, _TEMPLATE) if file in files]
    found = [file for file in files if file.endswith(".gguf")]
    return found if len(found) == 1 else []


def _open_peft(folder: Path, name: str) -> Adapter:
    if not (folder / ADAPTER_CONFIG).exists():
        inside = sorted(folder.glob("*.gguf"))
        fix = f"name the file itself, such as {inside[0]}" if inside else "give a folder that PEFT saved"
        raise ForerunError(f"{name} has no {ADAPTER_CONFIG}; {fix}")
    config = read_json(folder / ADAPTER_CONFIG)
    _refuse_lacking(config, name)
    if not (folder / _WEIGHTS).exists():
        pickled = (
            "; adapter_model.bin can run code, and is not read" * (folder / "adapter_model.bin").exists()
        )
        raise ForerunError(f"{folder / _WEIGHTS} is missing{pickled}")

    modules: dict[str, dict[str, Weight]] = {}
    replacements, originals = {}, {}
    for tensor in all_tensors(WeightFile(folder / _WEIGHTS)):
        stated = tensor.name.removeprefix("base_model.model.")
        if part := _PEFT_PART.fullmatch(stated):
            if len(tensor.shape) > 2:
                raise ForerunError(
                    f"{name}: forerun lacks LoRA on a convolution, such as {printable(part[1])}"
                )
            modules.setdefault(part[1], {})[part[2]] = tensor.weight()
        elif ".base_layer." in stated:
            originals[stated.replace(".base_layer.", ".")] = tensor.weight()
        else:
            replacements[stated] = tensor.weight()
    base = config.get("base_model_name_or_path")
    return Adapter(
        name=name,
        format="safetensors",
        identity=_identity([folder / ADAPTER_CONFIG, folder / _WEIGHTS]),
        updates={
            f"{module}.weight": _peft_update(module, parts, config, name) for module, parts in modules.items()
        },
        replacements=replacements,
        originals=originals,
        template=folder / _TEMPLATE if (folder / _TEMPLATE).exists() else None,
        base=printable(base) if base and isinstance(base, str) else None,
    )


def _refuse_lacking(config: Mapping[str, Any], name: str) -> None:
    if config.get("peft_type") != "LORA":
        raise ForerunError(f"{name} has the peft_type {config.get('peft_type')!r:.40}; forerun runs LORA")
    remedy = "merge it into its model with PEFT, and run the result"
    if key := next((key for key in _LACKING if config.get(key)), None):
        raise ForerunError(f"{name} uses {key}, which forerun lacks; {remedy}")
    if str(start := config.get("init_lora_weights")).lower().startswith(_ALTERED_BASE):
        raise ForerunError(f"{name} has init_lora_weights={start!r:.40}, which alters the base too; {remedy}")


def _peft_update(module: str, parts: dict[str, Weight], config: Mapping[str, Any], name: str) -> WeightUpdate:
    table = "lora_embedding_A" in parts
    if table and config.get("use_dora"):
        raise ForerunError(f"{name}: forerun lacks DoRA on an embedding, such as {printable(module)}")
    needed = [f"lora_{'embedding_' * table}{x}" for x in "AB"] + ["lora_magnitude_vector"] * bool(
        config.get("use_dora")
    )
    if parts.keys() != set(needed):
        raise ForerunError(
            f"{name}: {printable(module)} has {' and '.join(parts)}, and needs {' and '.join(needed)}"
        )
    a, b, magnitudes = parts[needed[0]], parts[needed[1]], parts.get("lora_magnitude_vector")
    _check_factors(a.shape, b.shape, module, name)
    if magnitudes and magnitudes.shape != (b.rows,):
        raise ForerunError(f"{name}: {printable(module)} has {b.rows} rows and {magnitudes.shape} magnitudes")

    def factors() -> tuple[Floats, Floats]:
        return (a.floats().T[None], b.floats().T[None]) if table else (b.floats()[None], a.floats()[None])

    scale = _alpha(module, config, name) / (math.sqrt(a.rows) if config.get("use_rslora") else a.rows)
    shape = (a.columns, b.rows) if table else (b.rows, a.columns)
    return WeightUpdate(low_rank(printable(module), shape, factors, scale, name), magnitudes)


def _alpha(module: str, config: Mapping[str, Any], name: str) -> float:
    """The first pattern that matches counts. `rank_pattern` shows in the shapes of the factors."""
    patterns = config.get("alpha_pattern") or {}
    try:
        own = (x for key, x in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(own, config.get("lora_alpha", 8))
    except (AttributeError, re.error):
        raise ForerunError(f"{name}: alpha_pattern must map regular expressions to numbers") from None
    if type(alpha) not in (int, float) or not abs(alpha) < 1e38:
        raise ForerunError(f"{name}: lora_alpha and alpha_pattern must hold numbers, not {alpha!r:.40}")
    return float(alpha)


def _open_gguf(path: Path, name: str) -> Adapter:
    if path.suffix == ".safetensors":
        raise ForerunError(f"{name}: a PEFT adapter is a folder that holds {ADAPTER_CONFIG} and {_WEIGHTS}")
    metadata, entries = read_gguf(path)
    if (metadata.get("general.type", str), metadata.get("adapter.type", str)) != ("adapter", "lora"):
        raise ForerunError(f"{name} is a GGUF file, but no LoRA adapter")
    if "adapter.alora.invocation_tokens" in metadata.values:
        raise ForerunError(f"{name} uses adapter.alora.invocation_tokens, which forerun lacks")
    alpha = metadata.get("adapter.lora.alpha", float) or 0.0
    if not math.isfinite(alpha):
        raise ForerunError(f"{name}: adapter.lora.alpha is {alpha}")
    pairs: dict[str, dict[str, TensorInfo]] = {}
    replacements = {}
    for entry in entries:
        if entry.name.endswith((".lora_a", ".lora_b")):
            pairs.setdefault(entry.name[:-7], {})[entry.name[-1]] = entry
        else:
            replacements[entry.name] = _gguf_weight(entry)
    return Adapter(
        name=name,
        format="gguf",
        identity=_identity([path]),
        updates={target: _gguf_update(target, pair, alpha, name) for target, pair in pairs.items()},
        replacements=replacements,
        architecture=metadata.need("general.architecture", str),
    )


def _gguf_update(target: str, pair: dict[str, TensorInfo], alpha: float, name: str) -> WeightUpdate:
    if len(pair) < 2:
        raise ForerunError(f"{name}: {printable(target)} needs both lora_a and lora_b")
    table, a, b = target.endswith("token_embd.weight"), pair["a"], pair["b"]
    stacked = len(a.shape) == len(b.shape) == 3 and a.shape[0] == b.shape[0] > 0 and not table  # of experts
    count, up, down = (a.shape[0], b.shape[1:], a.shape[1:]) if stacked else (1, b.shape, a.shape)
    if table:
        up, down = down, up[::-1]
    _check_factors(down, up, target, name)
    first, second = _gguf_weight(a), _gguf_weight(b)

    def factors() -> tuple[Floats, Floats]:
        left, right = (first.floats(), second.floats().T) if table else (second.floats(), first.floats())
        return left.reshape(count, *up), right.reshape(count, *down)

    scale = alpha / down[0] if alpha else 1.0
    return WeightUpdate(low_rank(printable(target), (count * up[0], down[1]), factors, scale, name))


def _gguf_weight(entry: TensorInfo) -> Weight:
    return replace(entry, shape=as_matrix(entry.shape)).weight(entry.name)


def _check_factors(down: tuple[int, ...], up: tuple[int, ...], module: str, name: str) -> None:
    if len(down) != 2 or len(up) != 2 or down[0] != up[1] or 0 in (*down, *up):
        raise ForerunError(f"{name}: the factors of {printable(module)}, {up} and {down}, have no product")


def _identity(files: Iterable[Path]) -> str:
    facts = [(str(file.resolve()), WeightFile(file).stamp()) for file in files]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
