"""GBNF allows the texts that llama.cpp's guide says it does."""

import itertools
import re
from functools import lru_cache

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import SamplingParams
from forerun.errors import GrammarError
from forerun.models import open_checkpoint
from forerun.sampling.grammar import Grammars
from forerun.sampling.lexemes import to_lark
from forerun.sampling.lexicon import Lexicon
from forerun.sampling.matcher import Matcher, Session

JSON = r"""
# Any JSON value
root  ::= value
value ::= ( map | list | text | "-"? [0-9]+ ("." [0-9]+)? | "true" | "null" ) gap
map   ::= "{" gap ( pair ("," gap pair)* )? "}"
pair  ::= text gap ":" gap value
list  ::= "[" gap (
            value ("," gap value)*  # no trailing comma
          )? "]"
text  ::= "\"" ( [^"\\\x00-\x1f] | "\\" ["\\/n] )* "\""
gap   ::= | " " | "\n" [ \t]{0,8}
"""
SUMS = r"""
root  ::= (sum "=" space atom "\n")+
sum   ::= atom ("+" space atom)*
atom  ::= word | [0-9]+ space | "(" space sum ")" space
word  ::= [a-z] [a-z0-9]* space
space ::= [ \n]*
"""


@pytest.fixture(scope="module")
def allows(tiny_folder):
    lexicon = Lexicon(open_checkpoint(tiny_folder), tiny.VOCAB_SIZE)
    grammars = Grammars(lexicon)

    @lru_cache(1)
    def joined(grammar):
        session = Session(grammars, grammars.compile(SamplingParams(grammar=grammar)))
        assert session.join(grammars)
        return session

    def check(grammar, text):
        tokens = [lexicon.ids[bytes([byte])] for byte in text.encode()]
        matcher = Matcher(joined(grammar))
        return all(matcher.advance(token, tentative=True) for token in tokens) and matcher.state.accepting

    return check


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (r'root ::= "\[\]\t\"\\/"', ['[]\t"\\/'], ["[]"]),
        (r'root ::= "\x00\x7f\xe9\u00e8\U0001F600"', ["\0\x7féè😀"], ["\0"]),
        (r'root ::= "\\u0041"', [r"\u0041"], ["A"]),
        (r"root ::= [\]\-/[^]", list("]-/[^"), list(".a\\")),
        ("root ::= [a-] [-b] [+--]", ["--,", "ab+"], ["bb+"]),
        ("root ::= [a&&b~~]", list("a&b~"), ["c"]),
        ("root ::= [^a-z] [ぁ-ゟ]", ["\nあ", "😀あ"], ["aあ", "Aア"]),
        ("root ::= . [^]", ["\n\n", "é😀"], ["a", "abc"]),
        ('root ::= "a" | "b" []', ["a"], ["b", "bb"]),
        ('root ::= "#" [#] # a comment\n', ["##"], ["#"]),
        ('root ::= "a"{ 2 , 3 } "b"{2,} "c"{0} "d"{1}', ["aabbd", "aaabbbd"], ["abbd", "aabd", "aabbcd"]),
        ('root ::= "ab"?+ "c"', ["c", "ababc"], ["ac"]),
        ('root ::= ( | "a") ("b" | ) ()', ["", "a", "ab"], ["ba"]),
        ('root ::= [0-9]+ "0"', ["10", "100"], ["0", "11"]),
        (
            'root ::= a-b a_b A-B start\na-b ::= "1"\na_b ::= "2"\nA-B ::= "3"\nstart ::= "4"',
            ["1234"],
            ["1134"],
        ),
        ('\ufeff# head\r\nroot ::= a\r\na ::= "a" |\r\n  "b"\r\n', ["a", "b"], [""]),
        ('root ::= "(" root ")" root | ""', ["", "(())()"], ["(", "())"]),
        ('root ::= root "+" term | term\nterm ::= [a-z]+ | "(" root ")"', ["ab+(c+d)"], ["a+", "(a"]),
        ('root ::= [0-9]+ "0" | "(" root ")"', ["10", "(100)"], ["0", "(11)"]),
        (SUMS, ["a = 1\n", "a1 +(2\n) = b \nc=d\n"], ["a = 1", "a = 1 b\n"]),
        (JSON, ['{"a": [1.5, {"b\\"": null}],\n  "é" : true }', "[]"], ["[1,]", '{"a"}', '"\n"']),
    ],
)
def test_a_grammar_allows_its_texts_and_no_others(allows, grammar, good, bad):
    assert [text for text in good + bad if allows(grammar, text)] == good


