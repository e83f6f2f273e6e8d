"""Faults for real jobs. With this folder on PYTHONPATH, Python loads `sitecustomize.py` into each process."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent


def fault_env(*faults, folder=FOLDER):
    """For `workers.env`: a fault for each attempt in turn, as [name, step, rank]."""
    return [{"name": "PYTHONPATH", "value": str(folder)}, {"name": "TEST_FAULTS", "value": json.dumps(faults)}]
