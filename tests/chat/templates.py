"""Small chat templates, each with the habits of one family of models."""

import json
import re
from functools import cache

import tiny
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from forerun import SamplingParams
from forerun.chat import ChatFormat, Conversation, Tool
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


def _turns(calls, before="", after="", thought="", opening=""):
    """`calls` is the Jinja of one call, `f`, which may look at `loop`."""
    return (
        _TOOLS
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + thought
        + "{{ m.content }}{% if m.tool_calls %}"
        + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}"
        + calls
        + "{% endfor %}"
        + after
        + "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        + opening
        + "{% endif %}"
    )


def _describing(words):
    """It shows tools and results, and of calls it only speaks."""
    return "{% if tools %}" + words + "\n{% endif %}" + _TOOLS + tiny.TEMPLATE


_PAIRS = "{% for key, value in f.arguments.items() %}"
_BARE = "{{ value if value is string else value | tojson }}"
_COMMA = "{{ ', ' if not loop.last }}"
GEMMA = (
    "{% macro show(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for key, value in x.items() %}{{ key }}:{{ show(value) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is sequence %}[{% for item in x %}{{ show(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
) + _turns(
    "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
    thought="{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>"
    "{% endif %}",
)
# One call in a message, whose text stands for its reasoning.
CHANNELS = (
    "Effort: {{ reasoning_effort | default('medium') }}\n" + _TOOLS + "{% for m in messages %}"
    "<|start|>{{ m.role }}{% if m.role != 'assistant' %}<|message|>{{ m.content }}<|end|>"
    "{% elif m.tool_calls %}{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}"
    "{% if m.content or m.thinking %}<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "<|start|>assistant{% endif %} to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json"
    "<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
FAMILIES = {
    "hermes": HERMES,
    "qwen-xml": XML,
    "llama3": LLAMA,
    "gemma": GEMMA,
    "channels": CHANNELS,
    "glm": _turns(
        "<tool_call>{{ f.name }}"
        + _PAIRS
        + "<arg_key>{{ key }}</arg_key><arg_value>"
        + _BARE
        + "</arg_value>{% endfor %}</tool_call>"
    ),
    "flagged": _turns(
        '<invoke name="{{ f.name }}">\n'
        + _PAIRS
        + '<arg name="{{ key }}" string="{{ (value is string) | tojson }}">'
        + _BARE
        + "</arg>\n{% endfor %}</invoke>\n",
        "<calls>\n",
        "</calls>",
    ),
    "mistral": _turns("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral-list": _turns(
        "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}' + _COMMA,
        "[TOOL_CALLS][",
        "]",
    ),
    # It leaves the tools to the system message.
    "deepseek": _turns(
        "<|call_begin|>{{ f.name }}<|sep|>{{ f.arguments | tojson }}<|call_end|>",
        "<|calls_begin|>",
        "<|calls_end|>",
    ).removeprefix(_TOOLS),
    "python": _turns(
        "{{ f.name }}("
        + _PAIRS
        + "{{ key }}={{ ([value] | string)[1:-1] }}"
        + _COMMA
        + "{% endfor %})"
        + _COMMA,
        "<|calls|>[",
        "]<|/calls|>",
    ),
    "lfm2": _describing("List of tools: "),
    "granite": _describing("Answer with <|tool_call|> and a list."),
    "smollm3": _describing("Put a call between <tool_call> and </tool_call>."),
}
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
    return ChatFormat(ChatTemplate((FAMILIES | SOURCES).get(source, source), tokenizer or tokenizer_with()))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id_, name, **arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def checker(dialect, params=None, special=False, tools=TOOLS, **asked):
    """Says whether the grammar lets a model write a text and then stop."""
    tokenizer, backend = tokenizer_with(tags_of(dialect) * special), tiny.build_tokenizer()
    backend.add_special_tokens(tags_of(dialect) * special)
    vocabulary = LLTokenizer(backend.to_str(), eos_token=tiny.EOS)
    conversation = Conversation(messages=[said("user", "Hi")], tools=tools, **asked)
    grammar = chat_format(dialect, tokenizer).prepare(conversation, params or SamplingParams()).params.grammar

    def allows(text):
        matcher = LLMatcher(vocabulary, str(grammar), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        ids = tokenizer.encode(text) if isinstance(text, str) else text
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    return allows


@cache
def dialect_of(name):
    return chat_format(name).prepare(Conversation(messages=[said("user", "Hi")]), SamplingParams()).dialect


def tags_of(name):
    """Those that a tokenizer of this family may have as control tokens."""
    text = spell(name, ("f", {"a": "b"})) + (CHANNELS if name == "channels" else "")
    own = re.findall(r"<\|[^<>]+>|<\w+\|>|\[[A-Z_]+\]|</?(?:tool_call|arg_key|arg_value|calls)>", text)
    return list(dict.fromkeys([*TAGS, *own]))


def spell(family, *calls):
    """What a model of this family writes for (name, arguments) pairs."""
    before, one, separator, after = _SPELLINGS[family]
    return before + separator.join(one(*pair) for pair in calls) + after


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _object(name, arguments):
    return _json({"name": name, "arguments": arguments})


def _members(form, arguments):
    return "".join(
        form.format(key, value if isinstance(value, str) else _json(value), _json(isinstance(value, str)))
        for key, value in arguments.items()
    )


def _python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


_XML, _GLM = "<parameter={}>\n{}\n</parameter>\n", "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
_FLAGGED = '<arg name="{0}" string="{2}">{1}</arg>\n'
_CHANNEL = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{}"
_SPELLINGS = {
    **dict.fromkeys(
        ["hermes", "generic", "smollm3"],
        ("", lambda n, a: f"<tool_call>\n{_object(n, a)}\n</tool_call>", "\n", ""),
    ),
    "qwen-xml": (
        "",
        lambda n, a: f"<tool_call>\n<function={n}>\n{_members(_XML, a)}</function>\n</tool_call>",
        "\n",
        "",
    ),
    "llama3": ("", lambda n, a: _json({"name": n, "parameters": a}), "\n", ""),
    "gemma": ("", lambda n, a: f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>", "", ""),
    "channels": ("", lambda n, a: _CHANNEL.format(n, _json(a)), "<|end|><|start|>assistant", ""),
    "glm": ("", lambda n, a: f"<tool_call>{n}{_members(_GLM, a)}</tool_call>", "", ""),
    "flagged": (
        "<calls>\n",
        lambda n, a: f'<invoke name="{n}">\n{_members(_FLAGGED, a)}</invoke>\n',
        "",
        "</calls>",
    ),
    "mistral": ("", lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{_json(a)}", "", ""),
    "mistral-list": ("[TOOL_CALLS][", _object, ", ", "]"),
    "deepseek": (
        "<|calls_begin|>",
        lambda n, a: f"<|call_begin|>{n}<|sep|>{_json(a)}<|call_end|>",
        "",
        "<|calls_end|>",
    ),
    "python": ("<|calls|>[", _python, ", ", "]<|/calls|>"),
    "lfm2": ("<|tool_call_start|>[", _python, ", ", "]<|tool_call_end|>"),
    "granite": ("<|tool_call|>[", _object, ", ", "]"),
}
