"""The order of the samplers, and DRY's breakers, as other servers' clients spell them."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress

from forerun.errors import ForerunError
from forerun.sampling.order import DEFAULT_ORDER, sampler_name, split_names
from forerun.server.errors import ApiError

# Each stands for ours. A sampler that we lack stands for none: it is off, or its own field has been refused.
_OTHER_NAMES = {
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), "penalties"),
    "top_p_top_k": "top_k top_p",
    **dict.fromkeys(("adaptive_p", "dynamic_temperature", "quadratic", "quadratic_sampling", "infill"), ""),
    **dict.fromkeys(("tfs", "tfs_z", "top_a", "epsilon_cutoff", "eta_cutoff"), ""),
    **dict.fromkeys(("encoder_repetition_penalty", "no_repeat_ngram"), ""),
    "mirostat": "",  # it has a place of its own
}
_LETTERS = dict(zip("edtskypmx", DEFAULT_ORDER, strict=True)) | dict.fromkeys("afi", "")
_KOBOLD_NUMBERS = ("top_k", "", "top_p min_p", "", "typ_p", "temperature top_n_sigma", "penalties")


def llama_order(samplers: str | Sequence[str]) -> list[str]:
    """llama-server's `samplers`: names, or a string with a letter for each. The rest are off."""
    if not isinstance(samplers, str):
        return _ours(samplers)
    return _ours(map(_LETTERS.__getitem__, samplers) if set(samplers) <= _LETTERS.keys() else [samplers])


def webui_order(priority: str | Sequence[str], temperature_last: bool) -> list[str]:
    """text-generation-webui's `sampler_priority`. The rest come after those that it lists."""
    try:
        listed = _ours([priority] if isinstance(priority, str) else priority)
    except ApiError as error:
        message = error.message.replace("samplers", "sampler_priority", 1)
        raise ApiError(400, message, "sampler_priority") from None
    order = dict.fromkeys([*listed, *DEFAULT_ORDER])
    return sorted(order, key=lambda name: temperature_last and name == "temperature")


def kobold_order(numbers: Sequence[int]) -> list[str]:
    """KoboldCpp's `sampler_order`. The rest are off, but DRY comes first and XTC last."""
    if not all(0 <= number < len(_KOBOLD_NUMBERS) for number in numbers):
        raise ApiError(400, "sampler_order must hold numbers from 0 to 6", "sampler_order")
    return list(dict.fromkeys(_ours(["dry", *(_KOBOLD_NUMBERS[number] for number in numbers), "xtc"])))


def breakers(given: str | Sequence[str]) -> list[str]:
    """A list, its JSON with or without the brackets, or texts between commas."""
    texts = given
    if isinstance(given, str):
        texts = given.split(",")
        with suppress(ValueError, RecursionError):
            parsed = json.loads(given if given.lstrip().startswith("[") else f"[{given}]")
            texts = parsed if all(isinstance(text, str) for text in parsed) else texts
    return [text for text in texts if text]


def _ours(texts: Iterable[str]) -> list[str]:
    names = (_OTHER_NAMES.get(name.lower().replace("-", "_"), name) for name in split_names(texts))
    try:
        return [sampler_name(name) for name in split_names(names)]
    except ForerunError as error:
        raise ApiError(400, str(error), "samplers") from None
