"""One pod of a check. It starts the pod's ranks, relays their lines, and reports a rank that dies without a word.

It takes the supervisor's place in the pod, and its arguments. It exits 0 whatever the ranks find, because Kubernetes
would otherwise delete the other pods with their logs.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

from dpojob_api.lifecycle.job_config import JobConfig, read_job_config
from dpojob_api.status.failures import JobError
from dpojob_trainer.launcher import torchrun
from dpojob_trainer.preflight import nccl_log
from dpojob_trainer.preflight.report import Stage, changes_in, line_of
from dpojob_trainer.runtime.health import serve_health
from dpojob_trainer.runtime.output import sanitize
from dpojob_trainer.runtime.redaction import redact_values

# For a rank to remove what it has put in a bucket.
_CLEAN_UP_SECONDS = 10


class _Pod:
    def __init__(self) -> None:
        self.is_stopping = False
        self._printing = threading.Lock()

    def stop(self, *_: object) -> None:
        self.is_stopping = True

    def _print(self, line: str) -> None:
        try:
            with self._printing:
                sys.stdout.buffer.write(line.encode(errors="replace"))
                sys.stdout.buffer.flush()
        except OSError:
            self.stop()  # `dpojob check` has been killed.

    def relay(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        last_words, has_ended = deque[str](maxlen=5), False
        for raw in process.stdout or ():
            line = raw.decode(errors="replace").rstrip("\n") + "\n"
            if (changes := changes_in(line)) is None:
                last_words.append(sanitize(line))
                self._print(last_words[-1])
            else:
                self._print(line_of(**redact_values(changes) | {"rank": rank}))
                has_ended |= bool(changes.get("failure")) or changes.get("stage") == Stage.DONE
        code = process.wait()
        if not (has_ended or self.is_stopping):
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
            words = " ".join("".join(last_words).split())[-600:]
            self._print(line_of(rank, failure=f"Its process {how}." + f" Its last words: {words}" * bool(words)))

    def wait(self, processes: list[subprocess.Popen[bytes]]) -> None:
        while not self.is_stopping and any(process.poll() is None for process in processes):
            time.sleep(0.1)
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        for process in processes:
            process.terminate()
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()


def _environment(job: JobConfig, index: int, local_rank: int, folder: Path) -> dict[str, str]:
    """A training rank's, with NCCL's log and flight record in the private folder."""
    each = job.resolved.processes_per_replica
    rank = index * each + local_rank
    place = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": index,
        "WORLD_SIZE": each * job.spec.workers.replicas,
        "LOCAL_WORLD_SIZE": each,
        "MASTER_ADDR": job.master_for(index),
        "MASTER_PORT": job.master_port,
    }
    records = nccl_log.variables(folder / f"nccl-{rank}.log") | {"TORCH_FR_DUMP_TEMP_FILE": str(folder / "record-")}
    return torchrun.environment(job, os.environ) | records | {name: str(value) for name, value in place.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description="Run one pod of dpojob check.")
    parser.add_argument("config", type=Path, help="the folder that holds job.json")
    parser.add_argument("--index", type=int, default=os.environ.get("JOB_COMPLETION_INDEX", "0"))
    parser.add_argument("--health-port", type=int, help="answer a readiness probe here")
    options, pod = parser.parse_args(), _Pod()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pod.stop)
    if options.health_port:
        serve_health(options.health_port)
    try:
        job = read_job_config(options.config)
    except JobError as error:
        sys.exit(str(error))
    each, processes, relays = job.resolved.processes_per_replica, [], []
    with tempfile.TemporaryDirectory(prefix="dpojob-", ignore_cleanup_errors=True) as folder:
        for local_rank in range(each):
            process = subprocess.Popen(
                [sys.executable, "-m", "dpojob_trainer.preflight.rank", str(options.config)],
                env=_environment(job, options.index, local_rank, Path(folder)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            rank = options.index * each + local_rank
            processes.append(process)
            relays.append(threading.Thread(target=pod.relay, args=(rank, process), daemon=True))
            relays[-1].start()
        pod.wait(processes)
        for relay in relays:
            relay.join(2)
    return 0


if __name__ == "__main__":
    # An orderly exit would fail on a stdout that nobody reads any more.
    os._exit(main())
