"""Small chat templates, each with the habits of one family of models."""

import json

import tiny
import tokenizers

from forerun.chat import ChatFormat, Tool
from forerun.chat.template import ChatTemplate
from forerun.load import Tokenizer

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"


def _tagged(call, guard="", opening=""):
    return (
        _TOOLS
        + "{% for m in messages %}"
        + guard
        + "<|im_start|>{{ m.role }}\n"
        + _THOUGHT
        + "{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}"
        "<tool_call>\n" + call + "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


HERMES = _tagged(
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}',
    opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
)
# It opens the block of reasoning itself, has no switch for that, and refuses a late system message.
XML = _tagged(
    "<function={{ c.function.name }}>\n{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
    "{% endfor %}</function>",
    guard="{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}",
    opening="<think>\n",
)
# One call in a message, and no text beside it.
LLAMA = (
    _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('one at a time') }}{% endif %}"
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '' }}"
)
TEXT_ARGUMENTS = _tagged(
    """{{ '{"name": "' + c.function.name + '", "arguments": ' + c.function.arguments + '}' }}"""
)
# No system role, and turns must alternate.
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + tiny.TEMPLATE
)
SOURCES = {"hermes": HERMES, "qwen-xml": XML, "llama3": LLAMA, "generic": tiny.TEMPLATE}
TAGS = ["<tool_call>", "</tool_call>", "<|python_tag|>"]

WEATHER = Tool(
    "weather",
    "Tells the weather.",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 60},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "metric": {"type": "boolean"},
        },
        "required": ["city"],
    },
)
WRITE = Tool("write", "Writes a file.", {"properties": {"text": {"type": "string"}, "extra": {}}})
CLOCK = Tool("clock")
TOOLS = [WEATHER, WRITE, CLOCK]


def tokenizer_with(tags=(), special=True):
    backend = tiny.build_tokenizer()
    backend.add_tokens([tokenizers.AddedToken(tag, special=special, normalized=False) for tag in tags])
    return Tokenizer(backend, {}, "tiny")


def chat_format(source, tokenizer=None):
    return ChatFormat(ChatTemplate(SOURCES.get(source, source), tokenizer or tokenizer_with()))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id_, name, **arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def spell(dialect, *calls):
    """What a model of this dialect writes for (name, arguments) pairs."""

    def one(name, arguments):
        if dialect == "llama3":
            return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)
        body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        if dialect == "qwen-xml":
            values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
            inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
            body = f"<function={name}>\n{inner}</function>"
        return f"<tool_call>\n{body}\n</tool_call>"

    return "\n".join(one(*pair) for pair in calls)
