"""The longest pair that a job's settings allow, and the settings that a longer one needs."""

from collections.abc import Iterator
from dataclasses import replace

from dpojob_trainer.plan.advice import Advisor
from dpojob_trainer.plan.estimate import Estimate, ParallelConfig

# A rank's tokens in the first pair that is tried. It is quick to trace, and long enough for tiles.
_FIRST_TRY = 20_000
_SHORTEST = 100


def _step(tokens: float) -> int:
    """The distance between numbers of two significant digits."""
    return int(10 ** max(0, len(str(int(tokens))) - 2))


def _next_try(tried: dict[int, float], most: int) -> int | None:
    """Where the line through the nearest tries crosses zero, or None if no round number is left to try."""
    low = max(tokens for tokens, missing in tried.items() if missing <= 0)
    high = min((tokens for tokens in tried if tokens > low), default=None)
    if low == most or (high and low + _step(low) >= high):
        return None
    other = high or sorted(tried)[-2]
    slope = (tried[other] - tried[low]) / (other - low)
    limit = low - tried[low] / slope if slope > 0 else most
    # Memory that does not grow with the length can bend the line, and all tries then fall on one side.
    if high and len({missing > 0 for missing in list(tried.values())[-2:]}) == 1:
        limit = (low + high) / 2
    if limit >= most and not high:
        return most
    limit = min(limit, (high or most) - 1)
    return min(most, max(low + _step(low), int(limit) // _step(limit) * _step(limit)))


def longest_pair(advisor: Advisor, parallel: ParallelConfig, most: int) -> int:
    """About how many tokens a pair may have in its prompt and both answers together, up to `most`. 0 if none fits.

    Memory grows almost linearly with them, so the secant method finds the limit in a few traces.
    """

    def overshoot(tokens: int) -> float:
        """The memory that is missing. If it is negative, the pair fits."""
        alone = advisor.for_one_pair(tokens)
        return alone.shortfall(alone.least(replace(parallel, budget=1)))

    if advisor.for_one_pair(most).surely_fits(replace(parallel, budget=1)):
        return most
    tried = {(shortest := min(most, _SHORTEST)): overshoot(shortest)}
    if tried[shortest] > 0:
        return 0
    tokens: int | None = min(most, _FIRST_TRY * parallel.sp_size)
    while tokens:
        tried[tokens] = overshoot(tokens)
        tokens = _next_try(tried, most)
    return max(tokens for tokens, missing in tried.items() if missing <= 0)


def _settings(advisor: Advisor, parallel: ParallelConfig) -> Iterator[ParallelConfig]:
    """Each way to hold less of a pair on a rank, by what it costs in speed. The last holds least."""
    sizes = [size for size in advisor.sharing_sizes if size >= parallel.sp_size and parallel.ranks % size == 0]
    for offloads in sorted({parallel.offloads, advisor.can_offload}):
        for size in sizes:
            yield replace(parallel, sp_size=size, offloads=offloads, recomputes=parallel.recomputes or offloads)


def with_other_settings(advisor: Advisor, parallel: ParallelConfig) -> Estimate | None:
    """The job with the least of sequenceParallel and offloadActivations that makes it fit, all else unchanged."""
    others = [other for other in _settings(advisor, parallel) if other != parallel]
    if not others or not advisor.fits_on_device(advisor.least(others[-1])):
        return None
    return next((advisor.best(other) for other in others if advisor.fits_on_device(advisor.least(other))), None)


def on_more_ranks(advisor: Advisor, parallel: ParallelConfig) -> Estimate | None:
    """The job on the fewest ranks with which those settings make it fit, if it takes all of them to share one row."""
    larger = [replace(parallel, ranks=size, sp_size=size) for size in advisor.sharing_sizes if size > parallel.ranks]
    if not larger or not advisor.fits_on_device(advisor.least(list(_settings(advisor, larger[-1]))[-1])):
        return None
    candidates = (other for each in larger for other in _settings(advisor, each))
    return next((advisor.best(other) for other in candidates if advisor.fits_on_device(advisor.least(other))), None)


def changes(advisor: Advisor, before: ParallelConfig, estimate: Estimate) -> dict[str, int | bool | str]:
    """The fields of the spec to set for that estimate, with their values."""
    ours, theirs = (
        {f"zero.{name}": value for name, value in config.zero.model_dump(by_alias=True).items()}
        | {"training.sequenceParallel": config.sp_size, "training.offloadActivations": config.offloads}
        for config in (before, estimate.parallel)
    )
    changed = {field: value for field, value in theirs.items() if value != ours[field]}
    if estimate.parallel.offloads > before.offloads and (limit := advisor.higher_memory_limit(estimate)):
        changed["workers.resources.limits.memory"] = limit
    return changed
