"""Training goes on while a checkpoint is written, and whatever happens meanwhile loses no checkpoint."""

import json
import re
import shutil
import zlib
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import load_file

from dpojob_trainer.checkpoints import parts, room
from dpojob_trainer.checkpoints.background import Background
from dpojob_trainer.checkpoints.host_copy import copy_to_host
from dpojob_trainer.checkpoints.room import Demand, find_shortage
from dpojob_trainer.destination.drafts import VolumeDraft
from dpojob_trainer.engine.engine import Engine
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.runtime.host_memory import free_memory
from dpojob_trainer.training.loop import Loop
from tests.support.compare import METHODS, assert_undisturbed
from tests.support.faults.sitecustomize import kill, while_saving
from tests.support.manifests import overlay
from tests.support.rank_faults import be_told_to_stop, divide_by_zero, fill_the_disk
from tests.support.ranks import attempt, the_failure, train
from tests.support.tampers import fault_while_saving
from tests.support.waiting import eventually

SPEC = overlay(METHODS["tr-dpo"], {"checkpoint": {"everySteps": 2, "keep": 1}, "training": {"maxSteps": 10}})


def stored(run):
    return sorted(int(folder.name[5:]) for folder in (run.out / "checkpoints").glob("step-*"))


def saved(run):
    return [int(step) for step in re.findall(r"^Saved \S+/step-(\d+)", run.log(), re.MULTILINE)]


def trained(run):
    return [int(step) for step in re.findall(r"^step +(\d+)/", run.log(), re.MULTILINE)]


def no_room_beside_rank_1(rank):
    if rank == 1:
        room.free_memory = lambda: {"its pod": 0}


@pytest.fixture(scope="module")
def blocking(work, tmp_path_factory):
    """A run whose checkpoints all stopped training."""
    spec = overlay(SPEC, {"checkpoint": {"keep": 9}})
    return train(work, tmp_path_factory.mktemp("blocking"), tamper=no_room_beside_rank_1, **spec)


def test_without_room_on_one_rank_all_write_at_once_and_the_log_says_so_once(blocking):
    assert blocking.log().count("training waits while a checkpoint is written") == 1
    order = re.findall(r"^(?:step +(\d+)/|Saved \S+/step-0*(\d+) in \d+s$)", blocking.log(), re.MULTILINE)
    assert [int(step or checkpoint) for step, checkpoint in order] == sorted([*range(1, 11), 2, 4, 6, 8, 10])


def held_until_training_waits(step, happening, rank):
    """Rank 1's write of that step ends only after `happening` in the next step, once something waits for the write."""
    backward, waits = Engine.backward, []
    if rank == 0:
        Engine.backward = lambda *given: (heartbeat.current().step == step and happening(), backward(*given))[1]
        return
    for name in ("wait", "_finish_if_possible"):
        method = getattr(Background, name)
        setattr(Background, name, lambda *given, method=method: (waits.append(heartbeat.current()), method(*given))[1])

    def hold():
        eventually(lambda: any(found.background == f"saving step {step}" for found in waits))

    while_saving(step, VolumeDraft, "add", hold, ahead=0)


def assert_same_checkpoint(run, other, step):
    ours, theirs = (result.out / "checkpoints" / f"step-{step:08}" for result in (run, other))

    def tensors(folder):
        files = sorted(folder.glob("*.safetensors"))
        return {(file.name[:10], name): tensor for file in files for name, tensor in load_file(file).items()}

    torch.testing.assert_close(tensors(ours), tensors(theirs), atol=0, rtol=0)
    checksums = json.loads((ours / "checkpoint.json").read_text())["checksums"]
    assert checksums == {file.name: zlib.crc32(file.read_bytes()) for file in ours.glob("*.safetensors")}


def test_kill_full_disk_crash_and_stop_during_a_write_end_bit_for_bit_the_same(work, tmp_path, blocking):
    def go(*tamper, **options):
        return attempt(work, tmp_path, tamper=partial(*tamper, **options), **SPEC)

    killed = go(fault_while_saving, VolumeDraft, "add", 4, 1, kill, ahead=2)
    assert any(killed.killed) and 5 in trained(killed) and saved(killed) == stored(killed) == [2]
    assert killed.progress().checkpoint.endswith("step-00000002") and "of which training waited" in killed.log()

    full = go(fault_while_saving, parts.PartWriter, "write", 4, 1, fill_the_disk)
    assert trained(full)[0] == 3 and the_failure(full).reason == "StorageFull" and the_failure(full).rank == 1
    assert (saved(full), stored(full)) == ([], [2])

    crashed = go(held_until_training_waits, 4, divide_by_zero)
    assert "ZeroDivisionError" in the_failure(crashed).message and saved(crashed) == stored(crashed) == [4]

    stopped = go(held_until_training_waits, 6, be_told_to_stop)
    assert "has a checkpoint of step 7" in the_failure(stopped).message
    assert (trained(stopped), saved(stopped), stored(stopped)) == ([5, 6, 7], [6, 7], [7])

    # The weights, the moments and the reference all change twice before the first byte is written.
    last = go(keeping_step_8, tmp_path)
    assert last.failures == [None, None] and trained(last) == [8, 9, 10] and stored(last) == [10]
    assert_undisturbed(last.out, blocking)
    last.out = tmp_path / "kept"
    assert_same_checkpoint(last, blocking, 8)


