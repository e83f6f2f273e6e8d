"""The defaults that depend on other fields."""

from dpojob_api.schema import Record
from dpojob_api.spec.spec import Lora, Spec


class Resolved(Record):
    """The values that a job uses for the defaults that depend on other fields."""

    image: str | None = None
    """The trainer image."""
    processes_per_replica: int
    """Ranks (training processes) in each pod."""
    learning_rate: float
    """The peak learning rate."""
    epochs: int | None = None
    """The number of epochs, unless maxSteps is set."""
    max_length: int | None = None
    """data.maxLength, if the job began with it set."""
    micro_batch_tokens: int
    """The limit on the tokens in one micro-batch. It is halved each time that the job runs out of memory. If the spec
    sets none, the trainer may choose fewer: status.training.microBatchTokens has its choice."""
    gradient_checkpointing: bool
    """A fallback, for when the trainer cannot estimate its memory and so cannot choose whether to use gradient
    checkpointing. status.training.gradientCheckpointing has the value in use."""
    checkpoint_every_seconds: int | None = None
    """The time between checkpoints."""
    lora: Lora | None = None
    """The settings of a new LoRA adapter. An adapter from model.adapter keeps its own."""
    merge_adapter: bool | None = None
    """With lora, whether the merged model is written."""

    @property
    def exports(self) -> tuple[str, ...]:
        """The folders that the job writes under its destination."""
        if self.merge_adapter is None:
            return ("model",)
        return ("model", "adapter") if self.merge_adapter else ("adapter",)


def resolve(spec: Spec, default_image: str | None = None) -> Resolved:
    """Works out the defaults for a spec. `default_image` is None where no image is used."""
    training, workers = spec.training, spec.workers
    on_gpus = workers.gpus_per_replica > 0
    with_lora, with_all_weights = (2e-4, 2e-5) if spec.loss.type == "sft" and not spec.online else (5e-6, 5e-7)
    # A small pass suits a CPU's caches, but a tree that does not fit in one is computed twice.
    on_cpus = 4096 if spec.data.pairing == "all" else 1024
    return Resolved(
        image=default_image and (workers.image or default_image),
        processes_per_replica=workers.ranks_in_a_pod,
        learning_rate=training.learning_rate or (with_lora if spec.lora else with_all_weights),
        epochs=None if training.max_steps else training.epochs or 1,
        max_length=spec.data.max_length,
        micro_batch_tokens=training.micro_batch_tokens or (16384 if on_gpus else on_cpus),
        gradient_checkpointing=on_gpus if training.gradient_checkpointing is None else training.gradient_checkpointing,
        checkpoint_every_seconds=spec.checkpoint.every_seconds or (None if spec.checkpoint.every_steps else 900),
        lora=None if spec.model.adapter else spec.lora,
        merge_adapter=spec.output.merge_adapter is not False if spec.lora else None,
    )
