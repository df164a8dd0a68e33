"""Real gloo ranks and the real profiler, around steps whose bytes and delays are known."""

import gzip
import json
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moesaic.cli.main import main
from moesaic.config.layout import Layout
from moesaic.config.settings import Settings
from moesaic.parallel.groups import Groups
from moesaic.profiling.traces import Trace
from moesaic.protocol.commands import StartProfile, StopProfile
from moesaic.protocol.steps import GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker import profiler
from moesaic.worker.commands import CommandError
from tests.models.ranks import on_ranks

LAYOUT, STEPS, SLOW, DELAY_MS = Layout(4, 2, 4), 3, 2, 300
ROWS = np.array([[9, 1, 2, 3], [4, 9, 0, 5], [6, 7, 9, 8], [0, 0, 0, 9]])  # by sender and receiver, of 40 bytes
SLOTS = [[0, 1, 2], [7, -1, 3]]  # of two tokens, at two slots a rank


def planted_step(groups, store, step):
    world, rank = groups.world, groups.world.rank
    if rank == SLOW:
        store.wait([f"{step} {other}" for other in range(4) if other != SLOW])
        time.sleep(DELAY_MS / 1000)
    pending = world.all_to_all(torch.ones(ROWS[rank].sum(), 10), ROWS[rank].tolist(), ROWS[:, rank].tolist(), "late")
    store.set(f"{step} {rank}", "")
    pending.wait()
    pending = groups.attention.all_gather(torch.ones(25))
    while not pending.work.is_completed():  # stands for computation that outlasts it
        time.sleep(0.01)
    time.sleep(0.05)
    pending.wait()
    world.reduce_scatter(torch.ones(8, dtype=torch.float64)).wait()
    for name, operation in (("pairs", "DeepEP low-latency"), ("tokens", "DeepEP normal")):
        with world.routed_exchange(name, operation, torch.tensor(SLOTS), 2, 100, homeward=name == "pairs"):
            pass


def profile_rank(this_rank, store, folder):
    cpu = torch.device("cpu")
    groups = Groups.connect(LAYOUT, this_rank.rank, store, cpu)
    settings = Settings(model="<b></script>", profile_dir=str(folder))
    subject = profiler.Profiler(
        SimpleNamespace(
            job=SimpleNamespace(settings=settings, layout=LAYOUT, model=SimpleNamespace(layers=range(2))),
            decoder=SimpleNamespace(groups=groups, kernels=SimpleNamespace(device=cpu)),
            tracer=groups.world.tracer,
            run=lambda plan: planted_step(groups, store, plan.header.step),
        )
    )
    profiler.CHUNK_BYTES = 1000

    # One rank's failure loses that profile, and leaves all ranks in step for the next.
    subject.start(StartProfile())
    with pytest.MonkeyPatch.context() as patch:
        if this_rank.rank == 1:
            patch.setattr(Trace, "packed", lambda trace: 1 / 0)
        if this_rank.rank == 0:
            with pytest.raises(CommandError, match="rank 1 could not export its trace: ZeroDivisionError"):
                subject.stop(StopProfile())
        else:
            subject.stop(StopProfile())

    subject.start(StartProfile(num_steps=STEPS))
    for step in range(STEPS + 1):
        subject.run(StepPlan(StepHeader(step=step, group_tokens=pack([5, 7])), GroupPlan()))
    subject.stop(StopProfile())
    assert not groups.world.tracer.stop().marks, "the last step came after the profile"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiles")
    on_ranks(4, profile_rank, folder)
    (profile,) = folder.iterdir()
    return profile


@pytest.fixture(scope="module")
def report(recorded, tmp_path_factory):
    page = tmp_path_factory.mktemp("report") / "report.html"
    assert main(["profile", "report", str(recorded.parent), "-o", str(page)]) == 0
    figures, text = json.loads(page.with_suffix(".json").read_text()), page.read_text()
    assert text.count("</script") == 1 and "http" not in text
    assert json.loads(text.partition("const data = ")[2].partition(";\n")[0]) == figures
    return figures | {row["name"]: row for row in figures["collectives"]}


def test_calls_and_bytes_are_exact(report):
    others, pairs = 1 - np.eye(4, dtype=int), np.kron(np.eye(2, dtype=int), [[0, 1], [1, 0]])
    expected = {
        "late all-to-all": 40 * ROWS * others,
        "attention all-gather": 100 * pairs,
        "world reduce-scatter": 16 * others,
        "pairs DeepEP low-latency": 100 * (others * [2, 2, 0, 1]).T,
        "tokens DeepEP normal": 100 * others * [1, 2, 0, 1],
    }
    for name, traffic in expected.items():
        assert (report[name]["calls"], report[name]["bytes"]) == (STEPS, STEPS * traffic.sum())
        assert report[name]["traffic_bytes"] == (STEPS * traffic).tolist()
    assert report["traffic_bytes"] == (STEPS * sum(expected.values())).tolist()
    assert [rank["tokens"] for rank in report["ranks"]] == [15, 15, 21, 21]
    assert (report["steps"], len(report["collectives"]), report["notes"]) == (STEPS, len(expected), [])


