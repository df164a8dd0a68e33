import argparse
import json
import re

import numpy as np
import pytest
import torch

from moesaic.cli import eplb
from moesaic.config.errors import ConfigError
from moesaic.eplb.placement import Placement
from moesaic.eplb.statistics import Statistics

LOADS = [[0, 0, 0, 0], [9, 7, 1, 1], [2, 2, 12, 2]]
STEPS = [[[0] * 4, [9, 0, 1, 0], [1, 1, 6, 1]], [[0] * 4, [0, 7, 0, 1], [1, 1, 6, 1]], [[0] * 4] * 3]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loads.json").write_text(json.dumps({"logical_count": LOADS}))

    def run(line):
        parser = argparse.ArgumentParser()
        eplb.add_arguments(parser)
        assert eplb.run(parser.parse_args(line.split())) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("counts", [LOADS, STEPS], ids=["2-D", "3-D"])
def test_dumps_are_read_in_every_form(tmp_path, counts):
    path = tmp_path / "dump"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(json.dumps({"logical_count": counts}, indent=1), encoding=encoding, newline="\r\n")
        assert Statistics.read(path).loads.tolist() == LOADS
    for dtype, zipped in ((torch.int32, True), (torch.bfloat16, True), (torch.float32, False)):
        dump = dict(rank=0, logical_count=torch.tensor(counts, dtype=dtype), average_utilization_rate_over_window=None)
        torch.save(dump, path, _use_new_zipfile_serialization=zipped)
        assert Statistics.read(path).loads.tolist() == LOADS


def test_a_dump_saved_from_a_gpu_is_read(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save({"logical_count": torch.tensor(STEPS)}, tmp_path / "dump.pt")
    assert b"cuda:7" in (tmp_path / "dump.pt").read_bytes()
    assert Statistics.read(tmp_path / "dump.pt").loads.tolist() == LOADS


@pytest.mark.parametrize("name", ["dump.pt", "dump.json"])
def test_our_dump_round_trips_and_has_sglangs_form(tmp_path, name):
    placement, path = Placement.in_order(3, 4, 6), tmp_path / name
    Statistics(np.array(LOADS), ranks=2, placement=placement).write(path)
    again = Statistics.read(path)
    assert (again.loads.tolist(), again.ranks, again.placement.table.tolist()) == (LOADS, 2, placement.table.tolist())
    raw = torch.load(path, weights_only=True) if name == "dump.pt" else json.loads(path.read_text())
    assert np.asarray(raw["logical_count"]).tolist() == [LOADS]
    assert raw["format_version"] == 1 and "physical_to_logical_map" not in raw
    assert list(tmp_path.iterdir()) == [path]


def test_damaged_and_unsafe_torch_files_are_refused(tmp_path):
    path = tmp_path / "dump.pt"
    torch.save({"logical_count": torch.tensor(LOADS), "extra": argparse.Namespace()}, path)
    with pytest.raises(ConfigError, match="would run code"):
        Statistics.read(path)
    torch.save({"logical_count": torch.tensor(LOADS)}, path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ConfigError, match="damaged"):
        Statistics.read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"logical_count": [[1, 2], [3, -4]]}', "-4 at layer 1, expert 1"),
        ('{"logical_count": [[[1, 2]], [[NaN, 4]]]}', "nan at step 1, layer 0, expert 0"),
        ('{"logical_count": [[1, Infinity]]}', "inf at layer 0, expert 1"),
        ('{"logical_count": [[1, null]]}', "None at layer 0, expert 1"),
        ('{"logical_count": [[1, "2"]]}', "'2' at layer 0, expert 1"),
        ('{"logical_count": [[1, 2], [3]]}', "rows of different lengths"),
        ('{"logical_count": [1, 2]}', "shape [2], but should be [layers, experts] or [steps, layers, experts]"),
        ('{"logical_count": [[]]}', "shape [1, 0]"),
        ('{"logical_count": [[0, 0]]}', "is zero"),
        ('{"logical_count": [[1]], "format_version": 2}', "format version 2"),
        ('{"logical_count": [[1]], "format_version": "1"}', "version '1', but it must be the number 1"),
        ('{"logical_count": [[1]], "ranks": 0}', "ranks = 0"),
        ('{"records": []}', "no 'logical_count', only 'records'"),
        ("[[1, 2]]", "not a list"),
        ("", "neither valid JSON"),
    ],
)
def test_bad_loads_are_named(tmp_path, content, message):
    (tmp_path / "dump.json").write_text(content)
    with pytest.raises(ConfigError, match=re.escape(message)):
        Statistics.read(tmp_path / "dump.json")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 1, 2], [0, 1, 1]], "Layer 1 has no slot for expert 2"),
        ([[0, 1, 2], [0, 1, 3]], "Layer 1, slot 2 holds expert 3, but the experts are 0 to 2"),
        ([[0, 1, 2], [0, 1, -1]], "-1 at layer 1, slot 2"),
        ([[0, 1, 2], [0, 1.5, 2]], "1.5 at layer 1, slot 1"),
        ([[0, 1, 2]], "has 1 layers, but 2 are needed, dense layers included"),
    ],
)
def test_bad_placements_are_named(tmp_path, rows, message):
    (tmp_path / "old.json").write_text(json.dumps({"physical_to_logical_map": rows}))
    with pytest.raises(ConfigError, match=re.escape(message)):
        Placement.read(tmp_path / "old.json", layers=2, experts=3)


