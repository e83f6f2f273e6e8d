"""What `dpojob check` makes of the ranks' lines and of NCCL's log. No rank runs here."""

import re

import pytest

from dpojob_api.spec.manifest import parse
from dpojob_cli.check.monitor import CheckMonitor
from dpojob_cli.check.text import describe
from dpojob_cli.check.verdict import judge
from dpojob_trainer.preflight import host, nccl_log, reporter
from dpojob_trainer.preflight.report import line_of
from tests.support.manifests import manifest

# Lines that NCCL printed, from its issue tracker and other public reports. The host names are shortened.
TCP = """\
a:45361:45361 [0] NCCL INFO NET/IB : No device found.
a:3048391:3048566 [0] NCCL INFO NET/Socket : Using [0]lo:127.0.0.1<0>
a:3048391:3048566 [0] NCCL INFO Using network Socket
a:73:356 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct
a:74:357 [1] NCCL INFO Channel 00/0 : 1[1] -> 2[0] [send] via NET/Socket/0
"""
ONE_NODE = """\
NCCL version 2.21.5+cuda12.8
a:45361:45361 [0] NCCL INFO NET/IB : No device found.
a:3048391:3048566 [0] NCCL INFO Using network Socket
a:5663:5809 [0] NCCL INFO Channel 04/0 : 0[0] -> 7[7] via P2P/CUMEM
"""
INFINIBAND = """\
a:4015540:4015653 [1] NCCL INFO Channel 01/0 : 3[1] -> 1[1] [send] via NET/IB/2/GDRDMA
a:4015540:4015653 [1] NCCL INFO Channel 00/0 : 3[1] -> 2[0] via P2P/CUMEM
a:981:1267 [1] NCCL INFO Channel 01/0 : 26[2] -> 33[1] [receive] via NET/IBext_v8/4
"""
EFA = """\
a:6310:6318 [0] NCCL INFO NET/OFI Selected Provider is efa (found 16 nics)
a:6831:6840 [0] NCCL INFO Using network Libfabric
a:33:73 [6] NCCL INFO Channel 03 : 15[a01d0] -> 6[a01c0] [receive] via NET/AWS Libfabric/3/GDRDMA
"""
EFA_ON_TCP = """\
NCCL WARN NET/OFI No eligible providers were found
NCCL INFO NET/OFI Selected provider is tcp, fabric is 172.31.32.0/20 (found 1 nics)
NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Libfabric/0
"""
NO_RDMA, RDMA = {"on_node": [], "in_pod": False}, {"on_node": ["mlx5_0"], "in_pod": True}


