"""Whether this build of torch can run on this machine's driver and GPUs. Each refusal names its remedy."""

import re
from collections.abc import Sequence

import torch
from deepspeed.accelerator import get_accelerator

from dpojob_api.status.failures import OLDER_CUDA_REMEDY, JobError, Reason
from dpojob_trainer.runtime.diagnosis import diagnose

_NO_GPU = r"Found no NVIDIA driver|No CUDA GPUs are available"


def check_driver() -> None:
    """Starts CUDA. torch counts GPUs without doing so, and may find none when only the driver is at fault."""
    if torch.version.cuda is None:
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        # Counting the GPUs comes next, and says more about a machine that has none.
        if re.search(_NO_GPU, str(error)):
            return
        if (failure := diagnose(error)).reason != Reason.DEVICE_ERROR:
            raise
        message = f"torch {torch.__version__} cannot start CUDA {torch.version.cuda}. {failure.message}"
        raise JobError(Reason.DEVICE_ERROR, message) from error


def check_count(wanted: int) -> None:
    if (found := torch.cuda.device_count()) < wanted:
        raise JobError(
            Reason.BAD_SPEC,
            f"workers.gpusPerReplica asks for GPUs, and torch {torch.__version__} sees {found} of the {wanted} needed. "
            "Use a CUDA build of the trainer on a machine that has them, or set it to 0 to train on CPUs.",
        )
    if (accelerator := get_accelerator().device_name()) != "cuda":
        raise JobError(
            Reason.BAD_SPEC,
            f"workers.gpusPerReplica asks for GPUs, and DS_ACCELERATOR keeps DeepSpeed on {accelerator}. Unset it.",
        )


def check_architecture(capability: tuple[int, int], built_for: Sequence[str]) -> None:
    """Refuses a GPU that this build of torch has no kernels for.

    In torch's list, `sm_80` runs on 8.0 to 8.9, and the driver compiles `compute_80` for any later GPU.
    """
    targets = [
        (match[1], (int(match[2]), int(match[3])))
        for name in built_for
        if (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name))
    ]
    runs = (built <= capability and (kind == "compute" or built[0] == capability[0]) for kind, built in targets)
    if not targets or any(runs):
        return
    versions = sorted({built for _, built in targets})
    too_old = capability < versions[0]
    remedy = f"Use a newer GPU. {OLDER_CUDA_REMEDY}" if too_old else "Use a build of torch for a later CUDA."
    raise JobError(
        Reason.DEVICE_ERROR,
        f"The GPU has compute capability {capability[0]}.{capability[1]}, and torch {torch.__version__} has kernels "
        f"only for {', '.join(f'{major}.{minor}' for major, minor in versions)}. {remedy}",
    )
