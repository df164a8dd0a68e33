"""`moesaic serve` with faults.

A worker raises on a prompt that starts 13, 13, and hangs once on one that starts 14, 14. It also waits at whatever
moment `tests.launch.faults` has set a trap for, and logs the placement that it loads.
"""

import os
import sys
import time
from pathlib import Path

from moesaic.cli.main import main
from moesaic.moe.moving import Mover
from moesaic.protocol.steps import unpack
from moesaic.worker import main as worker
from moesaic.worker import weight_updates
from moesaic.worker.runner import ModelRunner

TRAPS = Path(os.environ["TRAPS"])
sound_run, sound_move, sound_load = ModelRunner.run, Mover.move, worker.load_decoder
sound_update = weight_updates.load_weights


def pass_by(moment, groups):
    caught = TRAPS / f"caught-{os.getpid()}"
    try:
        (TRAPS / f"{moment}-{groups.world.rank}").rename(caught)
    except FileNotFoundError:
        return
    while caught.exists():
        time.sleep(0.005)


def faulty_run(runner, plan):
    starts = [unpack(admission.token_ids)[:2].tolist() for admission in plan.group.admitted]
    if [13, 13] in starts:
        raise ArithmeticError("unlucky prompt")
    if [14, 14] in starts and not (hung := TRAPS / "hung").exists():
        hung.touch()
        time.sleep(3600)
    if len(counts := unpack(plan.group.counts)):
        pass_by("prefill" if counts.max() > 1 else "decode", runner.decoder.groups)
    return sound_run(runner, plan)


def faulty_move(mover, *arguments):
    sound_move(mover, *arguments)
    pass_by("rebalance", mover.groups)  # the slots hold new experts, and the table still names the old


def faulty_load(job, groups, *arguments):
    decoder = sound_load(job, groups, *arguments)
    os.write(1, f"Rank {groups.world.rank} loaded {decoder.expert_layout.placement.table.tolist()}\n".encode())
    pass_by("recovery", groups)
    return decoder


def faulty_update(decoder, *arguments):
    sound_update(decoder, *arguments)
    pass_by("update", decoder.groups)  # the weights are overwritten, and the scheduler has not heard


if __name__ == "__main__":
    weight_updates.load_weights = faulty_update
    ModelRunner.run, Mover.move, worker.load_decoder = faulty_run, faulty_move, faulty_load
    sys.exit(main(["serve", *sys.argv[1:]]))