def test_the_slow_rank_is_named_and_its_delay_is_not_laid_to_the_link(report):
    late, planted = report["late all-to-all"], STEPS * DELAY_MS
    assert report["straggler"] == SLOW
    assert report["ranks"][SLOW]["caused_waiting_ms"] > planted / 2
    assert report["ranks"][SLOW]["compute_ms"] > planted
    assert late["time_ms"] >= late["exposed_ms"] >= late["waiting_ms"] > planted / 2
    assert late["bandwidth_gb_s"] > late["bytes"] / 4 / late["time_ms"] / 1e6


def test_a_collective_that_ends_before_its_wait_is_hidden(recorded, report):
    assert report["attention all-gather"]["hidden_ms"] > 0
    summary = json.loads((recorded / "rank-0.collectives.json").read_text())
    gathers = [call for call in summary["calls"] if summary["kinds"][call[0]]["name"] == "attention"]
    assert [len(exposed) for *_, exposed, _ in gathers] == [1] * STEPS, "only its launch is exposed"


def test_the_merged_trace_holds_every_rank_apart(recorded):
    def events(name):
        return json.loads(gzip.decompress((recorded / name).read_bytes()))["traceEvents"][:-1]

    merged = events("merged.trace.json.gz")
    assert merged == [event for rank in range(4) for event in events(f"rank-{rank}.trace.json.gz")]
    processes = {event["pid"]: event["args"]["name"] for event in merged if event["name"] == "process_name"}
    flights = [event for event in merged if event["name"] == "late all-to-all" and event["args"]["step"] == 1]
    assert [processes[event["pid"]] for event in flights] == [f"rank {rank} collectives" for rank in range(4)]
    assert [event["args"]["bytes"] for event in flights] == [240, 360, 840, 0]
    assert all(flights[SLOW]["ts"] - flights[rank]["ts"] > 1000 * DELAY_MS for rank in (0, 1, 3))


def edit(name, change):
    def damage(folder):
        summary = json.loads((folder / name).read_text())
        change(summary)
        (folder / name).write_text(json.dumps(summary))

    return damage


ONE = "rank-1.collectives.json"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "No such file or directory"),
        (lambda folder: (shutil.rmtree(folder), folder.touch()), "is a file"),
        (lambda folder: [path.unlink() for path in folder.glob("*.json")], "holds no profile"),
        (lambda folder: (folder / ONE).unlink(), f"3 of the 4 ranks' summaries. The first that is missing is {ONE}"),
        (lambda folder: (folder / ONE).write_bytes((folder / ONE).read_bytes()[:-9]), f"{ONE} is damaged"),
        (lambda folder: (folder / ONE).write_bytes(b"\xff\xfe"), f"{ONE} is damaged"),
        (lambda folder: shutil.copy(folder / "rank-2.collectives.json", folder / ONE), "it is of rank 2 of 4"),
        (edit(ONE, lambda summary: summary.update(format_version=7)), "format version 7"),
        (edit(ONE, lambda summary: summary.update(started=1)), "from another profile"),
        (edit(ONE, lambda summary: summary.update(compute=-1)), "$.compute"),
        (edit(ONE, lambda summary: summary["calls"].pop()), "ranks 0 and 1 list different collectives"),
        (edit(ONE, lambda summary: summary["calls"].append([99, 0, None, [], 0])), "is of no known kind"),
        (edit(ONE, lambda summary: summary["calls"][0][2].reverse()), "call 0 ends before it starts"),
        (edit(ONE, lambda summary: summary["traffic"][0].pop()), "traffic does not fit"),
        (edit(ONE, lambda summary: summary["kinds"][0].update(first_rank=2)), "a group that the rank cannot be in"),
    ],
)
def test_a_bad_profile_is_named_and_nothing_is_written(recorded, tmp_path, capsys, damage, message):
    damage(shutil.copytree(recorded, tmp_path / "profile"))
    assert main(["profile", "report", str(tmp_path / "profile"), "-o", str(tmp_path / "report.html")]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("report*"))


@pytest.mark.parametrize("name", ["report.json", "rank-0.collectives.html", "nowhere/report.html"])
def test_a_bad_output_is_refused(recorded, capsys, name):
    files = {path: path.read_bytes() for path in recorded.iterdir()}
    assert main(["profile", "report", str(recorded), "-o", str(recorded / name)]) == 2
    assert name in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in recorded.iterdir()}
