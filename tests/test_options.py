from dataclasses import fields

import pytest

from forerun import LLM, ForerunError
from forerun.options import Options, format_size, parse_size

BAD = {
    "weights": ["q3", None, 8],
    "kv": ["f64", None],
    "kv_layout": ["0124", "0213-", "tiled-0213-0132", "auto-tiled", 213, None],
    "compute_layout": ["0132", "0123-0213", 213],
    "gpu_layers": [-1, 2.5, "all"],
    "cpu_experts": [-1, True],
    "context": [0, 1.5, "64", True],
    "threads": [0, -1, 2000, 2.0],
    "device": ["tpu", ["cpu"]],
    "memory": ["lots", "", "4XB", -1, True, float("nan"), float("inf"), [1]],
    "prefill_chunk": [0, 5000, None],
    "chat_template": [3, b"{{ x }}"],
    "chat_template_kwargs": ["{}", [1]],
    "draft": [None, 3, ["off", "auto"], "mtp"],
    "verify": ["exact", None],
    "draft_weights": ["bf16", None],
    "draft_rows": [-1, 65, 1.5],
    "draft_depth": [0, 65],
    "draft_branches": [0, True],
    "draft_split": [-0.1, 1.1, None],
    "draft_costs": [3, b"costs.json", ""],
    "recurrent_state": ["q8", None],
    "attention_speculation": [-0.1, "0.1", True, float("nan")],
    "attention_window": [0, 1.5, None],
    "devices": ["tpu,tpu", 2],
    "device_timeout": [-1, "60", None],
    "lora": [3, b"adapter", ["a"]],
    "mmproj": [3],
    "disk_cache": ["lots", "", -1, True, [1]],
}


@pytest.mark.parametrize("name", [item.name for item in fields(Options) if "spec" in item.metadata])
def test_a_bad_value_gets_one_line_that_names(tiny_folder, name):
    for value in BAD[name]:
        with pytest.raises(ForerunError, match=name) as caught:
            LLM(tiny_folder, **{name: value})
        assert "\n" not in str(caught.value)


def test_a_misspelt_option_gets_the_nearest_name(tiny_folder):
    with pytest.raises(ForerunError, match="'treads'; did you mean 'threads'"):
        LLM(tiny_folder, treads=2)


@pytest.mark.parametrize(
    ("size", "count"),
    [(123, 123), ("10 B", 10), ("4GB", 4 * 10**9), ("4G", 4 << 30), (" 1.5 mib", 3 << 19), (2e9, 2 * 10**9)],
)
def test_sizes_are_read_in_decimal_and_binary_units(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize(
    ("count", "size"),
    [(50_000, "50 kB"), (1_234_000, "1.23 MB"), (999_900_000, "1000 MB"), (3.5e9, "3.5 GB")],
)
def test_sizes_are_written_without_exponents(count, size):
    assert format_size(count) == size
