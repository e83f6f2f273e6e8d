"""TRL's trainers in one process, with no DeepSpeed: the source of expected values."""

import copy
import json
import os
from dataclasses import dataclass
from unittest import mock

from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

from dpojob_trainer.data.schedule import Schedule


@dataclass
class Expected:
    """The metrics and final weights of an oracle, with its counts of trained and total parameters."""

    steps: list[dict]
    evaluation: dict | None
    model: dict
    adapter: dict | None
    trained: int
    total: int


def read_rows(job, file):
    return file and [json.loads(line) for line in job.path(file.source).read_text().splitlines()]


def _targets(model, names):
    """PEFT's `all-linear` takes routers too, so the default is spelled out for a mixture of experts."""
    if names != ["all-linear"]:
        return {"target_modules": names}
    if not any(name.endswith("experts.down_proj") for name, _ in model.named_parameters()):
        return {"target_modules": "all-linear"}
    linear = [name for name, module in model.named_modules() if type(module).__name__ == "Linear" and name != "lm_head"]
    return {"target_modules": linear, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def starting_model(job):
    """The job's model before step 1, as transformers and PEFT themselves build it."""
    spec, lora = job.spec, job.spec.lora
    model = AutoModelForCausalLM.from_pretrained(job.path(spec.model.source))
    if spec.model.adapter:
        model = PeftModel.from_pretrained(model, job.path(spec.model.adapter), is_trainable=True)
        return model if lora else model.merge_and_unload().requires_grad_()
    if lora is None:
        return model
    set_seed(spec.training.seed)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        use_rslora=bool(lora.rs_lora),
        **_targets(model, lora.target_modules),
        modules_to_save=list(lora.modules_to_save) or None,
        ensure_weight_tying="embed_tokens" in lora.modules_to_save and model.config.tie_word_embeddings,
    )
    return get_peft_model(model, config)


def result(model, steps, evaluation):
    """Gathers an `Expected` from a trained model."""
    adapted = isinstance(model, PeftModel)
    trained, total = model.num_parameters(only_trainable=True), model.num_parameters()
    adapter = get_peft_model_state_dict(model, save_embedding_layers=False) if adapted else None
    merged = model.merge_and_unload() if adapted else model
    return Expected(steps, evaluation, merged.state_dict(), adapter, trained, total)


def _dpo(spec):
    loss, sync = spec.loss, spec.sync
    terms = [(term.type, term.weight) for term in loss.terms] if loss.terms else [(loss.type, 1.0)]
    settings = {
        "beta": loss.beta,
        "loss_type": [*(name for name, _ in terms), "sft"],
        "loss_weights": [*(weight for _, weight in terms), loss.sft_weight],
        "label_smoothing": loss.label_smoothing,
        "ld_alpha": loss.ld_alpha,
        "router_aux_loss_coef": loss.router_aux_weight,
        "sync_ref_model": bool(sync),
    }
    return settings | ({"ref_model_sync_steps": sync.every_steps, "ref_model_mixup_alpha": sync.alpha} if sync else {})


def _trainer(spec, rows):
    """TRL's trainer for the job's loss, the class of its settings, and those that are particular to it."""
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    from trl.experimental import cpo, orpo

    loss = spec.loss
    if loss.type == "sft" and "chosen" not in rows[0]:
        return SFTTrainer, SFTConfig, {"assistant_only_loss": "messages" in rows[0]}
    if loss.type == "kto":
        weights = {"desirable_weight": loss.desirable_weight or 1, "undesirable_weight": loss.undesirable_weight or 1}
        # It takes each mismatched answer from the row before, within a batch of this size.
        return KTOTrainer, KTOConfig, {"beta": loss.beta, "per_device_train_batch_size": len(rows), **weights}
    settings = {"beta": loss.beta, "remove_unused_columns": False}
    if loss.type == "simpo":
        settings |= {"loss_type": "simpo", "cpo_alpha": 0, "label_smoothing": loss.label_smoothing}
        return cpo.CPOTrainer, cpo.CPOConfig, settings | ({} if loss.gamma is None else {"simpo_gamma": loss.gamma})
    return (orpo.ORPOTrainer, orpo.ORPOConfig, settings) if loss.type == "orpo" else (DPOTrainer, DPOConfig, _dpo(spec))


def trl_run(job, scratch, rows=None, batches=None, held_out=None):
    """Trains a job with TRL, and returns what the trainer must match.

    It takes the job's settings and its order of rows, and nothing that the trainer computes. Rows that TRL cannot read
    from the job's files come as `rows`, with their `batches`.
    """
    spec, training, source = job.spec, job.spec.training, job.path(job.spec.model.source)
    rows, held_out = rows or read_rows(job, spec.data.train), held_out or read_rows(job, spec.data.eval)
    schedule = Schedule(len(rows), training, job.resolved.epochs)
    batches = batches or [schedule.rows(step) for step in range(1, schedule.steps + 1)]
    trainer_class, config_class, settings = _trainer(spec, rows)

    class InOrder(trainer_class):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, batch_sampler=batches, collate_fn=self.data_collator)

    models = [model := starting_model(job)]
    if spec.reference and spec.reference.source:
        models.append(AutoModelForCausalLM.from_pretrained(job.path(spec.reference.source)))
    elif trainer_class in (DPOTrainer, KTOTrainer):
        models.append(copy.deepcopy(model).merge_and_unload() if spec.lora else copy.deepcopy(model))
    arguments = config_class(
        output_dir=scratch,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
        optim={"adamw": "adamw_torch"}.get(training.optimizer, training.optimizer),
        max_steps=len(batches),
        per_device_eval_batch_size=1000,
        learning_rate=job.resolved.learning_rate,
        lr_scheduler_type={"constant": "constant_with_warmup"}.get(training.schedule, training.schedule),
        warmup_steps=training.warmup_ratio or training.warmup_steps,
        weight_decay=training.weight_decay,
        max_grad_norm=training.max_grad_norm,
        **settings,
    )
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.chat_template = spec.model.chat_template or tokenizer.chat_template
    train, evaluation = (split and Dataset.from_list(split) for split in (rows, held_out))
    # The KTO trainer would shuffle the rows, and the batches name them by their place.
    with mock.patch.object(Dataset, "shuffle", lambda dataset, **_: dataset):
        trainer = InOrder(
            *models, args=arguments, train_dataset=train, eval_dataset=evaluation, processing_class=tokenizer
        )
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return result(model, steps, trainer.evaluate() if held_out else None)
