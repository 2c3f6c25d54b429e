import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.engine.text import TextStream

LETTERS = "abé😀"


def before_the_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@settings(max_examples=500)
@given(
    st.text(LETTERS, max_size=12),
    st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3),
    st.sets(st.integers(0, 48)),
)
def test_the_text_does_not_depend_on_where_tokens_end(text, stops, cuts):
    stream, data, shown = TextStream(stops), text.encode(), ""
    for start, end in itertools.pairwise([0, *sorted(cuts), None]):
        if not stream.stopped:
            shown += stream.push(data[start:end])
    assert (shown + stream.flush(), stream.stopped) == before_the_first_stop(text, stops)


def test_only_what_could_open_a_stop_is_held():
    stream = TextStream(["aab"])
    assert [stream.push(bytes([byte])) for byte in b"xaaac"] == ["x", "", "", "a", "aac"]


def test_bytes_that_can_never_be_a_character_are_replaced_and_an_unfinished_one_is_dropped():
    stream = TextStream([])
    assert stream.push(b"a\xffb\xf0\x9f") + stream.flush() == "a\ufffdb"
