"""What two ranks must agree on before they work together."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from importlib import metadata
from typing import Any

import numpy as np

from forerun.errors import ForerunError
from forerun.mesh.transport import TorchLink
from forerun.plan.ops import HIDDEN, Plan, Rope, Tensor
from forerun.plan.weights import Weight

_PROTOCOL = 2
_READ_BYTES = 4 << 20


def identity(plan: Plan) -> dict[str, Any]:
    try:
        version = metadata.version("forerun")
    except metadata.PackageNotFoundError:
        version = "unknown"
    return {
        "version": f"{version}, protocol {_PROTOCOL}",
        "architecture": _architecture(plan),
        "draft head": HIDDEN in plan.outputs,
        "weights": _fingerprint(plan),
        "weight types": _digest([weight.form.value for weight in plan.weights]),
        "kv": f"{plan.cache.paged[0].keys.value}-{plan.cache.paged[0].values.value}",
    }


def greet(link: TorchLink, agreed: Mapping[str, Any], limits: Sequence[int]) -> list[int]:
    """Both ranks refuse if they differ. Returns the smaller of each of their caches' limits."""
    own = json.dumps({"agreed": agreed, "limits": limits}).encode()
    with link.patient():
        if link.rank == 0:
            link.post(own)
        other = link.fetch()
        if link.rank == 1:
            link.post(own)
    try:
        first, second = map(json.loads, (own, other) if link.rank == 0 else (other, own))
        a, b = first["agreed"], second["agreed"]
        smaller = [int(min(pair)) for pair in zip(first["limits"], second["limits"], strict=True)]
        apart = [f"{x} ({a.get(x)} and {b.get(x)})" for x in {**a, **b} if a.get(x) != b.get(x)]
    except (ValueError, TypeError, KeyError) as error:
        raise ForerunError(
            f"rank {1 - link.rank} is not this version of forerun; install the same"
        ) from error
    if apart:
        raise ForerunError(f"ranks 0 and 1 differ in {', '.join(apart)}; give both the same")
    return smaller


def _fingerprint(plan: Plan) -> str:
    """Of every stored byte: a fine-tune may differ in few."""
    digest = hashlib.sha256()
    for weight in plan.weights:
        step = max(_READ_BYTES // weight.stored.nbytes(weight.columns), 1)
        for start in range(0, weight.rows, step):
            digest.update(np.ascontiguousarray(weight.read(start, min(start + step, weight.rows))).data)
    return digest.hexdigest()[:16]


def _architecture(plan: Plan) -> str:
    """Of the ops and their constants, such as rope's, which a config sets and no weight shows."""
    places = {op.out: i for i, op in enumerate(plan.ops)}

    def plain(value: Any) -> Any:
        match value:
            case tuple():
                return [plain(item) for item in value]
            case Tensor():
                return places[value]
            case Weight():
                return value.shape
            case Rope():
                return value.frequencies.tolist(), value.scale
        return str(value)

    return _digest(
        [[type(op).__name__, *(plain(getattr(op, x.name)) for x in fields(op))] for op in plan.ops]
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
