import pytest

from forerun.engine.lines import LineLimits


def kept(limits, pieces):
    """The pieces are a second apart."""
    text = b""
    for second, piece in enumerate(pieces):
        text += limits.take(piece, second)
        if limits.reached:
            return text
    return None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"a\n  b\n\t\tc\n   d", None),
        (b"a\n  b\n c", b"a\n  b\n "),
        (b"a\n  b\n\n  c", b"a\n  b\n"),  # to llama-server too, an empty line is not indented
        (b"\nb", b"\n"),
    ],
)
@pytest.mark.parametrize("size", [1, 2, 100])
def test_a_line_with_less_indent_ends_the_text_however_it_is_cut(text, expected, size):
    assert kept(LineLimits(2, 0), [text[at : at + size] for at in range(0, len(text), size)]) == expected


def test_time_runs_out_only_at_a_line_break():
    pieces = [b"a", b"\n", b"b", b"c", b";\n", b"d"]
    assert kept(LineLimits(0, 1500), pieces) == b"a\nbc;\n"
    assert kept(LineLimits(0, 0), pieces) is kept(LineLimits(0, -1), pieces) is None
