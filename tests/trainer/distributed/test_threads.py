import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dpojob_trainer.launcher import torchrun
from tests.support.ranks import job_config

SCRIPT = """
import os, torch
from concurrent.futures import ThreadPoolExecutor
from dpojob_trainer.distributed.threads import keep_openmp_for_this_thread

def started_by_a_large_sum():
    before = set(os.listdir("/proc/self/task"))
    torch.ones(10**6).sum()
    return len(set(os.listdir("/proc/self/task")) - before)

keep_openmp_for_this_thread()
print(ThreadPoolExecutor().submit(started_by_a_large_sum).result(), started_by_a_large_sum())
"""


def test_only_the_thread_that_trains_starts_a_team():
    env = os.environ | {"OMP_NUM_THREADS": "2", "MKL_DYNAMIC": "false"}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True).split() == ["0", "1"]


@pytest.mark.parametrize(
    ("users", "spins"), [({}, 1000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)]
)
def test_torchs_openmp_spins_briefly_unless_the_user_chooses(tmp_path, users, spins):
    library = next(Path(torch.__file__).parent.glob("lib/libgomp*"))
    env = torchrun.environment(job_config(tmp_path, tmp_path), users | {"OMP_DISPLAY_ENV": "VERBOSE"})
    command = [sys.executable, "-c", f"import ctypes; ctypes.CDLL({str(library)!r})"]
    settings = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    assert int(re.search(r"GOMP_SPINCOUNT = '(\d+)'", settings)[1]) == spins
