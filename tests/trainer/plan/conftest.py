import json
import os
import sys
from unittest import mock

import pytest
from transformers import AutoConfig

from dpojob_cli.main import main
from tests.support import tiny
from tests.support.manifests import manifest


@pytest.fixture
def configure(tmp_path):
    """Writes a folder that holds a config and nothing else."""

    def configure(architecture="llama", name="model", **changes):
        settings = {"vocab_size": 300} | tiny.ARCHITECTURES.get(architecture, {}) | changes
        AutoConfig.for_model(architecture, **settings).save_pretrained(tmp_path / name)

    configure()
    return configure


@pytest.fixture
def plan(configure, tmp_path, monkeypatch, capsys):
    """The command, on a machine without a GPU. It gives the exit code, and the JSON or the text.

    The search for the longest pair that fits takes seconds, and so runs only where a test asks for it.
    """
    from dpojob_trainer.plan import report
    from dpojob_trainer.plan.long_pairs import longest_pair

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)

    def plan(*options, volume=tmp_path, finds_the_longest_pair=False, **spec):
        monkeypatch.setattr(report, "longest_pair", longest_pair if finds_the_longest_pair else lambda *_: 0)
        (tmp_path / "job.yaml").write_text(json.dumps(manifest(**spec)))
        volumes = [f"--volume=work={volume}"] if volume else []
        monkeypatch.setattr(sys, "argv", ["dpojob", "plan", str(tmp_path / "job.yaml"), *volumes, *options])
        capsys.readouterr()
        try:
            with mock.patch.dict(os.environ):
                code = main()
        except SystemExit as error:
            code = error.code
        output = capsys.readouterr()
        return code, json.loads(output.out) if "--json" in options else output.out + output.err

    return plan
