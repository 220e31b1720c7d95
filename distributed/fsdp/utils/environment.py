"""Start the ranks, arrange them in a mesh, and let them speak and fail as one."""

import logging
import os
import secrets
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import datasets
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from tqdm import tqdm


class UserError(Exception):
    """A fault that the user can mend. Raise it on every rank, or inside `together`."""


def launch(main: Callable[[], object]) -> None:
    """Run `main` on this rank: one of torchrun's, or the only one under plain `python`."""
    # Huge pages spare FSDP's short-lived host buffers most of their page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Offloaded gradients and checkpoints are CPU tensors, which NCCL cannot carry.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    store, rank, size = _meet() if "RANK" in os.environ else (dist.HashStore(), 0, 1)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    _quiet_libraries()
    group = host_group()
    status: str | int | None = 0
    try:
        main()
    except UserError as error:
        status = 1
        if local_rank() == 0:
            print(f"error: {error}", file=sys.stderr, flush=True)
    except SystemExit as stop:
        status = stop.code
    # torchrun kills all ranks once one fails, so none may leave before the message is out.
    with suppress(RuntimeError):
        dist.barrier(group, async_op=True).wait(timedelta(minutes=1))
        dist.destroy_process_group()
    sys.exit(status)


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


def _quiet_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # FSDP warns of its own internals and deprecations, which a user cannot act on.
    warnings.filterwarnings("ignore", module=r"torch\.distributed\..*")
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view")
    if dist.get_rank() != 0:
        warnings.simplefilter("ignore")


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def select_device(name: str) -> torch.device:
    """Turn auto, cuda or cpu into this rank's device."""
    gpus = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and gpus == 0):
        return torch.device("cpu")
    with together():
        if local_ranks() > gpus:
            raise UserError(
                f"this node has {gpus} GPU(s) for {local_ranks()} rank(s). Each rank needs "
                "its own: lower --nproc_per_node, or pass --device cpu."
            )
    torch.cuda.set_device(local_rank())
    return torch.device("cuda", local_rank())


@cache
def make_mesh(device: torch.device, shard_size: int) -> DeviceMesh:
    """Shard within each group of `shard_size` neighbouring ranks; replicate across groups."""
    replicas = dist.get_world_size() // shard_size
    if replicas == 1:
        return init_device_mesh(device.type, (shard_size,), mesh_dim_names=("shard",))
    names = ("replicate", "shard")
    return init_device_mesh(device.type, (replicas, shard_size), mesh_dim_names=names)


@cache
def host_group(purpose: str = "main") -> dist.ProcessGroup:
    """All ranks, on the CPU, patient enough to wait while one prepares data.

    A group's calls must come in one order, so each thread names its own `purpose`.
    """
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def gather(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's `value`, on every rank. It never waits for the GPU."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group or host_group())
    return values


@contextmanager
def together(
    message: str = "{}",
    catch: type[Exception] | tuple[type[Exception], ...] = OSError,
    group: dist.ProcessGroup | None = None,
) -> Iterator[None]:
    """Run a block without collectives; if it fails on any rank, raise on all.

    An error of type `catch` is reported as `message`, with the error in place of `{}`.
    """
    problem = None
    try:
        yield
    except UserError as error:
        problem = str(error)
    except catch as error:
        problem = message.replace("{}", str(error).strip().partition("\n")[0].rstrip("."))
    for found in gather(problem, group):
        if found is not None:
            raise UserError(found)


def say(message: str) -> None:
    """Print on rank 0, above the progress bar."""
    if dist.get_rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"  # A summary must not crash an ASCII terminal.
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, in every process and Python version."""
    return zlib.crc32(repr(parts).encode())
