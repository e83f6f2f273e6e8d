"""Operations and time for each generated token, in each way that dpojob can generate, and in transformers' `generate`.

It runs in one process, on a model of a real shape with random weights and LoRA. With no GPU, the model keeps its depth
and is made narrow, and only operations are counted: on the simulated GPU those of the GPU's code, and else the CPU's.
The simulated GPU takes 16 operations for each layer's attention, where a GPU has one kernel.
"""

import argparse
import functools
import random
import time
from contextlib import nullcontext

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import SHAPES
from dpojob_trainer.distributed.torch_patches import TorchDispatchMode
from dpojob_trainer.generation.choice import choose
from dpojob_trainer.generation.fused_layers import FusedLayers
from dpojob_trainer.generation.padded import PaddedBatch
from dpojob_trainer.generation.sampling import Sampler
from tests.support import simulated_gpu
from tests.support.generation import continuous, engine_of

NARROW = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "head_dim": 8}


class Dispatched(TorchDispatchMode):
    """Counts the operations that are more than a view of a tensor."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.count += not operator.is_view
        return operator(*arguments, **options or {})


def operations(work):
    if simulated_gpu.is_active():
        from tests.support.simulated_gpu import counters

        counters.reset()
        work()
        return counters.read().operations
    if torch.cuda.is_available():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work()
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
    with Dispatched() as dispatched:
        work()
    return dispatched.count


def seconds(work):
    torch.cuda.synchronize()
    start = time.monotonic()
    work()
    torch.cuda.synchronize()
    return time.monotonic() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--rank", type=int, default=16, help="of the adapter, or 0 for none")
    parser.add_argument("--prompts", type=int, default=8, help="each gets two answers")
    parser.add_argument("--new-tokens", type=int, default=64, help="where time is measured")
    options, has_gpu = parser.parse_args(), torch.cuda.is_available()
    is_real = has_gpu and not simulated_gpu.is_active()
    where, precision = ("cuda", "bf16") if has_gpu else ("cpu", "fp32")

    config = AutoConfig.for_model(**SHAPES[options.shape] | ({} if is_real else NARROW))
    with torch.device(where):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if options.rank:
            get_peft_model(model, LoraConfig(r=options.rank, target_modules="all-linear"), autocast_adapter_dtype=False)
    if has_gpu:
        # As in a job.
        torch.backends.cuda.enable_cudnn_sdp(False)
    engine, chance = engine_of(model, where, precision), random.Random(0)
    lengths = sorted((chance.randint(*(100, 300) if is_real else (2, 4)) for _ in range(options.prompts)), reverse=True)
    prompts = [chance.choices(range(config.vocab_size), k=length) for length in lengths]
    choice = choose(engine, range(2, 20), FusedLayers(model), is_sharded=False)
    print(f"A job would generate {choice.note}.\n")

    def ours(new_batch, layers, most):
        sampler = Sampler(engine, 0.9, config.vocab_size, (), bool, new_batch=new_batch)
        with engine.generating(), layers():
            sampler.sample(prompts, range(2 * len(prompts)), most)

    def theirs(most):
        ids = torch.tensor([[-1] * (lengths[0] - len(prompt)) + prompt for prompt in prompts * 2], device=where)
        engine.kernels.use([])
        with engine.generating():
            settings = {"do_sample": True, "temperature": 0.9, "top_k": 0, "max_new_tokens": most}
            model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **settings)

    ways = {
        "A continuous batch, with fused layers": functools.partial(ours, continuous(), choice.layers),
        "A continuous batch": functools.partial(ours, continuous(), nullcontext),
        "Padded batches": functools.partial(ours, PaddedBatch, nullcontext),
        "transformers' `generate`": theirs,
    }
    print("| Way | Operations for a token | Milliseconds for a token, prompts included |\n|---|---|---|")
    for name, way in ways.items():
        # The first call also counts what is set up only once.
        _, before, after = (operations(functools.partial(way, most)) for most in (1, 2, 3))
        timed, most = "", options.new_tokens
        if is_real:
            timed = f"{1000 * min(seconds(functools.partial(way, most)) for _ in range(2)) / most:.1f}"
        print(f"| {name} | {after - before:,} | {timed} |", flush=True)


if __name__ == "__main__":
    main()
