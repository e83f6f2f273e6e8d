"""Jobs whose files are in a bucket, and outages for them."""

import random

from dpojob_trainer.storage.objects import PIECE_BYTES
from tests.support.compare import METHODS
from tests.support.manifests import overlay
from tests.support.s3_server import HangUp

SPEC = overlay(METHODS["lora"], {"checkpoint": {"everySteps": 2}})


def in_the_bucket(prefix, spec=SPEC):
    data = {it: {"source": f"s3://work/in/{it}.jsonl"} for it in ("train", "eval")}
    places = {"model": {"source": "s3://work/in/model"}, "data": data, "output": {"destination": f"s3://work/{prefix}"}}
    return overlay(spec, places)


def outage_from(relay, key, until=lambda _: False):
    """From the first upload of that key, every connection is dropped. Returns the requests that were."""
    dropped = []

    def before(request):
        if (dropped or (request.method == "PUT" and key in request.key)) and not until(dropped):
            dropped.append(request)
            raise HangUp

    relay.before = before
    return dropped


LARGE = random.Random(0).randbytes(2 * PIECE_BYTES + 17)


def once(fault, when):
    pending = [fault]
    return lambda request, *_: pending.pop()() if pending and when(request) else None


def snapshot(store, prefix):
    return {name: it for name, it in store.keys(prefix).items() if name != ".lock"}
