import random
from statistics import fmean

import pytest

from dpojob_api.status.status import Metrics
from dpojob_trainer.reporting.curve import Curve


@pytest.mark.parametrize(("steps", "width"), [(1, 1), (48, 1), (49, 2), (1000, 32)])
def test_points_are_the_means_of_equal_spans_and_leave_out_steps_with_no_value(steps, width):
    curve, draw = Curve(), random.Random(0)
    losses = [None if it % 7 == 3 else draw.random() for it in range(steps)]
    for step, loss in enumerate(losses, 1):
        curve.add(step, Metrics(loss=loss, reward_accuracy=0.5))

    spans = [[it for it in losses[start : start + width] if it is not None] for start in range(0, steps, width)]
    assert [it.loss for it in curve.points()] == [pytest.approx(fmean(it)) if it else None for it in spans]
    assert [it.step for it in curve.points()] == [*range(width, steps, width), steps]
    assert {it.reward_accuracy for it in curve.points()} == {0.5}
