"""A short seeded run of faults, in which a whole node is lost and replaced. The nodes are network namespaces."""

import random
import re
import shutil

from tests.launch.jobs import wait_for
from tests.launch.soak import UNDISTURBED, Soak


def test_streams_outlive_faults_and_nodes(nodes, jobs, model, tmp_path):
    soak = Soak(jobs, nodes, model, tmp_path)
    outcomes = soak.run(
        ["signal", "node", "update", "away", "damage", "release"], random.Random(1), clients=3, tokens=12
    )
    assert list(outcomes) == [UNDISTURBED]
    assert "Waiting up to 300 s (--dist-timeout) for rank 1 (node 1) to join again" in jobs.log

    # A machine that vanishes closes no connection.
    before = len(jobs.log)
    undisturbed, (leader, vanished) = jobs.stream([1, 2], 12).read(), soak.supervisors
    for process in (vanished, *vanished.children()):
        process.suspend()
    stream = jobs.stream([1, 2], 12)
    soak.start_node(1, model)
    jobs.wait_for_log("Turned away a node .* checkpoint of rank 1 .* is not rank 0's")
    soak.start_node(1, shutil.copytree(soak.first_weights, tmp_path / "its own copy", copy_function=shutil.copy))
    assert stream.read() == undisturbed
    lines = re.findall(r"Rank (\d) read (\d+) of its (\d+) bytes", jobs.log[before:])
    shares = {int(rank): int(read) / int(total) for rank, read, total in lines}
    assert shares[1] == 1 and shares[0] < 0.7  # at most the experts that were on the move
    vanished.resume()
    wait_for(lambda: jobs.commands[2].poll() is not None, lambda: jobs.log)
    assert "The job has given this node up, or has replaced it" in jobs.log

    leader.kill()
    assert jobs.wait_for_exit() == [-9, -9, 1, 2, 1]
