"""OpenAI's /v1/chat/completions: the request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from forerun.chat import Conversation, Tool
from forerun.chat.conversation import effort_level, thinking_for
from forerun.server.endpoint import PendingReply
from forerun.server.errors import ApiError
from forerun.server.messages import without_billing
from forerun.server.parsing import Body, Json, ListOf, Refusals, aliased
from forerun.server.protocols.openai.chat_writer import ChatWriter
from forerun.server.protocols.openai.shapes import CompletionFields
from forerun.server.service import Service


class ChatMessage(Body):
    role: str = Field(json_schema_extra={"enum": ["user", "assistant", "system", "developer", "tool"]})
    content: str | ListOf[Json | str] | None = None
    tool_calls: ListOf[Json] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None

    def as_dict(self) -> Json:
        message: Json = {name: value for name, value in self if value is not None}
        if self.role == "user" and self.content is None:  # its text is likely under a mistaken name
            raise ApiError(400, "a user's message needs content", "messages", "missing_required_parameter")
        if self.role in ("system", "developer"):
            return message | {"content": _unbilled(self.content)}
        return message | {"content": self.content}


def _unbilled(content: Any) -> Any:
    if isinstance(content, list):
        return [_unbilled(part) for part in content]
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return content | {"text": without_billing(content["text"])}
    return without_billing(content) if isinstance(content, str) else content


class Function(Body):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: ListOf[FunctionTool]


class ToolSubset(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ThinkingSetting(Body):
    """As other providers' clients spell it, under `thinking` or `reasoning`."""

    type: Literal["enabled", "disabled", "adaptive", "auto"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = aliased(None, "budget_tokens", "max_tokens", ge=0)

    @property
    def switch(self) -> bool | None:
        if self.type in ("enabled", "disabled"):
            return self.type == "enabled"
        return thinking_for(self.effort) if self.enabled is None else self.enabled


class ChatBody(CompletionFields):
    holds_pictures: ClassVar[bool] = True
    refused: ClassVar[Refusals] = {
        "audio": (),
        "best_of": (1,),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none", "auto"),  # with no `functions`, neither calls any
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: int | None = Field(None, ge=-1)
    max_tokens: int | None = aliased(None, "max_tokens", "n_predict", ge=-1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    tools: ListOf[FunctionTool] = []  # noqa: RUF012 (pydantic copies it)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(
        None, description="A level for the chat template. none and minimal switch thinking off."
    )
    enable_thinking: bool | None = None
    thinking: bool | ThinkingSetting = aliased(ThinkingSetting(), "thinking", "reasoning")
    thinking_budget: int | None = aliased(
        None,
        "thinking_budget",
        "thinking_budget_tokens",
        "thinking_token_budget",
        "reasoning_budget_tokens",
        ge=-1,
        description="Most tokens of reasoning.",
    )
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None

    def conversation(self) -> Conversation:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(choice, ToolSubset):
            names = {tool.function.name for tool in choice.allowed_tools.tools}
            if unknown := names - {function.name for function in functions}:
                message = f"tool_choice allows {min(unknown)!r:.80}, which is not among the tools"
                raise ApiError(400, message, "tool_choice")
            functions, choice = [x for x in functions if x.name in names], choice.allowed_tools.mode
        variables = dict(self.chat_template_kwargs or {})
        if not self.add_generation_prompt and not self.continue_final_message:
            variables["add_generation_prompt"] = False
        continued = self.continue_final_message
        return Conversation(
            messages=[message.as_dict() for message in self.messages],
            tools=[Tool(x.name, x.description, x.parameters, x.strict) for x in functions],
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=None if isinstance(choice, str) else choice.function.name,
            parallel_calls=self.parallel_tool_calls,
            thinking=self._thinks(),
            effort=effort_level(getattr(self.thinking, "effort", None) or self.reasoning_effort),
            continue_final=continued if self.add_generation_prompt else bool(continued),
            variables=variables,
        )

    def budget(self) -> int | None:
        if self.thinking_budget not in (None, -1):
            return self.thinking_budget
        return None if isinstance(self.thinking, bool) else self.thinking.budget_tokens

    def _thinks(self) -> bool | None:
        """An explicit switch goes before an effort, which many clients send unasked."""
        switches = (
            (self.chat_template_kwargs or {}).get("enable_thinking"),
            self.enable_thinking,
            self.thinking if isinstance(self.thinking, bool) else self.thinking.switch,
            thinking_for(self.reasoning_effort),
        )
        return next((switch for switch in switches if isinstance(switch, bool)), None)


def chat(service: Service, body: ChatBody) -> PendingReply:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    top = body.top_logprobs if body.logprobs else None
    job = service.prepare(body.request([body.conversation()], most, top, thinking_budget=body.budget()))
    return PendingReply(job, ChatWriter(service, job, body), body.stream)
