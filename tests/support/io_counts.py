"""Counts, by the kernel's own figures, what each rank of a job reads of its models and writes of its export.

A count is all that the rank reads or writes while it loads, rehearses the export, checks its sources and exports. So it
also has the configs, the tokenizer and any module that is imported then. Pages of a model's file that were mapped and
touched count as read.
"""

import json
import re
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from dpojob_trainer.destination.stretches import VolumeStretches
from dpojob_trainer.export.exporter import Exporter
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.training import steps
from tests.support.ranks import train

LIMIT = 1.25


def _io():
    def field(file, name):
        return int(re.search(rf"{name}: (\d+)", Path(file).read_text())[1])

    # The heartbeat reads /proc for as long as the rank lives.
    (beat,) = (thread.native_id for thread in threading.enumerate() if thread.name == "heartbeat")
    read = field("/proc/self/io", "rchar") - field(f"/proc/self/task/{beat}/io", "rchar")
    # gloo's threads write to sockets, which the process's figure would include.
    return Counter(read=read, written=field("/proc/thread-self/io", "wchar"))


def _mapped_bytes():
    maps = re.findall(r"\.(?:safetensors|bin)\n(?:.*\n)*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, maps))


def _count(_rank):
    counts, mappings, from_file = Counter(), [], torch.UntypedStorage.from_file

    def keeping(*arguments, **options):
        """safetensors and torch.load map files through this. One that stays mapped shows which pages were touched."""
        mappings.append(from_file(*arguments, **options))
        return mappings[-1]

    def watch(owner, name, kind="source"):
        function = getattr(owner, name)

        def counted(*arguments, **options):
            before = _io()
            result = function(*arguments, **options)
            counts.update({f"{kind} {what}": size for what, size in (_io() - before).items()})
            return result

        setattr(owner, name, counted)

    def export_and_tell(export, *arguments):
        result = export(*arguments)
        back = counts["destination read"]
        read = counts["source read"] - back + _mapped_bytes()
        print("Counted", json.dumps({"read": read, "written": counts["source written"], "read back": back}), flush=True)
        return result

    torch.UntypedStorage.from_file = staticmethod(keeping)
    for place in ((ModelLoader, "load"), (Exporter, "__init__"), (Exporter, "rehearse"), (steps, "export")):
        watch(*place)
    watch(steps, "check_models_unchanged")
    watch(VolumeStretches, "verify", "destination")
    steps.export = partial(export_and_tell, steps.export)


def _weights(*folders):
    return sum(file.stat().st_size for folder in folders for file in folder.rglob("*.safetensors"))


def shares_of_a_job(work, folder, ranks, sources, **spec):
    """Trains, and returns the run and each rank's bytes in shares: of the files in `sources`, or of the export's."""
    run = train(work, folder, ranks, tamper=_count, **spec)
    counts = [json.loads(re.search("Counted (.*)", run.log(rank))[1]) for rank in range(ranks)]
    exported = _weights(run.out / "model", run.out / "adapter")
    wholes = {"read": _weights(*sources), "written": exported, "read back": exported}
    return run, {what: [count[what] * ranks / whole for count in counts] for what, whole in wholes.items()}
