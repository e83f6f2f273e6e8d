"""A problem or a warning, and the ranks that it is about."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Self

from dpojob_api.schema import Record
from dpojob_trainer.preflight.report import RankReport

_NAMES_SHOWN = 4


def _listed(singular: str, names: Sequence[str], count: int) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return f"{singular}{'s' * (count > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}"


def _spans(ranks: list[int]) -> list[str]:
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    return [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]


class Finding(Record):
    """A problem or a warning, with the ranks, nodes and pods that it is about."""

    check: str
    """The check that found it: one of the ranks' stages, or versions, transport or pods."""
    message: str
    ranks: list[int]
    nodes: list[str]
    pods: list[str]

    @classmethod
    def about(cls, reports: Sequence[RankReport], check: str, message: str) -> Self:
        return cls(
            check=check,
            message=message,
            ranks=sorted(report.rank for report in reports),
            nodes=list(dict.fromkeys(report.node for report in reports if report.node)),
            pods=list(dict.fromkeys(report.pod for report in reports if report.pod)),
        )

    def __str__(self) -> str:
        if not self.ranks:
            return self.message
        nodes = f" on {_listed('node', self.nodes, len(self.nodes))}" * bool(self.nodes)
        pods = f" ({_listed('pod', self.pods, len(self.pods))})" * bool(self.pods)
        return f"{_listed('Rank', _spans(self.ranks), len(self.ranks))}{nodes}{pods}: {self.message}"


def grouped(remarks: Iterable[tuple[RankReport, str, str]]) -> list[Finding]:
    """Findings from remarks, each a rank, a check and a message. Ranks with the same remark share one finding."""
    alike: dict[tuple[str, str], list[RankReport]] = {}
    for report, check, message in remarks:
        alike.setdefault((check, message), []).append(report)
    return [Finding.about(reports, *remark) for remark, reports in alike.items()]
