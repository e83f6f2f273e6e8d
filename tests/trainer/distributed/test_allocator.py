"""The settings go through torch's own parser. That of its CPU build passes over options that it does not know."""

import os

import pytest
import torch

from dpojob_api.status.failures import JobError
from dpojob_trainer.distributed.allocator import configure_allocators

OLD, NEW = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
DEFAULTS = "expandable_segments:True,pinned_max_cached_size_mb:2"


@pytest.fixture
def configured(monkeypatch):
    def configured(environment):
        monkeypatch.setattr(os, "environ", dict(environment))
        configure_allocators()
        return os.environ

    return configured


@pytest.mark.parametrize(
    ("given", "variable", "expected"),
    [
        ({}, NEW, DEFAULTS),
        ({OLD: ""}, OLD, DEFAULTS),
        ({NEW: "max_split_size_mb:64,"}, NEW, f"max_split_size_mb:64,{DEFAULTS}"),
        ({OLD: "max_split_size_mb:64", NEW: "expandable_segments:False"}, OLD, f"max_split_size_mb:64,{DEFAULTS}"),
        ({OLD: "expandable_segments : False"}, OLD, "expandable_segments : False,pinned_max_cached_size_mb:2"),
        ({NEW: "pinned_max_cached_size_mb:64"}, NEW, "pinned_max_cached_size_mb:64,expandable_segments:True"),
        (
            {NEW: "pinned_max_round_threshold_mb:1"},
            NEW,
            "pinned_max_round_threshold_mb:1,expandable_segments:True,pinned_max_cached_size_mb:1",
        ),
    ],
)
def test_defaults_join_the_variable_that_counts_and_the_users_options_win(configured, given, variable, expected):
    assert configured(given) == given | {variable: expected}
    assert torch._C._accelerator_getAllocatorSettings() == expected


def test_torch_that_lacks_the_pinned_option_still_gets_the_other(configured, monkeypatch):
    def parse_as_torch_2_11(settings):
        if "pinned_max" in settings:
            raise ValueError("Unrecognized key 'pinned_max_cached_size_mb' in CUDA allocator config.")

    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", parse_as_torch_2_11)
    assert configured({}) == {NEW: "expandable_segments:True"}


@pytest.mark.parametrize("settings", ["expandable_segments:yes", "max_split_size_mb:"])
def test_settings_that_torch_refuses_are_a_bad_spec_that_names_the_variable(configured, settings):
    with pytest.raises(JobError, match=f"{OLD}='{settings}'") as error:
        configured({OLD: settings})
    assert error.value.failure.reason == "BadSpec"
