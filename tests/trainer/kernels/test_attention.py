from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right

from dpojob_trainer.kernels import Kernel
from dpojob_trainer.kernels.attention import Window, packed_attention, varlen
from dpojob_trainer.kernels.attention.blocks import Blocks
from dpojob_trainer.kernels.attention.layout import PackedLayout
from dpojob_trainer.kernels.compare import compare
from tests.support.attention_oracle import LAYOUT, MIXED_LAYOUT, after_a_lead, assert_by_definition


@st.composite
def forests(draw):
    """Any layout: each sequence shares any part of the one before it."""
    sequences = [(0, 0)]
    for _ in range(draw(st.integers(1, 7))):
        shared = draw(st.integers(0, sum(sequences[-1])) | st.just(sequences[-1][0]))
        sequences.append((shared, draw(st.integers(1, 220))))
    return PackedLayout.of(sequences)


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("window", [None, 3, 600, 1129, 1130])
def test_output_and_gradients_match_a_dense_mask(window, softcap):
    assert_by_definition(LAYOUT, window, softcap)


@settings(max_examples=25)
@given(forests(), st.sampled_from([None, 100]))
@example(MIXED_LAYOUT, None)
@example(MIXED_LAYOUT, 100)
def test_any_lengths_match_a_dense_mask(layout, window):
    assert_by_definition(layout, window)


@settings(max_examples=40)
@given(
    forests(),
    st.sampled_from([(4, 2, 2), (9, 3, 3), (1, 1, 1)]),
    st.sampled_from([1, 2]),
)
@example(LAYOUT, (3, 1, 1), 2)
@example(MIXED_LAYOUT, (3, 1, 1), 2)
@pytest.mark.heavy
def test_kept_weights_match_a_dense_mask(layout, heads, threads):
    blocks = Blocks(layout)
    with mock.patch("torch.get_num_threads", return_value=threads):
        assert_by_definition(layout, heads=heads, blocks=blocks)
    assert blocks.arranged.cache_info().currsize == 1


def test_bf16_is_as_close_as_its_digits_allow():
    assert_by_definition(LAYOUT, dtype=torch.bfloat16, atol=0.06, rtol=0.03)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (700, None), (None, 1.5)])
def test_what_the_backward_pass_keeps_grows_with_the_length_and_not_with_its_square(window, softcap):
    def kept(length):
        inputs, sizes = [torch.zeros(1, 1, 3 * length, 8, requires_grad=True) for _ in range(3)], {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            packed_attention(
                None, *inputs, Window(window), pair_layout=after_a_lead(0, ((length,) * 3,)), softcap=softcap
            )
        return sum(sizes.values())

    assert kept(1800) == pytest.approx(3 * kept(600), rel=0.02)


def stand_in(aligned_at_the_end):
    """Flash attention's variable-length call, written from its documentation, for machines without a GPU."""

    def kernel(query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size, enable_gqa):
        assert query_bounds.dtype == key_bounds.dtype == torch.int32 and window_size[1] == 0
        assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
        assert query_bounds.diff().max() <= most_queries and key_bounds.diff().max() <= most_keys
        outputs, ends = [], (query_bounds, key_bounds, key_bounds)
        parts = (tensor.split(bounds.diff().tolist()) for tensor, bounds in zip((query, key, value), ends, strict=True))
        for sequence in zip(*parts, strict=True):
            asking, seen = map(len, sequence[:2])
            visible = causal_lower_right(asking, seen)._materialize()
            if not aligned_at_the_end:
                visible = visible.tril()
            if window_size[0] >= 0:
                visible = visible.triu((seen - asking) * aligned_at_the_end - window_size[0])
            heads_first = (tensor.transpose(0, 1) for tensor in sequence)
            attend = torch.nn.functional.scaled_dot_product_attention
            outputs.append(attend(*heads_first, visible, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
        return torch.cat(outputs)

    return kernel


@pytest.mark.parametrize("window", [None, 1, 3, 600])
@pytest.mark.parametrize("layout", [LAYOUT, MIXED_LAYOUT, after_a_lead(0, ((2, 3),))], ids=["pairs", "mixed", "one"])
def test_sequences_for_the_gpu_kernel_match_a_dense_mask(monkeypatch, layout, window):
    monkeypatch.setattr(varlen, "varlen_attn", stand_in(aligned_at_the_end=True))
    monkeypatch.setattr(varlen, "can_take", lambda _: True)
    assert_by_definition(layout, window)


@settings(max_examples=15)
@given(forests())
def test_any_forest_for_the_gpu_kernel_matches_a_dense_mask(layout):
    with mock.patch.multiple(varlen, varlen_attn=stand_in(aligned_at_the_end=True), can_take=lambda _: True):
        assert_by_definition(layout)


def test_torchs_own_gpu_operator_takes_the_call_forward_and_backward():
    inputs = [torch.empty(1, heads, LAYOUT.tokens, 8, device="meta", requires_grad=True) for heads in (4, 2, 2)]
    output = varlen.attend(*inputs, LAYOUT, 0.3, 5)
    assert output.shape == (1, LAYOUT.tokens, 4, 8)
    assert [gradient.shape for gradient in torch.autograd.grad(output.sum(), inputs)] == [
        tensor.shape for tensor in inputs
    ]


@pytest.mark.parametrize(
    ("kernel", "problem"), [(stand_in(True), None), (stand_in(False), "off the plain result"), (None, "it fails")]
)
def test_comparison_passes_only_a_gpu_kernel_that_gives_the_right_answer(monkeypatch, kernel, problem):
    monkeypatch.setattr(varlen, "can_take", lambda _: True)
    if kernel:
        monkeypatch.setattr(varlen, "varlen_attn", kernel)
    found = compare(Kernel.ATTENTION, torch.device("cpu"), torch.bfloat16).problem
    assert problem in found if problem else found is None
