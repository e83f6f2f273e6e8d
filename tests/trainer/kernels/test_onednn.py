import pytest
import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from hypothesis import given
from hypothesis import strategies as st

from dpojob_trainer.kernels import onednn

STORED = {
    "by rows": lambda matrix: matrix,
    "by columns": lambda matrix: matrix.T.contiguous().T,
    "unaligned, as in ZeRO's flat buffers": lambda matrix: torch.cat([matrix.new_zeros(1), matrix.flatten()])[
        1:
    ].view_as(matrix),
    "with gaps": lambda matrix: matrix.repeat(1, 2)[:, : matrix.shape[1]],
    "one row repeated": lambda matrix: matrix[:1].expand_as(matrix),
}
SIZES, WAYS = st.sampled_from([1, 2, 8, 17, 64, 131]), st.sampled_from(list(STORED))


@given(SIZES, SIZES, SIZES, WAYS, WAYS, st.sampled_from([None, 1, 2]))
def test_matmul_is_fp64s_for_any_shape_and_strides(count, inputs, outputs, rows_way, weight_way, bias_stride):
    torch.manual_seed(0)
    rows, weight = STORED[rows_way](torch.randn(count, inputs)), STORED[weight_way](torch.randn(outputs, inputs))
    bias = bias_stride and torch.randn(outputs * bias_stride)[::bias_stride]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onednn, "_MULTIPLICATIONS", 1)
        found = onednn.linear(rows, weight, bias)

    assert found.is_contiguous()
    expected = rows.double() @ weight.double().T + (bias if bias_stride else 0)
    torch.testing.assert_close(found.double(), expected, atol=5e-5, rtol=0)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86")
@pytest.mark.parametrize(
    ("count", "dtype", "taken"), [(64, torch.float32, True), (4, torch.float32, False), (64, torch.float64, False)]
)
def test_onednn_takes_only_large_matmuls_in_fp32(count, dtype, taken):
    with torch.profiler.profile() as profile:
        onednn.linear(torch.ones(count, 256, dtype=dtype), torch.ones(256, 256, dtype=dtype))

    assert any(event.name.startswith("mkldnn::") for event in profile.events()) == taken


def test_autocast_reaches_large_matmuls_too():
    with torch.autocast("cpu", torch.bfloat16):
        assert onednn.linear(torch.ones(64, 256), torch.ones(256, 256)).dtype == torch.bfloat16


def test_matmuls_go_around_the_function_that_zero_3_installs(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "linear", zero3_linear_wrap)
    operands = torch.ones(2, 3), torch.ones(4, 3), torch.ones(4)

    def through_deepspeed(matmul):
        with torch.profiler.profile() as profile:
            assert matmul(*operands).tolist() == [[4] * 4] * 2
        return any("ZeroStage3" in event.name for event in profile.events())

    assert through_deepspeed(torch.nn.functional.linear)
    assert not through_deepspeed(onednn.linear)
