"""The files that sentence-transformers saves beside a model, in its old layouts and its new.

An encoder with no `modules.json` gets the mean of its tokens' vectors, not normalized, as in that library. A
module that is not read here is refused by its name, as are a model's own code and embedding through a chat
template.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from forerun.errors import ForerunError
from forerun.load.pipeline import POOLINGS, Pipeline, PipelineStep
from forerun.load.safetensors import SINGLE, read_tensors
from forerun.load.text import leaves_folder, parse_json, read_file, read_json
from forerun.plan.weights import Weight

_T = TypeVar("_T")

MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = "sentence_*_config.json"  # "bert", or in old layouts the architecture's name
SENTENCE_FILES = (MODULES, _SETTINGS, _TRANSFORMER_SETTINGS, "[0-9]*_*/config.json")

_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_OLD_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_HEADS = {"feature-extraction": "Pooling", "text-generation": "LogitScore", "sequence-classification": None}
# Each changes the tokens or the model.
_LACKING = ("query_length", "document_length", "query_expansion", "config_args", "config_kwargs")
_TOKENIZING = {"chat_template", "padding_side", "trust_remote_code", "use_fast"}  # followed, or harmless


def transformer_folder(folder: Path) -> Path:
    """Where the model itself lies. The oldest layout has it in a folder of its own."""
    inner = folder / "0_Transformer"
    return inner if (inner / "config.json").exists() and (folder / MODULES).exists() else folder


def may_lack_modules(folder: Path) -> bool:
    """Whether this snapshot of the hub's cache may be an encoder that another program fetched in part."""
    known_absent = folder.parents[1] / ".no_exist" / folder.name / MODULES
    if (folder / MODULES).exists() or known_absent.exists():
        return False
    named = "embedding" in folder.parents[1].name.lower()  # such a decoder keeps its language model's class
    return named or model_class(read_json(folder / "config.json")).endswith(("Model", "ForMaskedLM"))


def model_class(config: dict[str, Any]) -> str:
    """The class that transformers saved the model from, or nothing."""
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def read_pipeline(folder: Path, config: dict[str, Any], implied: Pipeline | None) -> Pipeline | None:
    """What the folder's files declare. `implied` is what the model's config alone suggests."""
    if (folder / MODULES).exists():
        pipeline = _declared(folder, config)
    elif implied:
        pipeline = replace(implied, activation=_score_activation(config, {}, folder / "config.json"))
    else:
        return None
    path = transformer_folder(folder) / "tokenizer_config.json"
    stated = read_json(path).get("model_max_length") if path.exists() else None
    # transformers writes 1e30 for no limit.
    return replace(pipeline, max_length=pipeline.max_length or (stated if type(stated) is int else None))


def module_files(folder: Path) -> list[str]:
    """The files that the modules cannot do without."""
    files = []
    for kind, path in _modules(folder) if (folder / MODULES).exists() else ():
        files += [f"{path}/config.json"] if kind in ("Pooling", "Dense", "LogitScore") else []
        files += [f"{path}/{SINGLE}"] if kind in ("Dense", "LayerNorm") else []
    return files


