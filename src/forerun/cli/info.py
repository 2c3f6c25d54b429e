"""`forerun info`: facts about the machine and a model."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from forerun import __version__
from forerun.cli.flags import Json, OptionalModel
from forerun.cli.terminal import write_columns, write_json
from forerun.host.entry import ModelEntry
from forerun.options import Options, format_size

if TYPE_CHECKING:
    from forerun.load import Checkpoint
    from forerun.plan.ops import Plan


def info(model: OptionalModel = None, *, as_json: Json = False, entry: ModelEntry, options: Options) -> None:
    """Describe this machine, and a model without loading its weights."""
    facts = _machine(options)
    described = None if model is None else _model(entry, options)
    if as_json:
        write_json(facts | {"model": described})
        return
    rows: list[tuple[str, ...]] = [_row(*fact) for fact in facts.items()]
    if described:
        rows += [(), *(_row(*fact) for fact in described.items())]
    write_columns(rows)


def _machine(options: Options) -> dict[str, Any]:
    from forerun import _native
    from forerun.backends.cpu import chosen_isa
    from forerun.backends.cpu.topology import CoreKind, bind_threads, find_topology
    from forerun.runtime.machine import cpu_name, free_memory, usable_cpus, usable_threads

    machine, threads = find_topology(), options.threads or usable_threads()
    return {
        "version": __version__,
        "cpu": cpu_name(),
        "instruction_set": chosen_isa(),
        "usable_instruction_sets": _native.usable_isas(),
        "cores": {kind.name.lower(): machine.count(kind) for kind in CoreKind if machine.count(kind)},
        "logical_cpus": len(machine.cpus),
        "cpu_quota": quota if (quota := usable_cpus()) < len(machine.cpus) else None,
        "numa_nodes": len(machine.nodes),
        "threads": threads,
        "thread_binding": [str(binding) for binding in bind_threads(machine, threads)],
        "free_memory_bytes": free_memory(),
    }


def _model(entry: ModelEntry, options: Options) -> dict[str, Any]:
    from forerun.load import choose_forms
    from forerun.models import open_checkpoint, record_encoder, record_plan, trained_context
    from forerun.models.lora import with_lora

    checkpoint, weights = choose_forms(open_checkpoint(entry.source), options.weights)
    checkpoint, weights, _ = with_lora(
        checkpoint, weights, None if options.lora is None else str(options.lora)
    )
    writes = checkpoint.task == "generate"
    plan = record_plan(checkpoint) if writes else record_encoder(checkpoint).plan
    return {
        "name": entry.source if entry.origin == "argument" else entry.name,
        "task": checkpoint.task,
        "format": checkpoint.format,
        "architecture": checkpoint.config["model_type"],
        "parameters": sum(weight.rows * weight.columns for weight in plan.weights),
        "layers": checkpoint.config.get("num_hidden_layers"),
        "hidden_size": checkpoint.config.get("hidden_size"),
        "intermediate_size": checkpoint.config.get("intermediate_size"),
        "heads": checkpoint.config.get("num_attention_heads"),
        "context": trained_context(checkpoint),
        "weights": weights,
        "tensors": dict(Counter(weight.form.value for weight in plan.weights).most_common()),
        "weights_stored_bytes": sum(w.stored_bytes for w in plan.weights),
        "weights_loaded_bytes": plan.weight_bytes,
    } | (_writer(entry, checkpoint, plan, options) if writes else {})


def _writer(entry: ModelEntry, checkpoint: "Checkpoint", plan: "Plan", options: Options) -> dict[str, Any]:
    from forerun.load import template_source
    from forerun.models import trained_context
    from forerun.plan.shapes import PAGE
    from forerun.runtime.runner import Model
    from forerun.runtime.sharing import planned_placement

    cache = plan.cache.stored_as(options.kv, options.recurrent_state)
    return {
        "attention_layers": plan.cache.layers,
        "kv_heads": plan.cache.paged[0].kv_heads,
        "head_size": plan.cache.paged[0].head_size,
        "vocabulary": plan.vocabulary,
        "cache_per_token_bytes": cache.page_bytes // PAGE,
        "recurrent_state_bytes": cache.state_bytes,
        "placement": planned_placement(Model(checkpoint.name, plan, trained_context(checkpoint)), options),
        "chat_template": template_source(checkpoint, options.chat_template) is not None,
        "end_tokens": {
            token: checkpoint.tokenizer.token_bytes(token).decode(errors="replace")
            for token in sorted(checkpoint.end_tokens)
        },
        "sampling_defaults": {**checkpoint.sampling_defaults, **entry.sampling},
    }


def _row(key: str, value: Any) -> tuple[str, str]:
    if value is None:
        text = "none"
    elif key.endswith("_bytes"):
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
