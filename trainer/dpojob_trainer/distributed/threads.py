"""Leaves OpenMP to the thread that trains."""

import threading

import torch


def keep_openmp_for_this_thread() -> None:
    """Threads that start later compute alone.

    Each of gloo's would otherwise start a team of its own to copy a tensor. Once OpenMP has more threads than there are
    cores, they sleep after every operation, and must be woken for the next.
    """
    # A thread takes torch's setting once, at its first use of it.
    torch.get_num_threads()
    other = threading.Thread(target=torch.set_num_threads, args=(1,))
    other.start()
    other.join()
