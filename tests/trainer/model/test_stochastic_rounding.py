import pytest
import torch

from dpojob_trainer.model import stochastic_rounding

NARROW = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def samples(count):
    """Of both signs, from fp16's subnormals up."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, generator=generator) * 10 ** (torch.rand(count, generator=generator) * 11 - 8)


@NARROW
@pytest.mark.parametrize("start", [1.0, -1.0, 0.03125, -3.0])
@pytest.mark.parametrize("share", [0.01, 0.3, -0.01, -0.2])
def test_update_far_below_a_rounding_step_survives_in_the_mean(dtype, start, share):
    update = share * torch.finfo(dtype).eps * abs(start)
    rounded = stochastic_rounding.rounded(torch.full((10**6,), start + update, dtype=torch.float64), dtype, "weight")
    assert float(rounded.double().mean()) - start == pytest.approx(update, rel=0.04)


@NARROW
def test_value_goes_to_one_of_its_two_neighbours(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    every, values = every[every.isfinite()].unique(), samples(10**5)
    above = torch.searchsorted(every, values)
    rounded = stochastic_rounding.rounded(values, dtype, "weight").float()
    assert ((rounded == every[above]) | (rounded == every[above - 1])).all()


@NARROW
def test_value_that_the_type_holds_stays_as_it_is(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    torch.testing.assert_close(
        stochastic_rounding.rounded(every.float(), dtype, "w"), every, atol=0, rtol=0, equal_nan=True
    )


def test_draws_follow_from_the_name_and_the_place_however_the_tensor_is_cut(monkeypatch):
    values = samples(1000)
    whole = stochastic_rounding.rounded(values, torch.bfloat16, "weight")
    assert not torch.equal(whole, stochastic_rounding.rounded(values, torch.bfloat16, "another"))

    monkeypatch.setattr(stochastic_rounding, "CHUNK", 7)
    pieces = torch.empty_like(whole)
    for start, end in ((0, 333), (333, 334), (334, 1000)):
        stochastic_rounding.round_into(pieces[start:end], values[start:end], "weight", start)
    assert torch.equal(pieces, whole)
