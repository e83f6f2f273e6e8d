"""The arguments and the environment that start a pod's ranks."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_trainer.launcher.openmp import spin_unless_chosen
from dpojob_trainer.runtime.workdir import Workdir

ON_CPUS = {
    "CUDA_VISIBLE_DEVICES": "",
    # ZeRO-3 frees and gathers each weight in every pass. Keep that memory, or the kernel must map it in anew.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "THP_MEM_ALLOC_ENABLE": "1",
    # oneDNN and torch each keep 1,024 kernels of about 1 MiB, and every micro-batch has new shapes.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


def arguments(job: JobConfig, config: Path, workdir: Workdir, index: int) -> list[str]:
    timeouts = job.spec.timeouts
    options = {
        "nnodes": job.spec.workers.replicas,
        "nproc-per-node": job.resolved.processes_per_replica,
        "node-rank": index,
        "master-addr": job.master_for(index),
        "master-port": job.master_port,
        "rdzv-backend": "static",
        "rdzv-conf": f"timeout={timeouts.startup_seconds}",
        "max-restarts": 0,
        "log-dir": workdir.path / "torchrun",
    }
    return [
        *(f"--{name}={value}" for name, value in options.items()),
        *("--module", "dpojob_trainer.training.rank", str(config), str(workdir.path)),
    ]


def environment(job: JobConfig, inherited: Mapping[str, str]) -> dict[str, str]:
    """The ranks' environment. What is already set wins, so `workers.env` can change any of these."""
    cores = int(inherited.get("DPOJOB_CPUS", 0))
    defaults = {
        "DS_ACCELERATOR": "cuda" if job.on_gpus else "cpu",
        "OMP_NUM_THREADS": str(max(1, cores // job.resolved.processes_per_replica)),
        **spin_unless_chosen(inherited),
        # A folder in the user's working directory must not stand in for a library.
        "PYTHONSAFEPATH": "1",
        # A variable, because torch 2.11 refuses the flag. There torchrun waits longer, and the supervisor ends it.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(job.spec.timeouts.kill_seconds),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        **(job.spec.timeouts.nccl_env() if job.on_gpus else ON_CPUS),
    }
    # DeepSpeed compiles with the ninja that pip installed, whether or not that environment is activated.
    path = os.pathsep.join([inherited.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    return defaults | dict(inherited) | {"PATH": path}
