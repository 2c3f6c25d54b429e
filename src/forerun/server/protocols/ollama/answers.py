"""/api/chat and /api/generate."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field, StrictInt

from forerun.chat import Conversation, Tool, Turn
from forerun.chat.infill import Infill
from forerun.errors import ContextOverflowError
from forerun.host.entry import GO_TEMPLATE_ONLY, parse_keep_alive
from forerun.sampling.params import check_tokens
from forerun.server.endpoint import OnModel, PendingReply
from forerun.server.errors import ApiError
from forerun.server.host import Host
from forerun.server.job import check_limits
from forerun.server.parsing import Body, Json, ListOf
from forerun.server.protocols.ollama.bodies import Generating
from forerun.server.protocols.ollama.messages import OllamaMessage, chat_messages, with_images
from forerun.server.protocols.ollama.window import PromptWindow
from forerun.server.protocols.ollama.writer import LineMaker, OllamaWriter, chat_line, generate_line
from forerun.server.protocols.openai.chat import Function
from forerun.server.protocols.spelling import spell
from forerun.server.request import Request
from forerun.server.service import Service

_Prepare = Callable[[Service, PromptWindow], tuple[Request, Json]]  # and what it dropped, for the last line


class OllamaTool(Body):
    function: Function


class OllamaChatBody(Generating):
    messages: ListOf[OllamaMessage] = Field(default_factory=list, description="None only loads the model.")
    tools: ListOf[OllamaTool] = Field(default_factory=list)
    system: str = Field("", description="For messages that have no system message, as Open WebUI sends it.")


class GenerateBody(Generating):
    prompt: str = Field("", description="An empty one only loads the model.")
    suffix: str = Field("", description="The text after the gap that the model is to fill.")
    system: str = ""
    template: str = Field("", description="Only `{{ .Prompt }}`, which is no template, is supported.")
    raw: bool = False
    context: ListOf[StrictInt] = Field(default_factory=list, description="From an earlier reply.")
    images: ListOf[str] = Field(default_factory=list, description="In base64.")


def chat(host: Host, body: OllamaChatBody) -> Any:
    if not body.messages:
        return _load(host, body, chat_line)
    if getattr(body, "images", None) and not any(message.images for message in body.messages):
        raise ApiError(400, "in a chat, images belong in the message that shows them", "images")
    messages = chat_messages(body.messages)
    if body.system and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": body.system})
    functions = [tool.function for tool in body.tools]
    tools = [Tool(x.name, x.description, x.parameters, x.strict) for x in functions]
    return _answer(body, chat_line, partial(_chat_request, body, body.conversation(messages, tools)))


def generate(host: Host, body: GenerateBody) -> Any:
    if not body.prompt and not body.suffix and not body.images:
        return _load(host, body, generate_line)
    if "".join(body.template.split()) not in ("", "{{.Prompt}}"):
        message = "template is not supported; send the finished prompt with raw, or use --chat-template"
        raise ApiError(400, message, "template")
    bare = [name for name in ("suffix", "raw", "template") if getattr(body, name)]
    if bare and (body.system or (body.context and bare != ["template"])):
        other = "system" if body.system else "context"
        raise ApiError(400, f"{bare[0]} leaves no place for {other}; leave one of them out", other)
    if body.images and (unfit := bare or ["context"] * bool(body.context)):
        message = f"{unfit[0]} leaves no place for images; leave one of them out, or use /api/chat"
        raise ApiError(400, message, "images")
    context = not (body.raw or body.suffix or body.images)  # ids cannot hold a picture
    return _answer(body, generate_line, partial(_generate_request, body), context)


def _load(host: Host, body: Generating, line: LineMaker) -> Any:
    def done(reason: str) -> Json:
        return line(body.model) | {"done": True, "done_reason": reason}

    if body.keep_alive is not None and parse_keep_alive(body.keep_alive) == 0:
        host.unload(body.model)
        return done("unload")
    return OnModel(body.model, lambda service: done("load"), body.keep_alive)


def _answer(body: Generating, line: LineMaker, prepare: _Prepare, context: bool = False) -> OnModel:
    body.options.warn_of_unknown()

    def reply(service: Service) -> PendingReply | Json:
        window = PromptWindow(service, body)
        try:
            request, dropped = prepare(service, window)
        except ContextOverflowError as error:
            raise window.refusal(error) from None
        job = service.prepare(request)
        if body.render_only:
            shown = {"rendered_template": spell(service.tokenizer, job.prompts[0])}
            return line(body.model) | {"_debug_info": shown}
        return PendingReply(job, OllamaWriter(service, job, line, body.model, dropped, context), body.stream)

    return OnModel(body.model, reply, body.keep_alive, body.stream)


def _chat_request(
    body: Generating, conversation: Conversation, service: Service, window: PromptWindow
) -> tuple[Request, Json]:
    request = body.request(service, conversation)
    check_limits(request, service.limits)
    conversation, dropped = window.latest_turns(conversation)
    return _bounded(request, service.turn(conversation, request), window), {"dropped_messages": dropped}


def _generate_request(body: GenerateBody, service: Service, window: PromptWindow) -> tuple[Request, Json]:
    engine, request = service.engine, body.request(service, body.prompt)
    check_limits(request, service.limits)
    earlier = check_tokens("context", body.context, service.vocabulary)
    turn = None
    if body.suffix:
        infill = Infill(service.tokenizer, body.model)
        tokens = engine.encode_with(partial(infill.encode, body.prompt, body.suffix))
        request = replace(request, params=infill.ending(request.params))
    elif body.raw or body.template or (_is_base_model(service) and not body.system and not body.images):
        tokens = engine.encode(body.prompt)
    else:
        system = [{"role": "system", "content": body.system}] if body.system else []
        asked = {"role": "user", "content": with_images(body.prompt, body.images)}
        turn = service.turn(body.conversation([*system, asked]), request)
        if body.images:
            return _bounded(request, turn, window), {}
        tokens = turn.tokens
    if earlier and (start := service.tokenizer.encode("")[:1]) == tokens[:1] == earlier[:1]:
        tokens = tokens[len(start) :]  # one BOS
    kept = window.latest_tokens(earlier, len(tokens))
    prompt = replace(turn, tokens=kept + tokens) if turn else kept + tokens
    return _bounded(request, prompt, window), {"dropped_tokens": len(earlier) - len(kept)}


def _is_base_model(service: Service) -> bool:
    """One whose template we cannot run is not: its bare prompt would get a poor answer, and no error."""
    lost = any(GO_TEMPLATE_ONLY in note for note in service.entry.notes)
    return service.engine.chat_template is None and not lost


def _bounded(request: Request, prompt: Turn | list[int], window: PromptWindow) -> Request:
    if isinstance(prompt, Turn):
        prompt = replace(prompt, params=window.bounded(prompt.params, len(prompt.tokens)))
        return replace(request, prompts=[prompt])
    return replace(request, prompts=[prompt], params=window.bounded(request.params, len(prompt)))
