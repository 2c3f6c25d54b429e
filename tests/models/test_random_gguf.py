import runpy
from pathlib import Path

import numpy as np
import pytest
from models.replay import checkpoint_of, replayed

from forerun.models import record_head, record_plan

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "random_gguf.py"))
SHAPES = {
    "hybrid": SCRIPT["SHAPES"]["small"],
    "bitnet": SCRIPT["Shape"]("bitnet-b1.58", 2, 256, 512, 2, 1, 128, 1024, 256, True),
}


@pytest.mark.parametrize(
    ("shape", "kind"), [("hybrid", "PQ2_0"), ("hybrid", "Q4_0"), ("bitnet", "TQ2_0"), ("bitnet", "Q8_0")]
)
def test_a_file_of_random_weights_runs_with_logits_of_a_sane_size(tmp_path, shape, kind):
    kind = SCRIPT["TYPES"][kind]
    SCRIPT["write"](SHAPES[shape], kind, kind, str(tmp_path / "m.gguf"), 0)
    checkpoint = checkpoint_of(tmp_path / "m.gguf", "auto")
    assert np.std(replayed(record_plan(checkpoint))) == pytest.approx(2, rel=0.2)
    assert (record_head(checkpoint) is not None) == (shape == "hybrid")
