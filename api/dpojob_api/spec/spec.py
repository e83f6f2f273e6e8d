"""The spec of a DPOJob. Each field's docstring is its description in `kubectl explain` and in the manual."""

from operator import not_
from typing import Annotated, Literal

from pydantic import Field

from dpojob_api.schema import Count, Rule, Section
from dpojob_api.spec.data import DEFAULT_MAX_LENGTH, Data
from dpojob_api.spec.evaluation import Best, Evaluation
from dpojob_api.spec.hub import Hub
from dpojob_api.spec.judge_roles import EVALUATION_JUDGE, ONLINE_JUDGE, JudgeRole
from dpojob_api.spec.locations import Location, claim_of, location_rule
from dpojob_api.spec.loss import NOT_DPO, Loss, cel_uses
from dpojob_api.spec.online import Judge, Online
from dpojob_api.spec.policy import Checkpoint, RunPolicy
from dpojob_api.spec.timeouts import Timeouts
from dpojob_api.spec.workers import Name, Workers
from dpojob_api.spec.zero import Zero


class Model(Section):
    """The model to start from."""

    source: Location
    """The model's id on the Hugging Face Hub (OWNER/NAME or hf://OWNER/NAME), or its folder (pvc://CLAIM/PATH,
    s3://BUCKET/KEY or a path)."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub model. Default: main."""
    adapter: Location | None = None
    """A LoRA adapter to start from, as a Hub id or a folder. If lora is set, this adapter is trained further, and keeps
    its own rank and target modules. If not, it is merged into the model before training."""
    quantization: Literal["nf4"] | None = None
    """Hold the frozen linear layers and experts in 4 bits (QLoRA), in about a quarter of the memory. They are quantized
    as they load, and so are those of reference.source. Needs lora."""
    chat_template: Annotated[str, Field(min_length=1, max_length=131072)] | None = None
    """A Jinja chat template to use in place of the tokenizer's. It is saved with the export."""
    chat_template_from: Location | None = None
    """A model (a Hub id or a folder) or a .jinja file whose chat template to use, for a base model that has none. The
    control tokens that the template needs are added to the model, and the export stops where the template ends a
    turn."""
    trust_remote_code: bool = False
    """Allow the Python code that comes with the model to run, like trust_remote_code in transformers."""

    rules = (
        location_rule("source", hub=True),
        location_rule("adapter", hub=True),
        location_rule("chatTemplateFrom", hub=True),
        Rule(
            "chatTemplateFrom",
            "cannot be set together with chatTemplate",
            "!(has(self.chatTemplate) && has(self.chatTemplateFrom))",
            lambda model: model.chat_template is None or model.chat_template_from is None,
        ),
        Rule(
            "revision",
            "applies only to a model on the Hub",
            "!has(self.revision) || !self.source.matches('^(pvc://|s3://|/)')",
            lambda model: model.revision is None or not model.source.startswith(("pvc://", "s3://", "/")),
        ),
    )


class Sync(Section):
    """How the reference follows the policy (TR-DPO)."""

    every_steps: Count = 64
    """Steps between updates of the reference."""
    alpha: float = Field(default=0.6, gt=0, le=1)
    """Each update makes the reference alpha * policy + (1 - alpha) * reference."""


class Reference(Section):
    """The reference model."""

    source: Location | None = None
    """Another model to use as the reference, as a Hub id or a folder. Every token of the data must have the same id
    in both. Default: the starting model."""
    sync: Sync | None = None
    """Periodically move the reference's weights towards those of the policy, which is the model being trained (TR-DPO).
    Write {} for the defaults."""

    rules = (location_rule("source", hub=True),)


ALL_LINEAR = "all-linear"


