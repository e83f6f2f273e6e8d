import contextlib
import gc
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import fluent, tiny  # noqa: E402
from tests.support.hub_uploads import WritableHub  # noqa: E402

pytest_plugins = ["tests.support.unit_tier"]

# The ranks of tests/gpu need DeepSpeed on another accelerator, so that folder runs only when it is named.
# So does tests/serving, whose servers `make test-serving` installs.
collect_ignore = ["gpu", "serving"]

# Folders and files. All of `cluster` is named so that its tests keep their order.
_LONGEST = {"cli", "cluster", "training", "test_training.py", "test_resume.py", "test_precision.py", "test_jobs.py"}
# The order of some other folders, after the rest. A control plane keeps a core partly busy from its first test on.
_LATE = {"api": 1, "operator": 2, "data": 3}

# Set before torch or DeepSpeed loads, here or in a forked rank.
os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# Other libraries import MLflow and W&B, which would otherwise send telemetry.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}

# A machine that runs only tests/gpu may lack hypothesis.
with contextlib.suppress(ModuleNotFoundError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", help="the cluster for tests/cluster; no default kubeconfig is ever read")
    parser.addoption("--operator-image", help="the operator image, as that cluster can find it")
    parser.addoption("--trainer-image", help="the trainer image, as that cluster can find it")
    parser.addoption("--every-method", action="store_true", help="run the slow fault tests for each way to train")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("one_method"):
        every = metafunc.config.getoption("--every-method")
        metafunc.parametrize("method", ["all-weights", "lora", "tr-dpo", "lisa"] if every else marker.args)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports every library. Later garbage collections need not look at their objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Puts the longest files first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda test: (_LONGEST.isdisjoint(test.path.parts[-2:]), _LATE.get(test.path.parent.name, 0)))


def pytest_configure(config):
    """Gives jobs a temporary cache folder. Models stay in the user's Hub cache."""
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"))
    )
    cache = tempfile.TemporaryDirectory(prefix="dpojob-cache-")
    os.environ["XDG_CACHE_HOME"] = cache.name
    config.add_cleanup(cache.cleanup)


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    """The folder that stands for pvc://work: tiny Llamas of 2 and 4 layers, with 22 rows to train on and 7 held out.

    The rows are pairs, and in the files for SFT and KTO single answers.
    """
    folder = tmp_path_factory.mktemp("work")
    tiny.save_model(folder / "model")
    tiny.save_model(folder / "deep", num_hidden_layers=4)
    tiny.write_rows(folder / "train.jsonl", tiny.text_rows(22))
    tiny.write_rows(folder / "eval.jsonl", tiny.text_rows(7, seed=1))
    for name, rows in (("sft", tiny.answer_rows), ("kto", tiny.labelled_rows)):
        tiny.write_rows(folder / f"{name}.jsonl", rows(22))
        tiny.write_rows(folder / f"{name}-eval.jsonl", rows(7, seed=1))
    return folder


@pytest.fixture(scope="session")
def fluent_work(work):
    """`work`, with the model and the pairs of `fluent.SPEC`."""
    fluent.save(work)
    return work


@pytest.fixture
def hub(work):
    """A stand-in for the Hugging Face Hub that serves the models in `work`."""
    # Imported here, because it loads DeepSpeed.
    from tests.support.hub_server import serving_hub

    with serving_hub(work) as server:
        yield server


@pytest.fixture
def writable_hub(tmp_path, monkeypatch):
    """A stand-in for the Hub that takes uploads, and the only Hub that the test and its processes know."""
    with WritableHub(tmp_path / "hf-home") as server:
        server.adopt(monkeypatch)
        yield server


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    """A real control plane with the chart installed. It has no node, so the chart's own pod never starts."""
    # Imported here, so that tests/gpu runs on a machine with no Kubernetes client.
    from tests.support.kube.client import CHART
    from tests.support.kube.controlplane import ControlPlane

    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        kube = plane.admin.new_namespace("dpojob")
        kube.helm("install", "dpojob", CHART, "--set=operator.image=operator:test,trainer.image=trainer:test")
        kube("wait", "--for=condition=Established", "crd/dpojobs.dpojob.dev")
        yield plane
