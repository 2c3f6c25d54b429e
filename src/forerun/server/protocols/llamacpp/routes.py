"""llama-server's own routes."""

from pydantic import Field, StrictInt

from forerun.sampling.params import SamplingParams, check_tokens, complete
from forerun.server.endpoint import Endpoint, PendingReply
from forerun.server.parsing import Body, Json
from forerun.server.protocols.llamacpp.completion import CompletionBody, Mixed, generation_settings, tokenize
from forerun.server.protocols.llamacpp.infill import infill
from forerun.server.protocols.llamacpp.writer import LlamaServerWriter, error_body
from forerun.server.protocols.openai.chat import ChatBody
from forerun.server.protocols.spelling import spell
from forerun.server.service import Service

# The server makes up for whichever of these a template lacks.
_CAPABILITIES = (
    *("string_content", "typed_content", "system_role"),
    *("tools", "tool_calls", "parallel_tool_calls", "object_arguments"),
)


class TokenizeBody(Body):
    content: Mixed = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: list[StrictInt] = Field(default_factory=list)


def _complete(service: Service, body: CompletionBody) -> PendingReply:
    job = service.prepare(body.request(service))
    return PendingReply(job, LlamaServerWriter(service, job, body), body.stream)


def _tokenize(service: Service, body: TokenizeBody) -> Json:
    tokens = tokenize(service, body.content, body.add_special, body.parse_special)
    if not body.with_pieces:
        return {"tokens": tokens}
    return {
        "tokens": [{"id": token, "piece": _piece(service.tokenizer.token_bytes(token))} for token in tokens]
    }


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _detokenize(service: Service, body: DetokenizeBody) -> Json:
    return {"content": spell(service.tokenizer, check_tokens("tokens", body.tokens, service.vocabulary))}


def _apply_template(service: Service, body: ChatBody) -> Json:
    return {"prompt": service.format.render(service.sighted(body.conversation()))}


def _props(service: Service) -> Json:
    template = service.engine.chat_template
    defaults = complete(SamplingParams(), service.engine.sampling_defaults, service.vocabulary)
    return {
        "default_generation_settings": {"params": generation_settings(defaults), "n_ctx": service.context},
        "total_slots": service.engine.status().slots,
        "model_alias": service.name,
        "model_path": service.name,  # clients show it; where the file lies is none of their business
        "placement": service.engine.placement,
        "modalities": {"vision": service.sees, "audio": False},
        "endpoint_slots": False,
        "endpoint_props": False,
        "endpoint_metrics": True,
        "chat_template": template or "",
        "chat_template_caps": {f"supports_{feature}": template is not None for feature in _CAPABILITIES},
        "bos_token": service.tokenizer.named.get("bos_token", ""),
        "eos_token": service.tokenizer.named.get("eos_token", ""),
        "build_info": "forerun",
        "is_sleeping": False,
    }


ENDPOINTS = [
    Endpoint("/completion", _complete, error_body, "Continue text (llama-server)", ("/completions",)),
    Endpoint("/infill", infill, error_body, "Write the code between a prefix and a suffix"),
    Endpoint("/tokenize", _tokenize, error_body, "Turn text into token ids"),
    Endpoint("/detokenize", _detokenize, error_body, "Turn token ids into text"),
    Endpoint("/apply-template", _apply_template, error_body, "Show a conversation's prompt"),
    Endpoint("/props", _props, error_body, "The model's context, template and defaults"),
]
