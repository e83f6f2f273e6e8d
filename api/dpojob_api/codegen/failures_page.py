"""The text of docs/failures.md, from the table of failure reasons."""

from dpojob_api.status.reasons import RUN_REASONS, STARTUP_REASONS, Explanation, Restart

_RESTARTS = {
    Restart.NEVER: "No",
    Restart.RETRYABLE: "Yes",
    Restart.WITH_LESS_MEMORY: "With less memory",
    Restart.IF_IT_HAS_RUN: "If it has run",
    Restart.FREE: "Always",
}
_PAGE = """\
# Failure reasons

Every failure has a reason, which is one of the fixed words below, and a message that is more exact. `kubectl dpo status
NAME` shows both, with the remedy. They are also in `status.lastFailure`, and `dpojob run` prints them. To look up an
error by its own words, see [Troubleshooting](troubleshooting.md).

## Restarts

The first failure of an attempt decides its reason, and the reason decides whether the job
[restarts from its last checkpoint](recovery.md). The tables below give one of these for each:

| Restarts | Meaning |
|---|---|
| No | The job fails, because another attempt would end in the same way. |
| Yes | The job uses one of `runPolicy.maxRestarts`, and fails when none is left. It first waits 5 s, doubling with \
each restart up to 5 minutes. |
| With less memory | As Yes, with half the tokens of the largest micro-batch, and with \
[gradient checkpointing](planning.md) unless the spec forbids it. The job fails at once if the weights do not fit. It \
also does if a single pair does not fit before step 1, and the next attempt could neither turn on gradient \
checkpointing nor shard weights that [stayed gathered](performance.md#zero-3). |
| If it has run | As Yes if an earlier attempt has run, since the nodes that it had may come back. On the first \
attempt, as No. |
| Always | The job starts again at once, and this does not count toward `runPolicy.maxRestarts`. If several attempts \
in a row are preempted before their pods run, it waits as under Yes. |

## Before the pods start

While the job waits, these show in `status.message`, in the `Running` condition and in Events. So does a `DeviceError`
from NVIDIA's container runtime. If one lasts past `timeouts.startupSeconds`, the attempt ends with that reason and its
pods are removed.

A job with no phase at all has not been seen by the operator. Check that the operator runs, and that
`operator.namespaces` is empty or lists the job's namespace.

{startup}

## While the job runs

To go on with a job that has failed, follow the remedy. Then delete the DPOJob and apply it again, or repeat
`dpojob run`, and it resumes from its last checkpoint. A remedy that changes what the model learns, such as another
learning rate, judge or dataset, makes a new run with a new `output.destination`. To keep the steps so far,
[start that run from a checkpoint](recovery.md) with `training.resumeFrom`.

{run}
"""


def _table(reasons: dict[str, Explanation]) -> str:
    lines = ["| Reason | Cause | Remedy | Restarts |", "|---|---|---|---|"]
    for reason, row in reasons.items():
        remedy = f"{row.remedy.format(name='NAME', rank='RANK')} {row.more}".rstrip()
        lines.append(f"| `{reason}` | {row.cause} | {remedy} | {_RESTARTS[row.restart]} |")
    return "\n".join(lines)


def failures_page() -> str:
    return _PAGE.format(startup=_table(STARTUP_REASONS), run=_table(RUN_REASONS))
