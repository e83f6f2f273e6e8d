"""One job's need of memory and disk, under any ZeRO settings, number of ranks and micro-batch size."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.spec.judge_roles import REWARD_MODELS, only_watches
from dpojob_api.spec.zero import Zero, deepspeed_config
from dpojob_api.status.failures import JobError
from dpojob_trainer.algorithms.online.generator import CACHED_FOR_EACH_TRAINED
from dpojob_trainer.checkpoints.parts import PART_BYTES
from dpojob_trainer.data.example import Example
from dpojob_trainer.data.microbatches import largest_micro_batch
from dpojob_trainer.data.trees import trees_of
from dpojob_trainer.distributed.device import DTYPES, Device
from dpojob_trainer.engine.config import complete_config
from dpojob_trainer.engine.optimizer import MOMENTS
from dpojob_trainer.engine.recompute import recomputable_layers
from dpojob_trainer.kernels import tiled_mlp
from dpojob_trainer.logprobs.obstacles import sharing_sizes
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.plan.activations import Activations
from dpojob_trainer.plan.memory import Memory, Pass, PassSettings
from dpojob_trainer.plan.rough import Bound, PassMemory
from dpojob_trainer.plan.sharding import Sharding
from dpojob_trainer.plan.skeleton import Configs, Counts
from dpojob_trainer.zero.resident import may_stay_gathered
from dpojob_trainer.zero.units import has_experts

_FP32 = 4
_RECOMPUTING = "policy, recomputing"
# The share of a device that the plan may fill. The rest allows for fragmentation, and for the estimate's own error.
_FILLED = 0.9
# By whether it is a GPU: CUDA's context and NCCL's buffers, or else Python and the libraries.
_RUNTIME = {True: 2**31, False: 2**29}


@dataclass(frozen=True)
class ParallelConfig:
    """One way to run a job: its ZeRO settings, ranks and micro-batch size, and how it saves activations."""

    zero: Zero
    ranks: int
    budget: int
    """The value of microBatchTokens."""
    memory: int | None
    """All that a rank's device has, if that is known."""
    recomputes: bool = False
    """The value of gradientCheckpointing."""
    kept_layers: int = 0
    """With that, how many layers keep their activations all the same."""
    offloads: bool = False
    """The value of offloadActivations."""
    sp_size: int = 1
    """The value of sequenceParallel."""

    @property
    def dp_size(self) -> int:
        return self.ranks // self.sp_size

    def usable(self, device: Device) -> int:
        """The bytes of a rank's device that tensors may take."""
        return max(0, int((self.memory or 0) * _FILLED) - _RUNTIME[device.is_gpu])


def memory_for(peak: int, device: Device) -> int:
    """The smallest device on which that much is usable."""
    return math.ceil((peak + _RUNTIME[device.is_gpu]) / _FILLED)


@dataclass(frozen=True)
class Estimate:
    """The memory that one rank needs."""

    parallel: ParallelConfig
    tokens: int
    """A rank's tokens in the largest micro-batch."""
    moments: dict[str, Memory]
    """What its device holds at each moment that may be the peak. On CPUs that includes `host`."""
    host: Memory

    @property
    def peak(self) -> int:
        return max(moment.total for moment in self.moments.values())


