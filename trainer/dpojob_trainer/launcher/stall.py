"""Tells from the ranks' pulses whether they have stalled, and which one is behind. No I/O."""

from collections.abc import Iterable

from dpojob_api.status.failures import Failure, Reason
from dpojob_api.status.status import Activity
from dpojob_trainer.runtime.heartbeat import Heartbeat

_REMEDY = (
    "The stacks are in the logs, and in logs/ at the destination. If it is only slow, raise timeouts.stallSeconds."
)


def _doing(beat: Heartbeat) -> str:
    step = f" step {beat.step + 1}" if beat.activity == Activity.TRAINING else ""
    return f"{beat.activity}{step}" + (f", in {beat.task}" if beat.task else "")


class StallDetector:
    def __init__(self, ranks: int, stall_seconds: int) -> None:
        self._limit = stall_seconds
        self._beats = {rank: Heartbeat(rank=rank) for rank in range(ranks)}
        self._silent = dict.fromkeys(range(ranks), 0.0)
        self._still = 0.0

    def see(self, beats: Iterable[Heartbeat], seconds: float) -> Failure | None:
        """`seconds` have passed since the last look. While any rank gets on, the others may be waiting for it."""
        self._still += seconds
        self._silent = {rank: silence + seconds for rank, silence in self._silent.items()}
        for beat in beats:
            last, self._beats[beat.rank] = self._beats[beat.rank], beat
            if beat.beats != last.beats:
                self._silent[beat.rank] = 0
            if (beat.ticks, beat.collectives) != (last.ticks, last.collectives):
                self._still = 0
        return self._verdict() if self._still >= self._limit else None

    def _verdict(self) -> Failure:
        start = f"No progress for {self._limit} s."
        beats = list(self._beats.values())
        furthest = max(beat.collectives for beat in beats)
        if silent := [beat for beat in beats if self._silent[beat.rank] > self._limit / 2]:
            suspects, how = silent, "has no heartbeat: it is stopped, cut off, or held in native code"
        elif behind := [beat for beat in beats if beat.collectives < furthest]:
            suspects, how = behind, f"is behind: the others wait for it in collective {furthest:,}"
        elif len(beats) == 1:
            suspects, how = beats, "is stuck"
        else:
            same = f"Every rank has entered collective {furthest:,} ({_doing(beats[0])})"
            return Failure(reason=Reason.STALLED, message=f"{start} {same}: suspect the network or a GPU. {_REMEDY}")
        culprit = min(suspects, key=lambda beat: beat.collectives)
        who = f"Rank {culprit.rank}" + (f" in pod {culprit.pod}" if culprit.pod else "")
        others = f" The same holds for {len(suspects) - 1} more." if len(suspects) > 1 else ""
        message = f"{start} {who} {how}. It was {_doing(culprit)}.{others} {_REMEDY}"
        return culprit.locating(Failure(reason=Reason.STALLED, message=message, rank=culprit.rank, pod=culprit.pod))
