"""Running a function on every rank of a job, with no scheduler and no model."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import traceback

import torch

from moesaic.config.job import RankPlacement
from moesaic.launch.network import choose_interface
from moesaic.worker.startup.device import identify_gpus


def on_ranks(ranks, function, *arguments, seconds=100, method="fork"):
    """Calls `function(this_rank, store, *arguments)` in a process for each rank. Use "spawn" for a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        local_ranks = [RankPlacement(rank=rank, local_rank=rank, local_size=ranks) for rank in range(ranks)]
        start = multiprocessing.get_context(method).Process
        processes = [
            start(target=_rank, args=(this_rank, folder, seconds, function, arguments, method == "spawn"))
            for this_rank in local_ranks
        ]
        try:
            for process in processes:
                process.start()
            while (codes := {process.exitcode for process in processes}) != {0}:
                assert codes <= {0, None}, "a rank failed: see its output"
                time.sleep(0.01)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(this_rank, folder, seconds, function, arguments, on_gpu):
    status = 1
    try:
        faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        if not on_gpu:
            torch.set_num_threads = lambda threads: None  # or a worker's start-up asks for them again, and hangs
        choose_interface("127.0.0.1")
        store = torch.distributed.FileStore(f"{folder}/store", -1)
        if on_gpu:
            this_rank = identify_gpus(this_rank, this_rank.local_size, store)
        with torch.inference_mode():
            function(this_rank, store, *arguments)
        store.set(f"done/{this_rank.rank}", "")
        store.wait([f"done/{rank}" for rank in range(this_rank.local_size)])
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
