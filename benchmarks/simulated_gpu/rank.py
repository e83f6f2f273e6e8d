"""Rank 0 of one case, on a simulated GPU that only counts. It is the real trainer up to the end of step 1.

It has no other ranks to wait for, makes its weights in place of reading them, and writes no checkpoint or export.
"""

import contextlib
import gc
import io
import json
import multiprocessing
import os
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights
from transformers.integrations import HfDeepSpeedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from benchmarks.plan import write_pairs
from benchmarks.shapes import SHAPES
from benchmarks.simulated_gpu.cases import CASES
from dpojob_api.lifecycle.job_config import DEEPSPEED_FILE
from dpojob_trainer.destination.guard import Guard
from dpojob_trainer.export import exporter, layout
from dpojob_trainer.logprobs import choice, probe
from dpojob_trainer.model.lisa import find_layers
from dpojob_trainer.model.load import prepare_model
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.model.transformers_patches import skeleton_of
from dpojob_trainer.plan import report
from dpojob_trainer.plan.advice import Advisor
from dpojob_trainer.runtime.ranks import Alone
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.training import run, steps
from dpojob_trainer.training.loop import Loop
from tests.support import tiny
from tests.support.manifests import PLAIN_TEXT, overlay
from tests.support.ranks import job_config
from tests.support.simulated_gpu import counters
from tests.support.simulated_gpu.native import settings


class OneOfMany(Alone):
    """A coordinator whose other ranks are always there already, and say the same."""

    has_unsaved_work = False

    def __init__(self, size):
        self.size, self.store = size, dist.HashStore()

    def join(self):
        pass

    def save_after(self):
        return None

    def is_told_to_stop(self):
        return False

    def gather(self, value):
        return [value] * self.size

    all_gather = gather


def _unread_model(loader, deepspeed_config, dtype):
    sharding = HfDeepSpeedConfig(deepspeed_config)
    with no_init_weights(), contextlib.nullcontext() if sharding.is_zero3() else torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(loader.config, dtype=dtype)
    model._dpojob_sharding = sharding
    prepare_model(model)
    return model


class WaitsBetweenLayers:
    """From the first layer's output to the last one's, and from the last one's gradient to the first one's."""

    def __init__(self, model):
        self.count, (self._first, *_, self._last) = 0, find_layers(model)

    def _mark(self, sign):
        self.count += sign * counters.waits.total()

    @contextlib.contextmanager
    def counting(self):
        call = GradientCheckpointingLayer.__call__

        def watched(layer, *inputs, **options):
            output = call(layer, *inputs, **options)
            if sign := (layer is self._last) - (layer is self._first):
                self._mark(sign)
                output.register_hook(lambda _: self._mark(-sign))
            return output

        # A module's hooks would run again where a layer is recomputed.
        with mock.patch.object(GradientCheckpointingLayer, "__call__", watched):
            yield


class Counted(Exception):
    """Ends the run, with the figures."""


def _counting(step):
    def counted(loop, *arguments):
        engine, before = loop.runner.engine, counters.read()
        between = WaitsBetweenLayers(engine.model)
        counters.reset()
        with between.counting():
            step(loop, *arguments)
        counts = counters.read()
        raise Counted(
            {
                "microBatchTokens": loop.runner.budget,
                "recomputes": engine.model.is_activation_checkpointing,
                "keptLayers": loop.context.budget.kept_layers,
                "staysGathered": engine.stays_gathered,
                "flops": counts.matmul_flops,
                "collectiveBytes": counts.collective_bytes,
                "waits": {" at ".join(key): count for key, count in counts.waits.most_common()},
                "waitsBetweenLayers": between.count,
                "kernels": counts.kernels,
                "pinned": counts.peak_pinned_bytes,
                "peak": max(before.peak_bytes, counts.peak_bytes),
            }
        )

    return counted


def _as_in_memory(model, _stored):
    """The export's layout, for a source that has no files of weights."""
    return layout.lay_out(model, skeleton_of(model).state_dict())


def _without_writing(self):
    """The device's part in the export's rehearsal."""
    pieces = [piece for layer in exporter._one_of_each_kind(self._layers) for piece in layer.pieces]
    for entry in [*self._adapter.values(), *(entry for piece in pieces for entry in piece.entries.values())]:
        self._value(entry)()


def _job(case, work):
    AutoConfig.for_model(**SHAPES[case.model], bos_token_id=0, eos_token_id=1).save_pretrained(work / "model")
    tiny.make_tokenizer().save_pretrained(work / "model")
    # Without values there are no answers.
    spec = overlay(case.spec(), {"data": PLAIN_TEXT, "evaluation": {"prompts": 0}})
    write_pairs(work / "train.jsonl", spec["training"]["globalBatchSize"], *case.lengths)
    return job_config(work, work / "out", **spec)


def count(case, work):
    job, settings.capacity = _job(case, work), case.gibibytes * 2**30
    # The other layouts that the plan would try take most of its time.
    with (
        mock.patch.multiple(Advisor, choices=lambda *_: [], fewest_ranks=lambda *_: None),
        mock.patch.object(report, "longest_pair", return_value=0),
    ):
        planned = report.report(job, settings.capacity, reads_data=case.is_long)["job"]
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(case.ranks)}
    with (
        contextlib.closing(Guard(job, threading.Event())),
        mock.patch.object(ModelLoader, "load", _unread_model),
        # Without values no kernel could pass its comparison.
        mock.patch.object(choice, "shared", return_value=None),
        mock.patch.object(probe, "shared", return_value=None),
        mock.patch.object(steps, "check_free_space"),
        mock.patch.object(steps, "ExportCheck"),
        mock.patch.object(exporter, "lay_out", _as_in_memory),
        mock.patch.object(steps.Store, "rehearse"),
        mock.patch.object(steps.Exporter, "rehearse", _without_writing),
        mock.patch.object(Loop, "_step", _counting(Loop._step)),
    ):
        try:
            run.run(job, json.loads(job.files()[DEEPSPEED_FILE]), OneOfMany(case.ranks), Workdir(work))
        except Counted as end:
            return end.args[0] | {"plan": planned}


def _print_counts(name):
    with tempfile.TemporaryDirectory(prefix="dpojob-") as work, contextlib.redirect_stdout(io.StringIO()) as log:
        os.environ["DPOJOB_CACHE"] = f"{work}/cache"
        counts = count(CASES[name], Path(work))
    print(json.dumps(counts | {"log": log.getvalue()}), flush=True)


if __name__ == "__main__":
    # As in a real rank: DeepSpeed collects garbage often, and would walk the libraries' objects each time.
    gc.freeze()
    for name in sys.argv[1:]:
        # Each case needs a process group of its own, and a fork saves importing the libraries again.
        process = multiprocessing.get_context("fork").Process(target=_print_counts, args=[name])
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{name} failed")
