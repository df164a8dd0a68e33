"""`moesaic serve`, but a worker raises on a prompt that starts 13, 13, and hangs once on one that starts 14, 14."""

import os
import sys
import time
from pathlib import Path

from moesaic.launch.cli import main
from moesaic.protocol.steps import unpack
from moesaic.worker.runner import Runner

sound_run = Runner.run


def faulty_run(runner, plan):
    starts = [unpack(admission.token_ids)[:2].tolist() for admission in plan.group.admitted]
    if [13, 13] in starts:
        raise ArithmeticError("unlucky prompt")
    if [14, 14] in starts and not (hung := Path(os.environ["HUNG_ONCE"])).exists():
        hung.touch()
        time.sleep(3600)
    return sound_run(runner, plan)


if __name__ == "__main__":
    Runner.run = faulty_run
    sys.exit(main(["serve", *sys.argv[1:]]))
