"""Tells from the ranks' pulses whether they have stalled, and which one is behind. No I/O."""

from collections.abc import Iterable

from dpojob_api.status.failures import Failure, Reason
from dpojob_api.status.status import Activity
from dpojob_trainer.runtime.heartbeat import Pulse

_REMEDY = (
    "The stacks are in the logs, and in logs/ at the destination. If it is only slow, raise timeouts.stallSeconds."
)


def _doing(pulse: Pulse) -> str:
    step = f" step {pulse.step + 1}" if pulse.activity == Activity.TRAINING else ""
    return f"{pulse.activity}{step}" + (f", in {pulse.task}" if pulse.task else "")


class StallJudge:
    def __init__(self, ranks: int, stall_seconds: int) -> None:
        self._limit = stall_seconds
        self._pulses = {rank: Pulse(rank=rank) for rank in range(ranks)}
        self._silent = dict.fromkeys(range(ranks), 0.0)
        self._still = 0.0

    def see(self, pulses: Iterable[Pulse], seconds: float) -> Failure | None:
        """`seconds` have passed since the last look. While any rank gets on, the others may be waiting for it."""
        self._still += seconds
        self._silent = {rank: it + seconds for rank, it in self._silent.items()}
        for pulse in pulses:
            last, self._pulses[pulse.rank] = self._pulses[pulse.rank], pulse
            if pulse.beats != last.beats:
                self._silent[pulse.rank] = 0
            if (pulse.ticks, pulse.collectives) != (last.ticks, last.collectives):
                self._still = 0
        return self._verdict() if self._still >= self._limit else None

    def _verdict(self) -> Failure:
        start = f"No progress for {self._limit} s."
        pulses = list(self._pulses.values())
        furthest = max(it.collectives for it in pulses)
        if silent := [it for it in pulses if self._silent[it.rank] > self._limit / 2]:
            suspects, how = silent, "has no heartbeat: it is stopped, cut off, or held in native code"
        elif behind := [it for it in pulses if it.collectives < furthest]:
            suspects, how = behind, f"is behind: the others wait for it in collective {furthest:,}"
        elif len(pulses) == 1:
            suspects, how = pulses, "is stuck"
        else:
            same = f"Every rank has entered collective {furthest:,} ({_doing(pulses[0])})"
            return Failure(reason=Reason.STALLED, message=f"{start} {same}: suspect the network or a GPU. {_REMEDY}")
        culprit = min(suspects, key=lambda it: it.collectives)
        who = f"Rank {culprit.rank}" + (f" in pod {culprit.pod}" if culprit.pod else "")
        others = f" The same holds for {len(suspects) - 1} more." if len(suspects) > 1 else ""
        message = f"{start} {who} {how}. It was {_doing(culprit)}.{others} {_REMEDY}"
        return culprit.locating(Failure(reason=Reason.STALLED, message=message, rank=culprit.rank, pod=culprit.pod))
