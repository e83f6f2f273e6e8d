"""TRL's side: its DPOTrainer, given the tokens and the steps of dpojob's run."""

import itertools
import multiprocessing.connection
import os
import sys
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from datasets import Dataset, load_from_disk
from peft import LoraConfig
from torch.utils.data import SequentialSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from trl import DPOConfig, DPOTrainer
from trl.trainer import dpo_trainer

from benchmarks.speed.meter import Meter, results
from benchmarks.speed.ours import prepare_processes
from dpojob_api.spec.zero import deepspeed_config
from dpojob_trainer.distributed.allocator import configure_allocators
from dpojob_trainer.distributed.threads import keep_openmp_for_this_thread
from dpojob_trainer.zero import patches
from tests.support import ranks

# What a user can do about ZeRO-3's gathers, from the slowest to the fastest.
SHARDING = {
    "DeepSpeed's defaults": {},
    "no search for reuse": {"stage3_max_reuse_distance": 0},
    "weights stay gathered": {"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 10**9},
}


class Settings(NamedTuple):
    batch: int
    precompute: bool
    sharding: str | None
    stage: int
    cudnn: bool = False
    """On GPUs, TRL's default: cuDNN's attention where there is one, with rows padded to suit it."""
    liger: bool = False
    """On GPUs, Liger's fused norm, rotation and SwiGLU."""

    def __str__(self):
        reference = "reference precomputed" if self.precompute else "reference in each step"
        parts = (f"ZeRO-{self.stage}", f"batch {self.batch}", reference, self.sharding)
        return ", ".join(filter(None, (*parts, "cuDNN" * self.cudnn, "Liger" * self.liger)))


def _arguments(folder, job, settings, steps):
    spec, zero = job.spec, None
    if settings.stage:
        staged = spec.zero.model_copy(update={"stage": settings.stage})
        zero = deepspeed_config(staged, max_grad_norm=1, on_gpus=job.on_gpus)["zero_optimization"]
        zero = {name: value for name, value in zero.items() if name != "stage3_max_reuse_distance"}
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        zero = dict.fromkeys(automatic, "auto") | {"zero_optimization": zero | SHARDING.get(settings.sharding, {})}
        zero |= {"bf16": {"enabled": job.on_gpus}}
    return DPOConfig(
        output_dir=str(folder),
        deepspeed=zero,
        use_cpu=not job.on_gpus,
        bf16=job.on_gpus,
        activation_checkpointing=False,
        per_device_train_batch_size=settings.batch,
        gradient_accumulation_steps=spec.training.global_batch_size // settings.batch // dist.get_world_size(),
        precompute_ref_log_probs=settings.precompute,
        max_steps=steps,
        max_length=None,
        pad_to_multiple_of="auto" if settings.cudnn else None,
        learning_rate=job.resolved.learning_rate,
        lr_scheduler_type="constant",
        use_liger_kernel=settings.liger,
        ddp_find_unused_parameters=False,
        report_to=[],
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
    )


def _train(folder, job, settings, rows, steps, worth_going_on):
    meter, arguments, lora = Meter(folder, job.on_gpus), _arguments(folder, job, settings, len(steps)), job.spec.lora
    pairs = load_from_disk(folder / "pairs")

    def warm_up_batches(trainer):
        """The longest takes the memory, and ZeRO-3 needs two passes to learn the order of the modules."""
        mine = (steps[0][dist.get_rank() * settings.batch :][: settings.batch], steps[0][-1:])
        return [
            trainer._prepare_inputs(trainer.data_collator([trainer.train_dataset[i] for i in indices]))
            for indices in mine
        ]

    class Trainer(DPOTrainer):
        left = None

        def _prepare_dataset(self, dataset, *_):
            return dataset

        def get_train_dataloader(self):
            self.train_dataset = self.train_dataset.select(list(itertools.chain(*steps)))
            return super().get_train_dataloader()

        def _get_train_sampler(self, dataset=None):
            return SequentialSampler(dataset)

        def compute_ref_log_probs(self, model, inputs):
            if self.left is None:
                self.left = len(rows) // settings.batch // dist.get_world_size()
                for batch in warm_up_batches(self):
                    super().compute_ref_log_probs(model, batch)
                meter.start()
            logps, self.left = super().compute_ref_log_probs(model, inputs), self.left - 1
            if not self.left:
                meter.stop()
            return logps

    class Report(TrainerCallback):
        def on_train_begin(self, *_, **__):
            wrapped = trainer.model_wrapped
            assert (wrapped.zero_optimization_stage() if arguments.deepspeed else 0) == settings.stage
            assert arguments.world_size == dist.get_world_size()
            wrapped.train()
            for batch in warm_up_batches(trainer):
                nothing = trainer.compute_loss(wrapped, batch) * 0
                if arguments.deepspeed:
                    wrapped.set_gradient_accumulation_boundary(False)
                    wrapped.backward(nothing)
                else:
                    nothing.backward()
            meter.start()

        def on_log(self, _arguments, state, _control, logs, **_):
            meter.stepped(logs["loss"], float(logs["grad_norm"]))
            verdict = [state.global_step < len(steps) and worth_going_on(meter.result["steps"])]
            dist.broadcast_object_list(verdict)
            if not verdict[0]:
                meter.finish()

    # TRL hashes every weight to name its cache of the reference's log-probabilities, which is slow and untimed.
    dpo_trainer.hash_module = lambda _: "unused"
    source = job.spec.model.source
    # By default transformers would download kernels from the Hub. Liger's take their place.
    loading = {"dtype": torch.bfloat16 if job.on_gpus else torch.float32, "use_kernels": False}
    model = AutoModelForCausalLM.from_pretrained(source, **loading)
    meter.watch(model)
    reference = adapter = None
    if lora:
        set_seed(job.spec.training.seed)
        adapter = LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
    elif not settings.precompute:
        meter.watch(reference := AutoModelForCausalLM.from_pretrained(source, **loading))
    tokenizer = AutoTokenizer.from_pretrained(source)
    trainer = Trainer(
        model,
        reference,
        args=arguments,
        train_dataset=pairs,
        processing_class=tokenizer,
        peft_config=adapter,
        callbacks=[Report()],
    )
    trainer.train()


def _rank(rank, count, port, threads, folder, job, settings, *rest):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": port}
    os.environ |= {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": "127.0.0.1"}
    torch.set_num_threads(threads)
    if job.on_gpus:
        configure_allocators()
        torch.cuda.set_device(rank)
        torch.backends.cuda.enable_cudnn_sdp(settings.cudnn)
    else:
        keep_openmp_for_this_thread()
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("nccl" if job.on_gpus else "gloo", store=store, rank=rank, world_size=count)
    patches.apply(timedelta(minutes=30))
    _train(folder, job, settings, *rest)


def run(folder, count, job, settings, pairs, steps, worth_going_on):
    """Each step's pairs go from the longest down, which is the least padding that the step allows.

    Returns each rank's results, or None if TRL failed.
    """
    steps = [sorted(step, key=lambda row: -pairs[row].length) for step in steps]
    rows = list(dict.fromkeys(itertools.chain(*steps)))
    columns = {
        f"{part}_ids": [list(getattr(pairs[row], part)) for row in rows] for part in ("prompt", "chosen", "rejected")
    }
    Dataset.from_dict(columns).save_to_disk(folder / "pairs")
    places = {row: place for place, row in enumerate(rows)}
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    arguments = (count, store.port, prepare_processes(count), folder, job, settings, rows)
    arguments += ([[places[row] for row in step] for step in steps], worth_going_on)
    running = processes = [ranks.PROCESSES.Process(target=_rank, args=(rank, *arguments)) for rank in range(count)]
    for process in processes:
        process.start()
    try:
        while running and not any(process.exitcode for process in processes):
            multiprocessing.connection.wait([process.sentinel for process in running])
            running = [process for process in running if process.is_alive()]
    finally:
        for process in running:
            process.kill()
    if any(process.exitcode != 0 for process in processes):
        print(f"TRL failed with {settings}:", (folder / "log").read_text()[-2000:], file=sys.stderr)
        return None
    return results(folder, count)
