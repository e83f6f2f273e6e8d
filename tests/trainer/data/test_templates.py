"""Each template trains on CPU ranks. Tiny inputs stand where it looks for real ones, and its settings stay."""

import json
import math
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from dpojob_api.spec.locations import is_s3, path_of
from dpojob_api.spec.manifest import load
from tests.support import tiny
from tests.support.manifests import overlay, read_metrics
from tests.support.nf4_oracle import dequantized
from tests.support.ranks import train
from tests.support.s3_server import Relay, Seaweed, isolate
from tests.support.templates import EXAMPLES, each_template

pytestmark = pytest.mark.matrix


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    isolate(monkeypatch)
    with Seaweed(tmp_path_factory.mktemp("s3")) as store, Relay(store) as relay:
        for name, value in relay.env.items():
            monkeypatch.setenv(name, value)
        yield store


class Stage:
    """One folder stands for examples/, the claim, the bucket and the Hub."""

    def __init__(self, path, folder):
        self.folder = shutil.copytree(EXAMPLES, folder)
        text = path.read_text().replace("s3://my-bucket/", "s3://work/").replace("hf://", "")
        (folder / path.name).write_text(text)
        self.spec = spec = load(folder / path.name).spec
        self.model, self.pairs = self.place(spec.model.source), None
        family = "qwen3_moe" if path.stem == "lora-moe" else "llama"
        tiny.save_model(self.model, family, num_hidden_layers=4 if spec.lisa else 2, max_position_embeddings=32768)
        if spec.model.adapter:
            tiny.save_adapter(self.place(spec.model.adapter), self.model)
        if spec.model.chat_template_from:
            tiny.save_model(self.place(spec.model.chat_template_from))
        # Enough steps to pass the first sync, or the first change of layers.
        periodic = spec.sync or spec.lisa
        self.period = periodic.every_steps if periodic else 2
        self.data = self._rows(spec.data.train or spec.data.mix[0], (self.period + 1) * spec.training.global_batch_size)
        if spec.data.eval:
            self._rows(spec.data.eval, 8)

    def place(self, location):
        return path_of(location.replace("s3://", "pvc://"), {"work": self.folder}, self.folder)

    def _as_the_job_takes_it(self, pair):
        if self.spec.loss.type == "kto":
            sides = ("chosen", "rejected")
            return [{"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"} for side in sides]
        if self.spec.data.pairing:
            return [{"prompt": pair["prompt"], "answers": [pair["rejected"], pair["chosen"]], "ranks": [2, 1]}]
        return [pair]

    def _rows(self, source, count):
        """Writes the source's file unless it exists, and keeps the first source's pairs."""
        file = self.place(source.source)
        if source.split:
            file = file / "data" / f"{source.split}-00000-of-00001.jsonl"
        if file.exists():
            pairs = [json.loads(line) for line in file.read_text().splitlines()]
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            pairs = list(map(tiny.as_chat, tiny.text_rows(count, seed=count)))
            tiny.write_rows(file, (row for pair in pairs for row in self._as_the_job_takes_it(pair)))
        self.pairs = self.pairs or pairs
        return file

    def load(self, adapter):
        model = AutoModelForCausalLM.from_pretrained(self.model)
        model = dequantized(model) if self.spec.model.quantization else model
        return PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model


@torch.no_grad()
def preference(model, tokenizer, rows):
    """How much more likely the chosen answers are than the rejected ones, by transformers' own loss."""

    def log_probability(messages):
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt").input_ids
        return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    return sum(
        log_probability(row["prompt"] + row["chosen"]) - log_probability(row["prompt"] + row["rejected"])
        for row in rows
    )


@each_template
def test_template_trains_a_tiny_model(path, tmp_path, request):
    stage = Stage(path, tmp_path / "work")
    spec, out = stage.spec, stage.place(stage.spec.output.destination)
    if store := is_s3(spec.output.destination) and request.getfixturevalue("store"):
        for file in (*stage.model.iterdir(), stage.data):
            store.put(str(file.relative_to(stage.folder)), file.read_bytes())
    workers, written = spec.workers, spec.model_dump(mode="json", by_alias=True, exclude_unset=True)
    ranks = min(2, workers.replicas * (workers.processes_per_replica or workers.gpus_per_replica or 1))
    written["data"].setdefault("train", None)

    run = train(stage.folder, tmp_path, ranks, **overlay(written, {"workers": {"gpusPerReplica": 0}}))

    if store:
        store.download(str(out.relative_to(stage.folder)), out)
    steps = read_metrics(out, "train")
    counts = run.progress().data
    rows = sum(source.per_epoch for source in counts.sources) if counts.sources else counts.train
    assert len(steps) == math.ceil(rows / spec.training.global_batch_size) > stage.period
    assert spec.loss.type in ("sft", "simpo") or steps[0]["rewardMargin"] == pytest.approx(0, abs=1e-4)
    start = stage.load(spec.model.adapter and stage.place(spec.model.adapter))
    merges = spec.output.merge_adapter is not False
    assert (out / "model").exists() == merges
    tuned = AutoModelForCausalLM.from_pretrained(out / "model") if merges else stage.load(out / "adapter")
    if spec.online:
        assert run.progress().judgements.decided > 0
        assert not all(map(torch.equal, tuned.parameters(), start.parameters()))
    else:
        tokenizer = AutoTokenizer.from_pretrained(stage.model)
        rows = stage.pairs[:32]
        assert preference(tuned, tokenizer, rows) > preference(start, tokenizer, rows) + 1e-3
