"""llama-server's `samplers`, which its clients send on every route."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.sampling.params import SamplingParams
from forerun.server.errors import ApiError
from forerun.server.parsing import Json

# In the order that they run here, each with the settings that switch it off.
SAMPLERS: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    "temperature": {"temperature": 1.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
}
_OTHER_NAMES = {"e": "penalties", "t": "temperature", "k": "top_k", "p": "top_p", "m": "min_p"} | {
    "temp": "temperature",
    "nucleus": "top_p",
}


def only_listed(params: SamplingParams, names: Sequence[str]) -> SamplingParams:
    """A string of `names` has a letter for each."""
    listed = [_OTHER_NAMES.get(name, name.replace("-", "_")) for name in names]
    params = replace(
        params, **{k: off[k] for name, off in SAMPLERS.items() if name not in listed for k in off}
    )
    # Temperature may stand anywhere: llama-server's own order has it last, and clients send that unasked.
    ordered = [name for name in SAMPLERS if name != "temperature" and _asked_for(params, name)]
    if [name for name in listed if name in ordered] != ordered:
        raise ApiError(400, f"samplers in another order are not supported; list {ordered}", "samplers")
    return params


def _asked_for(params: SamplingParams, sampler: str) -> bool:
    """By the request itself, which is not to be refused over a default of the model's."""
    given = {name: getattr(params, name) for name in SAMPLERS[sampler]}
    return any(
        x not in (None, SAMPLERS[sampler][name]) and (name, x) != ("top_k", -1) for name, x in given.items()
    )