def test_plan_writes_a_placement_and_starts_from_one(command, tmp_path):
    assert "0.603 in order, 0.771 as planned" in command("plan loads.json --ranks 2 --redundant 0 -o first.json")
    written = json.loads((tmp_path / "first.json").read_text())
    assert list(written) == ["physical_to_logical_map"] and np.shape(written["physical_to_logical_map"]) == (3, 4)
    Placement.in_order(3, 4, 4).write("old.json")
    output = command("plan loads.json --ranks 2 --from old.json -o old.json")
    assert "0.603 before, 0.771 as planned" in output and "Moved: 25.0%" in output


def test_a_plan_is_judged_against_what_the_server_had_and_not_against_its_new_replicas(command, tmp_path):
    assert "0.603 in order" in command("plan loads.json --ranks 2 --redundant 2 -o new.json")
    placement = Placement(np.array([[0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 2, 3]]), 4)
    Statistics(np.array(LOADS), placement=placement, ranks=2).write(tmp_path / "dump.json")
    assert "0.771 as recorded" in command("plan dump.json --redundant 2 -o new.json")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --ranks"),
        ("--ranks 0", "must be positive"),
        ("--ranks 3", "Use 2, 5, 8, ... redundant"),
        ("--ranks 2 --redundant -2", "Use 0, 2, 4, ... redundant"),
        ("--ranks 4 --nodes 3", "shared equally by 3 nodes"),
        ("--ranks 4 --nodes 4 --groups 2", "Leave out --groups"),
        ("--ranks 2 --groups 3", "do not form 3 equal groups"),
        ("--ranks 2 --redundant 2 --from old.json", "has 0 redundant experts, not 2"),
        ("--ranks 2 --from loads.json", "is not a placement"),
        ("--ranks 2 --from none.json", "Cannot read none.json"),
        ("--ranks 2 --min-gain nan", "--min-gain must be"),
        ("--ranks 2 -o nowhere/new.json", "Cannot write nowhere/new.json"),
        ("--ranks 2 -o loads.json", "would destroy the loads"),
    ],
)
def test_impossible_plans_are_refused_and_write_nothing(command, tmp_path, flags, message):
    Placement.in_order(3, 4, 4).write("old.json")
    with pytest.raises(ConfigError, match=re.escape(message)):
        command(f"plan loads.json -o new.json {flags}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["loads.json", "old.json"]


def report_data(path):
    page = path.read_text()
    assert page.count("<script") == 1 and "http" not in page
    return json.loads(re.search(r"const data = (.*);", page)[1])


def test_the_report_holds_the_figures_and_needs_no_other_file(command, tmp_path):
    Statistics(np.array(LOADS), ranks=2, placement=Placement([[0, 2, 1, 3]] * 3, 4)).write("<script>.json")
    Placement([[0, 1, 2, 2, 3, 0]] * 3, 4).write("new.json")
    command("report <script>.json --placement new.json -o report.html")
    data = report_data(tmp_path / "report.html")
    assert (data["layers"], data["loads"]) == ([1, 2], LOADS[1:])
    assert data["before"]["rankLoads"] == [[10, 8], [14, 4]]
    assert data["after"]["rankLoads"] == [[12, 6], [9, 9]]
    assert data["choices"][0] == {"slots": 4, "balance": pytest.approx((9 / 10 + 9 / 14) / 2)}


def test_the_report_says_when_it_assumes_the_ranks(command, tmp_path):
    assert "4 are assumed" in command("report loads.json -o report.html")
    assert "4 are assumed" in report_data(tmp_path / "report.html")["caption"]
