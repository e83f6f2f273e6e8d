"""Ports that stay reserved until the tests end: before their server starts, and while it is down."""

import atexit
import contextlib

from dpojob_cli.ports import reserved_port

_HELD = contextlib.ExitStack()
atexit.register(_HELD.close)


def free_ports(count):
    return [_HELD.enter_context(reserved_port()) for _ in range(count)]
