"""The `README.md` of an export: a model card, as the Hub reads it."""

import platform
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version

import yaml

from dpojob_api.lifecycle.job_config import JobConfig
from dpojob_api.schema import Json
from dpojob_api.spec.locations import hub_id_of
from dpojob_api.status.dropped import explain_dropped
from dpojob_api.status.status import AnswerMetrics, Metrics, TrainingStatus
from dpojob_api.text import escape_controls
from dpojob_trainer.reporting.public_spec import publishable_spec

_LIBRARIES = ("dpojob", "torch", "deepspeed", "transformers", "trl", "peft", "datasets")
_NOT_SHOWN = {"sources", "tokensPerSecond"}
_METHODS = {"sft": "SFT", "kto": "KTO", "simpo": "SimPO", "orpo": "ORPO"}
_QLORA = {
    "model": "It trained with QLoRA. Its weights are the base's after a round trip through NF4, plus the adapter's "
    "update. Quantizing them to 4 bits again can lose most of that update.",
    "adapter": """It trained with QLoRA, so it belongs on the base in NF4, without double quantization:

```python
nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16, quantization_config=nf4)
model = PeftModel.from_pretrained(base, ADAPTER)
```

Use the precision that it trained in, and the class that the base's config names. If it has modules to save inside the
layers, list them and the head in `llm_int8_skip_modules`. transformers leaves fused experts unquantized, so for a
mixture of experts only the merged model is exactly the one that trained.""",
}


def _yaml(value: Json) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=120)


def _fenced(value: Json) -> str:
    """YAML in a fence that is longer than any run of backticks in it. A chat template may have some."""
    text = escape_controls(_yaml(value))
    fence = "`" * max(3, *(len(ticks) + 1 for ticks in re.findall("`*", text)))
    return f"{fence}yaml\n{text}{fence}"


def _hub_ids(job: JobConfig, commits: Mapping[str, str]) -> dict[str, str]:
    """The Hub ids of the job's sources, by field. A relative path can look like one, but has no commit."""
    locations = job.spec.locations().items()
    return {field: name for field, location in locations if field in commits and (name := hub_id_of(location))}


def _method(job: JobConfig) -> str:
    """The best-known name for how the model was trained."""
    return _METHODS.get(min(job.spec.loss.types, key="sft".__eq__), "DPO")


def _unit(job: JobConfig) -> str:
    return "prompt" if job.spec.online else "example" if job.spec.loss.type in ("sft", "kto") else "pair"


def _front_matter(job: JobConfig, on_hub: Mapping[str, str], part: str) -> Json:
    """The card's metadata. The Hub refuses a card that names anything but its own repositories here."""
    methods: dict[str, object] = {
        "lora": job.spec.lora,
        "lisa": job.spec.lisa,
        "tr-dpo": job.spec.sync,
        "online-dpo": job.spec.online,
    }
    methods["qlora"] = job.spec.model.quantization
    matter = {
        "library_name": "peft" if part == "adapter" else "transformers",
        "pipeline_tag": "text-generation",
        "tags": [_method(job).lower(), "dpojob", *(name for name, section in methods.items() if section)],
        "datasets": sorted({name for field, name in on_hub.items() if field.startswith("data.")}),
    }
    if base := on_hub.get("model.source"):
        matter |= {"base_model": base, "base_model_relation": "adapter" if part == "adapter" else "finetune"}
    return {key: value for key, value in matter.items() if value}


def _exported_step(job: JobConfig, status: TrainingStatus) -> str:
    if status.best_step is None:
        return f"These are the weights of step {status.step or 0:,}."
    # The file that `dpojob export` reads may have lost its output.best.
    metric = job.spec.best_metric or "result"
    return f"These are the weights of step {status.best_step:,}, which had the best held-out {metric}."


