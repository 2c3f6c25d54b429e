"""What a grammar's text tells of the cost of one byte, and of one row."""

import json

import pytest

from forerun.sampling.complexity import Complexity

N = 400
RUN = N * N // 2  # each optional part is merged with all that follow it


def in_lark(regex, flags=""):
    return f"start: /{regex}/{flags}"


@pytest.mark.parametrize(
    "part",
    [
        *["a?", "a*?", "a{0,2}", "a{ 0 , 2 }", "(a|)", "(?:|a)", "(?P<n>a)?", "(a?)+", "(a?){2}", "a?(?i)"],
        *[r"\x61?", r"\x{61}?", r"\u0061?", r"\pL?", r"\p{Greek}*", r"\(?", " ?", "(a|$)"],
        *["[a]?", "[]a]?", "[^]a]?", r"[\]]?", "[a[b]c]?", "[[:alpha:]]?", "[(|]?"],
    ],
)
def test_a_run_of_optional_parts_costs_its_square_however_it_is_spelt(part):
    assert Complexity(in_lark(part * N + "b")).work >= RUN


@pytest.mark.parametrize(
    "source",
    [
        in_lark("a ? # [\n" * N, "x"),
        in_lark("(?x)" + "a ? " * N),
        "start: T\nT: " + '"a"? ' * N + '"b"',
        "start: T\nT: " + '["a".."z"] ' * N + '"b"',
        "start: T\nT: " + '"a"~0..2 "" ' * N + '"b"',
        "start: T\nT: " + '~"a" ' * N + '"b"',
        "start: T\nT: " + "A " * N + '"b"\nA: "a" // or\n\n  | ""',
        "start: t\nt[lazy]: " + "/a?/ " * N + '"b"',
        'start: "b"\n%ignore ' + "/a?/ " * N + '"b"',
        "start: T0\n" + "".join(f"T{i}: T{i + 1} T{i + 1}\n" for i in range(9)) + "T9: /a?/",
        "start: T0\n" + "".join(f'T{i}: "a"? T{i + 1}\n' for i in range(N)) + f'T{N}: "b"',
        'start: x\nA: "a"\nx: %lark {\nstart: T\nA: "a"?\nT: ' + "A " * N + '"b"\n}\nT: "b"',
        "start: %json " + json.dumps({"patternProperties": {"a?" * N + "b": {}}}),
        json.dumps({"grammars": [{"lark_grammar": in_lark("a?" * N + "b")}]}),
        "start: T0\n" + "".join(f'T{i}: (T{i + 1} "a")+\n' for i in range(100)) + 'T100: "b"',
    ],
    ids=range(15),
)
def test_such_a_run_is_found_wherever_lark_can_hide_it(source):
    assert Complexity(source).work >= RUN


def test_a_costly_terminal_counts_each_time_that_it_is_used():
    uses = " | ".join(f'"a" R "{n}"' for n in range(50))
    assert Complexity(f"start: T\nT: {uses}\nR: /{'a?' * N}/").work >= 50 * RUN


@pytest.mark.parametrize(
    "source",
    [
        in_lark("a?b" * N),
        in_lark(r"\?[a?]" * N),
        in_lark("|".join(f"colou?r{n}s?" for n in range(N))),
        in_lark("a{0,100000}"),
        'start: "' + "a?" * N + '" # ' + "a?" * N,
        "start: %json " + json.dumps({"description": "a?" * N}),
        "start: T0\n" + "".join(f'T{i}: "[" T{i + 1} "," T{i + 1} "]" | "1"\n' for i in range(7)) + 'T7: "1"',
    ],
    ids=range(7),
)
def test_what_only_looks_like_one_costs_about_its_length(source):
    assert Complexity(source).work <= 10 * N


def test_choices_are_counted_in_rules_and_not_in_terminals_or_text():
    assert Complexity('start: a? ("|" | B)* [a]\n  | a{0,3}\na: /x|y/\nB: "1" | "2"').choices == 6
    assert Complexity('start: b b b "c"\nb: a\na: "a"?').choices == 5


@pytest.mark.parametrize(
    ("change", "values"), [("_", 1), ("set_bit(7)", 2), ("incr([2:5])", 8), ("decr(_)", 2**64)]
)
def test_choices_count_for_each_value_that_a_parameter_may_take(change, values):
    assert Complexity(f'start: p::0x0\np::_ : "a" p::{change} | "b" p::{change} | "c"').choices == 2 * values


@pytest.mark.parametrize("source", ["", "{", ":", "|", "A: A )(", "a: %json {", "A: ? ~", "a: /[/", 'a: "'])
def test_a_malformed_grammar_is_left_for_the_compiler_to_refuse(source):
    assert Complexity(source).work <= 1
