"""Micro-batches whose gradients are known exactly, and whose sum 16 bits cannot hold, on every layout in one launch."""

import json
import math
import re
from functools import partial
from importlib import import_module

import torch

from dpojob_api.spec.zero import Zero, deepspeed_config
from dpojob_trainer.distributed.device import Device, join_process_group
from dpojob_trainer.engine.config import complete_config, start_deepspeed
from dpojob_trainer.zero import patches

NARROW = "with a sum in 16 bits"
WIDE = {"data_types": {"grad_accum_dtype": "fp32"}}
LAYOUTS = {
    **{f"stage {stage}": Zero(stage=stage) for stage in range(4)},
    **{f"stage {stage}, offloaded": Zero(stage=stage, offloadOptimizer=True, overrides=WIDE) for stage in (1, 2)},
    "stage 3, offloaded": Zero(stage=3, offloadOptimizer=True),
    f"stage 2, offloaded, {NARROW}": Zero(stage=2, offloadOptimizer=True),
}
WEIGHTS = 64
# Neither bf16 nor fp16 has a value between 4,096 and 4,100, so in them each 1 is lost.
GRADIENTS = [4096] + [1] * 7
EXACT_NORM, NARROW_NORM = (total * math.sqrt(WEIGHTS) for total in (sum(GRADIENTS), GRADIENTS[0]))


class Dot(torch.nn.Module):
    """The gradient of each weight is the input. No pass uses the second parameter."""

    def __init__(self):
        super().__init__()
        self.weight, self.unused = (torch.nn.Parameter(torch.zeros(WEIGHTS)) for _ in range(2))

    def forward(self, factor):
        return (self.weight * factor).sum()


def _two_steps(spec, device):
    config = deepspeed_config(spec.zero, max_grad_norm=1, on_gpus=device.is_gpu)
    # torch's optimizer serves on the host too, and needs no compiler.
    config = complete_config(config | {"zero_force_ds_cpu_optimizer": False}, spec, device)
    model, norms = Dot(), []
    trained = list(model.parameters())
    engine = start_deepspeed(model, torch.optim.AdamW(trained, lr=0), trained, config)
    for _ in range(2):
        for gradient in GRADIENTS:
            engine.backward(engine(gradient), scale_wrt_gas=False)
        assert model.weight.grad is None or model.weight.grad.dtype == torch.float32 or spec.zero.stage > 1
        engine.step()
        norms.append(float(engine.get_global_grad_norm()))
    return {"norms": norms, "bucket": engine.zero_reduce_bucket_size()}


def _measure(afterwards, job, _config, coordinator, _workdir):
    coordinator.join()
    where, found = join_process_group(job, coordinator).where, {}
    patches.init(job.spec.timeouts.collective_seconds)
    for precision in ("bf16", "fp16"):
        narrow = Zero(stage=2, overrides={"data_types": {"grad_accum_dtype": precision}})
        for name, zero in (LAYOUTS | {f"stage 2, overridden, {NARROW}": narrow}).items():
            spec = job.spec.model_copy(update={"zero": zero})
            found[f"{precision}, {name}"] = _two_steps(spec, Device(where, precision))
    print("Measured:", json.dumps(found))
    afterwards()


def measure_in_place_of_training(_rank, afterwards=lambda: None):
    from deepspeed.accelerator import get_accelerator

    # DeepSpeed refuses a CPU with no fp16 instructions, on which torch computes it all the same.
    type(get_accelerator()).is_fp16_supported = lambda _: True
    import_module("dpojob_trainer.training.run").run = partial(_measure, afterwards)


def measured(run):
    assert not any(run.failures), run.failures
    return json.loads(re.search(r"Measured: (.*)", run.log())[1])


def assert_exact(found):
    assert len(found) == 2 * (len(LAYOUTS) + 1)
    expected = {name: [NARROW_NORM if NARROW in name else EXACT_NORM] * 2 for name in found}
    torch.testing.assert_close({name: layout["norms"] for name, layout in found.items()}, expected, rtol=1e-5, atol=0)
