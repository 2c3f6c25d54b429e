import pytest
import tiny

from forerun.measure.work import main_form, prefill_multiply_adds, step_bytes
from forerun.models import open_checkpoint, record_plan
from forerun.plan.weights import QuantType

QKV = 64 * (64 + 32 + 32)
AFTER_ATTENTION = 64 * 64 + 3 * 64 * 96
HEAD = 64 * tiny.VOCAB_SIZE


@pytest.fixture
def plan(model):
    return record_plan(open_checkpoint(model))


def test_a_step_reads_every_matrix_and_the_cache_so_far(plan):
    weights = (2 * (QKV + AFTER_ATTENTION) + HEAD) * 34 // 32
    assert step_bytes(plan, 10) == weights + 10 * 2 * 32 * 2 * 2


def test_prefill_counts_one_row_past_the_last_attention(plan):
    assert prefill_multiply_adds(plan, 100) == 100 * (2 * QKV + AFTER_ATTENTION) + AFTER_ATTENTION + HEAD


def test_the_main_form_is_that_of_the_layers_and_not_the_head(folder, tmp_path):
    file = tiny.write_gguf(folder, tmp_path / "q4.gguf", "Q4_0")
    assert main_form(record_plan(open_checkpoint(file))) is QuantType.Q4
