"""What each rank does for `memory.py`."""

import contextlib
import gc
import logging
import os
import shutil
import threading
import warnings

import deepspeed
import torch
from deepspeed.runtime.zero import GatheredParameters
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from dpojob_api.spec.zero import deepspeed_config
from dpojob_trainer.destination import claim
from dpojob_trainer.destination.guard import Guard
from dpojob_trainer.distributed.coordinator import Coordinator
from dpojob_trainer.distributed.device import join_process_group
from dpojob_trainer.engine.config import complete_config
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.export.exporter import Exporter
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.model.policy import load_policy
from dpojob_trainer.model.source import Sources
from dpojob_trainer.reference.ema import EmaReference
from dpojob_trainer.runtime.workdir import Workdir
from dpojob_trainer.zero import patches
from tests.support.ranks import job_config


def streamed(jobs, coordinator, device, config, measured):
    for job in jobs:
        loader = ModelLoader(job, Sources(job, coordinator, {}))
        with contextlib.nullcontext() if job.spec.lora else measured("load"):
            policy = load_policy(loader, config, device.dtype)
        engine = Engine(job, policy.base, policy.weights, config, device)
        engine.start([list(policy.trainable.values())])
        if not job.spec.lora:
            ema = EmaReference(engine, policy.trainable, {})
            with measured("sync"):
                ema.update(0.6)
                with ema.in_the_model():
                    pass
        if coordinator.rank == 0:
            Guard(job, threading.Event()).close()
        with measured("merge" if job.spec.lora else "save"):
            Exporter(job, policy, loader, coordinator).export(claim.destination(job))
        engine.stop()


def gathered(jobs, coordinator, device, config, measured):
    """The usual remedy for each error that ZeRO-3 causes: make all the weights whole first."""
    job = jobs[0]

    def load():
        model = AutoModelForCausalLM.from_pretrained(job.path(job.spec.model.source), dtype=device.dtype)
        deepspeed.zero.Init(module=model, config_dict_or_path=config)
        return model

    with measured("load"):
        model = load()
    reference = load()
    with measured("sync"), GatheredParameters([*model.parameters(), *reference.parameters()], modifier_rank=0):
        for old, new in zip(reference.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.6)
    with measured("save"), GatheredParameters(list(model.parameters())):
        if coordinator.rank == 0:
            model.save_pretrained(job.destination)
    adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    with measured("merge"), GatheredParameters(list(adapted.parameters())):
        merged = adapted.merge_and_unload()
        if coordinator.rank == 0:
            merged.save_pretrained(jobs[1].destination)


def rank(folder, number, size, port, way, pipe):
    place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": size, "GROUP_RANK": 0, "MASTER_PORT": port}
    os.environ |= {key: str(value) for key, value in place.items()} | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    @contextlib.contextmanager
    def measured(operation):
        gc.collect()
        pipe.send(operation)
        pipe.recv()
        yield
        gc.collect()
        pipe.send(None)
        pipe.recv()

    bf16 = {"precision": "bf16"}
    jobs = [job_config(folder, folder / name, lora=lora, training=bf16) for name, lora in (("all", None), ("lora", {}))]
    # Every rank writes to the export's draft, whose name follows from the job's uid.
    jobs = [job.model_copy(update={"history": job.history.model_copy(update={"uid": "memory"})}) for job in jobs]
    coordinator = Coordinator(Workdir(folder), 600)
    device = join_process_group(jobs[0], coordinator)
    patches.init(jobs[0].spec.timeouts.collective_seconds)
    config = complete_config(deepspeed_config(jobs[0].spec.zero, max_grad_norm=1, on_gpus=False), jobs[0].spec, device)
    with torch.no_grad():
        (streamed if way == "dpojob" else gathered)(jobs, coordinator, device, config, measured)
    coordinator.barrier()
    if number == 0:
        for job in jobs:
            shutil.rmtree(job.destination)
    pipe.send(None)
