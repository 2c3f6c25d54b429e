"""OpenAI's Responses API, without state: the request's fields, and its routes."""

from typing import ClassVar, Literal

from pydantic import Field

from forerun.chat import Conversation
from forerun.chat.conversation import effort_level, thinking_for
from forerun.server.endpoint import Endpoint, PendingReply
from forerun.server.errors import ApiError, Overflow
from forerun.server.parsing import Body, Json, Refusals, aliased
from forerun.server.protocols.openai.shapes import error_body
from forerun.server.protocols.responses.messages import chat_messages
from forerun.server.protocols.responses.tools import Mode, Toolbox
from forerun.server.protocols.responses.writer import ResponseEvents, ResponseWriter
from forerun.server.protocols.sampled import CHAT_ONLY, Sampled
from forerun.server.service import Service


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    shape: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextConfig(Body):
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(Body):
    effort: str | None = None


class ResponsesPrompt(Body):
    """The fields that make the prompt."""

    holds_pictures: ClassVar[bool] = True
    refused: ClassVar[Refusals] = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "previous_response_id": (),
        "prompt": (),
    }

    model: str | None = None
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Mode | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    chat_template_kwargs: Json = Field(default_factory=dict)

    def read(self) -> tuple[Conversation, Toolbox]:
        toolbox = Toolbox(self.tools)
        messages = chat_messages(self.instructions, self.input, toolbox)
        if not messages:
            raise ApiError(400, "input holds no message; give at least one", param="input")
        tools, mode, name = toolbox.choose(self.tool_choice)
        conversation = Conversation(
            messages=messages,
            tools=tools,
            tool_choice=mode,
            tool_name=name,
            parallel_calls=self.parallel_tool_calls,
            thinking=thinking_for(self.reasoning.effort),
            effort=effort_level(self.reasoning.effort),
            variables=self.chat_template_kwargs,
        )
        return conversation, toolbox


class ResponsesBody(ResponsesPrompt, Sampled):
    refused: ClassVar[Refusals] = CHAT_ONLY

    max_output_tokens: int | None = aliased(
        None, "max_output_tokens", "max_completion_tokens", "max_tokens", ge=0
    )
    stream: bool = False
    text: TextConfig = TextConfig()
    include: list[str] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0)
    metadata: Json = Field(default_factory=dict)
    thinking_budget: int | None = Field(None, ge=0)

    def settings(self) -> Json:
        settings: Json = {"max_tokens": self.max_output_tokens}
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            settings["logprobs"] = self.top_logprobs
        form = self.text.format
        if form.type == "json_object":
            settings["json_mode"] = True
        elif form.type == "json_schema":
            if form.shape is None:
                raise ApiError(
                    400, "text.format of type json_schema needs a schema", param="text.format.schema"
                )
            settings |= {"json_schema": form.shape, "strict_schema": bool(form.strict)}
        return settings

    def echo(self, service: Service, toolbox: Toolbox) -> Json:
        """The settings that a response repeats."""
        plain = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
        return self.model_dump(include=plain | {"temperature", "tool_choice", "top_logprobs", "top_p"}) | {
            "model": self.model or service.name,
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "tools": toolbox.kept,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }


def _respond(service: Service, body: ResponsesBody) -> PendingReply | bytes:
    conversation, toolbox = body.read()
    request = body.to_request([conversation], body.settings(), thinking_budget=body.thinking_budget)
    echo = body.echo(service, toolbox)
    try:
        job = service.prepare(request)
    except Overflow as error:
        if not body.stream:
            raise
        events = ResponseEvents(echo)  # OpenAI reports it inside the stream, and agents look only there
        return events.opening() + events.failure(error)
    echo |= {"temperature": job.params.temperature, "top_p": job.params.top_p}
    writer = ResponseWriter(echo, job, toolbox, service.tokenizer)
    return PendingReply(job, writer, body.stream)


def _input_tokens(service: Service, body: ResponsesPrompt) -> Json:
    return {"object": "response.input_tokens", "input_tokens": service.count(body.read()[0])}


ENDPOINTS = [
    Endpoint(
        "/v1/responses", _respond, error_body, "Answer a list of items (OpenAI Responses)", ("/responses",)
    ),
    Endpoint(
        "/v1/responses/input_tokens",
        _input_tokens,
        error_body,
        "Count a list of items' tokens (OpenAI Responses)",
    ),
]
