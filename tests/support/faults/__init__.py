"""Faults for real jobs. With this folder on PYTHONPATH, Python loads `sitecustomize.py` into each process."""

import json
import os
from pathlib import Path

FOLDER = Path(__file__).parent


def fault_env(*faults, folder=None):
    """For `workers.env`: a fault for each attempt in turn, as [name, step, rank].

    With `_while_saving` after its name, it comes in the background write of that step's checkpoint.
    """
    # On this machine, the path may already hold the sources or the simulated GPU.
    path = folder or os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(FOLDER)]))
    return [{"name": "PYTHONPATH", "value": str(path)}, {"name": "TEST_FAULTS", "value": json.dumps(faults)}]
