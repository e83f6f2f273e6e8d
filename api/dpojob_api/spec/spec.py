"""The spec of a DPOJob. Each field's docstring is its description in `kubectl explain` and in the manual."""

from operator import not_
from typing import Annotated, Literal

from pydantic import Field

from dpojob_api.schema import Count, Rule, Section
from dpojob_api.spec.data import Data
from dpojob_api.spec.locations import Location, claim_of, location_rule
from dpojob_api.spec.loss import Loss
from dpojob_api.spec.online import Online
from dpojob_api.spec.policy import Checkpoint, RunPolicy
from dpojob_api.spec.timeouts import Timeouts
from dpojob_api.spec.workers import Name, Workers
from dpojob_api.spec.zero import Zero


class Model(Section):
    source: Location
    """A Hub id (OWNER/NAME or hf://OWNER/NAME), or a folder (pvc://CLAIM/PATH, s3://BUCKET/KEY or a path)."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub model. Default: main."""
    adapter: Location | None = None
    """A LoRA adapter to start from, as a Hub id or a folder. With lora it goes on training, in its own shape; without,
    it is merged into the model first."""
    chat_template: Annotated[str, Field(min_length=1, max_length=131072)] | None = None
    """A Jinja chat template to use in place of the tokenizer's. It is saved with the export."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""

    rules = (
        location_rule("source", hub=True),
        location_rule("adapter", hub=True),
        Rule(
            "revision",
            "applies only to a model on the Hub",
            "!has(self.revision) || !self.source.matches('^(pvc://|s3://|/)')",
            lambda model: model.revision is None or not model.source.startswith(("pvc://", "s3://", "/")),
        ),
    )


class Sync(Section):
    every_steps: Count = 64
    """Steps between updates of the reference."""
    alpha: float = Field(default=0.6, gt=0, le=1)
    """Each update makes the reference alpha * policy + (1 - alpha) * reference."""


class Reference(Section):
    source: Location | None = None
    """Another model with the same vocabulary, as a Hub id or a folder. Default: the starting model."""
    sync: Sync | None = None
    """Move the reference towards the model that trains (TR-DPO); {} takes the defaults."""

    rules = (location_rule("source", hub=True),)


class Lora(Section):
    rank: int = Field(default=16, ge=1, le=65536)
    """The rank of each adapter."""
    alpha: float = Field(default=32, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    dropout: float = Field(default=0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    target_modules: list[Name] = Field(default=["all-linear"], min_length=1, max_length=256)
    """Names of the modules to adapt, such as q_proj. all-linear means every linear layer but the output head."""
    modules_to_save: list[Name] = Field(default=[], max_length=256)
    """Names of modules to train whole and save with the adapter, such as embed_tokens. Tied ones stay tied."""

    rules = (
        Rule(
            "targetModules",
            "all-linear must be the only entry",
            "!has(self.targetModules) || size(self.targetModules) == 1 || !('all-linear' in self.targetModules)",
            lambda lora: len(lora.target_modules) == 1 or "all-linear" not in lora.target_modules,
        ),
    )


class Lisa(Section):
    active_layers: Count = 2
    """How many layers train at a time. Everything outside the layers, such as the embedding, always trains."""
    every_steps: Count = 20
    """Steps between draws of the layers."""


class Training(Section):
    global_batch_size: Count = 32
    """Pairs in one optimizer step, over all ranks; with online, prompts."""
    micro_batch_tokens: Count | None = None
    """The most tokens in one forward pass on one rank; a longer pair runs alone. It changes memory and speed, not
    the result. Default: what the trainer estimates to fit, up to 16384 on GPUs and 1024 on CPUs."""
    epochs: Count | None = None
    """Passes over the data. Default: 1, unless maxSteps is set."""
    max_steps: Count | None = None
    """The number of steps, in place of epochs. It takes as many epochs as it needs."""
    eval_every_steps: Count | None = None
    """Evaluate this often, as well as at the start and the end."""
    packing: bool = True
    """Pack pairs with no padding, and compute each prompt once, where the model allows it."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate. Default: 5e-7, or 5e-6 with lora."""
    optimizer: Literal["adamw", "rmsprop"] = "adamw"
    """The optimizer, with torch's defaults."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after warm-up."""
    warmup_steps: int = Field(default=0, ge=0, le=2**31 - 1)
    """Steps over which the learning rate rises from zero. It must be less than the number of steps."""
    warmup_ratio: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Warm-up as a share of all steps, in place of warmupSteps. It never takes the last step."""
    weight_decay: float = Field(default=0, ge=0)
    """Weight decay for matrices. Biases and norms do not decay."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Clip gradients to this norm. 0 turns clipping off."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The type of weights and activations. auto is bf16 on GPUs that have it, and fp32 elsewhere."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass, to save memory. It changes memory and speed, not the result.
    Default: only if the memory plan leaves too small a micro-batch without it, or the job has run out of memory."""
    seed: int = Field(default=42, ge=0, le=2**32 - 1)
    """Seeds the order of the pairs, the held-out split, LoRA's first weights and dropout, LISA's layers, and
    online answers."""
    resume_from: Location | None = None
    """A checkpoint of another run to carry on from, such as pvc://work/run1/checkpoints/step-00000200. The job takes
    its weights, optimizer, reference and step, and may have more steps, another learning rate or other data."""
    # A job keeps its image through an upgrade, and an older trainer would refuse even an empty list.
    report_to: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default=[], max_length=3, exclude_if=not_)
    """Trackers that get the metrics, as one run across restarts: any of tensorboard, wandb and mlflow. Their own
    variables, in workers.env, say where."""

    rules = (
        Rule(
            "maxSteps",
            "cannot be set together with epochs",
            "!(has(self.epochs) && has(self.maxSteps))",
            lambda training: training.epochs is None or training.max_steps is None,
        ),
        Rule(
            "warmupRatio",
            "cannot be set together with warmupSteps",
            "!has(self.warmupRatio) || self.warmupSteps == 0",
            lambda training: training.warmup_ratio is None or training.warmup_steps == 0,
        ),
        location_rule("resumeFrom"),
    )


class Output(Section):
    destination: Location
    """The folder for the model, the adapter, checkpoints, metrics and the last status: pvc://CLAIM/PATH,
    s3://BUCKET/KEY or a path."""
    merge_adapter: bool | None = None
    """With lora, write the merged model as well as the adapter. Default: true."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The type of the exported weights. auto is the training precision. Choose the type that the model will be served
    in: a server that narrows the weights as it loads them can round a small update away."""

    rules = (location_rule("destination"),)


