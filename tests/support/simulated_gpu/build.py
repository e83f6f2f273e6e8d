"""Builds the native part and installs Triton, once each, under `.tools`."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
CACHE = ROOT / ".tools" / "simulated-gpu"
_SOURCES = Path(__file__).with_name("csrc")
# It is kept out of the virtual environment, where the tests on CPUs would find it.
_TRITON = "3.7.1"


def _cached(name, make):
    """Returns the path of `name`, which `make` writes if it is missing. One process runs it, and the others wait."""
    path, draft = CACHE / name, CACHE / f"{name}.draft"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                print(f"Making {path}, which takes up to a minute.", file=sys.stderr, flush=True)
                shutil.rmtree(draft, ignore_errors=True)
                make(draft)
                draft.rename(path)
    return path


def library():
    """The path of the compiled device."""
    torch, version = Path(importlib.util.find_spec("torch").origin).parent, importlib.metadata.version("torch")
    if (torch / "lib" / "libtorch_cuda.so").exists():
        sys.exit(
            f"The simulated GPU needs torch's CPU build, and torch {version} here is a CUDA build. "
            "Install the CPU build of the same version, or run `make test-gpu` on a real GPU."
        )
    sources = b"".join(file.read_bytes() for file in sorted(_SOURCES.iterdir()))
    key = hashlib.sha256(sources + f"{torch} {version}".encode()).hexdigest()[:16]

    def compile_to(path):
        options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"]
        linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *options, _SOURCES / "device.cpp", "-o", path, *linked], check=True)

    return _cached(f"device-{key}.so", compile_to)


def triton():
    """The folder that Triton is installed in."""

    def install_to(path):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", path, f"triton=={_TRITON}"], check=True)

    return _cached(f"triton-{_TRITON}-{sys.implementation.cache_tag}", install_to)
