"""Warning Events from the watch. A refused pod, or a volume that does not mount, is reported nowhere else."""

from typing import NamedTuple

from dpojob_api.schema import Json

_TELLING = {("Job", "FailedCreate"), ("Pod", "FailedMount")}


class _WarningEvent(NamedTuple):
    time: str = ""
    uid: str = ""
    message: str = ""


class WarningEvents:
    """The latest Warning Event about each Job and pod, by its uid."""

    def __init__(self) -> None:
        self._latest: dict[str, _WarningEvent] = {}

    def hear(self, event: Json, *, expired: bool) -> str | None:
        """Notes an Event. Returns the uid of its subject if the message is new."""
        subject = event["involvedObject"]
        if (subject.get("kind"), event.get("reason")) not in _TELLING:
            return None
        about: str = subject.get("uid", "")
        before = self._latest.get(about, _WarningEvent())
        heard = _WarningEvent(event.get("lastTimestamp") or "", event["metadata"]["uid"], event.get("message", ""))
        if expired and heard.uid == before.uid:
            del self._latest[about]
        if expired or heard.time < before.time:
            return None
        self._latest[about] = heard
        return about if heard.message != before.message else None

    def about(self, uid: str) -> str:
        return self._latest.get(uid, _WarningEvent()).message
