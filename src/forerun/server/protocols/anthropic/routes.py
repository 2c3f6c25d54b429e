"""Anthropic's Messages API: the request's fields, and its routes."""

from typing import ClassVar, Literal

from pydantic import Field

from forerun.chat import Conversation
from forerun.chat.conversation import effort_level
from forerun.server.endpoint import Endpoint, PendingReply
from forerun.server.errors import ApiError
from forerun.server.parsing import Body, Json, Refusals
from forerun.server.protocols.anthropic.messages import chat_messages, offered_tools
from forerun.server.protocols.anthropic.writer import MessageWriter, error_body
from forerun.server.protocols.sampled import CHAT_ONLY, Sampled
from forerun.server.service import Service


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Body):
    type: Literal["json_schema"]
    shape: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class Edit(Body):
    type: str


class ContextManagement(Body):
    edits: list[Edit] = Field(default_factory=list)


class MessagesPrompt(Body):
    """The fields that make the prompt."""

    holds_pictures: ClassVar[bool] = True
    refused: ClassVar[Refusals] = {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": (),
        "thread": (),
    }

    model: str | None = None
    messages: list[Json] = Field(min_length=1)
    system: str | list[Json] = ""
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Choice = Choice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: Json = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        for edit in self.context_management.edits:
            # Which earlier thinking the model sees is its template's affair.
            if not edit.type.startswith("clear_thinking"):
                raise ApiError(400, f"context_management: {edit.type!r:.80} is not supported; leave it out")
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise ApiError(400, "tool_choice.name: a choice of type 'tool' must name one")
        forced = choice.name if choice.type == "tool" else None
        messages, loaded = chat_messages(self.system, self.messages)
        if self.thinking:
            thinking: bool | None = self.thinking.type != "disabled"
        else:  # in this protocol, thinking is off until it is asked for
            thinking = None if "enable_thinking" in self.chat_template_kwargs else False
        return Conversation(
            messages=messages,
            tools=offered_tools(self.tools, loaded | {forced or ""}),
            tool_choice="auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            tool_name=forced,
            parallel_calls=not choice.disable_parallel_tool_use,
            thinking=thinking,
            effort=effort_level(self.output_config.effort),
            variables=self.chat_template_kwargs,
        )


class MessagesBody(MessagesPrompt, Sampled):
    refused: ClassVar[Refusals] = CHAT_ONLY

    max_tokens: int = Field(ge=0)
    stop_sequences: list[str] = Field(default_factory=list)
    stream: bool = False
    output_format: OutputFormat | None = None  # where the beta had it


def _messages(service: Service, body: MessagesBody) -> PendingReply:
    settings: Json = {"max_tokens": body.max_tokens}
    if body.stop_sequences:
        settings["stop"] = body.stop_sequences
    if output := body.output_config.format or body.output_format:
        settings["json_schema"] = output.shape
    thinking = body.thinking or ThinkingConfig(type="disabled")
    budget = None if thinking.type == "disabled" else thinking.budget_tokens
    job = service.prepare(body.to_request([body.conversation()], settings, thinking_budget=budget))
    writer = MessageWriter(job, body.model or service.name, hide_thinking=thinking.display == "omitted")
    return PendingReply(job, writer, body.stream)


def _count_tokens(service: Service, body: MessagesPrompt) -> dict[str, int]:
    return {"input_tokens": service.count(body.conversation())}


ENDPOINTS = [
    Endpoint("/v1/messages", _messages, error_body, "Answer a conversation (Anthropic)"),
    Endpoint(
        "/v1/messages/count_tokens", _count_tokens, error_body, "Count a conversation's tokens (Anthropic)"
    ),
]
