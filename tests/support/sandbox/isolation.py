"""Sets up the sandbox's fresh namespaces, so that a kubelet can run there and touch nothing outside."""

import os
import socket
import subprocess
from pathlib import Path

from tests.support.kube.controlplane import SERVICE_RANGE

CGROUPS = Path("/sys/fs/cgroup")
CONTROLLERS = ("blkio", "cpu", "cpuacct", "cpuset", "devices", "freezer", "memory", "pids", "systemd")
NODE, NODE_ADDRESS, POD_RANGE, BRIDGE = "sandbox", "10.244.0.1", "10.244.0.0/24", "cni0"

# The kubelet would write these to the kernel, which the whole machine shares. It is shown files that agree instead.
_KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def _run(*command):
    subprocess.run(list(map(str, command)), check=True)


def _cover(state, target, text):
    source = state / target.strip("/").replace("/", "-")
    source.write_text(f"{text}\n")
    _run("mount", "--bind", source, target)


def _mount_kernel_views(state):
    hierarchies = {controller: (CGROUPS / controller).resolve().name for controller in CONTROLLERS}
    _run("umount", "--recursive", "/sys")
    _run("mount", "--types=sysfs", "--read-only", "sysfs", "/sys")
    _run("mount", "--types=tmpfs", "tmpfs", CGROUPS)
    for controller, hierarchy in hierarchies.items():
        (CGROUPS / controller).mkdir()
        options = "none,name=systemd" if controller == "systemd" else hierarchy
        _run("mount", "--types=cgroup", f"--options={options}", "cgroup", CGROUPS / controller)
    # Of the sysctls, only this network namespace's own stay writable.
    for path in ("/proc/sys", "/proc/sys/net"):
        _run("mount", "--bind", path, path)
    _run("mount", "--options=remount,bind,ro", "/proc/sys")
    for name, value in _KUBELET_SYSCTLS.items():
        _cover(state, f"/proc/sys/{name}", value)
    _run("mount", "--bind", "/dev/null", "/dev/kmsg")


def isolate(state):
    assert os.getppid() == 1, "Start this with: make test-cluster"
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "This network namespace is not a fresh one"
    socket.sethostname(NODE)
    _cover(state, "/etc/resolv.conf", "nameserver 127.0.0.1")
    _cover(state, "/etc/hosts", f"127.0.0.1 localhost\n{NODE_ADDRESS} {NODE}")
    for folder in ("/run", "/var/lib", "/var/log"):
        _run("mount", "--types=tmpfs", "tmpfs", folder)
    _mount_kernel_views(state)
    _run("mount", "--make-rshared", "/")

    _run("ip", "link", "set", "lo", "up")
    # A bridge with no address of its own takes a new one whenever a pod comes or goes.
    _run("ip", "link", "add", BRIDGE, "address", "02:d9:00:00:00:01", "up", "type", "bridge")
    _run("ip", "address", "add", f"{NODE_ADDRESS}/24", "dev", BRIDGE)
    _run("ip", "route", "add", SERVICE_RANGE, "dev", BRIDGE)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
