from dataclasses import replace

import numpy as np
import pytest
import random_gguf
from models.replay import checkpoint_of, replayed

from forerun.models import record_head, record_plan

SMALL = {"width": 256, "inner": 256, "heads": 2, "kv_heads": 1, "head_size": 128, "vocabulary": 1024}


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("small", "PQ2_0", {}),
        ("small", "Q4_0", {}),
        ("bitnet-2b", "TQ2_0", {"layers": 2}),
        ("qwen3-30b-a3b", "Q8_0", {"layers": 2, "experts": 9}),
        ("qwen3.6-35b-a3b", "Q4_K_M", {"layers": 4, "experts": 9, "key_heads": 1, "value_heads": 2}),
        ("gpt-oss-20b", "MXFP4_MOE", {"layers": 2, "experts": 5}),
        ("gemma-4-e4b", "Q4_K_M", {"layers": 18}),
    ],
)
def test_a_file_of_random_weights_runs_with_logits_of_a_sane_size(tmp_path, monkeypatch, name, kind, changes):
    monkeypatch.setattr(random_gguf, "_POOL", 4099)
    shape = replace(random_gguf.SHAPES[name], **SMALL | changes)
    random_gguf.write(shape, kind, kind, str(tmp_path / "m.gguf"), 0)
    checkpoint = checkpoint_of(tmp_path / "m.gguf", "auto")
    assert np.std(replayed(record_plan(checkpoint))) == pytest.approx(2, rel=0.2)
    assert (record_head(checkpoint) is not None) == bool(shape.key_heads)
