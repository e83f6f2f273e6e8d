"""Jobs whose files are in a bucket, and faults for the relay in front of it."""

import random

from dpojob_trainer.storage.objects import PIECE_BYTES
from tests.support.compare import METHODS
from tests.support.manifests import overlay
from tests.support.s3_server import HangUp

SPEC = overlay(METHODS["lora"], {"checkpoint": {"everySteps": 2}})
# Content that is transferred in three pieces.
LARGE = random.Random(0).randbytes(2 * PIECE_BYTES + 17)


def in_the_bucket(prefix, spec=SPEC):
    """Returns the spec with its model and data in s3://work/in, and its output in s3://work/PREFIX."""
    data = {split: {"source": f"s3://work/in/{split}.jsonl"} for split in ("train", "eval")}
    places = {"model": {"source": "s3://work/in/model"}, "data": data, "output": {"destination": f"s3://work/{prefix}"}}
    return overlay(spec, places)


def outage_from(relay, key, until=lambda _: False):
    """Drops every connection from the first upload of that key on. Returns the list of dropped requests."""
    dropped = []

    def before(request):
        if (dropped or (request.method == "PUT" and key in request.key)) and not until(dropped):
            dropped.append(request)
            raise HangUp

    relay.before = before
    return dropped


def once(fault, when):
    """Returns a relay hook that calls `fault` on the first request for which `when` holds."""
    pending = [fault]
    return lambda request, *_: pending.pop()() if pending and when(request) else None


def snapshot(store, prefix):
    """The ETag and time of each object at a destination, except the lease."""
    return {name: version for name, version in store.keys(prefix).items() if name != ".lock"}
