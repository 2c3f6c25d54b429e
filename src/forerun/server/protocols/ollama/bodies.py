"""What Ollama's requests have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field, StrictBool, StrictFloat, model_validator

from forerun.chat import Conversation, Tool
from forerun.chat.conversation import effort_level, thinking_for
from forerun.server.parsing import Body, Json, aliased
from forerun.server.protocols.ollama.options import OPTION_NAMES, OllamaOptions
from forerun.server.request import Prompt, Request
from forerun.server.service import Service

_PENALTY_WINDOW = 64  # tokens; the penalties that people set for Ollama were chosen with it


class Named(Body):
    model: str

    @model_validator(mode="before")
    @classmethod
    def _take_either_name(cls, data: Any) -> Any:
        """`name` is the older field. Go's clients send both, and leave one empty."""
        if not isinstance(data, dict):
            return data
        name = data.get("model") or data.get("name")
        return {key: x for key, x in data.items() if key != "model"} | ({"model": name} if name else {})


class Loading(Named):
    keep_alive: StrictFloat | str | None = Field(
        None, description="How long the model then stays loaded: seconds, or such as 10m. Negative: for ever."
    )


class Generating(Loading):
    holds_pictures: ClassVar[bool] = True

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: StrictBool | Literal["low", "medium", "high", "max"] | None = None
    options: OllamaOptions = Field(default_factory=lambda: OllamaOptions.model_validate({}))
    truncate: bool = Field(True, description="Drop the oldest turns if the prompt is over num_ctx.")
    shift: bool = Field(True, description="Let the answer go past num_ctx, up to the model's context.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    render_only: bool = aliased(False, "_debug_render_only", description="Reply with the prompt.")

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, data: Any) -> Any:
        """Open WebUI puts `num_predict` beside the options, and people do so with the others."""
        if not isinstance(data, dict) or not isinstance(data.get("options"), dict | None):
            return data
        options = {name: x for name, x in (data.get("options") or {}).items() if x is not None}
        return data | {"options": {name: x for name, x in data.items() if name in OPTION_NAMES} | options}

    def conversation(self, messages: Sequence[Json], tools: Sequence[Tool] = ()) -> Conversation:
        think = self.options.reasoning_effort if self.think is None else self.think
        return Conversation(
            messages=messages,
            tools=tools,
            thinking=think if isinstance(think, bool) else thinking_for(think),
            effort=None if isinstance(think, bool) else effort_level(think),
            other_roles=True,  # Granite has `control` and `document`
        )

    def most_tokens(self, service: Service) -> int | None:
        asked = self.options.num_predict
        most: int | None = service.sampling.get("max_tokens") if asked is None else asked
        return most if most and most > 0 else None

    def request(self, service: Service, prompt: Prompt) -> Request:
        options = self.options
        settings: Json = {"max_tokens": self.most_tokens(service)}
        if self.logprobs:
            settings["logprobs"] = self.top_logprobs
        if self.format == "json":
            settings["json_mode"] = True
        elif self.format != "":
            settings["json_schema"] = self.format
        if "repeat_last_n" not in {*options.model_fields_set, *service.sampling}:
            settings["repeat_last_n"] = _PENALTY_WINDOW
        request = options.to_request([prompt], settings)
        return replace(request, stated={*request.stated, *options.model_fields_set, *settings})
