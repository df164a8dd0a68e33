import codecs
import json

import pytest

pytest.importorskip("triton")

from moesaic.config.errors import ConfigError
from moesaic.kernels.gpu.launcher import DeviceProperties
from moesaic.kernels.gpu.tuning import HOPPER_TUNING, GemmConfig, read_tuning, write_tuning
from moesaic.worker.startup.gpu_kernels import choose_gemm_configs

HOPPER, ADA = DeviceProperties((9, 0), 132, 232_448), DeviceProperties((8, 9), 142, 101_376)
NAME = "parts 8-bit N=2112 K=7168 T=1 M=1"


def test_a_file_overrides_the_shipped_tiles_which_are_for_hopper_alone(tmp_path):
    path, config = tmp_path / "tiles.json", GemmConfig(16, 32, 1, 3, 4, 2)
    write_tuning(path, "a card", {NAME: config})
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert NAME in read_tuning(HOPPER_TUNING)
    assert choose_gemm_configs(str(path), HOPPER) == read_tuning(HOPPER_TUNING) | {NAME: config}
    assert choose_gemm_configs(str(path), ADA) == {NAME: config}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(format_version=2, tiles=[]), "format_version is 2"),
        (dict(tiles={NAME: [17, 64, 1, 5, 4, 1]}), "powers of two"),
        (dict(tiles={NAME: [16, 64, 1, 0, 4, 1]}), "stages"),
        (dict(tiles={NAME: [128, 128, 4, 8, 4, 1]}), "shared memory"),
        (dict(tiles={"dense 16-bit N=64 K=64 T=1 M=1": [16, 64, 1, 5, 4, 2]}), "cannot be split"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, change, cause):
    path = tmp_path / "tiles.json"
    if change is not None:
        path.write_text(json.dumps(dict(format_version=1, card="a card", tiles={}) | change))
    with pytest.raises(ConfigError, match=cause):
        choose_gemm_configs(str(path), HOPPER)


def test_a_misspelt_name_is_reported(tmp_path, caplog):
    path, misspelt = tmp_path / "tiles.json", [NAME.replace("parts", "part"), NAME.lower(), NAME + " "]
    write_tuning(path, "a card", dict.fromkeys([NAME, *misspelt], GemmConfig(16, 32, 1, 3)))
    assert set(choose_gemm_configs(str(path), HOPPER)) >= {NAME, *misspelt}
    assert [record.args[1] for record in caplog.records] == misspelt
