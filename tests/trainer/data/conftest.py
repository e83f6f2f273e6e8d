import pytest

from dpojob_api.status.failures import JobError
from dpojob_trainer.data.dataset import load_dataset
from dpojob_trainer.data.prompts import load_prompts
from tests.support import tiny
from tests.support.manifests import overlay
from tests.support.ranks import job_config


@pytest.fixture
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture
def load(tmp_path, tokenizer):
    """Loads rows, or the source of that name in tmp_path."""

    def load(source, online=None, sources=None, conditions=None, tokenizer=tokenizer, loss=None, **data):
        if isinstance(source, list):
            source = tiny.write_rows(tmp_path / "rows.jsonl", source).name
        spec = {"data": overlay({"train": {"source": source}}, data), "online": online, "loss": loss}
        job = job_config(tmp_path, tmp_path / "out", **spec)
        return (load_prompts if online else load_dataset)(job, tokenizer, sources, conditions)

    return load


@pytest.fixture
def refusal(load):
    def refusal(source, reason="BadData", **data):
        with pytest.raises(JobError) as caught:
            load(source, **data)
        assert caught.value.failure.reason == reason
        return str(caught.value)

    return refusal


@pytest.fixture
def words(tokenizer):
    return lambda pairs: [tuple(tokenizer.decode(list(ids)) for ids in (p.prompt, p.chosen, p.rejected)) for p in pairs]
