"""Runs torchrun, and records its failures in place of its page-long summary."""

import logging
import os
import sys
from pathlib import Path

from dpojob_api.failures import Failure, Reason
from dpojob_trainer.diagnosis import diagnose, diagnose_exit
from dpojob_trainer.workdir import Workdir


def main(workdir: Workdir, arguments: list[str]) -> int:
    # torch reads this once, on import. It hides the store's retries here, and leaves NCCL's warnings to the ranks.
    quiet = "TORCH_CPP_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    from torch.distributed import DistNetworkError, DistStoreError, run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if quiet:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
    logging.disable(logging.ERROR)

    try:
        run.run(run.parse_args(arguments))
    except SignalException:
        pass  # The supervisor sent it, and knows why.
    except ChildFailedError as error:
        rank, first = error.get_first_failure()
        # A rank that exits with 1 has left its own account.
        if first.exitcode < 0 or workdir.failure() is None:
            workdir.write_failure(diagnose_exit(f"Rank {rank}", first.exitcode).model_copy(update={"rank": rank}))
    except (DistNetworkError, DistStoreError) as error:
        if "time" not in str(error).lower():
            raise
        message = f"Not every pod joined within timeouts.startupSeconds. Check that pods can reach each other. {error}"
        workdir.write_failure(Failure(reason=Reason.STARTUP_TIMEOUT, message=message))
    else:
        return 0
    return 1


if __name__ == "__main__":
    folder = Workdir(Path(sys.argv[1]))
    try:
        sys.exit(main(folder, sys.argv[2:]))
    except Exception as unexpected:
        folder.write_failure(diagnose(unexpected))
        raise
