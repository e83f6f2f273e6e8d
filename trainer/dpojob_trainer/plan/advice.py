"""Which micro-batch, ZeRO settings and number of ranks fit, and whether activations must be recomputed."""

import bisect
import math
from dataclasses import replace

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.quantities import bytes_of
from dpojob_api.spec.zero import Zero
from dpojob_trainer.checkpoints.parts import PART_BYTES
from dpojob_trainer.plan.estimate import Estimate, Estimator, ParallelConfig, memory_for
from dpojob_trainer.plan.shapes import extremes_of_a_pair

MOST_RANKS = 4096
# By what they cost in speed: the stage, and whether the optimizer and the weights are offloaded.
_LIGHTEST_FIRST = [(stage, False, False) for stage in range(4)] + [(2, True, False), (3, True, False), (3, True, True)]
# Tokens in a micro-batch. With fewer, launching a layer's kernels takes a GPU's host about as long as running them.
_KEEPS_A_GPU_BUSY = 2048
# From stage 2 on, the ranks also exchange gradients or weights in every pass, whatever its size.
_HIDES_COMMUNICATION = 4096
# Assumed of each GPU rank in host memory: Python, the libraries, and what CUDA and NCCL keep there.
_PROCESS_BYTES = 2**31


def name_of(zero: Zero) -> str:
    offloads = ["offloadOptimizer"] * zero.offload_optimizer + ["offloadParameters"] * zero.offload_parameters
    return ", ".join([f"stage {zero.stage}", *offloads])


def as_quantity(size: float) -> str:
    """Bytes as a Kubernetes quantity, rounded up to whole GiB."""
    return f"{math.ceil(size / 2**30)}Gi"


def memory_limit(job: JobConfig) -> int | None:
    """A pod's memory limit in bytes, if it has one."""
    resources = job.spec.workers.resources
    limit = (resources.limits or {}).get("memory") if resources else None
    return None if limit is None else bytes_of(limit)


