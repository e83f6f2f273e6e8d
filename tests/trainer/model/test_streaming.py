"""Filling a model from each rank's share of its files gives what from_pretrained gives."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, GenerationConfig, LlamaForCausalLM

from dpojob_api.status.failures import JobError
from dpojob_trainer.model import raw_weights
from dpojob_trainer.model.family import Family, auto_class_of
from dpojob_trainer.model.nf4 import Packing, only_allocates
from dpojob_trainer.model.streaming import load_streamed
from dpojob_trainer.model.transformers_patches import skeleton_of, unsharded
from dpojob_trainer.zero.shares import spans_of
from dpojob_trainer.zero.slices import is_sharded, local_tensor
from tests.support.bare_ranks import folder_source, on_ranks, zero_config
from tests.support.families import FAMILIES, save_family
from tests.support.family_sweep import ALL
from tests.support.shrunk import save_shrunk
from tests.support.tiny import save_model

# Ties, a legacy prefix, experts that are stored apart, tensors kept in fp32, towers, and buffers of many kinds.
SOME = ["llama", "gpt2", "glm4_moe", "gpt_oss", "gemma4"]


def opened(folder):
    config = AutoConfig.from_pretrained(folder)
    return Family(auto_class_of(config), config, trusted=False), folder_source(folder), config


def tensors(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def ties(model, names):
    return {frozenset(other for other in names if model[other] is model[name]) for name in names}


def own_slice(whole):
    size = -(-whole.numel() // dist.get_world_size())
    return F.pad(whole.detach().reshape(-1), (0, size * dist.get_world_size()))[size * dist.get_rank() :][:size]


def compare(folder, dtype=torch.bfloat16, precision="bf16"):
    family, source, config = opened(folder)
    with unsharded():
        expected = auto_class_of(config).from_pretrained(folder, dtype=dtype)
    theirs = tensors(expected)
    for stage in (2, 3):
        with unsharded():
            model = load_streamed(family, source, config, zero_config(stage, precision), dtype)
        ours = tensors(model)
        assert ours.keys() == tensors(skeleton_of(model)).keys() <= theirs.keys()
        assert ties(ours, ours) == ties(theirs, ours)
        if model.can_generate():
            assert model.generation_config.to_diff_dict() == expected.generation_config.to_diff_dict()
        for name, tensor in ours.items():
            assert is_sharded(tensor) == (stage == 3 and isinstance(tensor, torch.nn.Parameter)), name
            wanted = own_slice(theirs[name]) if is_sharded(tensor) else theirs[name]
            # ZeRO-3 holds in fp32 only the weights that the family names.
            wanted = wanted.to(dtype) if is_sharded(tensor) and tensor.dtype == dtype else wanted
            torch.testing.assert_close(local_tensor(tensor), wanted, rtol=0, atol=0, msg=f"{stage} {name}")


class ComputesABuffer(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("steps", torch.arange(5), persistent=False)


def compare_with_from_pretrained(folders):
    raw_weights._BYTES_AT_ONCE = 1000
    for folder in folders:
        compare(folder)

    _, source, config = opened(folders[0])
    own_code = SimpleNamespace(from_config=lambda config, **_: ComputesABuffer(config))
    source.trusted, stored = True, raw_weights.RawWeights(folders[0])
    model = load_streamed(Family(own_code, config, trusted=True), source, config, zero_config(3), torch.float32)
    assert model.steps.tolist() == [0, 1, 2, 3, 4] and model.lm_head.weight is model.model.embed_tokens.weight

    for name, whole in load_file(folders[0] / "model.safetensors").items():
        assert torch.equal(stored.gathered(name), whole)
    for shape, is_transposed in (((5, 7), False), ((37, 31), False), ((37, 31), True)):
        whole = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        packing = Packing(whole.shape, torch.bfloat16, only_allocates, is_transposed)
        assert torch.equal(packing.pack_in_shares(spans_of(whole), "cpu"), packing.pack(whole, "cpu"))


def test_a_streamed_model_equals_that_of_from_pretrained_whole_and_sharded(tmp_path):
    folders = [(save_family if name in FAMILIES else save_model)(tmp_path / name, name) for name in SOME]
    GenerationConfig(eos_token_id=[1, 7], do_sample=True, top_k=3).save_pretrained(folders[0])
    (folders[1] / "generation_config.json").unlink()
    torch.save(load_file(file := folders[1] / "model.safetensors"), folders[1] / "pytorch_model.bin")
    file.unlink()
    # Three ranks cut the experts in the middle of a row.
    on_ranks(3, compare_with_from_pretrained, folders)


def compare_families(root, families):
    for family in families:
        if dist.get_rank() == 0:
            try:
                with unsharded():
                    folder = save_shrunk(root / "new", family)
                    auto_class_of(AutoConfig.from_pretrained(folder)).from_pretrained(folder)
                folder.rename(root / family)
            except Exception as error:
                print(f"{family} is not built: {error!r:.100}")
                shutil.rmtree(root / "new", ignore_errors=True)
        dist.barrier()
        try:
            if (root / family).exists():
                compare(root / family)
        except Exception as error:
            (root / f"{family}.wrong").write_text(f"{error!r:.400}")


@pytest.mark.exhaustive
def test_every_family_loads_as_with_from_pretrained(tmp_path):
    for start in range(0, len(ALL), 40):
        on_ranks(2, compare_families, tmp_path, ALL[start : start + 40])
    wrong = {file.stem: file.read_text() for file in tmp_path.glob("*.wrong")}
    # Neither trains, as docs/models.md says.
    assert wrong.keys() <= {"pp_formulanet", "shieldgemma2"}, wrong
    assert sum(folder.is_dir() for folder in tmp_path.iterdir()) > 0.8 * len(ALL)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [(None, "lacks 1 weights .* such as model.norm.weight"), (torch.ones(5), r"model.norm.weight has the shape \[5\]")],
)
def test_a_missing_or_misshapen_weight_is_refused_before_any_is_read(tmp_path, replacement, message):
    file = save_model(tmp_path) / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items() if name != "model.norm.weight"}
    save_file(stored | ({} if replacement is None else {"model.norm.weight": replacement}), file)
    with pytest.raises(JobError, match=message):
        load_streamed(*opened(tmp_path), None, torch.float32)


def test_a_pickle_that_cannot_be_mapped_is_read_once_until_it_is_closed(tmp_path, monkeypatch):
    stored, file = {"a": torch.ones(2), "b": torch.zeros(3)}, tmp_path / "pytorch_model.bin"
    torch.save(stored, file, _use_new_zipfile_serialization=False)
    weights, reads, load = raw_weights.RawWeights(tmp_path), [], torch.load
    monkeypatch.setattr(torch, "load", lambda file, **options: reads.append(file) or load(file, **options))
    for name, tensor in stored.items():
        assert torch.equal(weights.mapped(name), tensor)
        weights.unmap()
    assert len(reads) == 1
    weights.close()
    weights.mapped("a")
    assert len(reads) == 2
