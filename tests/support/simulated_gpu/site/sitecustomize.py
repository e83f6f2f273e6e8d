"""Python runs this as it starts, when this folder is on PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

from tests.support.simulated_gpu import startup

startup.install()

# Python loads only the first module of this name, so the next one, such as that of `faults`, is loaded here.
others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
