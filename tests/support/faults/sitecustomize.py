"""Makes one rank misbehave, once, at one step. It stands alone, so that a pod can load it from a volume."""

import json
import os
import re
import runpy
import signal
import sys
import threading
import time
from pathlib import Path


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(3600)


def run_out_of_memory():
    import torch

    torch.empty(2**50, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu")


def fail_an_assert_on_the_gpu():
    """Python never looks at the result, so it is NCCL's watchdog that meets the error, and aborts the process."""
    import torch

    from tests.support import simulated_gpu

    if simulated_gpu.is_active():
        said = "Process group watchdog thread terminated with exception: CUDA error: device-side assert triggered"
        print(f"  what():  [PG ID 0 PG GUID 0(default_pg) Rank {os.environ['RANK']}] {said}", flush=True)
        os.abort()
    values, beyond = torch.zeros(1, device="cuda"), torch.full((1,), 9, device="cuda")
    # Loading a kernel waits for the GPU, so each runs once beforehand.
    values.index_select(0, beyond * 0)
    torch.cuda._sleep(2**31)
    torch.distributed.all_reduce(values.index_select(0, beyond), async_op=True)
    time.sleep(10)
    # The watchdog has not looked, so the error is raised here.
    torch.cuda.synchronize()


def eat_memory():
    held = []
    while len(held) < 64:
        held.append(b"x" * 2**27)


def hold():
    """Stays busy until the test has done something from outside: stopped the pod, or made the file `go`."""
    from dpojob_trainer.runtime import heartbeat

    config, workdir = map(Path, sys.orig_argv[-2:])
    while not ((workdir / "stop").exists() or (config / "go").exists()):
        heartbeat.tick()
        time.sleep(0.1)


def blurt_and_hold():
    """As a careless library or reward function might."""
    print(dict(os.environ), flush=True)
    hold()


def dawdle():
    """Writes slowly, and tells nobody, as a download does."""
    with Path(os.devnull).open("wb", buffering=0) as sink:
        for _ in range(60):
            sink.write(bytes(2**17))
            time.sleep(0.25)


def _announce(fault):
    # In one write, because another thread may be printing.
    print(f"Fault at {time.time()}: {fault.__name__}\n", end="", flush=True)


def before(owner, method, step, fault):
    """Runs `fault` as `method` is first called after `step - 1` steps have finished, outside the rehearsal.

    The fault waits for any write in the background, so that it always meets the same checkpoints.
    """
    from dpojob_trainer.runtime import heartbeat

    original, pending = getattr(owner, method), [fault]

    def faulty(*arguments, **options):
        if pending and heartbeat.current().step == step - 1 and heartbeat.current().activity != "Rehearsing":
            while heartbeat.current().background and threading.current_thread() is threading.main_thread():
                time.sleep(0.01)
            _announce(fault)
            pending.pop()()
        return original(*arguments, **options)

    setattr(owner, method, faulty)


def while_saving(step, owner, method, fault, ahead=1):
    """Holds a checkpoint's write at `method` until `ahead` more steps are trained, and then runs `fault`.

    It is the checkpoint of that step or, with None, the first that is written in the background.
    """
    from dpojob_trainer.runtime import heartbeat

    original, pending = getattr(owner, method), [fault]

    def faulty(*arguments, **options):
        saving = re.fullmatch(r"saving step (\d+)", heartbeat.current().background or "")
        if pending and heartbeat.IN_BACKGROUND.get() and saving and step in (None, int(saving[1])):
            while heartbeat.current().step < int(saving[1]) + ahead:
                heartbeat.tick(heartbeat.current().background_task)
                time.sleep(0.01)
            _announce(fault)
            pending.pop()()
        return original(*arguments, **options)

    setattr(owner, method, faulty)


def take_long_over_step_2(_rank):
    """A tamper. Unlike `hang`, it ends."""
    import deepspeed

    before(deepspeed.DeepSpeedEngine, "backward", 2, lambda: time.sleep(18))


def _install(faults):
    attempt = json.loads(Path(sys.orig_argv[-2], "job.json").read_text())["history"]["attempts"][-1]["number"]
    for name, step, rank in filter(None, faults[attempt - 1 : attempt]):
        if rank == int(os.environ["RANK"]) and name.endswith("_while_saving"):
            from dpojob_trainer.destination.drafts import VolumeDraft

            while_saving(step, VolumeDraft, "add", globals()[name.removesuffix("_while_saving")])
        elif rank == int(os.environ["RANK"]):
            import deepspeed

            from dpojob_trainer.model.loader import ModelLoader

            place = (ModelLoader, "load") if name == "dawdle" else (deepspeed.DeepSpeedEngine, "backward")
            before(*place, step, globals()[name])


if __name__ == "sitecustomize" and "TEST_FAULTS" in os.environ and "dpojob_trainer.training.rank" in sys.orig_argv:
    _install(json.loads(os.environ["TEST_FAULTS"]))
if __name__ == "sitecustomize" and "TEST_CACHES" in os.environ and "dpojob_trainer.supervisor" in sys.orig_argv:
    # Under `dpojob run`, this gives each supervisor an empty cache of its own, as a pod has.
    os.environ["DPOJOB_CACHE"] = str(Path(os.environ["TEST_CACHES"], str(os.getpid())))
if __name__ == "sitecustomize" and "TEST_SHARED_GPU" in os.environ and "RANK" in os.environ:
    # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
    os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
if __name__ == "sitecustomize" and "TEST_TAMPER" in os.environ and "dpojob_trainer.training.rank" in sys.orig_argv:
    # As the `tamper` of tests/support/ranks.py: FILE:FUNCTION.
    _file, _function = os.environ["TEST_TAMPER"].rsplit(":", 1)
    runpy.run_path(_file)[_function](int(os.environ["RANK"]))
