import numpy as np
import pytest

from sb3_polyak.update.warmup import Warmup


@pytest.mark.parametrize("frozen_fraction", [0.0, 0.2])
def test_remaining_is_one_while_frozen_and_then_falls_linearly(frozen_fraction):
    warmup, steps = Warmup(), range(500, 700)
    warmup.begin(500, 100)
    expected = np.interp(steps, [500 + 100 * frozen_fraction, 600], [1, 0])
    assert [warmup.compute_remaining(step, frozen_fraction) for step in steps] == pytest.approx(expected)


def test_remaining_is_zero_without_duration():
    warmup = Warmup()
    assert warmup.compute_remaining(0, 0.2) == 0
    warmup.begin(10, 0)
    assert warmup.compute_remaining(10, 0.2) == 0


def test_begin_is_ignored_until_running_warmup_ends():
    warmup = Warmup()
    warmup.begin(0, 100)
    warmup.begin(99, 1000)
    assert warmup.compute_remaining(100, 0.2) == 0
    warmup.begin(100, 1000)
    assert warmup.compute_remaining(100, 0.2) == 1