class Spec(Section):
    model: Model
    """The model to tune."""
    reference: Reference | None = None
    """The model that rewards are measured against. Default: the starting model, with its adapter."""
    data: Data
    """The preference pairs; with online, the prompts."""
    loss: Loss = Loss()
    """The objective."""
    lora: Lora | None = None
    """Train a LoRA adapter; {} takes the defaults. With neither lora nor lisa, all weights train."""
    lisa: Lisa | None = None
    """Train a few layers at a time, drawn at random (LISA); {} takes the defaults."""
    online: Online | None = None
    """The model writes two answers to each prompt, and a judge picks one."""
    training: Training = Training()
    """Batch size, length of the run, and optimizer."""
    zero: Zero = Zero()
    """How DeepSpeed shards the model."""
    workers: Workers
    """The pods that train."""
    timeouts: Timeouts = Timeouts()
    """How long the job waits."""
    checkpoint: Checkpoint = Checkpoint()
    """How often progress is saved. The last step, and a step after SIGTERM, always are."""
    output: Output
    """Where the results go."""
    run_policy: RunPolicy = RunPolicy()
    """Suspension, restarts and deadlines. These can change at any time."""

    rules = (
        Rule(
            "lisa",
            "cannot be set together with lora",
            "!(has(self.lora) && has(self.lisa))",
            lambda spec: spec.lora is None or spec.lisa is None,
        ),
        Rule(
            "reference.sync",
            "cannot average an adapter into another model. Remove lora, reference.source or reference.sync",
            "!(has(self.lora) && has(self.reference) && has(self.reference.source) && has(self.reference.sync))",
            lambda spec: not (spec.lora and spec.reference and spec.reference.source and spec.reference.sync),
        ),
        Rule(
            "output.mergeAdapter",
            "applies only with lora",
            "has(self.lora) || !has(self.output.mergeAdapter)",
            lambda spec: spec.lora is not None or spec.output.merge_adapter is None,
        ),
        Rule(
            "online.maxNewTokens",
            "must be less than data.maxLength, to leave room for the prompt",
            "!has(self.online) || self.online.maxNewTokens < self.data.maxLength",
            lambda spec: spec.online is None or spec.online.max_new_tokens < spec.data.max_length,
        ),
        Rule(
            "online.gatherWeights",
            "applies only with zero.stage 3",
            "!has(self.online) || !has(self.online.gatherWeights) || self.zero.stage == 3",
            lambda spec: spec.online is None or spec.online.gather_weights is None or spec.zero.stage == 3,
        ),
        Rule(
            "training.evalEverySteps",
            "needs data.eval or data.evalFraction",
            "!has(self.training.evalEverySteps) || has(self.data.eval) || has(self.data.evalFraction)",
            lambda spec: spec.training.eval_every_steps is None or bool(spec.data.eval or spec.data.eval_fraction),
        ),
    )

    @property
    def sync(self) -> Sync | None:
        return self.reference.sync if self.reference else None

    def locations(self) -> dict[str, str]:
        """Every location in the spec, by its field."""
        locations = {
            "model.source": self.model.source,
            "model.adapter": self.model.adapter,
            "reference.source": self.reference.source if self.reference else None,
            "data.train.source": self.data.train.source,
            "data.eval.source": self.data.eval.source if self.data.eval else None,
            **(self.online.judge.locations() if self.online else {}),
            "training.resumeFrom": self.training.resume_from,
            "output.destination": self.output.destination,
        }
        return {field: location for field, location in locations.items() if location}

    def claims(self) -> list[str]:
        return sorted({claim for location in self.locations().values() if (claim := claim_of(location))})