def _held_out(job: JobConfig, metrics: Metrics | None, count: int) -> str:
    """Whether the model got better, with what a reader needs in order to weigh that."""
    on = f"On {f'{count:,}' if count else 'the'} held-out {_unit(job)}{'s' * (count != 1)}"
    # Online pairs are the model's own answers, so its accuracy on them says little.
    if metrics and metrics.win_rate is not None:
        return f"{on}, its win rate against the starting model is {metrics.win_rate:.2f}, where 0.50 is a draw."
    if metrics and metrics.perplexity is not None:
        return f"{on}, its perplexity is {metrics.perplexity:.4g}."
    if not metrics or metrics.reward_accuracy is None:
        return "It has no result on held-out data, so nothing here shows that it got better."
    text = f"{on}, its reward accuracy is {metrics.reward_accuracy:.2f}"
    if metrics.reward_accuracy_low is not None and metrics.reward_accuracy_high is not None:
        text += f" (95% interval: {metrics.reward_accuracy_low:.2f} to {metrics.reward_accuracy_high:.2f})"
    if metrics.length_accuracy is not None:
        text += f'. The rule "the longer answer wins" gets {metrics.length_accuracy:.2f}'
    return f"{text}."


def _answers(metrics: AnswerMetrics | None) -> Iterator[str]:
    """Whether the model still stops. It takes numbers only, because the prompts and answers may be private."""
    if metrics and metrics.collapse:
        yield "**This model has collapsed, against the starting model. Read its answers before you use it.**"
    if not metrics or metrics.end_rate is None or metrics.start_end_rate is None:
        yield "Whether its answers end was not checked."
        return
    ended, before = (round(rate * metrics.prompts) for rate in (metrics.end_rate, metrics.start_end_rate))
    yield (
        f"Of its greedy answers, {ended:,} of {metrics.prompts:,} end within {metrics.max_new_tokens} tokens, "
        f"against {before:,} of the starting model's."
    )
    if metrics.win_rate is not None:
        yield f"The judge gives those answers a win rate of {metrics.win_rate:.2f}, where 0.50 is a draw."


def _metrics(status: TrainingStatus) -> Iterator[str]:
    is_the_last = status.best_step in (None, status.step)
    columns = {"Last step": status.metrics if is_the_last else None, "Held out": status.eval_metrics}
    values = {title: metrics.to_json() for title, metrics in columns.items() if metrics}
    yield f"| Metric | {' | '.join(values)} |"
    yield "|---" * (1 + len(values)) + "|"
    for name in dict.fromkeys(name for column in values.values() for name in column if name not in _NOT_SHOWN):
        cells = (f"{column[name]:.4g}" if name in column else "" for column in values.values())
        yield f"| {name} | {' | '.join(cells)} |"


def model_card(job: JobConfig, commits: Mapping[str, str], status: TrainingStatus, part: str) -> str:
    """The card of one part of the export: "model" or "adapter"."""
    on_hub = _hub_ids(job, commits)
    what = "A LoRA adapter for" if part == "adapter" else "A tuned version of"
    base = f"`{on_hub['model.source']}`" if "model.source" in on_hub else "a private model"
    rows = f" on {status.data.train:,} {_unit(job)}s" if status.data else ""
    dropped = "; ".join(explain_dropped(status.data.dropped if status.data else {}))
    versions = {"python": platform.python_version()} | {library: version(library) for library in _LIBRARIES}
    sections = [
        f"---\n{_yaml(_front_matter(job, on_hub, part))}---",
        f"# {job.name}",
        f"{what} {base}, trained by dpojob with {_method(job)}{rows}, in {status.step or 0:,} steps.",
        *[_QLORA[part]] * bool(job.spec.model.quantization),
        *[f"Rows left out: {dropped}."] * bool(dropped),
        "## Final metrics",
        _exported_step(job, status),
        _held_out(job, status.eval_metrics, status.data.eval if status.data else 0),
        *_answers(status.answer_metrics),
        "\n".join(_metrics(status)),
        "## Spec",
        "Settings that may be private, such as locations outside the Hub, are left out.",
        _fenced(publishable_spec(job, on_hub.keys())),
        "## Versions",
        _fenced(versions | ({"commits": dict(commits)} if commits else {})),
    ]
    return "\n\n".join(sections) + "\n"
