"""An engine that generates in this process, and the answers that it must give."""

import functools
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from dpojob_api.spec.zero import Zero
from dpojob_trainer.distributed.device import DTYPES, Device
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.generation.continuous import ContinuousBatch
from dpojob_trainer.kernels import attention
from dpojob_trainer.model.load import prepare_model
from dpojob_trainer.zero.weights import Weights
from tests.support import tiny
from tests.support.ranks import job_config

VOCABULARY, STOPS, TEMPERATURE = 64, range(8), 0.9
# Longest first. Some begin alike, one begins with the whole of another, and one is there twice.
PROMPTS = [[*range(9, 30)], [9, 10, 11, 12, 40, 41], [9, 10, 11, 12], [9, 10, 11, 12], [9, 50, 51], [52, 53], [54]]
LIKE_LLAMA = tiny.ARCHITECTURES["llama"]


class Alone(Device):
    """The device of a process that has no process group."""

    def on_any_rank(self, *flags):
        return list(flags)


def tiny_model(architecture="llama", targets="all-linear", **changes):
    """A model in which no bias is zero and no norm is one. It has a trained adapter, unless `targets` is None."""
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    settings = tokens | {"initializer_range": 0.2} | tiny.ARCHITECTURES.get(architecture, LIKE_LLAMA) | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    if targets:
        # Layers that read the same input differ in rank, and so in scale.
        ranks = {"v_proj": 2} if architecture.startswith("qwen") else {}
        get_peft_model(model, LoraConfig(r=3, lora_alpha=5, target_modules=targets, rank_pattern=ranks))
    with torch.no_grad():
        for name, param in model.named_parameters():
            if param.dim() == 1 or "lora_B" in name:
                param += 0.1 * torch.randn_like(param)
    return model.eval()


def engine_of(model, where="cpu", precision="fp32"):
    """An engine as a job has it once it has chosen packed rows. The model's buffers keep their type."""
    prepare_model(model.to(where))
    for param in model.parameters():
        param.data = param.data.to(DTYPES[precision])
    job = job_config(Path(), Path("out"), zero=Zero(stage=0).to_json())
    engine = Engine(job, model, Weights(), {}, Alone(torch.device(where), precision))
    engine.attention.use(attention.NAME)
    return engine


def continuous(cached_tokens=10**6, read_tokens=10**6):
    return functools.partial(ContinuousBatch, cached_tokens=cached_tokens, read_tokens=read_tokens)


@torch.no_grad()
def logps_of(model, prompt, answer):
    """Each token's log-probabilities, from one whole pass through a model on the CPU."""
    return model(torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(1)


def assert_drawn_from(model, prompts, draws, most, where="cpu"):
    """Each token is the one that its seed draws from that model's probabilities. The seeds count up from 0."""
    for seed, draw in enumerate(draws):
        logps = logps_of(model, prompts[seed * len(prompts) // len(draws)], draw.ids)
        generator = torch.Generator(where).manual_seed(seed)
        uniform = torch.stack([torch.rand(VOCABULARY, generator=generator, device=where).cpu() for _ in draw.ids])
        assert draw.ids == (-uniform.double().log() / (logps.double() / TEMPERATURE).softmax(1)).argmin(1).tolist()
        assert abs(draw.log_probability - logps[range(len(logps)), draw.ids].sum()) < 1e-4
        assert not set(draw.ids[:-1]) & set(STOPS) and (len(draw.ids) == most or draw.ids[-1] in STOPS)
