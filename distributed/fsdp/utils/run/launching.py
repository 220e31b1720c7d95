"""Start this rank's process group, and end all ranks with one message."""

import atexit
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import datasets
import torch
import torch.distributed as dist
import transformers

from ..errors import UserError
from ..ranks import as_text, host_group, local_rank, local_ranks, together
from . import cpu, folder, silence
from .joining import join

USUAL_ADVICE = "Lower --batch-size, or pass --activation-checkpointing."
memory_advice: Callable[[], str] = lambda: USUAL_ADVICE  # noqa: E731  # Until there is a plan.


def launch(main: Callable[[], object]) -> None:
    """Run `main` on this rank: one of torchrun's, or the only one under plain `python`."""
    if local_rank() > 0:  # Until there is something to save, Ctrl-C ends these without a word.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    cpu.use_huge_pages()
    store, rank, size = join()
    _quiet_libraries()
    group = host_group()
    watch = silence.Watch(store, rank, size)
    atexit.register(watch.end)
    status = _exit_status(main, store)
    # torchrun kills all ranks once one fails, so none may leave before the message is out.
    with suppress(RuntimeError):
        dist.barrier(group, async_op=True).wait(timedelta(minutes=1))
        watch.end()
        dist.destroy_process_group()
    sys.exit(status)


def _exit_status(main: Callable[[], object], store: dist.Store) -> str | int | None:
    try:
        main()
    except UserError as error:
        if local_rank() == 0:
            print(as_text(f"error: {error}"), file=sys.stderr, flush=True)
        return 1
    except SystemExit as stop:
        return stop.code
    except torch.OutOfMemoryError:
        # Only some ranks may be here. The first speaks, and the others stay until it has.
        if store.add("out of memory", 1) == 1:
            rank = dist.get_rank()
            print(
                f"error: rank {rank} ran out of GPU memory. {memory_advice()}",
                file=sys.stderr,
                flush=True,
            )
            store.set("advised", "")
        with suppress(RuntimeError):
            store.wait(["advised"])
        os._exit(1)  # An orderly end would wait for the collectives that are under way.
    except RuntimeError as error:  # gloo has no error types of its own.
        with suppress(RuntimeError):
            if store.check(["advised"]):
                sys.exit(1)
        if re.search(r"gloo.*Timed out", str(error)):
            sys.exit(
                "error: another rank has been silent. Check it and --resume, or raise --timeout."
            )
        if re.search(r"gloo.*(Connection (closed|reset)|Broken pipe)", str(error)):
            sys.exit("error: another rank has ended. Its output has the cause.")
        raise
    finally:
        folder.release()
    return 0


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
