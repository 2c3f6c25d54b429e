"""`forerun info`: facts about the machine and a model."""

from collections import Counter
from typing import Any

from forerun.cli.flags import Json, OptionalModel
from forerun.cli.terminal import write_columns, write_json
from forerun.options import Options, format_size


def info(model: OptionalModel = None, *, as_json: Json = False, options: Options) -> None:
    """Describe this machine, and a model without loading its weights."""
    facts = _machine(options)
    described = None if model is None else _model(model, options)
    if as_json:
        write_json(facts | {"model": described})
        return
    rows: list[tuple[str, ...]] = [_row(*fact) for fact in facts.items()]
    if described:
        rows += [(), *(_row(*fact) for fact in described.items())]
    write_columns(rows)


def version() -> str:
    from importlib import metadata

    try:
        return metadata.version("forerun")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _machine(options: Options) -> dict[str, Any]:
    from forerun import _native
    from forerun.backends.cpu import chosen_isa
    from forerun.runtime.machine import cpu_name, free_memory, usable_threads

    return {
        "version": version(),
        "cpu": cpu_name(),
        "instruction_set": chosen_isa(),
        "usable_instruction_sets": _native.usable_isas(),
        "threads": options.threads or usable_threads(),
        "free_memory_bytes": free_memory(),
    }


def _model(name: str, options: Options) -> dict[str, Any]:
    from forerun.load import choose_forms, template_source
    from forerun.models import open_checkpoint, record_plan, trained_context
    from forerun.plan.shapes import PAGE

    checkpoint, weights = choose_forms(open_checkpoint(name), options.weights)
    plan, tokenizer = record_plan(checkpoint), checkpoint.tokenizer
    cache = plan.cache.stored_as(options.kv, options.recurrent_state)
    return {
        "name": name,
        "format": checkpoint.format,
        "architecture": checkpoint.config["model_type"],
        "parameters": sum(weight.rows * weight.columns for weight in plan.weights),
        "layers": checkpoint.config["num_hidden_layers"],
        "attention_layers": plan.cache.layers,
        "hidden_size": checkpoint.config.get("hidden_size"),
        "intermediate_size": checkpoint.config.get("intermediate_size"),
        "heads": checkpoint.config.get("num_attention_heads"),
        "kv_heads": plan.cache.paged[0].kv_heads,
        "head_size": plan.cache.paged[0].head_size,
        "vocabulary": plan.vocabulary,
        "context": trained_context(checkpoint),
        "weights": weights,
        "tensors": dict(Counter(weight.form.value for weight in plan.weights).most_common()),
        "weights_stored_bytes": sum(w.stored_bytes for w in plan.weights),
        "weights_loaded_bytes": plan.weight_bytes,
        "cache_per_token_bytes": cache.page_bytes // PAGE,
        "recurrent_state_bytes": cache.state_bytes,
        "chat_template": template_source(checkpoint, options.chat_template) is not None,
        "end_tokens": {
            token: tokenizer.token_bytes(token).decode(errors="replace")
            for token in sorted(checkpoint.end_tokens)
        },
        "sampling_defaults": dict(checkpoint.sampling_defaults),
    }


def _row(key: str, value: Any) -> tuple[str, str]:
    if key.endswith("_bytes"):
        text = format_size(value) if value >= 1000 else f"{value} bytes"
    elif isinstance(value, bool):
        text = "yes" if value else "no"
    elif isinstance(value, int):
        text = f"{value:,}"
    elif isinstance(value, dict):
        text = ", ".join(f"{name}: {item}" for name, item in value.items())
    else:
        text = ", ".join(value) if isinstance(value, list) else str(value)
    return key.removesuffix("_bytes").replace("_", " "), text or "none"
