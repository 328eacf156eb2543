"""Network settings for the communication libraries.

Environment variables that the user has set always take precedence.
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

#: Loader workers are forked. By default EFA and Slingshot do not allow that once they have registered memory.
#: On InfiniBand, UCX and NCCL ask for fork safety themselves.
_FORK_SAFETY_VARIABLES = ("FI_EFA_FORK_SAFE", "CXI_FORK_SAFE", "CXI_FORK_SAFE_HP")


def enable_fork_safety() -> None:
    """Enable the network fabric's support for forked processes. Call this before MPI or NCCL starts."""
    for name in _FORK_SAFETY_VARIABLES:
        if name == "FI_EFA_FORK_SAFE" and os.environ.get("FI_EFA_USE_HUGE_PAGE", "0") != "0":
            continue  # libfabric aborts if both are enabled
        os.environ.setdefault(name, "1")


def _resolves_to_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError:
        return True  # gloo then falls back to loopback


def _find_interface_to(host: str) -> str | None:
    import psutil

    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # this looks up the route, and sends nothing
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == probe.getsockname()[0] for address in addresses):
                return name
    return None


def select_gloo_interface(hosts: Sequence[str]) -> None:
    """Set a gloo interface that the other ranks can reach. `hosts` are the host names of all ranks.

    By default gloo binds to the address of this node's name, which Debian and Ubuntu resolve to 127.0.1.1.
    """
    local_host = socket.gethostname()
    remote_hosts = [host for host in hosts if host != local_host]
    if not remote_hosts:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    elif _resolves_to_loopback(local_host) and (interface := _find_interface_to(remote_hosts[0])):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def get_master_address(hosts: Sequence[str]) -> str:
    """Return the address at which the ranks on `hosts` reach rank 0."""
    return os.environ.get("MASTER_ADDR") or ("127.0.0.1" if len(set(hosts)) == 1 else hosts[0])
