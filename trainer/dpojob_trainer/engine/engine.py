"""The DeepSpeed engine around a model."""

import gc
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_api.status.failures import JobError, Reason
from dpojob_trainer.distributed.device import Device
from dpojob_trainer.engine.config import blaming_overrides, start_deepspeed
from dpojob_trainer.engine.loss_scale import LossScale
from dpojob_trainer.engine.optimizer import Optimizer, State
from dpojob_trainer.engine.recompute import Recomputation, recomputable_layers, recompute
from dpojob_trainer.kernels import Kernel, tiled_mlp
from dpojob_trainer.kernels.switch import Kernels
from dpojob_trainer.model.nf4 import dense_shape
from dpojob_trainer.model.transformers_patches import AttentionSwitch
from dpojob_trainer.runtime import heartbeat
from dpojob_trainer.zero import patches
from dpojob_trainer.zero.gathered import gathered
from dpojob_trainer.zero.resident import Resident, has_room, may_stay_gathered
from dpojob_trainer.zero.slices import is_sharded, local_tensor, on_host, slice_size, whole_shape
from dpojob_trainer.zero.units import mark_units
from dpojob_trainer.zero.weights import Weights, rounded_slice

ParamGroups = Sequence[Sequence[torch.Tensor]]


def _copy_out_of_the_files(model: torch.nn.Module) -> None:
    """Copies the weights into memory. A move to a GPU does the same.

    transformers leaves them mapped, so they would change with their file.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        if not is_sharded(tensor):
            tensor.data = tensor.data.clone()


class Engine:
    """Runs a model's passes and optimizer steps, in the same way on every ZeRO stage."""

    def __init__(
        self, job: JobConfig, model: Any, weights: Weights, config: Json, device: Device, longest: int = 0
    ) -> None:
        """`longest` is the most tokens in any sequence that it will run, which decides some of the kernels."""
        self.model, self.device, self.weights, self.longest = model, device, weights, longest
        self.job, self._config, self._stage = job, config, job.spec.zero.stage
        self.scale = LossScale() if device.precision == "fp16" else None
        self._deepspeed: Any = None
        self.attention = AttentionSwitch(model)
        self._skips_grad_sync = False
        self._inputs_need_gradients = False
        self._layers = recomputable_layers(model)
        self.has_long_rows = tiled_mlp.is_worthwhile(longest, job.spec.training.ranks_for_a_row)
        self._resident: Resident | None = None
        if not device.is_gpu:
            _copy_out_of_the_files(model)
        self.kernels = Kernels(model)
        if self._stage == 3:
            # Ranks have different numbers of tiles, so no gather may happen inside an MLP.
            tiled = tiled_mlp.mlps_in(self._layers) if self.has_long_rows else []
            self._config = mark_units(model, [*self.kernels.layers[Kernel.LORA], *tiled], config)

    def start(self, param_groups: ParamGroups) -> None:
        """Starts DeepSpeed. Exactly these parameters train, each from a fresh optimizer state.

        With none, the engine runs only forward passes.
        """
        self._trained = [param for params in param_groups for param in params]
        self.model.requires_grad_(False)
        for parameter in self._trained:
            parameter.requires_grad_(True)
        if not self._trained and self._stage < 3:
            self.model.to(self.device.where)
            return
        if self._trained:
            self.optimizer = Optimizer(self.job, param_groups)
        with blaming_overrides(self.job.spec):
            inner = self.optimizer.inner if self._trained else None
            self._deepspeed = start_deepspeed(self.model, inner, self._trained, self._config)
            self._check_slices()
        if patches.expert_blocks(self.model) and not self._inputs_need_gradients:
            # Unless its input needs a gradient, an expert block's are collected before they are computed.
            self.model.enable_input_require_grads()
            self._inputs_need_gradients = True
        if self._trained:
            self.weights.hand_over(patches.masters(self._deepspeed, self._trained))
            self.optimizer.clear(self.weights.masters)
        if self._stage == 3:
            patches.gather_small_weights_when_used(self._deepspeed)
        self.model.train()

    def stay_gathered_if_there_is_room(self) -> None:
        """Keeps ZeRO-3's weights gathered between updates, if they fit. It is collective, and changes no result."""
        if may_stay_gathered(self.job) and has_room(self.job, self.model.parameters(), self.device):
            self._resident = Resident()

    @property
    def stays_gathered(self) -> bool:
        return self._resident is not None

    def _check_slices(self) -> None:
        for parameter in filter(is_sharded, self.model.parameters()):
            held = local_tensor(parameter)
            if (held.numel(), held.dtype) != (slice_size(whole_shape(parameter)), parameter.dtype):
                raise ValueError("Weights must be sharded over all the ranks, and not quantized.")

    def stop(self) -> None:
        """Leaves the model free to take another engine, with no update lost."""
        self.release()
        self.weights.take_back()
        if self._deepspeed is not None:
            patches.dismantle(self._deepspeed, self._trained)
        self._deepspeed = None
        vars(self).pop("optimizer", None)
        # The old engine is full of cycles, and must be gone before the next takes as much memory.
        gc.collect()

    def free(self) -> None:
        """Stops for good, and lets go of the model."""
        self.stop()
        del self.model, self.kernels, self._layers
        gc.collect()

    def retrain(self, lasting: Sequence[torch.Tensor], fresh: Sequence[torch.Tensor]) -> None:
        """Changes which parameters train. Those in `lasting` keep their optimizer state.

        ZeRO lays out what trains as it starts, so this takes a new DeepSpeed engine.
        """
        states = {}
        for parameter in lasting:
            state = self.optimizer.read(self.weights.masters[parameter])
            states[parameter] = State(state.steps, {name: on_host(moment) for name, moment in state.moments.items()})
            del state
        self.stop()
        self.start([lasting, fresh])
        for parameter in lasting:
            self.optimizer.write(self.weights.masters[parameter], states.pop(parameter))

    def describe(self) -> str:
        trained, total = (
            sum(dense_shape(param).numel() for param in ps) for ps in (self._trained, self.model.parameters())
        )
        how = ", gathered between updates" if self._resident else ""
        return f"Training {trained:,} of {total:,} weights under ZeRO-{self._stage}{how}"

    def recompute_activations(self, how: Recomputation | None = None) -> str:
        """Turns recomputation on, by default in every layer, and returns a line for the log."""
        if not self.model.supports_gradient_checkpointing:
            field = "offloadActivations" if self.job.spec.training.offload_activations else "gradientCheckpointing"
            message = f"{type(self.model).__name__} cannot recompute activations. Set training.{field}: false."
            raise JobError(Reason.BAD_SPEC, message)
        return recompute(self.model, self._layers, self.kernels, how or Recomputation())

    def tile_mlps(self, tiles: bool) -> None:
        """For a model that runs only forward passes, in which tiles cost nothing."""
        self.kernels.tile(tiled_mlp.mlps_in(self._layers) if tiles else [])

    def __call__(self, **inputs: Any) -> Any:
        heartbeat.tick("a forward pass")
        return (self.model if self._skips_grad_sync or self._deepspeed is None else self._deepspeed)(**inputs)

    def backward(self, loss: torch.Tensor) -> None:
        """Adds this rank's share of the step's loss. DeepSpeed averages over ranks, and the step needs the sum."""
        heartbeat.tick("a backward pass")
        factor = patches.scale_loss(self._deepspeed, self.scale.value) if self.scale else 1
        self._deepspeed.backward(loss * (dist.get_world_size() * factor), scale_wrt_gas=False)

    def step(self, rate: float) -> float:
        """Updates the weights, and returns the gradient's norm before clipping."""
        heartbeat.tick("the optimizer's step")
        self.optimizer.set_rate(rate)
        if self._resident:
            self._resident.forget(self._trained)
        if self._deepspeed.optimizer is self.optimizer.inner:
            limit, norms = self.job.spec.training.max_grad_norm or math.inf, []
            # The ranks' gradients are summed only inside DeepSpeed's step.
            with self.optimizer.inner.register_step_pre_hook(
                lambda *_: norms.append(torch.nn.utils.clip_grad_norm_(self._trained, limit))
            ):
                self._deepspeed.step()
            return float(norms[0])
        self._deepspeed.step()
        norm = float(self._deepspeed.get_global_grad_norm())
        if self.scale and self._stage == 0:
            norm /= self.scale.value
        # DeepSpeed reports a norm that is not finite as -1.
        return norm if norm >= 0 else math.nan

    def gathered(self, parameters: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
        """Makes these parameters whole, under ZeRO-3. Entering is collective."""
        if self._resident:
            return self._resident.lent(parameters)
        return gathered({param: rounded_slice(param) for param in parameters})

    @contextmanager
    def resident_weights(self) -> Iterator[None]:
        """Uses the weights that stay gathered, if any do, in passes between which no weight changes. Collective."""
        if self._resident is None or self._skips_grad_sync:
            yield
            return
        # The engine's own hooks keep its timers and profiler.
        hookless = patches.forward_unseen(self.model, but=type(self._deepspeed).__module__)
        with hookless, self.gathered(self.model.parameters()):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()

    @contextmanager
    def no_grad_sync(self) -> Iterator[None]:
        """For a pass that is no part of a step: DeepSpeed gathers the weights, and does not see the gradients."""
        self._skips_grad_sync = True
        traceless = patches.leaving_no_trace(self._deepspeed) if self._stage == 3 else nullcontext()
        try:
            with patches.leaf_gradients_unseen(self.model), traceless:
                yield
        finally:
            self._skips_grad_sync = False
            self.release()

    @contextmanager
    def no_hooks(self) -> Iterator[None]:
        """For passes without gradients while the weights are whole: none is collective, and DeepSpeed sees none."""
        self._skips_grad_sync = True
        try:
            with patches.forward_unseen(self.model):
                yield
        finally:
            self._skips_grad_sync = False

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Switches back to the model's own attention: that for packed pairs cannot take padded rows and a cache."""
        packed = self.attention.replacement
        self.attention.use(None)
        try:
            with self.evaluating():
                yield
        finally:
            self.attention.use(packed)

    def release(self) -> None:
        """Lets go of the weights that ZeRO-3 has gathered, or is gathering, for a pass that will not come."""
        if self._resident:
            self._resident.forget(self.model.parameters())
        if self._stage == 3:
            self._deepspeed.empty_partition_cache()
