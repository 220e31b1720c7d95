"""Let the ranks find one another, whatever launched them."""

import os
import resource
import secrets
import socket
import sys
import time
from contextlib import suppress
from itertools import pairwise

import torch
import torch.distributed as dist

from ..ranks import gather

_HOW = (
    "Start one torchrun a node, as train.slurm does, or give each process RANK, WORLD_SIZE, "
    "MASTER_ADDR and MASTER_PORT."
)


def join() -> tuple[dist.Store, int, int]:
    """Start the process group. Returns its store, this rank and the number of ranks."""
    # Each gloo group opens a socket to every rank, which passes the usual limit at 340 ranks.
    with suppress(ValueError):  # macOS has a lower cap than it reports.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if "RANK" not in os.environ and _tasks() > 1:
        sys.exit(f"error: these {_tasks()} tasks would each train alone. {_HOW}")
    if "RANK" in os.environ and {"WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} - set(os.environ):
        sys.exit(f"error: RANK is set, but not where to meet. {_HOW}")
    store, rank, size = _meet() if "RANK" in os.environ else (dist.HashStore(), 0, 1)
    # Offloaded gradients and checkpoints are CPU tensors, which NCCL cannot carry.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    _find_neighbours(rank)
    return store, rank, size


def _tasks() -> int:
    """How many processes srun or mpirun started. A batch script itself is one."""
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
    if "SLURM_PROCID" in os.environ and os.environ.get("ENVIRONMENT") != "BATCH":
        names.append("SLURM_NTASKS")
    return next((int(os.environ[name]) for name in names if name in os.environ), 1)


def _find_neighbours(rank: int) -> None:
    """torchrun tells each rank its place on its node. Other launchers may not."""
    hosts = gather(socket.gethostname())
    mine = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    if {"LOCAL_RANK", "LOCAL_WORLD_SIZE"} - set(os.environ):
        if sum(a != b for a, b in pairwise(hosts)) >= len(set(hosts)):
            sys.exit(
                "error: a node's ranks must have consecutive numbers. Deal them out in blocks."
            )
        os.environ.setdefault("LOCAL_RANK", str(mine.index(rank)))
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(len(mine)))


def _meet() -> tuple[dist.Store, int, int]:
    """torchrun's store outlives a restart, with the dead ranks' addresses: take a new prefix.

    The restart count would not do as one, since it can differ between nodes.
    """
    store, rank, size = next(dist.rendezvous("env://"))
    if rank == 0:
        prefix = secrets.token_hex(8)
        while store.add(prefix, 0) < size - 1:
            store.multi_set([f"prefix/{other}" for other in range(size)], [prefix] * size)
            time.sleep(0.01)
    else:
        store.delete_key(f"prefix/{rank}")  # Only a live rank 0 can set it again.
        prefix = store.get(f"prefix/{rank}").decode()
        store.add(prefix, 1)
    return dist.PrefixStore(prefix, store), rank, size