class Check:
    """Rank r runs on node nr, and the clock is the test's."""

    def __init__(self, ranks, gpus=1, **workers):
        workers |= {"replicas": ranks // max(1, gpus), "gpusPerReplica": gpus}
        self.spec, self.now = parse(manifest(workers=workers, timeouts={"stallSeconds": 60})).spec, 0
        self.monitor = CheckMonitor(self.spec, lambda: self.now)
        self.monitor.is_over()
        for rank in range(ranks):
            self.hear(rank, node=f"n{rank}", step=1)

    def hear(self, *ranks, **changes):
        for rank in ranks:
            assert self.monitor.hear(line_of(rank, **changes))
        return self

    def report(self):
        return judge(self.spec, self.monitor.reports, self.monitor.findings(), seconds=self.now)

    def problems(self):
        return [(problem.check, problem.ranks, problem.nodes) for problem in self.report().problems]


@pytest.mark.parametrize(
    ("gpus", "rates", "slow"),
    [
        (1, [700, 650, 690, 600], []),
        (1, [700, 690, 400, 695], [2]),
        (1, [300, 700, 310], [0, 2]),
        (0, [0.05, 0.02], []),
        (0, [0.05, 0.01], [1]),
        (1, [5], []),
    ],
)
def test_rank_is_slow_against_the_fastest_and_cpus_get_more_slack(gpus, rates, slow):
    check = Check(len(rates), gpus)
    for rank, rate in enumerate(rates):
        check.hear(rank, matmul={"size": 256, "tflops": rate})
    assert check.problems() == [("matmul", [rank], [f"n{rank}"]) for rank in slow]


def test_good_retry_clears_a_rank_and_does_not_make_the_others_slow():
    check = Check(2, gpus=0).hear(0, matmul={"size": 256, "tflops": 0.01})
    check.hear(1, matmul={"size": 256, "tflops": 0.002, "tflops_on_retry": 0.05})
    assert check.problems() == []


def test_rank_with_two_slow_links_is_named_and_one_slow_link_is_a_warning():
    def links(*rates):
        check = Check(len(rates))
        for rank, rate in enumerate(rates):
            check.hear(rank, link={"to_rank": (rank + 1) % len(rates), "gigabytes_per_second": rate})
        return check

    assert links(4, 5, 40).problems() == [("links", [1], ["n1"])]
    assert links(4, 5, 40).report().warnings == []
    report = links(40, 41, 4, 39).report()
    assert report.ok and str(*report.warnings).startswith("Rank 2 on node n2: Its link to node n3 runs at 10%")
    # Ranks 0 and 1 share a node, and so have a link that no network matches.
    assert links(400, 40, 40).hear(1, node="n0").problems() == []


@pytest.mark.parametrize(
    ("log", "routes", "provider"),
    [
        (TCP, ["NET/Socket", "SHM"], None),
        (ONE_NODE, ["P2P"], None),
        (INFINIBAND, ["NET/IB/GDRDMA", "NET/IBext_v8", "P2P"], None),
        (EFA, ["NET/AWS Libfabric/GDRDMA"], "efa"),
        (EFA_ON_TCP, ["NET/Libfabric"], "tcp"),
    ],
    ids=["tcp", "one-node", "infiniband", "efa", "efa-on-tcp"],
)
def test_routes_come_from_the_channels_in_nccls_log(log, routes, provider):
    transport = nccl_log.parse(log)
    assert (transport.routes, transport.provider) == (routes, provider)
    assert transport.version == ("2.21.5+cuda12.8" if log == ONE_NODE else None)


@pytest.mark.parametrize(
    ("log", "rdma", "resource", "expected"),
    [
        (INFINIBAND, RDMA, "rdma/shared", None),
        (EFA, RDMA, "vpc.amazonaws.com/efa", None),
        (ONE_NODE, RDMA, "rdma/shared", None),
        (TCP, RDMA, "cpu", "Problem: .* fell back from InfiniBand or EFA to TCP. Its log says: NET/IB : No device"),
        (TCP, NO_RDMA, "rdma/shared", "Problem: .* fell back"),
        (EFA_ON_TCP, NO_RDMA, "vpc.amazonaws.com/efa", "Problem: .* fell back .* No eligible providers"),
        (TCP, RDMA | {"in_pod": False}, "cpu", r"Warning: .* node has InfiniBand or EFA \(mlx5_0\). Ask for"),
        (TCP, RDMA | {"turned_off_by": "NCCL_IB_DISABLE=1"}, "cpu", "Warning: .* because NCCL_IB_DISABLE=1 is set"),
        (TCP, NO_RDMA, "cpu", "Warning: .* there is no InfiniBand or EFA"),
        (INFINIBAND, RDMA | {"locked_memory_bytes": 65536}, "cpu", "Warning: .* limited to 64 KiB"),
        ("", RDMA, "cpu", "Warning: .* names no route"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_tcp_is_a_problem_where_infiniband_or_efa_was_meant(log, rdma, resource, expected):
    check = Check(2, resources={"limits": {resource: 1}})
    timed = [{"name": "all-reduce", "bytes": 2**20, "bus_gigabytes_per_second": 1}]
    report = check.hear(0, 1, transport=nccl_log.parse(log), rdma=rdma, collectives=timed).report()

    remarks = [line for line in describe(report).splitlines() if line.startswith(("Problem:", "Warning:"))]
    assert len(remarks) == bool(expected) and report.ok != (expected or "").startswith("Problem")
    assert not expected or (re.match(expected, remarks[0]) and "Ranks 0-1 on nodes n0, n1: " in remarks[0])


def test_adapters_count_only_with_an_active_port(tmp_path, monkeypatch):
    for adapter, state in (("mlx5_0", "4: ACTIVE\n"), ("mlx5_1", "1: DOWN\n")):
        (port := tmp_path / "sys/class/infiniband" / adapter / "ports/1").mkdir(parents=True)
        (port / "state").write_text(state)
    assert (host.rdma(tmp_path).on_node, host.rdma(tmp_path).in_pod) == (["mlx5_0"], False)

    (tmp_path / "dev/infiniband").mkdir(parents=True)
    (tmp_path / "dev/infiniband/uverbs0").touch()
    monkeypatch.setenv("NCCL_NET", "Socket")
    assert (host.rdma(tmp_path).in_pod, host.rdma(tmp_path).turned_off_by) == (True, "NCCL_NET=Socket")


def test_kernel_image_shared_memory_and_destination_problems_name_their_ranks():
    check = Check(4, gpus=2).hear(0, 1, 2, versions={"torch": "2.13", "driver": "580.1"})
    check.hear(3, versions={"torch": "2.11", "driver": "590.1"})
    check.hear(1, kernels=[{"name": "attention", "error": float("nan"), "problem": "it is nan% off the plain result"}])
    check.hear(0, shared_memory={"free_bytes": 2**26}, destination={"write_megabytes_per_second": 10})
    check.hear(2, shared_memory={"free_bytes": 2**33}, errors={"destination": "It cannot be written."})

    assert [problem[:2] for problem in check.problems()] == [
        ("kernels", [1]),
        ("destination", [2]),
        ("versions", [3]),
        ("sharedMemory", [0]),
    ]
    assert [(warning.check, warning.ranks) for warning in check.report().warnings] == [
        ("versions", [3]),
        ("destination", [0]),
    ]
    assert check.report().to_json()["ranks"][1]["kernels"][0]["error"] is None


@pytest.mark.parametrize(
    ("steps", "beating", "named", "words"),
    [
        (
            [("join", 7), ("kernels", 3), ("join", 7)],
            (0, 1, 2),
            [1],
            "no progress for 60 s while comparing the kernels",
        ),
        (
            [("join", 7), ("join", 7), ("join", 6)],
            (0, 1, 2),
            [2],
            "while connecting to rank 0. Check the cluster's DNS",
        ),
        ([("matmul", 12), ("matmul", 11), ("matmul", 11)], (1, 2), [0], "Stopped answering while timing matmuls"),
        ([("collectives", 30)] * 3, (0, 1, 2), [0, 1, 2], "Check that the pods can reach each other"),
    ],
    ids=["stuck-alone", "cut-off", "frozen", "network"],
)
def test_hang_is_put_down_to_the_rank_that_is_silent_or_behind(steps, beating, named, words):
    check = Check(3)
    for rank, (stage, step) in enumerate(steps):
        check.hear(rank, stage=stage, step=step)
    check.now = 59
    assert not check.hear(*beating, beat=30).monitor.is_over()
    check.now = 61
    assert check.monitor.is_over()

    (problem,) = check.report().problems
    assert (problem.ranks, problem.nodes) == (named, [f"n{rank}" for rank in named]) and words in problem.message


def test_rank_that_only_lost_a_peer_is_named_only_if_nothing_explains_it():
    check = Check(2).hear(0, 1, stage="collectives").hear(0, failure="Connection closed.", lost_a_peer=True)
    assert not check.monitor.is_over()
    assert check.hear(1, failure="CUDA error.").monitor.is_over()
    assert check.problems() == [("collectives", [1], ["n1"])]
    assert check.hear(1, lost_a_peer=True, failure="Connection closed.").problems()[0][1] == [0, 1]


def test_lines_that_are_not_reports_change_nothing():
    check = Check(1)
    before = list(check.monitor.reports)
    for text in ("{", "[]", "{}", '{"rank": 1}', '{"rank": -1, "step": 9}', '{"rank": 0, "stage": "other"}'):
        check.monitor.hear(f"dpojob-check: {text}")
    assert check.monitor.reports == before
    check.monitor.hear(f"Loading... {line_of(0, stage='done')}")
    assert check.monitor.is_over()


def test_secret_in_a_crash_is_hidden_before_json_can_escape_it(monkeypatch):
    monkeypatch.setenv("STORE_PASSWORD", secret := 'abc"def\\ghi12345')
    with pytest.raises(ValueError) as raised:
        raise ValueError(f"cannot log in with {secret}")
    assert reporter._explain(raised.value).startswith("ValueError: cannot log in with <STORE_PASSWORD> (")
