"""dpojob's side: the real trainer, with a meter around its loop."""

import contextlib
import functools
import io
import os
import sys
import time

import torch
from trl.trainer.utils import get_peak_flops

from benchmarks.speed.meter import Meter, multiply_rate, results
from dpojob_trainer.training.loop import Loop
from dpojob_trainer.zero.slices import whole_shape
from tests.support import ranks


def _measure(threads, folder, rated, _rank):
    torch.set_num_threads(threads)
    began, run = time.monotonic(), Loop.run

    def measured_run(loop):
        model, device, stepped = loop.runner.engine.model, loop.runner.engine.device, loop.context.progress.stepped
        meter, head = Meter(folder, device.is_gpu), model.get_output_embeddings().weight
        tables = {head, model.get_input_embeddings().weight}
        meter.result |= {
            "start-up": time.monotonic() - began,
            "device": device.describe(),
            "datasheet": device.is_gpu and get_peak_flops(torch.cuda.get_device_name(), "bfloat16"),
            "choices": {
                "computer": type(loop.runner.computer).__name__,
                "kernels": sorted(loop.runner.engine.kernels.active),
                "gradientCheckpointing": loop.context.budget.gradient_checkpointing,
                "microBatchTokens": loop.runner.budget,
            },
            "rate": rated and multiply_rate(device.where, device.dtype, whole_shape(head)[1]),
            "body": sum(whole_shape(param).numel() for param in model.parameters() if param not in tables),
            "head": whole_shape(head).numel(),
        }

        def measured_step(step, metrics):
            stepped(step, metrics)
            meter.stepped(metrics.loss, metrics.grad_norm)
            if step == loop.schedule.steps:
                meter.finish()

        loop.context.progress.stepped = measured_step
        meter.watch(model)
        # The rehearsal has warmed it up and gathered the weights. The reference's pass is still to come.
        meter.start()
        run(loop)

    Loop.run = measured_run


def prepare_processes(count):
    """Call it before each launch. Ranks share the machine's cores."""
    ranks.PATIENCE_SECONDS = None
    return max(1, len(os.sched_getaffinity(0)) // count)


def run(folder, count, spec, *, rated=False):
    threads = prepare_processes(count)
    folder.mkdir()
    with contextlib.redirect_stdout(io.StringIO()) as log:
        done = ranks.attempt(folder, folder, count, functools.partial(_measure, threads, folder, rated), **spec)
    if any(done.failures) or any(done.killed):
        sys.exit(log.getvalue()[-4000:])
    return results(folder, count)
