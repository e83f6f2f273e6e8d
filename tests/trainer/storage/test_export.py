"""Ranks in several pods write one file of the export to a bucket together."""

import json
import zlib

import pytest

from dpojob_trainer.storage.objects import PIECE_BYTES
from tests.support import tiny
from tests.support.bucket_jobs import once
from tests.support.export_command import assert_same_bytes, export
from tests.support.ranks import train
from tests.support.s3_server import HangUp

pytestmark = pytest.mark.slow


def hang_up():
    raise HangUp


def test_two_pods_upload_one_file_and_survive_a_lost_answer(work, store, relay, prefix, tmp_path):
    source = tiny.save_model(tmp_path / "source", vocab_size=20_000, hidden_size=256)
    spec = {"model": {"source": str(source)}, "lora": {}, "evaluation": {"prompts": 0}}
    spec["training"] = {"maxSteps": 1, "globalBatchSize": 2}
    key = f"{prefix}/model/model.safetensors"
    relay.after = once(hang_up, lambda request: request.method == "POST" and request.key.endswith(key) and request.body)
    train(work, tmp_path, **spec, workers={"replicas": 2}, output={"destination": f"s3://work/{prefix}"})

    out = store.download(prefix, tmp_path / "downloaded")
    content = (out / "model" / "model.safetensors").read_bytes()
    assert sorted(len(request.body) for request in relay.seen("PUT", key)) == [
        len(content) - 2 * PIECE_BYTES,
        *[PIECE_BYTES] * 2,
    ]
    assert len([request for request in relay.seen("POST", key) if request.body]) == 2
    recorded = json.loads((out / "run.json").read_text())["export"]["checksums"]
    assert recorded["model/model.safetensors"] == zlib.crc32(content)
    assert not [name for name in store.keys(prefix) if ".upload." in name or ".partial" in name]
    assert export(work, out, tmp_path / "to", spec)[0] == 0
    assert_same_bytes(tmp_path / "to", out)
