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
Amounts = Annotated[dict[str, Quantity], Field(max_length=256)]
Name = Annotated[str, Field(min_length=1, max_length=253)]
FreeForm = Annotated[Json, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]


class Resources(Section):
    """A container's requests and limits."""

    requests: Amounts | None = None
    """What each pod is guaranteed. The requested cores are divided among its ranks, as threads."""
    limits: Amounts | None = None
    """What each pod may use at most."""


class ObjectRef(Section):
    """A Secret or a ConfigMap."""

    name: Name
    """The object's name, in the job's namespace."""
    optional: bool | None = None
    """Start the pod even if it is missing."""


class KeyRef(ObjectRef):
    """One key of a Secret or a ConfigMap."""

    key: Name
    """The key to read."""


class FieldRef(Section):
    """One field of the pod."""

    field_path: Name
    """A field of the pod, such as spec.nodeName."""


class ValueFrom(Section):
    """Where a variable's value comes from."""

    secret_key_ref: KeyRef | None = None
    """A key of a Secret."""
    config_map_key_ref: KeyRef | None = None
    """A key of a ConfigMap."""
    field_ref: FieldRef | None = None
    """A field of the pod."""


class EnvVar(Section):
    """An environment variable."""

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
    """A Secret or a ConfigMap to read variables from."""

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
    """A PersistentVolumeClaim."""

    claim_name: Name
    """The claim's name, in the job's namespace."""


class Scratch(Section):
    """The volume for downloads and caches. Exactly one field is set."""

    persistent_volume_claim: ClaimRef | None = None
    """A claim that all the pods can mount. It keeps downloads across restarts and jobs."""
    nfs: FreeForm | None = None
    """An NFS share, as in a pod's volumes. It keeps downloads across restarts and jobs."""
    host_path: FreeForm | None = None
    """A folder on each node, as in a pod's volumes, that user 10001 can write. It keeps downloads for that node."""
    ephemeral: FreeForm | None = None
    """A new claim for each pod, as in a pod's volumes. It adds disk space, and is deleted with the pod."""
    empty_dir: FreeForm | None = None
    """A folder for each pod, as in a pod's volumes. It is deleted with the pod."""

    rules = (
        Rule(
            "persistentVolumeClaim",
            f"set exactly one of {', '.join(_SCRATCH_KINDS)}",
            f"[{', '.join(f'has(self.{kind})' for kind in _SCRATCH_KINDS)}].exists_one(it, it)",
            lambda scratch: len(scratch.to_json()) == 1,
        ),
    )


class Workers(Section):
    """The pods that train."""

    replicas: int = Field(default=1, ge=1, le=4096)
    """The number of pods."""
    gpus_per_replica: int = Field(ge=0, le=256)
    """GPUs in each pod. 0 trains on CPUs."""
    gpu_resource: Name = "nvidia.com/gpu"
    """The resource name under which the cluster offers GPUs."""
    processes_per_replica: Annotated[int, Field(ge=1, le=256)] | None = None
    """Ranks (training processes) in each pod. Default: gpusPerReplica, or 1 on CPUs."""
    image: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """The trainer's container image. Default: trainer.image in the Helm chart's values."""
    resources: Resources | None = None
    """CPU, memory and other resources of each pod. GPUs come from gpusPerReplica."""
    env: Annotated[list[EnvVar], Field(max_length=256)] | None = None
    """Environment variables for the trainer, such as HF_TOKEN. They override those that dpojob sets."""
    env_from: Annotated[list[EnvFrom], Field(max_length=64)] | None = None
    """Secrets and ConfigMaps to read variables from."""
    service_account_name: Name | None = None
    """An existing ServiceAccount for the pods, such as one with a cloud identity. It is given the right to update this
    job's status. Default: one that is created for the job."""
    scratch: Scratch | None = None
    """A volume for downloads and caches, which pods and jobs may share. Default: the pod's home, on the node's disk."""
    pod_template: FreeForm | None = None
    """A pod template, with metadata and spec, that is merged over the one that dpojob generates. Use it for
    tolerations, node selectors or more volumes. The container's name is trainer."""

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

    @property
    def ranks_in_a_pod(self) -> int:
        return self.processes_per_replica or self.gpus_per_replica or 1

    @property
    def ranks(self) -> int:
        return self.replicas * self.ranks_in_a_pod

    def literal_env(self) -> dict[str, str]:
        """The variables that need no cluster to read."""
        return {variable.name: variable.value or "" for variable in self.env or () if variable.value_from is None}
