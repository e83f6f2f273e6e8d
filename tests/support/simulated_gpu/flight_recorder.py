"""The pipe through which ProcessGroupNCCL is asked for its flight record. What it writes here is gloo's record."""

import os
import pickle
import threading
from pathlib import Path

import torch


def _record():
    record = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
    # NCCL lists each group's ranks, and gloo does not.
    record["pg_config"] = {
        group.group_name: {"name": group.group_name, "desc": group.group_desc, "ranks": str(list(ranks))}
        for group, ranks in torch.distributed.distributed_c10d._world.pg_group_ranks.items()
    }
    return pickle.dumps(record)


def listen(rank):
    if (
        not (prefix := os.environ.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE"))
        or (pipe := Path(f"{prefix}{rank}.pipe")).exists()
    ):
        return
    os.mkfifo(pipe)
    # Opened for writing too, so that a read waits for a request and never sees the end of the file.
    requests = os.open(pipe, os.O_RDWR)

    def answer():
        while os.read(requests, 128):
            Path(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{rank}").write_bytes(_record())

    threading.Thread(target=answer, daemon=True).start()
