"""The whole run's loss and accuracy, in few enough points for the status."""

from dpojob_api.status.status import CURVE_POINTS, Metrics, Point


class _Means:
    """The mean of each span of steps, leaving out the steps that have no value."""

    def __init__(self) -> None:
        self._spans: dict[int, tuple[float, int]] = {}

    def add(self, span: int, total: float, count: int = 1) -> None:
        before = self._spans.get(span, (0, 0))
        self._spans[span] = (before[0] + total, before[1] + count)

    def join_in_pairs(self) -> None:
        old, self._spans = self._spans, {}
        for span, sums in old.items():
            self.add(span // 2, *sums)

    def of(self, span: int) -> float | None:
        total, count = self._spans.get(span, (0, 0))
        return total / count if count else None


class Curve:
    """Loss and accuracy by step. When the points would be too many, each takes twice as many steps."""

    def __init__(self) -> None:
        self._width, self._first, self._step = 1, 0, 0
        self._loss, self._accuracy = _Means(), _Means()

    def add(self, step: int, metrics: Metrics) -> None:
        self._first, self._step = self._first or step, step
        while step > self._width * CURVE_POINTS:
            self._width *= 2
            self._loss.join_in_pairs()
            self._accuracy.join_in_pairs()
        for means, value in ((self._loss, metrics.loss), (self._accuracy, metrics.reward_accuracy)):
            if value is not None:
                means.add((step - 1) // self._width, value)

    def points(self) -> list[Point]:
        return [
            Point(
                step=min(start + self._width, self._step),
                loss=self._loss.of(span),
                reward_accuracy=self._accuracy.of(span),
            )
            for span, start in enumerate(range(0, self._step, self._width))
            if start + self._width >= self._first
        ]
