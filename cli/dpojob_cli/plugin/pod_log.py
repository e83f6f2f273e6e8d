"""Reads one pod's log over any number of connections, and gives each line once."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from dpojob_cli.plugin.cluster import Cluster, Outage
from dpojob_operator.names import CONTAINER

_STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[-+][\d:]+)) (.*?)\r?", re.DOTALL)
# The lines of stdout and stderr are stamped apart, and so are not quite in order.
_OVERLAP = timedelta(seconds=5)


class PodLog:
    """One pod's log, read in parts.

    The API starts a log at a whole second, so each read overlaps the last, and skips the lines that it has seen.
    """

    def __init__(self, cluster: Cluster, pod: str) -> None:
        self._cluster, self._pod = cluster, pod
        self._since: datetime | None = None
        self._recent: deque[tuple[datetime, bytes]] = deque()
        self._unfinished = b""

    @property
    def has_begun(self) -> bool:
        return self._since is not None

    def _remember(self, time: datetime, line: bytes) -> None:
        start = (time - _OVERLAP).replace(microsecond=0)
        self._since = max(self._since or start, start)
        self._recent.append((time, line))
        while self._recent and self._recent[0][0] < self._since:
            self._recent.popleft()

    def read(self, *, follow: bool) -> Iterator[str]:
        """Yields the complete lines that no earlier read gave."""
        query = {"container": CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if self._since:
            query["sinceTime"] = f"{self._since.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        seen, rest = Counter(line for _, line in self._recent), b""
        for chunk in self._cluster.log(self._pod, **query):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                if seen[line]:
                    seen[line] -= 1
                elif match := _STAMPED.fullmatch(line):
                    self._remember(datetime.fromisoformat(match[1].decode()), line)
                    self._unfinished = b""
                    yield match[2].decode(errors="replace")
                elif line:
                    raise _node_error(line)
        if match := _STAMPED.fullmatch(rest):
            self._unfinished = match[2]
        elif rest:
            raise _node_error(rest)

    def rest(self) -> list[str]:
        """The last line, if it has no newline yet."""
        return [self._unfinished.decode(errors="replace")] if self._unfinished else []


def _node_error(line: bytes) -> Outage:
    """The error that a line with no time stamp stands for. A kubelet that has begun to answer puts it in the log."""
    return Outage(f"The node answered: {line[:300].decode(errors='replace')}", 500)
