import random
from statistics import fmean

import pytest

from dpojob_api.status.status import Metrics
from dpojob_trainer.reporting.curve import Curve


@pytest.mark.parametrize(("steps", "width"), [(1, 1), (48, 1), (49, 2), (1000, 32)])
def test_points_are_the_means_of_equal_spans_and_leave_out_steps_with_no_value(steps, width):
    curve, draw = Curve(), random.Random(0)
    losses = [None if step % 7 == 3 else draw.random() for step in range(steps)]
    for step, loss in enumerate(losses, 1):
        curve.add(step, Metrics(loss=loss, reward_accuracy=0.5))

    spans = [[loss for loss in losses[start : start + width] if loss is not None] for start in range(0, steps, width)]
    assert [point.loss for point in curve.points()] == [pytest.approx(fmean(span)) if span else None for span in spans]
    assert [point.step for point in curve.points()] == [*range(width, steps, width), steps]
    assert {point.reward_accuracy for point in curve.points()} == {0.5}
