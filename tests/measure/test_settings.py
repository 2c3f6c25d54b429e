import pytest

from forerun import ForerunError
from forerun.measure.settings import BenchSettings, Heads, LongContext, Workload
from forerun.options import Options

ATTENTION = {"attention": True}


def test_depths_and_shapes_come_in_lists():
    wanted = LongContext(attention=True, depth=["64K, 7000", "16k"], shape=["8x128x4,32x64"])
    assert wanted.depths == [7000, 16384, 65536]
    assert wanted.shapes == [Heads(8, 128, 4), Heads(32, 64, 1)]


@pytest.mark.parametrize(
    ("wanted", "others", "cause"),
    [
        ({"depth": ["deep"]}, {}, "such as 7000"),
        ({"depth": ["0"]}, {}, "such as 7000"),
        ({"depth": ["1K,2K"]}, {}, "one depth"),
        ({"shape": ["4x64"]}, {}, "need --attention"),
        ({"ab": "speed"}, {}, "scan-once"),
        (ATTENTION | {"shape": ["4x70"]}, {}, "multiple of 16"),
        (ATTENTION | {"ab": "prefilter"}, {}, "no part of attention"),
        (ATTENTION, {BenchSettings: {"peer": "llama.cpp"}}, "--peer has no effect"),
        (ATTENTION, {Options: {"weights": "q4"}}, "--weights has no effect"),
        (ATTENTION | {"kv_types": ["q4"]}, {Options: {"kv": "q8"}}, "--kv has no effect"),
        ({"depth": ["1K"]}, {Workload: {"prompts": "builtin"}}, "--prompts has no effect"),
        ({"depth": ["1K"]}, {Options: {"draft": "lookup"}}, "--draft has no effect"),
        ({"depth": ["1K"]}, {BenchSettings: {"only": ["rows"]}}, "decode or prefill"),
        ({"ab": "alignment"}, {BenchSettings: {"peer": "llama.cpp"}}, "--peer has no effect"),
        ({"ab": "alignment"}, {Options: {"device": "reference"}}, "reference backend"),
    ],
)
def test_a_flag_that_is_bad_or_would_have_no_effect_is_refused(wanted, others, cause):
    groups = [group(**others.get(group, {})) for group in (BenchSettings, Workload, Options)]
    with pytest.raises(ForerunError, match=cause):
        LongContext(**wanted).check_against(*groups)


def test_asking_for_no_draft_is_no_mistake():
    assert (
        LongContext(depth=["1K"]).check_against(BenchSettings(), Workload(), Options(draft=["off"])) is None
    )
