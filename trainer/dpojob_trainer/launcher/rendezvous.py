"""Where the ranks listen. They do not authenticate, and torch would open their store on every interface."""

import socket

LOOPBACK = "127.0.0.1"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def private_listener(master_host: str, port: int) -> int | None:
    """TCPStore's `master_listen_fd`, for a job that is all on this machine. On a cluster, other pods must reach it."""
    if master_host != LOOPBACK:
        return None
    return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN).detach()
