"""The acceptance run for one GPU. It runs the parts in turn, and writes every outcome and figure to one file.

It needs the trainer's libraries, pytest, pytest-xdist and hypothesis. It needs no network, and no installed dpojob.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
_QUICK, _MATRIX = (["--numprocesses=auto", "-m", marks] for marks in ("not matrix", "matrix"))
# pytest's arguments for each part, from tests/gpu. The most valuable come first. Those that measure run alone.
PARTS = {
    "kernels": ["test_kernels.py", "test_generation.py"],
    "training": ["test_training.py", *_QUICK],
    "speed": ["test_speed.py", "-k", "orca"],
    "recovery": ["test_recovery.py", "test_failures.py", "test_defaults.py", *_QUICK],
    "export": ["test_export.py", "--numprocesses=auto"],
    "qlora": ["test_qlora.py"],
    "check": ["test_check.py"],
    "long-pairs": ["test_long_pairs.py"],
    "speed-short-answers": ["test_speed.py", "-k", "hh"],
    "matrix-fp32": ["test_training.py", "-k", "test_fp32", *_MATRIX],
    "matrix-rest": ["test_training.py", "test_recovery.py", "-k", "not test_fp32", *_MATRIX],
}
_LIBRARIES = ("torch", "triton", "deepspeed", "transformers", "trl", "peft")
_ASK_FOR_THE_GPU = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"


def _environment(folder):
    """Makes this checkout look installed. The trainer writes its own version into each model card."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    metadata = folder / f"dpojob-{project['version']}.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: dpojob\nVersion: {project['version']}\n")
    sources = [str(ROOT / source) for source in ("api", "cli", "operator", "trainer")]
    path = [*filter(None, [os.environ.get("PYTHONPATH")]), *sources, str(folder)]
    # A test starts two ranks.
    workers = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
    ours = {"PYTHONPATH": os.pathsep.join(path), "HF_HUB_OFFLINE": "1", "PYTEST_XDIST_AUTO_NUM_WORKERS": str(workers)}
    return os.environ | ours


def _outcome(case):
    found = {"test": f"{case.get('classname')}.{case.get('name')}", "outcome": "passed"}
    for verdict in (child for child in case if child.tag in ("failure", "error", "skipped")):
        found |= {"outcome": verdict.tag, "message": verdict.get("message"), "details": verdict.text}
    for figure in case.iter("property"):
        found[figure.get("name")] = json.loads(figure.get("value"))
    return found


def _run(arguments, environment, report):
    began = time.monotonic()
    arguments = [f"tests/gpu/{argument}" if argument.endswith(".py") else argument for argument in arguments]
    command = [sys.executable, "-m", "pytest", *arguments, f"--junitxml={report}", "-o", "junit_family=xunit1"]
    code = subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode
    tests = [_outcome(case) for case in ElementTree.parse(report).iter("testcase")] if report.exists() else []
    return {"passed": code == 0, "seconds": round(time.monotonic() - began), "tests": tests}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.", allow_abbrev=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--results", type=Path, default=Path("output/gpu-results.json"), metavar="FILE")
    options, for_pytest = parser.parse_known_args()
    # In a process of its own, so that this one takes none of the GPU's memory.
    device = subprocess.run([sys.executable, "-c", _ASK_FOR_THE_GPU], stdout=subprocess.PIPE, text=True, check=False)
    if not device.stdout.strip():
        return f"The torch of {sys.executable} sees no GPU. Set PYTHON, or without a GPU run make test-simulated-gpu."

    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    parts, results = {}, options.results
    results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="dpojob-") as folder:
        environment = _environment(Path(folder))
        for name in options.parts:
            parts[name] = _run([*PARTS[name], *for_pytest], environment, Path(folder) / f"{name}.xml")
            results.write_text(json.dumps({"device": device.stdout.strip(), **versions, "parts": parts}, indent=2))
    for name, part in parts.items():
        print(f"{name}: {'passed' if part['passed'] else 'FAILED'} in {part['seconds']} s")
    print(f"The results are in {results}.")
    return int(not all(part["passed"] for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
