"""Four public datasets, unchanged. The counts are those that their README states. hh holds offensive text."""

import os
from pathlib import Path

import pytest

from dpojob_trainer.data.formats.messages import Template
from dpojob_trainer.data.reader import Reader, Tally
from dpojob_trainer.data.sources.origin import locate
from tests.support.ranks import job_config

FOLDER = Path(os.environ.get("DPOJOB_TEST_DATA") or Path(__file__).resolve().parents[4] / "shared" / "data")

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"{FOLDER} is absent; DPOJOB_TEST_DATA can name it")


@pytest.mark.parametrize(
    ("name", "dataset_format", "rows", "dropped"),
    [
        ("polite.json", "Alpaca", 1100, {"identical": 6}),
        ("sharegpt.json", "ShareGPT", 300, {}),
        ("orca.jsonl", "OpenAI", 284, {}),
        ("hh.jsonl.gz", "Anthropic transcripts", 2312, {"emptyAnswer": 4, "differentPrompts": 5}),
    ],
)
def test_public_file_loads_with_no_settings(load, name, dataset_format, rows, dropped):
    summary = load(str(FOLDER / name), maxLength=2**16).summary
    assert (list(summary.layouts), summary.counts.rows, summary.counts.dropped) == ([dataset_format], rows, dropped)
    assert (summary.counts.train, summary.warnings) == (rows - sum(dropped.values()), [])


def test_sharegpt_keeps_its_earlier_turns(tmp_path):
    job = job_config(tmp_path, tmp_path, data={"train": {"source": str(FOLDER / "sharegpt.json")}})
    batches = Reader(job.spec, locate(job, "data.train"), Template("any"), Tally()).batches(lambda: None)
    prompts = [entry.example.prompt for batch in batches for entry in batch]
    assert sum(any(message["role"] == "assistant" for message in prompt) for prompt in prompts) == 106
