import math

from forerun.cli.terminal import write_columns, write_json


def test_json_has_null_for_numbers_that_are_not_finite_and_stays_on_one_line(capsys):
    write_json({"top": {1: -math.inf}, "all": (math.nan, 0.5), "text": "\u2028"})
    assert capsys.readouterr().out == '{"top": {"1": null}, "all": [null, 0.5], "text": "\\u2028"}\n'


def test_columns_line_up_and_markup_stays_text(capsys):
    write_columns([("a", "[red]b", "c"), (), ("long", "a last cell runs on")])
    assert capsys.readouterr().out == "a     [red]b  c\n\nlong  a last cell runs on\n"
