"""`dpojob run` trains when it is installed away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]


def call(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def wheel(folder):
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (file,) = folder.glob("*.whl")
    return file


def git_url(folder):
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (["init"], ["add", "."], ["commit", "--message=test"]):
        call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command, cwd=folder)
    return f"dpojob @ git+file://localhost{folder}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.exhaustive)])
def test_installed_command_trains(job, tmp_path, source):
    home = tmp_path / "venv"
    venv.create(home)
    python = home / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    # Borrows the dependencies. A folder named in a .pth file has its own .pth files ignored, so not the checkout.
    # The trainer image, in the cluster tests, shows that the extra declares all of them.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    assert call(python, "-c", "import dpojob_trainer; print(dpojob_trainer.__file__)", cwd=tmp_path).startswith(
        str(home)
    )
    assert job.run(home / "bin" / "dpojob", cwd=tmp_path).returncode == 0
    assert (job.out / "model" / "model.safetensors").exists()
