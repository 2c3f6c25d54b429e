"""A chat template is a stranger's program: no operation in it may make more than the limit."""

import jinja2.sandbox
import pytest
from stress.mutation import answered_or_refused, fuzz

from forerun import ForerunError
from forerun.chat.template import ChatTemplate
from forerun.load import sandbox
from forerun.models import open_checkpoint

# Each is within the limit, and the product of any two is far past it.
VALUES = (
    "{% set long = 'a \\n\\t' * 20000 %}{% set huge = 10 ** 9 %}{% set many = [long] * 1000 %}"
    "{% set space = namespace(a=many) %}"
)
OPERANDS = [
    "long",
    "huge",
    "many",
    "space",
    "{'a': many}.items()",
    "many | select",
    "''",
    "'a'",
    "2",
    "-huge",
]
OPERANDS += [
    "'%999999999d'",
    "'%*d'",
    "(huge, 1)",
    "'{:999999999}'",
    "'{0:{0}}'",
    "'{0}' * 1000",
    "{97: long}",
]
FILTERS = sorted(jinja2.filters.FILTERS)
METHODS = [name for name in dir(str) if not name.startswith("_")]


@pytest.fixture(scope="module")
def render(tiny_folder):
    tokenizer = open_checkpoint(tiny_folder).tokenizer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sandbox, "MOST_CHARACTERS", 100_000)
        yield lambda source: ChatTemplate(source, tokenizer)._run({})


@pytest.mark.parametrize(
    "expression",
    [
        "'%999999999d' % 1",
        "'%(a(b)).999999999f' % {'a(b)': 1}",
        "'%*d' % (huge, 1)",
        "('%(a)s' * 1000) % {'a': long}",
        "'%999999999d' | format(1)",
        "'{:>999999999}'.format(1)",
        "'{:{}}'.format(1, '999999999')",
        "'{a:999999999}'.format_map({'a': 1})",
        "long.replace('', long)",
        "long | replace(new=long, old='a')",
        "long.join(long)",
        "many | select | join",
        "long.translate({97: long})",
        "long | indent(long)",
        "long | wordwrap(1, wrapstring=long)",
        "[1] | tojson(indent=huge)",
        "many | tojson",
        "many | reverse | sort",
        "many",
        "many ~ ''",
        "raise_exception(many)",
        "long.encode().ljust(huge)",
        "huge.to_bytes(huge, 'big')",
        "1.5 | round(huge, 'ceil')",
        "'' }}{% set x %}{% for _ in long %}{{ long }}{% endfor %}{% endset %}{{ ''",
    ],
)
def test_what_would_be_too_large_is_refused_before_it_is_made(render, expression):
    with answered_or_refused(), pytest.raises(ForerunError, match=r"characters|too large|unsafe"):
        render(f"{VALUES}{{{{ {expression} }}}}")


def test_a_namespace_is_written_without_what_it_holds(render):
    with answered_or_refused():
        assert render(VALUES + "{{ space | upper }}{{ [space] }}") == "<NAMESPACE>[<Namespace>]"


@pytest.mark.parametrize(
    "expression",
    [
        "'%-4s|%5.1f|%%|%*d call_123456789012' % ('a', 2, 3, 4) ~ 7 % 4",
        "'%s=%03d' | format('a', 7)",
        "'{{\"id\": 123456789012}} {:>4} {a!r}'.format(123456789012, a='b')",
        "('a' * 50000) | replace('b', 'c' * 999) | length",
        "range(3) | map('string') | join(', ') ~ '-'.join(['a', 'b'] | select)",
        "[{'a': 1}, {'a': 2}] | sum(attribute='a') ~ missing ~ none ~ [1.26 | round(1)]",
        "'a\\nb' | indent(2, first=true) ~ 'a b' | wordwrap(1)",
    ],
)
def test_ordinary_uses_give_what_jinja_does(render, expression):
    source = f"{{{{ {expression} }}}}"
    assert render(source) == jinja2.sandbox.SandboxedEnvironment().from_string(source).render()


@fuzz()
def test_any_filter_method_or_operator_on_large_operands(render, random):
    subject, *rest = (f"({x})" for x in random.choices(OPERANDS, k=random.choice([1, 2, 2, 3])))
    arguments = ", ".join(rest)
    expression = random.choice(
        [
            f"{subject} | {random.choice(FILTERS)}({arguments})",
            f"{subject}.{random.choice(METHODS)}({arguments})",
            random.choice(["+", "*", "%", "**", "~"]).join([subject, *rest]),
        ]
    )
    with answered_or_refused():
        render(f"{VALUES}{{{{ {expression} }}}}")
