"""Real processes that form a torch.distributed group and run what a test sends them."""

import multiprocessing
import os
import pickle
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from sparsepool.kernels import backends

# Starts processes that have imported torch and nothing else, which spares each some seconds.
FRESH = multiprocessing.get_context("forkserver")
FRESH.set_forkserver_preload(["torch"])


def _join(backend, store, rank, count):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = (
        "lo0" if sys.platform == "darwin" else "lo"
    )
    torch.set_num_threads(1)
    dist.init_process_group(backend, store, timedelta(seconds=60), count, rank)


def _work(message):
    function, arguments, switches = pickle.loads(message)
    with backends.switched(**switches):
        return pickle.dumps(function(*arguments))


@contextmanager
def ranks(count, backend="gloo"):
    """Gives `run(function, *arguments)`, which calls it on every rank and lists the results."""

    def run(function, *arguments):
        # Plain pickle copies tensors. That of multiprocessing would let the ranks share them.
        message = pickle.dumps((function, arguments, vars(backends.switches)))
        calls = [process.submit(_work, message) for process in processes]
        return [pickle.loads(call.result()) for call in calls]

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        store = f"file://{folder}/store"
        processes = [
            stack.enter_context(ProcessPoolExecutor(1, FRESH, _join, (backend, store, rank, count)))
            for rank in range(count)
        ]
        yield run
        run(dist.destroy_process_group)
