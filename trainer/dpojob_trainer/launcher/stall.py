"""Tells from the ranks' heartbeats whether they have stalled, and which one is behind. No I/O."""

from collections.abc import Iterable

from dpojob_api.status.failures import Failure, Reason
from dpojob_api.status.status import Activity
from dpojob_trainer.runtime.heartbeat import Heartbeat

_REMEDY = (
    "The stacks are in the logs, and in logs/ at the destination. If it is only slow, raise timeouts.stallSeconds."
)


def _doing_in_the_background(heartbeat: Heartbeat) -> str:
    return f"{heartbeat.background} in the background, in {heartbeat.background_task}"


def _doing(heartbeat: Heartbeat) -> str:
    step = f" step {heartbeat.step + 1}" if heartbeat.activity == Activity.TRAINING else ""
    return f"{heartbeat.activity}{step}" + (f", in {heartbeat.task}" if heartbeat.task else "")


class StallDetector:
    """Follows every rank's heartbeats, and names the culprit once none has made progress for `stall_seconds`."""

    def __init__(self, ranks: int, stall_seconds: int) -> None:
        self._limit = stall_seconds
        self._heartbeats = {rank: Heartbeat(rank=rank) for rank in range(ranks)}
        self._silent = dict.fromkeys(range(ranks), 0.0)
        self._still = self._background_still = 0.0

    def see(self, heartbeats: Iterable[Heartbeat], seconds: float) -> Failure | None:
        """Takes the latest heartbeats, `seconds` after the previous ones. Returns a failure on a stall.

        While any rank makes progress there is no stall, because the others may be waiting for it. Training and the
        writes beside it are followed apart, and either can stall.
        """
        self._still += seconds
        self._background_still += seconds
        self._silent = {rank: silence + seconds for rank, silence in self._silent.items()}
        for heartbeat in heartbeats:
            last, self._heartbeats[heartbeat.rank] = self._heartbeats[heartbeat.rank], heartbeat
            if heartbeat.beats != last.beats:
                self._silent[heartbeat.rank] = 0
            if (heartbeat.ticks, heartbeat.collectives) != (last.ticks, last.collectives):
                self._still = 0
            if heartbeat.background_ticks != last.background_ticks:
                self._background_still = 0
        if not self._writers():
            self._background_still = 0
        return self._verdict() if max(self._still, self._background_still) >= self._limit else None

    def _writers(self) -> list[Heartbeat]:
        return [heartbeat for heartbeat in self._heartbeats.values() if heartbeat.background_task]

    def _verdict(self) -> Failure:
        start = f"No progress for {self._limit} s."
        heartbeats = list(self._heartbeats.values())
        furthest, doing = max(heartbeat.collectives for heartbeat in heartbeats), _doing
        if silent := [heartbeat for heartbeat in heartbeats if self._silent[heartbeat.rank] > self._limit / 2]:
            suspects, how = silent, "has no heartbeat: it is stopped, cut off, or held in native code"
        elif self._background_still > self._limit / 2:
            suspects, how = self._writers(), "gets no answer from output.destination: check its volume or server"
            doing = _doing_in_the_background
        elif behind := [heartbeat for heartbeat in heartbeats if heartbeat.collectives < furthest]:
            suspects, how = behind, f"is behind: the others wait for it in collective {furthest:,}"
        elif len(heartbeats) == 1:
            suspects, how = heartbeats, "is stuck"
        else:
            same = f"Every rank has entered collective {furthest:,} ({_doing(heartbeats[0])})"
            return Failure(reason=Reason.STALLED, message=f"{start} {same}: suspect the network or a GPU. {_REMEDY}")
        culprit = min(suspects, key=lambda heartbeat: heartbeat.collectives)
        who = f"Rank {culprit.rank}" + (f" in pod {culprit.pod}" if culprit.pod else "")
        others = f" The same holds for {len(suspects) - 1} more." if len(suspects) > 1 else ""
        message = f"{start} {who} {how}. It was {doing(culprit)}.{others} {_REMEDY}"
        return culprit.locating(Failure(reason=Reason.STALLED, message=message, rank=culprit.rank, pod=culprit.pod))