class Estimator:
    """Estimates one job's memory under any `ParallelConfig`, and its disk space."""

    def __init__(
        self,
        job: JobConfig,
        configs: Configs,
        device: Device,
        longest: Sequence[Example],
        all_prompt: Example | None = None,
        longest_sequence: int = 0,
    ) -> None:
        """`longest` holds a step's worth of the longest pairs, the longest first.

        Where the data is unknown, `all_prompt` is the other shape that its pairs may have. `longest_sequence` is the
        data's longest prompt and answer, which may be in a pair with fewer tokens than these, or in a held-out one.
        """
        self._all_prompt, self._length = all_prompt, max(longest_sequence, *(example.length for example in longest))
        self._job, self._configs, self.device, self._longest = job, configs, device, longest
        self._moments = len(MOMENTS[job.spec.training.optimizer])
        others = {field: configs.frozen(field, device.dtype) for field in ("reference.source", *REWARD_MODELS)}
        skeletons = {"policy": configs.policy(device.dtype)} | {
            name: skeleton for name, skeleton in others.items() if skeleton
        }
        self._counts = {name: skeleton.counts for name, skeleton in skeletons.items()}
        self._traces = {
            name: Activations(job, skeleton.model, device, self._length) for name, skeleton in skeletons.items()
        }
        self._pass_memory: Mapping[str, PassMemory] = self._traces
        self.counts: Counts = self._counts["policy"]
        policy = skeletons["policy"].model
        self.can_recompute: bool = policy.supports_gradient_checkpointing
        self.layers = len(recomputable_layers(policy))
        # Under ZeRO-3, a layer that keeps its activations also keeps a whole copy of its experts.
        self.can_keep_some = self.layers > 1 and not has_experts(policy)
        sharing = [sharing_sizes(skeleton.model) for name, skeleton in skeletons.items() if name not in REWARD_MODELS]
        self._sharing_sizes = [size for size in sharing[0] if all(size in sizes for sizes in sharing)]

    @property
    def sharing_sizes(self) -> list[int]:
        """The values of sequenceParallel that the job's models can take."""
        return self._sharing_sizes if isinstance(self._traces["policy"].computer, PackedPairs) else [1]

    def with_pairs(self, longest: Sequence[Example], all_prompt: Example) -> "Estimator":
        """The estimator for the same job with other data. The two share their traces."""
        other = copy.copy(self)
        other._longest, other._all_prompt, other._length = longest, all_prompt, longest[0].length
        return other

    def in_nf4(self) -> "Estimator | None":
        """The estimator for the same job with `model.quantization`, if it could have that and does not."""
        if not (configs := self._configs.in_nf4()):
            return None
        return Estimator(self._job, configs, self.device, self._longest, self._all_prompt, self._length)

    @property
    def is_rough(self) -> bool:
        return any(trace.is_rough for trace in self._traces.values())

    def _training(self, parallel: ParallelConfig) -> PassMemory:
        """The policy's pass memory. A model can be traced only one way, so recomputation builds a second on demand."""
        if parallel.recomputes and _RECOMPUTING not in self._pass_memory:
            model = self._configs.policy(self.device.dtype).model
            self._traces[_RECOMPUTING] = Activations(self._job, model, self.device, self._length, recomputes=True)
        return self._pass_memory[_RECOMPUTING if parallel.recomputes else "policy"]

    def _uniform_pass(self, parallel: ParallelConfig, batch: Sequence[Example]) -> Pass:
        """The memory of a training pass in which all layers recompute or none.

        If the data is unknown, it is for the worse shape of pairs. The head needs most for answers, and the layers for
        prompts, whose keys are kept once for each answer.
        """
        memory = self._training(parallel)
        tiles = parallel.recomputes and tiled_mlp.is_worthwhile(self._length, parallel.sp_size)
        settings = PassSettings(parallel.sp_size, parallel.offloads, tiles)
        traced = memory.of_examples(batch, settings, backward=True)
        if self._all_prompt is None:
            return traced
        count, cost = len(self._longest), memory.computer.cost
        prompts = largest_micro_batch([self._all_prompt] * count, count, parallel.dp_size, cost(batch), cost)
        other = memory.of_examples(prompts, settings, backward=True)
        # A mixture can need the whole of the head's memory together with nearly all those keys.
        more = max(0, other.kept - traced.kept)
        most_kept = max(traced.most_kept, other.most_kept)
        return Pass(max(traced.peak + more, other.peak), traced.kept + more, most_kept, traced.offloaded)

    def _training_pass(self, parallel: ParallelConfig, batch: Sequence[Example]) -> Pass:
        lean = self._uniform_pass(parallel, batch)
        if not parallel.kept_layers:
            return lean
        full = self._uniform_pass(replace(parallel, recomputes=False), batch)
        # The last layers may be the largest.
        kept = min(full.kept, lean.kept + parallel.kept_layers * (full.most_kept - lean.most_kept))
        return Pass(kept + max(lean.peak - lean.kept, full.peak - full.kept), kept)

    def least_budget(self, sp_size: int = 1) -> int:
        """The budget below which no memory is saved, because a longer pair runs alone."""
        alone = self._pass_memory["policy"].computer.cost([trees_of(self._longest[:1])[0].example])
        return max(1, alone // max(sp_size, CACHED_FOR_EACH_TRAINED if self._job.spec.online else 1))

    def bound(self, parallel: ParallelConfig) -> Estimate:
        """An upper bound that needs no trace: far above the estimate of `at`, and far quicker."""
        cautious = copy.copy(self)
        cautious._pass_memory = {name: Bound(trace.rough) for name, trace in self._traces.items()}
        return replace(cautious.at(replace(parallel, recomputes=False)), parallel=parallel)

    def _sharding(self, name: str, parallel: ParallelConfig) -> Sharding:
        spec = self._job.spec.model_copy(update={"zero": parallel.zero})
        config = deepspeed_config(spec.zero, max_grad_norm=spec.training.max_grad_norm, on_gpus=self.device.is_gpu)
        config = complete_config(config, spec, self.device)
        stays = name == "policy" and may_stay_gathered(self._job.model_copy(update={"spec": spec}))
        room = (parallel.memory or 0) * stays
        return Sharding(self._counts[name], config, self.device, parallel.ranks, spec.training.optimizer, room)

    def allows(self, parallel: ParallelConfig) -> bool:
        """Whether DeepSpeed takes these settings. zero.overrides that suit one stage may be refused on another."""
        try:
            config = self._sharding("policy", parallel).config
        except JobError:
            return False
        # DeepSpeed refuses this one only as the engine starts.
        return parallel.zero.stage >= 2 or not config["zero_optimization"]["overlap_comm"]

    def _batch(self, name: str, parallel: ParallelConfig) -> list[Example]:
        cost = self._pass_memory[name].computer.cost
        budget = parallel.budget * parallel.sp_size
        return largest_micro_batch(self._longest, len(self._longest), parallel.dp_size, budget, cost)

    def _scoring(self, name: str, parallel: ParallelConfig) -> Memory:
        """What a pass without gradients adds."""
        memory, length = self._pass_memory[name], max(example.length for example in self._longest)
        if name in REWARD_MODELS:
            prompts = self._job.spec.evaluation_or_default.prompts if only_watches(name) else len(self._longest)
            rows = max(1, min(parallel.budget // length, 2 * math.ceil(prompts / parallel.ranks)))
            traced = memory.of_rows(rows, length, cached=False)
        else:
            settings = PassSettings(parallel.sp_size, tiles=tiled_mlp.is_worthwhile(self._length, parallel.sp_size))
            traced = memory.of_examples(self._batch(name, parallel), settings, backward=False)
        return self._sharding(name, parallel).gathered() + Memory(activations=traced.peak)

    def _generating(self, policy: Sharding, parallel: ParallelConfig, most: int) -> Memory:
        """What generation adds. Each prompt is read once, and its cache is then copied for the second answer."""
        prompt = max(len(example.prompt) for example in self._longest)
        room = CACHED_FOR_EACH_TRAINED * parallel.budget // (2 * (prompt + most))
        rows = max(1, min(room, math.ceil(len(self._longest) / parallel.ranks)))
        reading = self._pass_memory["policy"].of_rows(rows, prompt, cached=True)
        # The logits in fp32, their noise, and what is made of the two.
        drawing = 2 * rows * self._traces["policy"].rough.vocabulary * _FP32 * 4
        # A continuous batch reads up to a micro-batch of prompts while its whole cache is there.
        passing = (reading.peak - reading.kept) * min(1, max(parallel.budget, prompt) / (rows * prompt))
        cache = 2 * reading.kept * (prompt + most) / prompt
        held = Memory(activations=max(reading.peak, cache + max(passing, drawing)))
        if self._job.spec.online and self._job.spec.online.gather_weights:
            return held + Memory(buffers=sum(self.counts.sizes) * self.device.dtype.itemsize)
        return held + policy.gathered()

    def _in_host_memory(self, parallel: ParallelConfig) -> Memory:
        """TR-DPO's average, and the masters of LISA's resting layers."""
        spec, counts = self._job.spec, self.counts
        resting = (counts.changing - sum(counts.trained)) * (self.device.precision != "fp32")
        averaged = counts.changing if spec.sync else 0
        return Memory(optimizer=resting * _FP32 / parallel.ranks, reference=averaged * _FP32 / parallel.ranks)

    def at(self, parallel: ParallelConfig) -> Estimate:
        """The estimate for these settings, from traced passes."""
        spec, policy, batch = self._job.spec, self._sharding("policy", parallel), self._batch("policy", parallel)
        traced = self._training_pass(parallel, batch)
        tokens = math.ceil(self._pass_memory["policy"].computer.cost(batch) / parallel.sp_size)
        inputs = traced.offloaded or tokens * self._traces["policy"].rough.inputs
        offloaded = inputs * (parallel.offloads and self.device.is_gpu)
        host = policy.on_host() + self._in_host_memory(parallel) + Memory(activations=offloaded)
        moments = {"pass": policy.transient(traced), "reduction": policy.reducing(traced), "step": policy.stepping()}
        # A file of the checkpoint waits in host memory.
        waiting = min(PART_BYTES, self.checkpoint_bytes() / parallel.ranks) * (not self.device.is_gpu)
        moments["saving"] = policy.saving() + Memory(buffers=waiting)
        if parallel.zero.stage == 3:
            moments["prefetch"] = policy.fetching_ahead()
        # An averaged reference is read before the policy loads, and never runs as a model.
        reference = ["reference.source"] * ("reference.source" in self._counts and not spec.sync)
        # Offline, the reference is gone before the policy loads. Reward models stay for the whole run.
        lasting = [name for name in REWARD_MODELS if name in self._counts] + reference * bool(spec.online)
        frozen = [self._sharding(name, parallel) for name in lasting]
        if spec.online:
            if not reference:
                copied = replace(self.counts, sizes=[self.counts.changing], trained=[])
                frozen.append(replace(policy, counts=copied))
            moments["generation"] = policy.at_rest() + self._generating(policy, parallel, spec.online.max_new_tokens)
        if scoring := [self._scoring(name, parallel) for name in lasting]:
            moments["scoring"] = policy.at_rest() + max(scoring, key=lambda memory: memory.total)
        host += Memory(reference=sum(model.on_host().weights for model in frozen))
        if not self.device.is_gpu:
            moments = {name: moment + host for name, moment in moments.items()}
        if reference and not spec.online:
            alone = self._sharding(reference[0], parallel)
            weights = alone.at_rest().weights + alone.on_host().weights * (not self.device.is_gpu)
            first_pass = Memory(reference=weights) + self._scoring(reference[0], parallel)
            moments["scoring"] = max(first_pass, moments.get("scoring", first_pass), key=lambda memory: memory.total)
        beside = Memory(reference=sum(model.at_rest().weights for model in frozen))
        moments = {name: moment + beside for name, moment in moments.items()}
        return Estimate(parallel, tokens, moments, host)

    def loading_bytes(self) -> int:
        """What a rank holds in host memory only while a model loads."""
        return max(counts.streamed for counts in self._counts.values()) * self.device.dtype.itemsize

    def checkpoint_bytes(self) -> int:
        """A checkpoint's size. With LISA, that is once every layer has been drawn."""
        counts = self.counts
        return _FP32 * (counts.changing * (2 if self._job.spec.sync else 1) + self._moments * sum(counts.trained))

    def export_bytes(self) -> int:
        parts = {"model": self.counts.base, "adapter": self.counts.adapter}
        dtype = DTYPES.get(self._job.spec.output.dtype, self.device.dtype)
        return sum(parts[export] for export in self._job.resolved.exports) * dtype.itemsize