def module_tensors(folder: Path, pipeline: Pipeline) -> dict[str, Weight]:
    """Each under its module's path, as in "2_Dense.weight"."""
    return {
        f"{step.path}.{name}": replace(weight, name=f"{step.path}.{name}")
        for step in pipeline.steps
        if step.kind != "Normalize"
        for name, weight in read_tensors(folder / step.path, {r"^(linear|norm)\.": ""}).items()
    }


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and folder. One that we lack is refused here."""
    file = folder / MODULES
    listed = parse_json(f'{{"modules": {read_file(file)}}}', str(file))["modules"]
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise ForerunError(f"{file} must hold a list of modules")
    modules = []
    for entry in listed:
        name, path = _get(entry, "type", "", file), _get(entry, "path", "", file)
        kind = name.rpartition(".")[2]
        if kind not in _KINDS or not name.startswith("sentence_transformers."):
            raise ForerunError(f"{file}: forerun lacks the module {name!r:.100}; it runs {', '.join(_KINDS)}")
        if leaves_folder(path):
            raise ForerunError(f"{file} names {path!r:.100}, which is outside the model's folder")
        if kind != "Dropout":  # which only training uses
            modules.append((kind, path))
    return modules


def _declared(folder: Path, config: dict[str, Any]) -> Pipeline:
    modules, path = _modules(folder), folder / _SETTINGS
    settings = read_json(path) if path.exists() else {}
    kind = _get(settings, "model_type", "SentenceTransformer", path)
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise ForerunError(f"{path}: forerun lacks the model type {kind!r:.60}")
    prompts = {name: text or "" for name, text in _get(settings, "prompts", dict[str, Any](), path).items()}
    default = _get(settings, "default_prompt_name", "", path)
    if not all(isinstance(text, str) for text in prompts.values()) or (default and default not in prompts):
        raise ForerunError(f"{path}: prompts must be texts, and default_prompt_name must name one of them")
    if settings.get("truncate_dim"):
        raise ForerunError(f"{path}: forerun lacks truncate_dim; remove it, and ask for dimensions")
    pipeline = Pipeline(
        task="rerank" if kind == "CrossEncoder" else "embed",
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        activation=_score_activation(config, settings, path),
    )
    pipeline, head = _with_transformer(pipeline, transformer_folder(folder))

    kinds, start = [kind for kind, _ in modules], ["Transformer", head] if head else ["Transformer"]
    rest = modules[len(start) :]
    misplaced = {"Transformer", "Pooling", "LogitScore"} & {kind for kind, _ in rest}
    if kinds[: len(start)] != start or misplaced or (pipeline.task == "embed" and head != "Pooling"):
        raise ForerunError(
            f"{folder / MODULES}: forerun lacks the order {', '.join(kinds) or 'of no modules'}; "
            "it runs a Transformer, then its pooling or score, then what works on the pooled vector"
        )
    if head:
        read = _with_pooling if head == "Pooling" else _with_answers
        pipeline = read(pipeline, folder / modules[1][1] / "config.json")
    return replace(pipeline, steps=tuple(_step(folder, *module) for module in rest))


def _with_transformer(pipeline: Pipeline, folder: Path) -> tuple[Pipeline, str | None]:
    """Also gives the module that must come after it."""
    path = min(folder.glob(_TRANSFORMER_SETTINGS), default=None)
    own, path = read_json(path) if path else {}, path or folder
    task = _get(own, "transformer_task", "feature-extraction", path)
    if task not in _HEADS:
        raise ForerunError(f"{path}: forerun lacks the transformer_task {task!r:.60}")
    for key in _LACKING:
        if own.get(key):
            raise ForerunError(f"{path}: forerun lacks {key}")
    for key in ("processing_kwargs", "processor_kwargs", "tokenizer_args"):
        if unknown := _get(own, key, dict[str, Any](), path).keys() - _TOKENIZING:
            raise ForerunError(f"{path}: forerun lacks {min(unknown)!r:.60} in {key}")
    variables = _get(own.get("processing_kwargs") or {}, "chat_template", dict[str, Any](), path)
    templated = "message" in _get(own, "modality_config", dict[str, Any](), path)
    if templated and pipeline.task == "embed":
        raise ForerunError(f"{path}: forerun lacks embedding a text through the chat template")
    length = _get(own, "max_seq_length", 0, path)
    lower_case = _get(own, "do_lower_case", False, path)
    return replace(
        pipeline, max_length=length, lower_case=lower_case, templated=templated, template_variables=variables
    ), _HEADS[task]


def _with_pooling(pipeline: Pipeline, path: Path) -> Pipeline:
    own = read_json(path)
    stated = own.get("pooling_mode") or [mode for mode, key in _OLD_POOLING_KEYS.items() if own.get(key)]
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    for mode in modes:
        if mode not in POOLINGS:
            raise ForerunError(
                f"{path}: forerun lacks the pooling {mode!r:.60}; it runs {', '.join(POOLINGS)}"
            )
    return replace(
        pipeline, pooling=modes or ("mean",), include_prompt=_get(own, "include_prompt", True, path)
    )


def _with_answers(pipeline: Pipeline, path: Path) -> Pipeline:
    own = read_json(path)
    yes, no = (_get(own, f"{answer}_token_id", -1, path) for answer in ("true", "false"))
    return replace(pipeline, answers=(yes,) if no < 0 else (yes, no))


def _step(folder: Path, kind: str, name: str) -> PipelineStep:
    path = folder / name / "config.json"
    own = read_json(path) if name and (kind == "Dense" or path.exists()) else {}
    for key in ("module_input_name", "module_output_name"):
        if own.get(key) not in (None, "sentence_embedding", "scores"):
            raise ForerunError(f"{path}: forerun lacks a {kind} module whose {key} is {own[key]!r:.60}")
    if kind != "Dense":
        return PipelineStep("Normalize" if kind == "Normalize" else "LayerNorm", name)
    activation = _torch_class(_get(own, "activation_function", "torch.nn.Tanh", path), path)
    outputs, bias = _get(own, "out_features", 0, path), _get(own, "bias", True, path)
    return PipelineStep("Dense", name, outputs, bias, activation, _get(own, "use_residual", False, path))


def _score_activation(config: dict[str, Any], settings: dict[str, Any], path: Path) -> str:
    """Each generation of sentence-transformers states it in another place."""
    stated = (
        _get(settings, "activation_fn", "", path)
        or _get(_get(config, "sentence_transformers", dict[str, Any](), path), "activation_fn", "", path)
        or _get(config, "sbert_ce_default_activation_function", "torch.nn.Sigmoid", path)
    )
    return _torch_class(stated, path)


def _torch_class(name: str, path: Path) -> str:
    if not name.startswith("torch."):
        raise ForerunError(f"{path}: forerun lacks the activation {name!r:.100}")
    return name.rpartition(".")[2]


def _get(settings: dict[str, Any], key: str, default: _T, path: Path) -> _T:
    """A setting of the default's type. A null counts as left out."""
    value = default if settings.get(key) is None else settings[key]
    if not isinstance(value, type(default)):
        raise ForerunError(f"{path}: {key} must be of type {type(default).__name__}, not {value!r:.40}")
    return value