class Advisor:
    """Searches the estimates for settings that fit, among those that the spec leaves open."""

    def __init__(self, job: JobConfig, estimator: Estimator) -> None:
        self._job, self._estimator = job, estimator
        self.is_given = job.spec.training.micro_batch_tokens is not None
        self.may_recompute = job.spec.training.gradient_checkpointing is None and estimator.can_recompute
        self.forbids_recomputing = job.spec.training.gradient_checkpointing is False and estimator.can_recompute
        self.can_offload = estimator.device.is_gpu and estimator.can_recompute and not self.forbids_recomputing

    @property
    def sharing_sizes(self) -> list[int]:
        return self._estimator.sharing_sizes

    def for_one_pair(self, tokens: int) -> "Advisor":
        """The advisor for the same job, if a step had one pair of so many tokens in its prompt and answers."""
        all_answer, all_prompt = extremes_of_a_pair(self._job.spec, tokens)
        return Advisor(self._job, self._estimator.with_pairs([all_answer], all_prompt))

    def host_need(self, estimate: Estimate) -> float:
        """The bytes of tensors that a pod keeps in host memory."""
        return estimate.host.total * min(self._job.resolved.processes_per_replica, estimate.parallel.ranks)

    def least_memory(self, parallel: ParallelConfig) -> int:
        """What a rank's device must have for the job to fit."""
        memory = 0
        # With more memory a model may stay gathered, which takes more.
        while (need := memory_for(self.least(parallel).peak, self._estimator.device)) > memory:
            memory, parallel = need, replace(parallel, memory=max(need, parallel.memory or 0))
        return memory

    def pod_need(self, estimate: Estimate) -> int:
        """The least that a pod's memory limit must be: its tensors in host memory, and its processes."""
        parallel, here = estimate.parallel, self._job.resolved.processes_per_replica
        if not self._estimator.device.is_gpu:
            return here * self.least_memory(parallel)
        waiting = min(PART_BYTES, self._estimator.checkpoint_bytes() // parallel.ranks)
        return here * (estimate.host.total + max(waiting, self._estimator.loading_bytes()) + _PROCESS_BYTES)

    def higher_memory_limit(self, estimate: Estimate) -> str | None:
        """The limit that a pod needs, if it has a lower one."""
        need = self.pod_need(estimate)
        return as_quantity(need) if need > (memory_limit(self._job) or need) else None

    def fits_on_host(self, estimate: Estimate) -> bool:
        limit = memory_limit(self._job)
        return limit is None or self.host_need(estimate) <= limit

    def fits_on_device(self, estimate: Estimate) -> bool:
        return estimate.peak <= estimate.parallel.usable(self._estimator.device)

    def fits(self, estimate: Estimate) -> bool:
        return self.fits_on_device(estimate) and self.fits_on_host(estimate)

    def surely_fits(self, parallel: ParallelConfig) -> bool:
        """Whether it fits by so much that no pass need be traced."""
        return self.fits(self._estimator.bound(parallel))

    def shortfall(self, estimate: Estimate) -> float:
        """The bytes that are missing, on the device or in the pod. It is negative if the job fits."""
        on_host = self.host_need(estimate) - (memory_limit(self._job) or math.inf)
        return max(estimate.peak - estimate.parallel.usable(self._estimator.device), on_host)

    def _smallest(self, parallel: ParallelConfig) -> Estimate:
        least = self._estimator.least_budget(parallel.sp_size)
        return self._estimator.at(replace(parallel, budget=min(parallel.budget, least)))

    def least(self, parallel: ParallelConfig) -> Estimate:
        """The estimate with the smallest micro-batch that the spec allows, and recomputation if it allows that."""
        parallel = replace(parallel, recomputes=parallel.recomputes or self.may_recompute)
        return self._estimator.at(parallel) if self.is_given else self._smallest(parallel)

    def largest_that_fits(self, parallel: ParallelConfig) -> Estimate | None:
        """Halves the budget until it fits. Such coarse steps keep a small difference in memory from changing it."""
        if not self.fits_on_device(smallest := self._smallest(parallel)):
            return None
        while parallel.budget > smallest.parallel.budget:
            if self.fits_on_device(estimate := self._estimator.at(parallel)):
                return estimate
            parallel = replace(parallel, budget=parallel.budget // 2)
        return smallest

    def _fitting(self, parallel: ParallelConfig) -> Estimate | None:
        if not self.is_given:
            return self.largest_that_fits(parallel)
        return estimate if self.fits_on_device(estimate := self._estimator.at(parallel)) else None

    def _worthwhile_budget(self, parallel: ParallelConfig) -> int:
        """The budget below which small micro-batches are taken to cost more time than recomputation does."""
        zero = parallel.zero
        if not self._estimator.device.is_gpu:
            return 1
        if zero.offload_optimizer or zero.offload_parameters:
            # Every pass crosses the slow link to the host.
            return parallel.budget
        return _HIDES_COMMUNICATION if zero.stage >= 2 and parallel.ranks > 1 else _KEEPS_A_GPU_BUSY

    def _keeping_what_fits(self, recomputed: Estimate) -> Estimate:
        """The same micro-batch, with as many layers keeping their activations as there is room for."""
        if not self._estimator.can_keep_some or self._estimator.is_rough:
            return recomputed

        def keeping(layers: int) -> Estimate:
            return self._estimator.at(replace(recomputed.parallel, kept_layers=layers))

        counts = range(1, self._estimator.layers)
        return keeping(bisect.bisect_left(counts, True, key=lambda layers: not self.fits_on_device(keeping(layers))))

    def best(self, parallel: ParallelConfig) -> Estimate:
        """What the trainer will run, whether it fits or not.

        Recomputation costs a forward pass, so it is chosen only where the micro-batch would be too small without it,
        and only in as many layers as needed.
        """
        kept = self._fitting(parallel)
        is_enough = kept and kept.parallel.budget >= min(parallel.budget, self._worthwhile_budget(parallel))
        if self.may_recompute and not parallel.recomputes and not is_enough:
            recomputed = self._fitting(replace(parallel, recomputes=True))
            if recomputed and (kept is None or recomputed.tokens > kept.tokens):
                return self._keeping_what_fits(recomputed)
        return kept or self.least(parallel)

    def choices(self, parallel: ParallelConfig) -> list[ParallelConfig]:
        """The ZeRO settings that the job could take, those that cost least speed first."""
        online, own = self._job.spec.online, parallel.zero
        settings = [
            setting for setting in _LIGHTEST_FIRST if setting[0] == 3 or not online or online.gather_weights is None
        ]
        fields = ("stage", "offload_optimizer", "offload_parameters")
        zeros = [own.model_copy(update=dict(zip(fields, setting, strict=True))) for setting in settings]
        # On CPUs the host's memory is the device's.
        zeros = [zero for zero in zeros if self._estimator.device.is_gpu or not zero.offload_optimizer]
        candidates = [replace(parallel, zero=zero) for zero in zeros + [own] * (own not in zeros)]
        return list(filter(self._estimator.allows, candidates))

    def lightest(self, parallel: ParallelConfig) -> Estimate | None:
        """The estimate for the first of the choices that fits."""
        return next((self.best(choice) for choice in self.choices(parallel) if self.fits(self.least(choice))), None)

    def in_nf4(self, parallel: ParallelConfig) -> "tuple[Advisor, Estimate] | None":
        """How the job would fit with `model.quantization`: with its own ZeRO settings, or else the lightest."""
        if not (estimator := self._estimator.in_nf4()):
            return None
        advisor = Advisor(self._job, estimator)
        estimate = advisor.best(parallel) if advisor.fits(advisor.least(parallel)) else advisor.lightest(parallel)
        return (advisor, estimate) if estimate else None

    def fewest_ranks(self, parallel: ParallelConfig) -> int | None:
        """The fewest ranks on which the job fits, with as many in each pod and on each row as now."""

        def enough(ranks: int) -> bool:
            return self.fits(self.least(replace(parallel, ranks=ranks)))

        counts = range(parallel.sp_size, MOST_RANKS + 1, parallel.sp_size)
        return counts[bisect.bisect_left(counts, True, key=enough)] if enough(counts[-1]) else None
