"""Files that a release wrote or read still open, whole and with the same values."""

import json
import re

import numpy as np
import pytest
from msgspec.structs import astuple

from moesaic import LLM
from tests.released.command_line import moesaic, settings_of


@pytest.fixture
def files(release):
    return release / "files"


def read(path):
    return json.loads(path.read_text())


def run(*arguments):
    status, printed = moesaic(*arguments)
    assert status == 0, printed


def eplb_report(loads, page, *flags):
    """The figures that the page draws."""
    run("eplb", "report", loads, "-o", page, *flags)
    text = page.read_text()
    return json.JSONDecoder().raw_decode(text, text.index('{"caption"'))[0]


def rank_loads(loads, placement, ranks):
    """For the layers with any load. An expert's replicas share its tokens equally."""
    rows = [(np.array(load), np.array(row)) for load, row in zip(loads, placement, strict=True) if any(load)]
    return np.array([(load / np.bincount(row))[row].reshape(ranks, -1).sum(1) for load, row in rows])


def test_config_file(files):
    expected = settings_of("MODEL") | read(files / "config-settings.json")
    assert settings_of("--config", files / "config.yaml") == expected


@pytest.mark.parametrize("name", ["loads.json", "loads.pt"])
def test_expert_dump_and_placement_in_a_report(files, name, tmp_path):
    dump, (placement,) = read(files / "loads.json"), read(files / "placement.json").values()
    (loads,) = dump["logical_count"]
    shown = eplb_report(files / name, tmp_path / "page.html", "--placement", files / "placement.json")
    assert (shown["ranks"], shown["loads"]) == (dump["ranks"], [row for row in loads if any(row)])
    assert shown["before"]["rankLoads"] == pytest.approx(rank_loads(loads, dump["placement"], dump["ranks"]), abs=0.01)
    assert shown["after"]["rankLoads"] == pytest.approx(rank_loads(loads, placement, dump["ranks"]), abs=0.01)


def test_a_job_starts_from_the_placement(files, model):
    settings = dict(tp_size=2, ep_size=2, ep_num_redundant_experts=2, device="cpu", max_total_tokens=256)
    with LLM(model, init_expert_location=str(files / "placement.json"), **settings) as llm:
        assert llm.expert_placement() == read(files / "placement.json")


def assert_includes(now, released, path="report"):
    if isinstance(released, dict):
        for name, value in released.items():
            assert name in now, f"{path} lacks {name}"
            assert_includes(now[name], value, f"{path}.{name}")
    elif isinstance(released, list):
        assert len(now) == len(released), path
        for number, pair in enumerate(zip(now, released, strict=True)):
            assert_includes(*pair, f"{path}[{number}]")
    else:
        assert now == (pytest.approx(released) if isinstance(released, float) else released), path


def test_profile(files, tmp_path):
    run("profile", "report", files / "profile", "-o", tmp_path / "report.html")
    assert_includes(read(tmp_path / "report.json"), read(files / "profile-report.json"))


def test_tuning_file(files):
    """`--kernel-tuning` needs a GPU, so this calls its reader."""
    pytest.importorskip("triton")
    from moesaic.kernels.gpu.tuning import GemmShape, read_tuning

    loaded, written = read_tuning(files / "tuning.json"), read(files / "tuning.json")["tiles"]
    assert len(loaded) == len(written)
    for name, values in written.items():
        bits, *sizes = map(int, re.findall(r"\d+", name))
        # The kernels look an entry up by this name, and would ignore one that is spelt otherwise.
        entry = loaded[GemmShape(name.split()[0], bits // 8, *sizes).name]
        assert astuple(entry)[:7] == (*values, False)[:7]
