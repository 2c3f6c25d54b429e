import json

import tiny


def test_info_names_the_instruction_set_in_use(forerun):
    facts = json.loads(forerun("info", "--json").stdout)
    assert facts["threads"] >= 1
    assert (
        facts["threads"] <= facts["logical_cpus"] >= sum(facts["cores"].values()) >= facts["numa_nodes"] > 0
    )
    assert facts["model"] is None
    slowest = facts["usable_instruction_sets"][-1]
    forced = forerun("info", env={"FORERUN_ISA": slowest}).stdout
    assert ["instruction", "set", slowest] in [line.split() for line in forced.splitlines()]


def test_info_describes_a_model_that_would_not_fit_in_memory(forerun, folder):
    facts = json.loads(forerun("info", folder, "--json", "--memory", "1kB").stdout)["model"]
    assert facts["parameters"] == sum(value.size for _, value in tiny.read_tensors(folder))
    assert (facts["layers"], facts["heads"], facts["kv_heads"], facts["context"]) == (2, 4, 2, 1 << 20)
    assert facts["cache_per_token_bytes"] == 2 * 2 * 16 * 2 * 2
    assert facts["weights_loaded_bytes"] < facts["weights_stored_bytes"]
    assert facts["end_tokens"] == {"2": "<|im_end|>"}
    assert facts["sampling_defaults"] == {"temperature": 0.5}


def test_info_prints_a_model_as_text(forerun, model):
    text = forerun("info", model, "--device", "cpu").stdout
    assert "q8, as stored" in text
    assert "2: <|im_end|>" in text
    assert ["placement", "the", "CPU"] in [line.split() for line in text.splitlines()]
