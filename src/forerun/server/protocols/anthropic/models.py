"""What Anthropic's clients read in a list of models."""

from datetime import datetime, timezone

from forerun.server.parsing import Json

_YES, _NO = {"supported": True}, {"supported": False}
# What a request may ask for. A template that has no thinking, or no levels, is not an error.
_CAPABILITIES = {
    **dict.fromkeys(("async_tools", "batch", "citations", "code_execution", "pdf_input"), _NO),
    "context_management": _YES
    | {"clear_thinking_20251015": _YES, "clear_tool_uses_20250919": _NO, "compact_20260112": _NO},
    "effort": _YES | dict.fromkeys(("low", "medium", "high", "xhigh", "max"), _YES),
    "server_tools": _NO | {"code_execution": _NO, "web_search": _NO},
    "structured_outputs": _YES,
    "thinking": _YES | {"types": dict.fromkeys(("adaptive", "between_tools", "disabled", "enabled"), _YES)},
}


def model_info(name: str, created: int, context: int | None, sees: bool) -> Json:
    return {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        **dict.fromkeys(("deprecated_at", "retires_at", "line")),
        "max_input_tokens": context,
        "max_tokens": context,
        "capabilities": _CAPABILITIES | {"image_input": _YES if sees else _NO},
    }
