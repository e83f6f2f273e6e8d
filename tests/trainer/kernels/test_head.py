import pytest
import torch
from transformers import AutoModelForCausalLM
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import utils

from dpojob_trainer.kernels import lm_head
from tests.support import tiny


@pytest.mark.parametrize("sharpness", [1, 30])
@pytest.mark.parametrize(("architecture", "changes"), [("llama", {}), ("granite", {"logits_scaling": 4.0})])
def test_frozen_head_gives_the_log_softmax_of_the_models_logits_without_trls_kernel(
    tmp_path, monkeypatch, architecture, changes, sharpness
):
    # Several tiles each way. The last holds one word, which is also a label.
    shape = tiny.ARCHITECTURES["llama"] | changes | {"vocab_size": 2049, "num_hidden_layers": 1}
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, architecture, **shape)).requires_grad_(False)
    model.model.norm.weight *= sharpness
    utils.add_fused_lm_head(model)
    embedded = torch.randn(1, 1100, 32, requires_grad=True)
    logits = model(inputs_embeds=embedded).logits.double()
    labels = torch.cat([logits[:, :300].argmax(-1), torch.randint(2049, (1, 797)), torch.tensor([[0, 1024, 2048]])], 1)
    expected = logits.log_softmax(-1).gather(2, labels[..., None]).squeeze(2)
    monkeypatch.setattr(ChunkedLogProbFunction, "apply", None)

    with lm_head.in_place_of_trls():
        ours = model(inputs_embeds=embedded, shift_labels=labels, fused_lm_head=True).log_probs
        with torch.no_grad():
            without_gradient = model(inputs_embeds=embedded, shift_labels=labels, fused_lm_head=True).log_probs

    assert torch.equal(ours, without_gradient) and utils._ChunkedLogProbFunction is ChunkedLogProbFunction
    torch.testing.assert_close(ours, expected.float(), atol=1e-5 * sharpness, rtol=1e-5)
    direction = torch.randn_like(ours)
    found, wanted = (torch.autograd.grad(logps, embedded, direction.to(logps.dtype))[0] for logps in (ours, expected))
    assert (found - wanted).norm() < 1e-5 * wanted.norm()
