"""Four gloo processes on loopback, kept between tests because starting them takes seconds."""

import datetime
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist

WORLD = 4
_groups = {}


def _join(rank, path):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=3)  # a rank may be compiling kernels
    store = dist.FileStore(path, WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=patience)
    # The last ranks, so that a rank's number in its group is not its global one.
    _groups.update({n: dist.new_group(range(WORLD - n, WORLD), patience) for n in (1, 2, 3, 4)})


def _call(size, function, args, options):
    torch.manual_seed(0)
    return function(_groups[size], *args, **options)


@pytest.fixture(scope="package")
def on_ranks(tmp_path_factory):
    """`on_ranks(n, function, ...)` calls `function(group, ...)` on n ranks. It gives a list."""
    path = str(tmp_path_factory.mktemp("gloo") / "store")
    spawn = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, spawn, _join, (rank, path)) for rank in range(WORLD)]
    for started in [pool.submit(int) for pool in pools]:
        started.result()

    def call(size, function, *args, **options):
        calls = [pool.submit(_call, size, function, args, options) for pool in pools[-size:]]
        return [one.result() for one in calls]

    yield call
    for pool in pools:
        pool.shutdown()
