"""A whole node is lost under load, and another takes its place. The nodes are network namespaces."""

import psutil

from tests.checkpoints import copy_with_tensors, read_tensors
from tests.launch.faults import RESTLESS
from tests.launch.jobs import SERVE, SMALL, wait_for


def test_nodes_are_replaced_while_streams_stay_open(nodes, jobs, model, tmp_path):
    def start(node, checkpoint=model):
        layout = ["--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2, *SMALL, *RESTLESS, "--skip-tokenizer-init"]
        meeting = ["--nnodes", 2, "--node-rank", node, "--dist-init-addr", f"{nodes.ADDRESSES[0]}:5000"]
        command = jobs.start(*nodes.on(node), *SERVE, checkpoint, *layout, *meeting, MOESAIC_JOB_SECRET="shared")
        return psutil.Process(command.pid)

    def streams():
        opened = [jobs.stream([seed, 2, 3], 30, temperature=seed % 2, seed=seed) for seed in range(4)]
        opened[0].read(1)
        return opened

    tensors = read_tensors(model)
    other = copy_with_tensors(model, tmp_path / "other", {name: 2 * tensor for name, tensor in tensors.items()})
    copy = copy_with_tensors(model, tmp_path / "copy", tensors)
    leader, first = start(0), start(1)
    jobs.wait_until_ready()
    undisturbed = [stream.read() for stream in streams()]

    opened = streams()
    first.kill()
    jobs.wait_for_log(r"Waiting up to 300 s \(--dist-timeout\) for rank 1 \(node 1\) to join again")
    assert (jobs.status("/health"), jobs.status("/ready")) == (200, 503)
    start(1, other)
    jobs.wait_for_log("Turned away a node .* checkpoint of rank 1 .* is not rank 0's")
    second = start(1, copy)
    assert [stream.read() for stream in opened] == undisturbed

    # A machine that vanishes closes no connection.
    opened, vanished = streams(), [second, *second.children()]
    for process in vanished:
        process.suspend()
    start(1)
    assert [stream.read() for stream in opened] == undisturbed
    second.resume()
    wait_for(lambda: jobs.commands[3].poll() is not None, lambda: jobs.log)
    assert "The job has given this node up, or has replaced it" in jobs.log
    assert jobs.ask("/server_info")["counters"]["worker_restarts"] == 2

    leader.kill()
    assert jobs.wait_for_exit() == [-9, -9, 2, 1, 1]