def keeping_step_8(folder, rank):
    fault_while_saving(parts.PartWriter, "write", 8, rank, dict, rank, ahead=2)
    publish = VolumeDraft.publish

    def copying(draft):
        if "step-00000008" in draft.path.name:
            shutil.copytree(draft.path, folder / "kept/checkpoints/step-00000008")
        publish(draft)

    VolumeDraft.publish = copying


def kill_before_the_second_best_counts(rank):
    """Training is at step 3 by then, so the evaluation of step 2 has given up step 1."""
    step = Loop._step
    # Or step 3 would become the best too.
    Loop._step = lambda loop, number, *others: (
        (heartbeat.note(step=3), eventually(list)) if number == 3 else step(loop, number, *others)
    )
    fault_while_saving(VolumeDraft, "publish", 2, 0, kill, rank)


@pytest.mark.matrix
def test_old_best_and_its_evaluation_stay_until_the_new_best_is_complete(work, tmp_path):
    training = {"globalBatchSize": 8, "learningRate": 1e-3, "evalEverySteps": 1, "maxSteps": 4}
    spec = {"training": training, "checkpoint": {"keep": 1}, "output": {"best": {}}}
    run = attempt(work, tmp_path, 1, kill_before_the_second_best_counts, **overlay(METHODS["all-weights"], spec))
    assert run.killed == [True] and run.progress().best_step == 2 and stored(run) == [1]
    assert {json.loads(line)["step"] for line in (run.out / "evaluation.jsonl").read_text().splitlines()} == {1}


def test_copy_is_in_fp32_and_does_not_follow_its_source():
    sources = {"a": torch.arange(5.0), "empty": torch.zeros(0), "b": torch.arange(3, dtype=torch.bfloat16)}
    copies = copy_to_host(sources.items())
    for source in sources.values():
        source.zero_()
    expected = {"a": torch.arange(5.0), "empty": torch.zeros(0), "b": torch.arange(3.0)}
    torch.testing.assert_close(dict(copies), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("pods", "nodes", "shortage"),
    [
        ([200, 200], [400], None),
        pytest.param([200, 199], [400], (200, 199), id="one pod is short"),
        pytest.param([200, 200], [399], (400, 399), id="pods that share a node"),
        pytest.param([200, 200], [200, 200], None, id="a node each"),
    ],
)
def test_ranks_that_share_a_limit_must_fit_it_together_with_a_fifth_to_spare(pods, nodes, shortage):
    places = [(pod, pod % len(nodes)) for pod in (0, 0, 1, 1)]
    demands = [Demand(80, {f"pod {pod}": pods[pod], f"node {node}": nodes[node]}) for pod, node in places]
    assert find_shortage(demands) == shortage


def test_memory_that_a_step_takes_and_gives_back_is_not_free():
    demands = []

    class Alone:
        def all_gather(self, demand):
            demands.append(demand.needed)
            return [demand]

    heartbeat.note(activity="Training")
    judge, before = room.Room(Alone()), psutil.Process().memory_info().rss
    activations = b"x" * 2**27
    eventually(lambda: judge._peak > before + 2**26)
    del activations
    judge.shortage(0)
    judge.close()
    heartbeat.note(activity="Loading")
    assert demands[0] > 2**26


V2 = {"memory.max": 1000, "memory.high": "max", "memory.current": 700}
V2["memory.stat"] = "anon 300\nfile 400\nshmem 250\nactive_file 50\ninactive_file 100"
V1 = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700}
V1["memory.stat"] = "inactive_file 1\ntotal_active_file 50\ntotal_inactive_file 100"


@pytest.mark.parametrize(
    ("own", "cgroups", "free"),
    [
        ("0::/", {"": V2}, [450]),
        ("0::/", {"": V2 | {"memory.high": 800}}, [250]),
        ("0::/", {"": V2 | {"memory.max": "max"}}, []),
        ("0::/pod/trainer", {"pod/trainer": V2 | {"memory.max": 2000}, "pod": V2}, [1450, 450]),
        ("5:cpu,cpuacct:/\n4:memory:/the/hosts/path\n0::/", {"memory": V1}, [450]),
    ],
    ids=["v2", "throttled", "unlimited", "nested", "v1"],
)
def test_free_memory_is_under_each_limit_and_counts_cached_files_but_no_shared_memory(tmp_path, own, cgroups, free):
    files = {f"sys/fs/cgroup/{folder}/{name}": text for folder in cgroups for name, text in cgroups[folder].items()}
    for name, text in (files | {"proc/self/cgroup": own, "proc/sys/kernel/random/boot_id": "node"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    found = free_memory(tmp_path)
    assert found.pop("node") > 0 and list(found.values()) == free