class Lora(Section):
    """The settings of a LoRA adapter."""

    rank: int = Field(default=16, ge=1, le=65536)
    """The rank of the adapter's matrices, which is r in PEFT."""
    alpha: float = Field(default=32, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    rs_lora: bool | None = None
    """Rank-stabilized LoRA, which is use_rslora in PEFT: scale by alpha / sqrt(rank) instead. Default: false."""
    dropout: float = Field(default=0, ge=0, lt=1)
    """Dropout on the adapter's input. Fused experts train without it."""
    target_modules: list[Name] = Field(default=[ALL_LINEAR], min_length=1, max_length=256)
    """Names of the language model's modules or experts' weights to adapt, such as q_proj. all-linear means its linear
    layers and its experts, but no router and no output head."""
    modules_to_save: list[Name] = Field(default=[], max_length=256)
    """Names of modules to train in full and save with the adapter, such as embed_tokens. Tied weights stay tied."""

    rules = (
        Rule(
            "targetModules",
            "all-linear must be the only entry",
            "!has(self.targetModules) || size(self.targetModules) == 1 || !('all-linear' in self.targetModules)",
            lambda lora: len(lora.target_modules) == 1 or ALL_LINEAR not in lora.target_modules,
        ),
    )


class Lisa(Section):
    """The settings of LISA, which trains a few layers at a time."""

    active_layers: Count = 2
    """How many layers train at a time. Everything outside the layers, such as the embedding, always trains."""
    every_steps: Count = 20
    """Steps between random draws of the layers that train."""


class Training(Section):
    """The batch, the length of the run, and the optimizer."""

    global_batch_size: Count = 32
    """Pairs in one optimizer step, over all ranks; for sft and kto, rows; with online, prompts. Gradient accumulation
    is automatic, so this does not depend on the number of GPUs. Where pairs make trees, it is the mean of a step."""
    micro_batch_tokens: Count | None = None
    """The most tokens that one rank takes in a micro-batch, which is one forward pass. A longer pair runs alone. It
    changes memory and speed, and the result only with lora.dropout or loss.routerAuxWeight. Default: what the trainer
    estimates to fit, up to 16384 on GPUs, and on CPUs 1024, or 4096 with data.pairing: all."""
    epochs: Count | None = None
    """The number of epochs. Default: 1, unless maxSteps is set."""
    max_steps: Count | None = None
    """The number of optimizer steps, in place of epochs. The data is repeated as often as needed."""
    eval_every_steps: Count | None = None
    """Evaluate on the held-out data every this many steps, as well as at the start and the end."""
    packing: bool = True
    """Concatenate the pairs of a micro-batch with no padding, and compute each prompt once for both of its answers. It
    changes memory and speed, not the result. A model that does not allow it gets padded rows."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate. Default: 5e-7, or 5e-6 with lora. For loss.type: sft it is 2e-5, or 2e-4 with lora."""
    optimizer: Literal["adamw", "rmsprop"] = "adamw"
    """The optimizer. Its other settings, such as betas and epsilon, are torch's defaults."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate decays after warm-up."""
    warmup_steps: int = Field(default=0, ge=0, le=2**31 - 1)
    """Steps over which the learning rate rises from zero. It must be less than the number of steps."""
    warmup_ratio: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Warm-up as a share of all steps, in place of warmupSteps. Warm-up always ends before the last step."""
    weight_decay: float = Field(default=0, ge=0)
    """Weight decay for matrices. Biases and norms do not decay."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Clip gradients to this norm. 0 turns clipping off."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of weights and activations. auto is bf16 on GPUs that support it, and fp32 elsewhere."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass, to save memory. It changes the result only as microBatchTokens
    does. Default: on only if the micro-batch that fits without it is estimated to be too small, and then only in as
    many layers as needed. After the job has run out of memory, it is on in all layers."""
    offload_activations: bool | None = None
    """Recompute activations in all layers, and keep each layer's input in host memory until the backward pass. It
    changes the result only as microBatchTokens does. Default: false."""
    sequence_parallel: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many ranks share each packed row, for pairs that are too long for one. It must divide the number of ranks and
    the model's attention heads. It changes memory and speed, and the result only as microBatchTokens does. Default:
    1."""
    seed: int = Field(default=42, ge=0, le=2**32 - 1)
    """The seed for the order of the pairs, LoRA's initial weights and dropout, LISA's choice of layers, and online
    sampling. It does not change which rows are held out, so runs with different seeds can be compared."""
    resume_from: Location | None = None
    """A checkpoint of another run to start from, such as pvc://work/run1/checkpoints/step-00000200. The job takes its
    weights, optimizer state, reference and step, and may have more steps, another learning rate or other data. A job
    resumes from its own checkpoints without this."""
    # A job keeps its image through an upgrade, and an older trainer would refuse even an empty list.
    report_to: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default=[], max_length=3, exclude_if=not_)
    """Experiment trackers to send the metrics to: any of tensorboard, wandb and mlflow. Each sees one run across
    restarts. Configure them with their usual environment variables, in workers.env."""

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
        Rule(
            "offloadActivations",
            "needs gradientCheckpointing. Remove gradientCheckpointing: false",
            "!has(self.offloadActivations) || !self.offloadActivations"
            " || !has(self.gradientCheckpointing) || self.gradientCheckpointing",
            lambda training: not training.offload_activations or training.gradient_checkpointing is not False,
        ),
        Rule(
            "sequenceParallel",
            "needs packed rows. Remove packing: false",
            "!has(self.sequenceParallel) || self.sequenceParallel == 1 || self.packing",
            lambda training: training.ranks_for_a_row == 1 or training.packing,
        ),
        location_rule("resumeFrom"),
    )

    @property
    def ranks_for_a_row(self) -> int:
        return self.sequence_parallel or 1


