"""Selection of the transport for messages between ranks."""

import os
import socket
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)

from cpn.distributed import network, process_group
from cpn.distributed.communicator import Communicator, get_communicator
from cpn.utils.errors import RunError

CPU = torch.device("cpu")


def vote_without_gloo():
    world = get_communicator()
    with patch.object(dist, "new_group", None), patch.object(dist, "all_reduce", None):
        vote = process_group.FlagVote(world)
        return [
            vote.exchange_flags([False, False]),
            vote.exchange_flags([world.rank == 1, False]),
            vote.exchange_flags([False, True]),
            vote.close(),
        ]


def test_vote_uses_mpi_and_is_read_one_step_later(ranks):
    assert ranks(2).run(vote_without_gloo) == [[[False, False], [False, False], [True, False], [False, True]]] * 2


def test_non_gloo_backends_use_one_communicator(monkeypatch):
    world, groups = Communicator(), []
    world.size = 16
    monkeypatch.setattr(dist, "new_group", None)
    monkeypatch.setattr(dist, "all_reduce", lambda _, group=None: groups.append(group))
    with process_group.open_process_group(world, "fake", CPU):
        assert process_group.get_world_size() == 16
        process_group.FlagVote(world).exchange_flags([True])
        process_group.sum_over_ranks(torch.ones(3))
        process_group.average_over_ranks(torch.ones(3), compress=True)
    assert groups == [None, None]


def test_connection_error_names_the_remedy(monkeypatch):
    world = Communicator()
    world.size = 2
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-nic")
    with pytest.raises(RunError, match="GLOO_SOCKET_IFNAME"), process_group.open_process_group(world, "gloo", CPU):
        pass


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(("host_address", "expected_interface"), [("127.0.1.1", "ib0"), ("10.0.0.7", None)])
def test_gloo_uses_the_peer_route_if_the_host_name_resolves_to_loopback(
    monkeypatch, environment, host_address, expected_interface
):
    interfaces = {"eth0": [SimpleNamespace(address="10.0.0.7")], "ib0": [SimpleNamespace(address="127.0.0.1")]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(socket, "gethostbyname", lambda _: host_address)
    network.select_gloo_interface([socket.gethostname(), "127.0.0.1"])
    assert environment.get("GLOO_SOCKET_IFNAME") == expected_interface


def get_fork_safety_variables():
    return [os.environ.get(name) for name in ("FI_EFA_FORK_SAFE", "CXI_FORK_SAFE", "CXI_FORK_SAFE_HP")]


def test_fork_safety_is_enabled_unless_the_user_configured_it(environment):
    environment.update(CXI_FORK_SAFE="0", FI_EFA_USE_HUGE_PAGE="1")
    network.enable_fork_safety()
    assert get_fork_safety_variables() == [None, "0", "1"]


def test_communicator_enables_fork_safety(ranks):
    assert ranks(2).run(get_fork_safety_variables) == [["1", "1", "1"]] * 2