def _joined(pairs, gbnf, regex):
    return f"({gbnf.join(x for x, _ in pairs)})", f"(?:{regex.join(x for _, x in pairs)})"


EXPRESSIONS = st.recursive(
    st.sampled_from([('"a"', "a"), ('"ab"', "(?:ab)"), ('""', "(?:)"), ("[^a]", "[^a]"), (".", ".")]),
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map(lambda pairs: _joined(pairs, " ", "")),
        st.lists(inner, min_size=2, max_size=3).map(lambda pairs: _joined(pairs, " | ", "|")),
        st.builds(
            lambda pair, count: (pair[0] + count, f"(?:{pair[1]}{count})"),
            inner,
            st.sampled_from(["*", "+", "?", "{2}", "{0}", "{1,2}", "{2,}"]),
        ),
    ),
    max_leaves=6,
)


@settings(max_examples=100)
@given(EXPRESSIONS)
def test_a_grammar_with_no_recursion_is_the_regular_expression_of_the_same_shape(allows, expression):
    gbnf, regex = expression
    for text in ("".join(x) for size in range(5) for x in itertools.product("ab", repeat=size)):
        assert allows(f'root ::= part "!"\npart ::= {gbnf}', text + "!") == bool(re.fullmatch(regex, text))


@pytest.mark.parametrize("after", "abc")
@pytest.mark.parametrize(
    "regex",
    ["a*", "a?", "[ab]+", "[ab]{1,2}", "[^a(]*", "a+b?", "(ab)*", "(a|b+)c?", "[ab]*a", "(a?b*){2}", "[^(]*"],
)
def test_a_part_of_a_recursive_grammar_never_swallows_what_must_follow_it(allows, regex, after):
    part = re.sub(r"\[.*?\]|([abc])", lambda found: f'"{found[1]}"' if found[1] else found[0], regex)
    grammar = f'root ::= "(" root ")" | part "{after}"\npart ::= {part}'
    for text in ("".join(x) for size in range(5) for x in itertools.product("abc", repeat=size)):
        assert allows(grammar, f"({text})") == bool(re.fullmatch(regex + after, text))


def test_the_text_in_a_recursive_grammar_is_read_by_the_fast_lexer():
    rules = [line for line in to_lark(JSON).splitlines() if line[0].islower()]
    assert len(rules) == len(["start", "root", "value", "map", "pair", "list"])
    assert not any("/[" in line for line in rules)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('top ::= "a"', "no rule named root"),
        ("root ::= absent", "uses the rule absent, and does not define it"),
        ('root ::= a\na ::= "b', 'on line 2, " is never closed'),
        ('root ::= "a\\', '" is never closed'),
        ("root ::= [a", r"\[ is never closed"),
        ('root ::= ("a"\nb ::= "b")', r"on line 1, \( is never closed"),
        ('root ::= "a")', "closes nothing"),
        ('root ::= "a" | *', "nothing before it to repeat"),
        ('root ::= "a"{,2}', "{ is unexpected"),
        ("root ::= <think>", "< is unexpected"),
        ("root ::= [z-a]", "z-a runs backwards"),
        (r"root ::= [\d]", r"\\d is no character"),
        (r'root ::= "\ud800"', "is no character"),
        (r'root ::= "\U00110000"', "is no character"),
        ('root ::= "a"{3,1}', "runs backwards"),
        ("root ::= root", "allows no token"),
    ],
)
def test_a_faulty_grammar_is_refused_in_one_line_with_the_cause(allows, grammar, cause):
    with pytest.raises(GrammarError, match=cause) as refusal:
        allows(grammar, "")
    assert "\n" not in str(refusal.value)
