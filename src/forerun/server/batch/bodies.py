"""From a line of a batch to the path and the body of the request that it stands for."""

import math
from dataclasses import dataclass, fields
from typing import Any

from forerun.sampling.params import SamplingParams
from forerun.server.errors import ApiError

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
EMBEDDINGS = "/v1/embeddings"
PATHS = (CHAT, COMPLETIONS, RESPONSES, "/v1/messages", EMBEDDINGS)

# A line that sets any name of a group overrides the flags of that whole group.
_GROUPS = (
    {"max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"},
    {"stop", "stop_sequences", "stop_sequence", "stopping_strings"},
    {"logprobs", "top_logprobs"},
    {"repeat_penalty", "repetition_penalty", "rep_pen"},
    {"repeat_last_n", "rep_pen_range", "repetition_penalty_range"},
    {"typical_p", "typ_p", "typical"},
    {"top_n_sigma", "nsigma"},
    {"mirostat", "mirostat_mode"},
    {"seed", "sampler_seed"},
    {"ignore_eos", "ban_eos_token", "bypass_eos"},
    {"samplers", "sampler_priority", "sampler_order", "temperature_last"},
    {"json_schema", "regex", "grammar", "response_format", "output_format"}
    | {"guided_json", "guided_regex", "guided_grammar", "grammar_string"},
)


@dataclass(frozen=True)
class Defaults:
    model: str
    params: SamplingParams
    raw: bool  # a prompt is continued, not put to the model as a user's message

    def flags(self) -> dict[str, Any]:
        values = {item.name: (getattr(self.params, item.name), item.default) for item in fields(self.params)}
        return {name: value for name, (value, default) in values.items() if value != default}


def request_of(line: dict[str, Any], defaults: Defaults) -> tuple[str, dict[str, Any]]:
    enveloped = line.keys() & {"url", "body"} and not line.keys() & {"prompt", "messages"}
    path, body = _enveloped(line) if enveloped else _plain(line, defaults.raw)
    if path == EMBEDDINGS:  # the flags are all about generating
        return path, {"model": defaults.model, **body}
    given = {name for name, value in body.items() if value is not None}
    # Of these only the format counts. In a plain line, `text` is more likely a data set's column.
    if any(isinstance(x := body.get(name), dict) and x.get("format") for name in ("text", "output_config")):
        given.add("json_schema")
    given = given.union(*(group for group in _GROUPS if group & given))
    flags = {name: value for name, value in _spelled(defaults.flags(), path).items() if name not in given}
    strict = flags.pop("strict_schema", True)  # of the flag's schema; a line's own is as on the server
    if "json_schema" in flags and "strict_schema" not in given:
        flags["strict_schema"] = strict
    if not enveloped and "max_tokens" not in given:
        flags.setdefault("max_tokens", -1)  # only OpenAI's format has its default of 16 for a completion
    return path, {"model": defaults.model, **body, **flags}


def _enveloped(line: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if str(line.get("method", "POST")).upper() != "POST":
        raise ApiError(400, f"the method must be POST, not {line['method']!r:.40}", param="method")
    if (path := line.get("url")) not in PATHS:
        raise ApiError(404, f"the url must be one of {', '.join(PATHS)}, not {path!r:.80}", param="url")
    if not isinstance(body := line.get("body"), dict):
        raise ApiError(400, "the body must be a JSON object", param="body")
    return str(path), body


def _plain(line: dict[str, Any], raw: bool) -> tuple[str, dict[str, Any]]:
    body = {
        name: value for name, value in line.items() if name not in ("id", "custom_id") and value is not None
    }
    if ("prompt" in body) == ("messages" in body):
        raise ApiError(400, 'a line needs just one of "prompt", "messages", and "url" with "body"')
    if body.get("prompt") == "":
        raise ApiError(400, "the prompt is empty; give some text", param="prompt")
    if isinstance(body.get("prompt"), str) and not raw:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    return CHAT if "messages" in body else COMPLETIONS, body


def _spelled(flags: dict[str, Any], path: str) -> dict[str, Any]:
    """The flags under the names that this protocol has for them."""
    if flags.pop("json_mode", False):
        flags["json_schema"] = {"type": "object"}
    flags = {name: list(x) if isinstance(x, tuple) else x for name, x in flags.items()}
    if "logit_bias" in flags:
        flags["logit_bias"] = {
            str(token): x if math.isfinite(x) else False for token, x in flags["logit_bias"].items()
        }
    if "prediction" in flags:
        flags["prediction"] = {"type": "content", "content": flags["prediction"]}
    if "logprobs" in flags and path != COMPLETIONS:
        flags |= {"logprobs": True, "top_logprobs": flags["logprobs"]}
    if "logprobs" in flags and path == RESPONSES:
        flags["include"] = ["message.output_text.logprobs"]
    return flags
