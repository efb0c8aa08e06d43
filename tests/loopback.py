"""Starts two processes of a script, and joins them by jax.distributed over loopback alone."""

import functools
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from jaxlib import _jax

# NCCL refuses two ranks on one card of one host, so each names a host of its own.
NCCL = dict.fromkeys(["NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"], "1") | {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}


def launch(script, *arguments, **settings):
    """What became of each. One that hangs is an error."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # gRPC would send even loopback traffic to a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= NCCL | settings
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), env.get("PYTHONPATH", "")])

    def run(rank):
        command = [sys.executable, script, address, str(rank), *arguments]
        own = env | {"NCCL_HOSTID": f"rank{rank}"}
        return subprocess.run(command, env=own, capture_output=True, text=True, timeout=250)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, range(2)))


def join(devices):
    """Call it in the script before anything uses a device. It gives the rank."""
    address, rank = sys.argv[1], int(sys.argv[2])
    # Otherwise the collectives listen on the machine's own name.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.distributed.initialize(
        address,
        2,
        rank,
        local_device_ids=[0],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=60,
        heartbeat_timeout_seconds=20,
    )
    return rank
