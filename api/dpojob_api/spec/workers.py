"""`spec.workers`: the pods, with the few Kubernetes types that they borrow."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, WithJsonSchema

from dpojob_api.schema import Json, Rule, Section
from dpojob_api.spec.quantities import QUANTITY

_SCRATCH_KINDS = ("persistentVolumeClaim", "nfs", "hostPath", "ephemeral", "emptyDir")


def _quantity(value: Any) -> Any:
    if type(value) is int or (isinstance(value, str) and re.fullmatch(QUANTITY, value)):
        return value
    raise ValueError("must be a whole number, or a quantity such as 500m or 16Gi")


Quantity = Annotated[
    Any, AfterValidator(_quantity), WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": QUANTITY})
]
Name = Annotated[str, Field(min_length=1, max_length=253)]
FreeForm = Annotated[Json, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]


class Resources(Section):
    requests: dict[str, Quantity] | None = None
    """What each pod is guaranteed. The requested cores are divided among its ranks, as threads."""
    limits: dict[str, Quantity] | None = None
    """What each pod may use at most."""


class ObjectRef(Section):
    name: Name
    """The object's name, in the job's namespace."""
    optional: bool | None = None
    """Start the pod even if it is missing."""


class KeyRef(ObjectRef):
    key: Name
    """The key to read."""


class FieldRef(Section):
    field_path: Name
    """A field of the pod, such as spec.nodeName."""


class ValueFrom(Section):
    secret_key_ref: KeyRef | None = None
    """A key of a Secret."""
    config_map_key_ref: KeyRef | None = None
    """A key of a ConfigMap."""
    field_ref: FieldRef | None = None
    """A field of the pod."""


class EnvVar(Section):
    name: Annotated[str, Field(max_length=253, pattern="^[-._a-zA-Z][-._a-zA-Z0-9]*$")]
    """The variable's name."""
    value: Annotated[str, Field(max_length=65536)] | None = None
    """Its value, taken literally: $(NAME) is not expanded."""
    value_from: ValueFrom | None = None
    """Where to read its value."""

    rules = (
        Rule(
            "valueFrom",
            "cannot be set together with value",
            "!(has(self.value) && has(self.valueFrom))",
            lambda variable: variable.value is None or variable.value_from is None,
        ),
    )


class EnvFrom(Section):
    secret_ref: ObjectRef | None = None
    """A Secret whose keys become variables."""
    config_map_ref: ObjectRef | None = None
    """A ConfigMap whose keys become variables."""
    prefix: Name | None = None
    """Text to put before each name."""

    rules = (
        Rule(
            "secretRef",
            "set exactly one of secretRef and configMapRef",
            "has(self.secretRef) != has(self.configMapRef)",
            lambda source: (source.secret_ref is None) != (source.config_map_ref is None),
        ),
    )


class ClaimRef(Section):
    claim_name: Name
    """The claim's name, in the job's namespace."""


class Scratch(Section):
    persistent_volume_claim: ClaimRef | None = None
    """A claim that all the pods can mount. It keeps downloads across attempts and jobs."""
    nfs: FreeForm | None = None
    """An NFS share, as in a pod's volumes. It keeps downloads across attempts and jobs."""
    host_path: FreeForm | None = None
    """A folder on each node, as in a pod's volumes, that user 10001 can write. It keeps downloads for that node."""
    ephemeral: FreeForm | None = None
    """A claim for each pod, as in a pod's volumes. It gives room, and keeps nothing."""
    empty_dir: FreeForm | None = None
    """A folder for each pod, as in a pod's volumes. It keeps nothing."""

    rules = (
        Rule(
            "persistentVolumeClaim",
            f"set exactly one of {', '.join(_SCRATCH_KINDS)}",
            f"[{', '.join(f'has(self.{kind})' for kind in _SCRATCH_KINDS)}].exists_one(it, it)",
            lambda scratch: len(scratch.to_json()) == 1,
        ),
    )


class Workers(Section):
    replicas: int = Field(default=1, ge=1, le=4096)
    """The number of pods."""
    gpus_per_replica: int = Field(ge=0, le=256)
    """GPUs in each pod. 0 trains on CPUs."""
    gpu_resource: Name = "nvidia.com/gpu"
    """The resource name under which the cluster offers GPUs."""
    processes_per_replica: Annotated[int, Field(ge=1, le=256)] | None = None
    """Ranks in each pod. Default: gpusPerReplica, or 1 on CPUs."""
    image: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """The trainer image. Default: the chart's trainer.image."""
    resources: Resources | None = None
    """CPU, memory and other resources of each pod. GPUs come from gpusPerReplica."""
    env: Annotated[list[EnvVar], Field(max_length=256)] | None = None
    """Environment variables. They win over those that dpojob sets."""
    env_from: Annotated[list[EnvFrom], Field(max_length=64)] | None = None
    """Secrets and ConfigMaps to read variables from."""
    service_account_name: Name | None = None
    """An existing ServiceAccount, for cloud identity; the job's Role is bound to it. Default: one made for the job."""
    scratch: Scratch | None = None
    """A volume for downloads and caches, which pods and jobs may share. Default: the pod's home, on the node's disk."""
    pod_template: FreeForm | None = None
    """A pod template, with metadata and spec, to merge over the rendered one. The container's name is trainer."""

    rules = (
        Rule(
            "processesPerReplica",
            "cannot exceed gpusPerReplica, because each rank needs a GPU of its own",
            "!has(self.processesPerReplica) || self.gpusPerReplica == 0"
            " || self.processesPerReplica <= self.gpusPerReplica",
            lambda workers: (
                workers.gpus_per_replica == 0 or (workers.processes_per_replica or 0) <= workers.gpus_per_replica
            ),
        ),
    )

    def literal_env(self) -> dict[str, str]:
        """The variables that need no cluster to read."""
        return {variable.name: variable.value or "" for variable in self.env or () if variable.value_from is None}
