"""Completes and checks the DeepSpeed configuration, once the device is known."""

from collections.abc import Iterator
from contextlib import contextmanager

from dpojob_api.failures import JobError, Reason
from dpojob_api.schema import Json
from dpojob_api.spec import Spec
from dpojob_trainer.deepspeed_patches import unread_keys
from dpojob_trainer.device import Device
from dpojob_trainer.diagnosis import diagnose


@contextmanager
def blaming_overrides(spec: Spec) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not spec.zero.overrides or diagnose(error).reason != Reason.CRASHED:
            raise
        message = f"DeepSpeed cannot start with these zero.overrides: {' '.join(str(error).split())}"
        raise JobError(Reason.BAD_SPEC, message) from error


def complete_config(config: Json, spec: Spec, device: Device) -> Json:
    if device.precision != "fp32":
        # Left alone, DeepSpeed sums a step's gradients in 16 bits. Under stage 3 a wider sum costs only a shard.
        wide = {"data_types": {"grad_accum_dtype": "fp32"}} if spec.zero.stage == 3 else {}
        # DeepSpeed's own scaling of an fp16 loss would skip steps, so the engine sets the scale.
        fixed = {"loss_scale": 1.0} if device.precision == "fp16" else {}
        config = wide | config | {device.precision: {"enabled": True} | fixed}
    elif spec.zero.stage == 0:
        # Here DeepSpeed would clip and throw the norm away, so the engine does it.
        config = config | {"gradient_clipping": 0.0}
    if spec.training.optimizer == "rmsprop":
        # It works element by element, which is all that ZeRO asks of an optimizer.
        config = config | {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    with blaming_overrides(spec):
        unknown = unread_keys(config) & set(spec.zero.overrides)
    if unknown:
        names = ", ".join(sorted(unknown))
        raise JobError(Reason.BAD_SPEC, f"zero.overrides has keys that DeepSpeed would ignore: {names}. Remove them.")
    return config
