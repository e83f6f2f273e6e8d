"""Each rank reads and writes its share of a model. `benchmarks/shares.py` counts the same on eight ranks."""

import json
import zlib
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from dpojob_api.status.failures import JobError
from dpojob_trainer.destination.stretches import BucketStretches
from dpojob_trainer.export.rounds import plan_rounds, room_of_pods
from dpojob_trainer.export.tensorfiles import Group, TensorFile
from dpojob_trainer.storage.folder import crc32_of_both
from tests.support import tiny
from tests.support.export_command import assert_same_bytes, export
from tests.support.io_counts import LIMIT, shares_of_a_job

MB, GB = 10**6, 10**9
# In bf16: the embedding, any head, and the layers.
MODELS = {"0.5B": [272] + [90] * 8, "8B": [1051] * 2 + [436] * 32, "70B": [2101] * 2 + [1711] * 80}


@pytest.mark.matrix
def test_no_rank_reads_or_writes_much_over_its_share_though_the_embedding_is_most_of_the_model(work, tmp_path):
    shape = {"vocab_size": 32_000, "hidden_size": 256, "intermediate_size": 1024, "tie_word_embeddings": True}
    source = tiny.save_model(tmp_path / "source", "mixtral", num_hidden_layers=1, **shape)
    spec = {"model": {"source": str(source)}, "lora": {}, "evaluation": {"prompts": 0}}
    spec["training"] = {"maxSteps": 1, "globalBatchSize": 2}
    run, shares = shares_of_a_job(work, tmp_path, 2, [source], **spec)

    # With less than all the bytes, the count would have missed a way of reading or writing.
    assert all(max(each) <= LIMIT and sum(each) > 0.99 * 2 for each in shares.values()), shares
    assert [file.name for file in (run.out / "model").glob("*.safetensors*")] == ["model.safetensors"]
    recorded = json.loads((run.out / "run.json").read_text())["export"]["checksums"]
    assert "model/model.safetensors" in recorded
    assert recorded == {name: zlib.crc32((run.out / name).read_bytes()) for name in recorded}
    assert export(work, run.out, tmp_path / "to", spec)[0] == 0
    assert_same_bytes(tmp_path / "to", run.out)


def loads_of(rounds):
    loads = Counter()
    for writers in (writers for files in rounds for writers in files.values()):
        loads.update({rank: len(span) for rank, span in writers.items()})
    return loads


@pytest.mark.parametrize(
    ("model", "pods", "in_a_bucket"),
    [(model, 1, bucket) for model in MODELS for bucket in (False, True)]
    + [("8B", 4, False), ("70B", 8, False), ("70B", 32, True)],
)
def test_files_of_real_models_are_shared_evenly_by_pods_of_eight(model, pods, in_a_bucket):
    sizes = {str(number): size * MB for number, size in enumerate(MODELS[model])}
    places, grain = [rank // 8 for rank in range(8 * pods)], 2**23 if in_a_bucket else 2**18
    loads = loads_of(
        plan_rounds(sizes, sizes, places, dict.fromkeys(places, 20 * GB), grain, pods_can_share=in_a_bucket)
    )
    assert max(loads.values()) <= 1.15 * sum(sizes.values()) / len(places)


@given(
    st.lists(st.integers(1, 32 * GB), min_size=1, max_size=12),
    st.lists(st.integers(-GB, 200 * GB), min_size=3, max_size=3),
    st.integers(1, 3),
    st.integers(1, 4),
    st.booleans(),
)
def test_every_byte_has_one_writer_and_no_rank_or_pod_has_too_much_at_once(sizes, room, pods, in_pod, pods_can_share):
    sizes, grain = {str(number): size for number, size in enumerate(sizes)}, 2**28
    needs = {name: size * (1 + int(name) % 3) for name, size in sizes.items()}
    places = [rank // in_pod for rank in range(pods * in_pod)]
    rounds = plan_rounds(sizes, needs, places, dict(enumerate(room)), grain, pods_can_share=pods_can_share)
    assert sorted(name for files in rounds for name in files) == sorted(sizes)
    for files in rounds:
        ranks = [rank for writers in files.values() for rank in writers]
        assert len(ranks) == len(set(ranks))
        for pod in range(pods):
            held = [needs[name] for name in files for rank in files[name] if rank // in_pod == pod]
            assert len(held) <= 1 or sum(held) <= room[pod]
        for name, writers in files.items():
            starts, stops = zip(*((span.start, span.stop) for span in writers.values()), strict=True)
            assert (*starts, sizes[name]) == (0, *stops) and all(writers.values())
            assert all(start % grain == 0 for start in starts)
            assert pods_can_share or len({rank // in_pod for rank in writers}) == 1


def test_a_pod_gets_half_of_its_tightest_limit_and_shares_that_of_its_machine():
    free = [{"a": 400, "a/0": 60}, {"a": 400, "a/0": 40}, {"a": 400, "a/1": 900}, {"b": 400}]
    assert room_of_pods([0, 0, 1, 2], free) == {0: 20, 1: 100, 2: 200}


@pytest.mark.parametrize("stretch", [1, 7, 10_000])
def test_stretches_of_a_file_are_the_bytes_that_safetensors_writes(stretch):
    tensors = {"b": torch.randn(3, 5).bfloat16(), "é": torch.randn(4, 2).T, "a": torch.tensor(1.0)}
    tensors |= {"ids": torch.arange(3), "none": torch.ones(0, 2), "mask": torch.tensor([True, False, True])}
    file = TensorFile([Group({name: tensor.to("meta")}, None, None) for name, tensor in tensors.items()])
    written = b""
    for start in range(0, file.size, stretch):
        span = range(file.size)[start : start + stretch]
        file.put_header(content := torch.empty(len(span), dtype=torch.uint8), span)
        for group in (group for group in file.groups if file.overlaps(group, span)):
            file.put(content, span, group, lambda: tensors)
        written += content.numpy().tobytes()
    assert written == save({name: tensor.contiguous() for name, tensor in tensors.items()}, {"format": "pt"})


@given(st.binary(), st.binary(), st.integers(0, 70_000))
def test_checksums_of_two_stretches_combine_to_that_of_both(first, second, times):
    second *= times
    assert crc32_of_both(zlib.crc32(first), zlib.crc32(second), len(second)) == zlib.crc32(first + second)


def test_an_object_that_another_writer_has_removed_does_not_read_back():
    folder = mock.Mock(prefix="model/")
    folder.objects.find.return_value.size, folder.objects.read.side_effect = 3, FileNotFoundError
    with pytest.raises(JobError, match="does not read back as it was written"):
        BucketStretches(folder).verify("model.safetensors", 0, memoryview(b"abc"))