class Output(Section):
    """Where the results go, and in what form."""

    destination: Location
    """The folder for the trained model, the adapter, checkpoints, metrics and the last status: pvc://CLAIM/PATH,
    s3://BUCKET/KEY or a path. It holds one run, and a job that finds its own checkpoints there resumes."""
    merge_adapter: bool | None = None
    """With lora, also export the model with the adapter merged into it. Default: true."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of the exported weights. auto is the training precision. Choose the dtype that the model will be served
    in: a server that casts the weights down as it loads them can round a small update away."""
    best: Best | None = None
    """Export the weights of the best evaluation at which the model was sound, in place of the last step's. Needs
    training.evalEverySteps. Write {} for the defaults."""
    hub: Hub | None = None
    """Also upload the export to the Hugging Face Hub, with the token in HF_TOKEN. The right to do so is checked before
    step 1, and the job succeeds only once the export is there."""

    rules = (location_rule("destination"),)


class Spec(Section):
    """What to train, and on what."""

    model: Model
    """The model to fine-tune."""
    reference: Reference | None = None
    """The reference model, which DPO compares the trained model's log-probabilities with. Default: the starting model,
    including model.adapter."""
    data: Data
    """The preference pairs; for sft and kto, single answers; with online, the prompts."""
    loss: Loss = Loss()
    """The training objective."""
    lora: Lora | None = None
    """Train a LoRA adapter. Write {} for the defaults. With neither lora nor lisa, all weights train."""
    lisa: Lisa | None = None
    """Train only a few layers at a time, drawn at random (LISA). Write {} for the defaults."""
    online: Online | None = None
    """Train with online DPO: at each step the model generates two answers to each prompt, and a judge picks the better
    one."""
    training: Training = Training()
    """Batch size, length of the run, and optimizer."""
    evaluation: Evaluation | None = None
    """At the start and at each evaluation the model answers a few prompts, and the job fails if they have collapsed.
    That happens without this section, too."""
    zero: Zero = Zero()
    """How DeepSpeed ZeRO shards the model over the ranks. A rank is one training process, usually one for each GPU."""
    workers: Workers
    """The pods that train: how many, their GPUs and their environment."""
    timeouts: Timeouts = Timeouts()
    """How long the job waits for pods to start, for progress, and for a shutdown."""
    checkpoint: Checkpoint = Checkpoint()
    """How often checkpoints are saved. One is always saved at the last step, and after SIGTERM."""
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
            "model.quantization",
            "needs lora, because quantized weights cannot train. Add lora: {}, or remove it",
            "has(self.lora) || !has(self.model.quantization)",
            lambda spec: spec.lora is not None or spec.model.quantization is None,
        ),
        Rule(
            "reference.sync",
            "cannot average an adapter into another model. Remove lora, reference.source or reference.sync",
            "!(has(self.lora) && has(self.reference) && has(self.reference.source) && has(self.reference.sync))",
            lambda spec: not (spec.lora and spec.reference and spec.reference.source and spec.reference.sync),
        ),
        Rule(
            "loss",
            "kto, simpo, orpo and ldAlpha do not work with online. Use DPO or one of its variants",
            f"!has(self.online) || !(has(self.loss.ldAlpha) || {cel_uses(NOT_DPO, 'self.loss')})",
            lambda spec: not (spec.online and (spec.loss.ld_alpha is not None or spec.loss.uses(NOT_DPO))),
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
            "!has(self.online)"
            f" || self.online.maxNewTokens < (has(self.data.maxLength) ? self.data.maxLength : {DEFAULT_MAX_LENGTH})",
            lambda spec: not spec.online or spec.online.max_new_tokens < (spec.data.max_length or DEFAULT_MAX_LENGTH),
        ),
        Rule(
            "online.gatherWeights",
            "applies only with zero.stage 3",
            "!has(self.online) || !has(self.online.gatherWeights) || self.zero.stage == 3",
            lambda spec: spec.online is None or spec.online.gather_weights is None or spec.zero.stage == 3,
        ),
        Rule(
            "training.sequenceParallel",
            "must divide the number of ranks, which is workers.replicas times the ranks in each pod",
            "!has(self.training.sequenceParallel) || (self.workers.replicas * (has(self.workers.processesPerReplica)"
            " ? self.workers.processesPerReplica : self.workers.gpusPerReplica > 0 ? self.workers.gpusPerReplica : 1))"
            " % self.training.sequenceParallel == 0",
            lambda spec: spec.workers.ranks % spec.training.ranks_for_a_row == 0,
        ),
        Rule(
            "training.evalEverySteps",
            "needs data.eval or data.evalFraction",
            "!has(self.training.evalEverySteps) || has(self.data.eval) || has(self.data.evalFraction)",
            lambda spec: spec.training.eval_every_steps is None or bool(spec.data.eval or spec.data.eval_fraction),
        ),
        Rule(
            "output.best",
            "needs training.evalEverySteps, to have evaluations to choose from",
            "!has(self.output.best) || has(self.training.evalEverySteps)",
            lambda spec: spec.output.best is None or spec.training.eval_every_steps is not None,
        ),
        Rule(
            "output.best.metric",
            "winRate needs evaluation.judge or online",
            "!has(self.output.best) || self.output.best.metric != 'winRate' || has(self.online)"
            " || (has(self.evaluation) && has(self.evaluation.judge))",
            lambda spec: spec.best_metric != "winRate" or bool(spec.online or spec.evaluation_or_default.judge),
        ),
        Rule(
            "output.best.metric",
            "score needs online, with a judge other than http",
            "!has(self.output.best) || self.output.best.metric != 'score'"
            " || (has(self.online) && !has(self.online.judge.http))",
            lambda spec: spec.best_metric != "score" or bool(spec.online and not spec.online.judge.http),
        ),
    )

    @property
    def evaluation_or_default(self) -> Evaluation:
        return self.evaluation or Evaluation()

    @property
    def best_metric(self) -> str | None:
        return self.output.best.metric if self.output.best else None

    @property
    def sync(self) -> Sync | None:
        return self.reference.sync if self.reference else None

    def judges(self) -> dict[JudgeRole, Judge]:
        """The judges that are set."""
        judges = {
            ONLINE_JUDGE: self.online.judge if self.online else None,
            EVALUATION_JUDGE: self.evaluation.judge if self.evaluation else None,
        }
        return {role: judge for role, judge in judges.items() if judge}

    def config_maps(self) -> dict[str, JudgeRole]:
        """The names of the ConfigMaps that hold judges' code, each with the first judge that needs it."""
        found: dict[str, JudgeRole] = {}
        for role, judge in self.judges().items():
            if judge.python and judge.python.config_map:
                found.setdefault(judge.python.config_map, role)
        return found

    def locations(self) -> dict[str, str]:
        """Every location in the spec, by its field."""
        locations = {
            "model.source": self.model.source,
            "model.adapter": self.model.adapter,
            "model.chatTemplateFrom": self.model.chat_template_from,
            "reference.source": self.reference.source if self.reference else None,
            **{f"{field}.source": file.source for field, file in self.data.files().items()},
            **{field: place for role, judge in self.judges().items() for field, place in judge.locations(role).items()},
            "training.resumeFrom": self.training.resume_from,
            "output.destination": self.output.destination,
        }
        return {field: location for field, location in locations.items() if location}

    def claims(self) -> list[str]:
        """The names of the volume claims that the spec's locations use."""
        return sorted({claim for location in self.locations().values() if (claim := claim_of(location))})
