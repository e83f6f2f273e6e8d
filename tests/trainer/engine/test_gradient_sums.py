from tests.support.gradient_sums import assert_exact, measure_in_place_of_training, measured
from tests.support.ranks import attempt


def test_gradients_of_16_bits_add_up_exactly_on_every_stage(work, tmp_path):
    run = attempt(work, tmp_path, tamper=measure_in_place_of_training)
    assert_exact(measured(run))
    assert len(run.log().splitlines()) == 1, "DeepSpeed printed something"
