"""How ranks share a machine's memory and cores, on made-up topologies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_offload import _native
from jax_offload._memory.capacity import Request, share_of

GIB = 1 << 30


def request(needed, machine="a", **groups):
    return Request(needed * GIB, machine, {"": 100 * GIB} | {k: x * GIB for k, x in groups.items()})


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([request(60)], [(99, 1)]),
        ([request(60), request(60)], [(49, 2)] * 2),
        ([request(60), request(60, "b")], [(99, 1)] * 2),
        ([request(10), request(60)], [(14, 2), (84, 2)]),
        ([request(9, job=22), request(9, job=22)], [(10, 2)] * 2),
        ([request(9, one=22), request(9, two=80)], [(21, 1), (49, 2)]),
    ],
    ids=["alone", "one machine", "two machines", "unequal", "one container", "a container each"],
)
def test_each_rank_gets_its_share_of_every_limit_over_it(requests, expected):
    assert [share_of(x, requests) for x in requests] == [(x * GIB, n) for x, n in expected]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8))
def test_the_ranks_of_a_machine_pass_the_check_together_or_fail_it_together(needs):
    requests = list(map(request, needs))
    verdicts = {x.needed <= share_of(x, requests).nbytes for x in requests}
    assert verdicts == {sum(needs) + len(needs) <= 100}


TWO_SOCKETS = [(0, "0-15,32-47")] * 4 + [(1, "16-31,48-63")] * 4
FIRST, SECOND = [*range(16), *range(32, 48)], [*range(16, 32), *range(48, 64)]
ALL = list(range(64))


@pytest.mark.parametrize(
    ("gpus", "gpu", "devices", "allowed", "quota", "expected"),
    [
        (TWO_SOCKETS, 0, 8, ALL, None, (0, FIRST, 8)),
        (TWO_SOCKETS, 7, 8, ALL, None, (1, SECOND, 8)),
        (TWO_SOCKETS, 7, 512, ALL, None, (1, SECOND, 8)),
        (TWO_SOCKETS, 7, 1, ALL, None, (1, SECOND, 32)),
        (TWO_SOCKETS, 7, 8, [16, 17, 18], None, (1, [16, 17, 18], 3)),
        (TWO_SOCKETS, 7, 2, [0, 1, 2, 3], None, (1, [0, 1, 2, 3], 2)),
        (TWO_SOCKETS, 0, 8, ALL, 16, (0, FIRST, 2)),
        (TWO_SOCKETS, 0, 8, ALL, 2, (0, FIRST, 1)),
        ([(-1, "")] * 2, 1, 2, ALL, None, (-1, ALL, 32)),
    ],
    ids=[
        "first socket",
        "second socket",
        "many machines",
        "one of eight GPUs",
        "bound by a launcher",
        "bound to the far socket",
        "a container's quota",
        "fewer cores than GPUs",
        "a virtual machine",
    ],
)
def test_each_gpus_threads_are_near_it_and_leave_the_others_their_share(
    gpus, gpu, devices, allowed, quota, expected, tmp_path
):
    files = {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/cpu.max": f"{quota * 1000 if quota else 'max'} 1000",
    }
    for k, (node, cores) in enumerate(gpus):
        files[f"proc/driver/nvidia/gpus/0000:{k}a:00.0/information"] = ""
        files[f"sys/bus/pci/devices/0000:{k}a:00.0/numa_node"] = node
        files[f"sys/bus/pci/devices/0000:{k}a:00.0/local_cpulist"] = cores
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    found = _native.locality_of(f"0000:{gpu}A:00.0", devices, allowed, str(tmp_path))
    assert (found.node, found.cores, found.threads) == expected
