"""Orders of turns that clients send, through templates that refuse them as published ones do."""

import re

import pytest
import tiny

from forerun.chat import ChatFormat, Conversation, Tool, tool_call, tool_result
from forerun.chat.template import ChatTemplate
from forerun.load import Tokenizer

_BODY = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def refusing(condition, opening=""):
    return opening + "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}" + _BODY


# Users and answers alternate, whatever calls and results lie between them, and no answer is empty.
ALTERNATING = (
    "{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') or (m.role == 'assistant' and not m.content) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + _BODY
)
NEEDS_A_USER = refusing("not messages | selectattr('role', 'eq', 'user') | list")
TOOLS_GO_WITH_A_USER = refusing(
    "tools and (not turns or turns[0].tool_calls)",
    "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}",
)
RESULTS_NEED_CALLS = refusing(
    "messages | selectattr('role', 'eq', 'tool') | list and not messages | selectattr('tool_calls') | list"
)
MESSAGES = {
    "S": {"role": "system", "content": "S"},
    "U": {"role": "user", "content": "U"},
    "A": {"role": "assistant", "content": "A"},
    "_": {"role": "assistant", "content": ""},
    "c": {"role": "assistant", "tool_calls": [tool_call("1", "tide", {"port": "Leith"})]},
    "R": tool_result("1", "R"),
}


def turns(source, letters, tools=False):
    """Each turn of the prompt as its role's first letter and its text, without markup."""
    template = ChatTemplate(source, Tokenizer(tiny.build_tokenizer(), {}, "tiny"))
    asked = Conversation(messages=[MESSAGES[x] for x in letters], tools=[Tool("tide")] * tools)
    text = re.sub(r"(?s)<tool_call>.*?</tool_call>", "call", ChatFormat(template).render(asked))
    text = re.sub(r"</?tool_response>|\s", "", text)
    return " ".join(f"{role[0]}:{said}" for role, said in re.findall(r"<\|im_start\|>(\w+):([^<]*)", text))


@pytest.mark.parametrize(
    ("source", "letters", "tools", "expected"),
    [
        (ALTERNATING, "AU", False, "u: a:A u:U a:"),
        (ALTERNATING, "SAAU", True, "s:S u: a:AA u:U a:"),
        (ALTERNATING, "A", False, "u: a:A"),
        (ALTERNATING, "U_U", False, "u:UU a:"),
        (ALTERNATING, "UcRU", True, "u:U a:call t:R a:OK. u:U a:"),
        (ALTERNATING, "SRU", True, "s:S u:RU a:"),
        (NEEDS_A_USER, "S", False, "s:S u: a:"),
        (NEEDS_A_USER, "SA", False, "s:S u: a:A"),
        (NEEDS_A_USER, "ScR", True, "s:S u: a:call t:R a:"),
        (NEEDS_A_USER, "SAU", True, "s:S a:A u:U a:"),
        (TOOLS_GO_WITH_A_USER, "S", False, "s:S a:"),
        (TOOLS_GO_WITH_A_USER, "S", True, "s:S u: a:"),
        (TOOLS_GO_WITH_A_USER, "ScRU", True, "s:S u: a:call t:R u:U a:"),
        (RESULTS_NEED_CALLS, "SRU", True, "s:S u:R u:U a:"),
    ],
    ids=lambda value: str(value)[:5],
)
def test_an_order_that_the_template_refuses_is_mended_and_nothing_is_lost(source, letters, tools, expected):
    assert turns(source, letters, tools) == expected


def test_a_template_that_takes_any_order_gets_the_clients():
    assert turns(_BODY, "SAU_URcRU", True) == "s:S a:A u:U a: u:U t:R a:call t:R u:U a:"
    assert turns(_BODY, "S") == "s:S a:"
