import numpy as np
import pytest

from forerun.load.lora_merge import WeightUpdate, low_rank, merged
from forerun.plan.weights import QuantType, Weight, decode, encode

_SHAPE = (200, 256)


def factors(rank):
    rng = np.random.default_rng(rank)
    sizes = 10.0 ** rng.uniform(-2, 2, (1, _SHAPE[0], 1))
    up, down = rng.standard_normal((1, _SHAPE[0], rank)) * sizes, rng.standard_normal((1, rank, _SHAPE[1]))
    return up.astype(np.float32), down.astype(np.float32)


def product(up, down, scale=1.0):
    return low_rank("w", _SHAPE, lambda: (up, down), scale, "adapter")


def stored_as(form):
    raw = encode(np.random.default_rng(0).standard_normal(_SHAPE, np.float32), form)
    return Weight("w", _SHAPE, form, form, lambda start, stop: raw[start:stop])


@pytest.mark.parametrize("rank", [1, 16, 200])
def test_the_product_is_close_to_the_true_one(rank):
    up, down = factors(rank)
    truth = 0.3 * up[0].astype(np.float64) @ down[0]
    error = np.abs(product(up, down, 0.3).floats() - truth).max(axis=1)
    assert (error < 2e-6 * np.abs(truth).max(axis=1)).all()


def test_the_order_of_a_sum_changes_no_bit():
    """Large terms that cancel leave a rounding error in any sum that is not exact."""
    up, down = factors(64)
    up[..., 32:], down[:, 32:] = -up[..., :32], down[:, :32]
    order = np.random.default_rng(1).permutation(64)
    assert not product(up[..., order], down[:, order], 0.3).floats().any()


@pytest.mark.parametrize("form", [QuantType.BF16, QuantType.Q8])
def test_rows_have_the_same_bits_however_they_are_read(form):
    lengths = stored_as(QuantType.F32).floats()[0, :200].copy()
    magnitudes = Weight("m", (200,), QuantType.F32, QuantType.F32, lambda *_: lengths[None].view(np.uint8))
    weight = merged(stored_as(form), [WeightUpdate(product(*factors(16)), magnitudes)])
    pieces = [weight.read(start, stop) for start, stop in ((0, 1), (1, 1), (1, 67), (67, 200))]
    assert np.concatenate(pieces).tobytes() == weight.read(0, 200).tobytes()


@pytest.mark.parametrize("form", [QuantType.BF16, QuantType.Q8, QuantType.Q4])
def test_an_update_far_below_a_step_survives_rounding(form):
    rng, base = np.random.default_rng(2), stored_as(form)
    up, down = rng.standard_normal((1, 200, 16), np.float32), rng.standard_normal((1, 16, 256), np.float32)
    delta = product(up, down, 0.001 / 4)
    weight = merged(base, [WeightUpdate(delta)])
    change, wanted = decode(encode(weight.floats(), weight.form), weight.form) - base.floats(), delta.floats()
    assert (change * wanted).sum() / (wanted * wanted).sum() == pytest.approx(1, abs=0.1)
    assert change.std() < 0.01
