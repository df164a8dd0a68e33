"""What changes or checks a checkpoint's config.json: --hf-overrides, --quantization and hf_quant_config.json."""

import json
import subprocess
import sys

import pytest

from moesaic.cli.main import main
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.models.families import read_model_spec
from tests.checkpoints import read_config

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 2048}
OLD_YARN = YARN | {"factor": 2.0, "beta_fast": 8}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def folder_with(saved, tmp_path_factory):
    def write(**fields):
        config = {name: value for name, value in read_config(saved("qwen3_moe")).items() if "rope" not in name}
        (folder := tmp_path_factory.mktemp("config")).joinpath("config.json").write_text(json.dumps(config | fields))
        return folder

    return write


@pytest.mark.parametrize(
    "file",
    [dict(rope_theta=5e5, rope_scaling=OLD_YARN), dict(rope_parameters=OLD_YARN | {"rope_theta": 5e5})],
    ids=["as released", "as transformers saves it"],
)
@pytest.mark.parametrize(
    ("overrides", "edited"),
    [
        (dict(rope_scaling=YARN), dict(rope_theta=5e5, rope_scaling=YARN)),
        (dict(rope_parameters=YARN), dict(rope_theta=5e5, rope_scaling=YARN)),
        (dict(rope_parameters=YARN | {"rope_theta": 7e5}), dict(rope_theta=7e5, rope_scaling=YARN)),
        (dict(rope_theta=7e5), dict(rope_theta=7e5, rope_scaling=OLD_YARN)),
        (dict(rope_scaling=None), dict(rope_theta=5e5)),
        (dict(num_experts_per_tok=1), dict(rope_theta=5e5, rope_scaling=OLD_YARN, num_experts_per_tok=1)),
    ],
)
def test_an_override_is_an_edit_of_the_file(folder_with, file, overrides, edited):
    folder = folder_with(**file)
    assert read_model_spec(folder, overrides) == read_model_spec(folder_with(**edited)) != read_model_spec(folder)


def test_a_change_that_nothing_reads_is_refused(folder_with):
    folder = folder_with(use_cache=True)
    assert read_model_spec(folder, dict(use_cache=True)) == read_model_spec(folder)
    with pytest.raises(ConfigError, match="changes rope_scalling, which Moesaic does not read"):
        read_model_spec(folder, dict(rope_scalling=YARN))


def test_plan_and_verify_see_the_overrides(saved, capfd):
    line = [str(saved("qwen3_moe")), "--device", "cpu", "--max-total-tokens", "16384", "--max-model-len", "16K"]
    assert main(["plan", *line]) == 2
    assert main(["plan", *line, "--hf-overrides", json.dumps(dict(rope_scaling=YARN))]) == 0
    assert "Requests of 16,384 tokens" in capfd.readouterr().out
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "moesaic",
            "verify",
            *line[:5],
            "--load-format=dummy",
            "--hf-overrides.num_hidden_layers=1",
        ],
        capture_output=True,
        text=True,
    )
    assert "PASSED: all 4 stages" in done.stdout, done.stdout + done.stderr


def test_quantization_must_be_the_checkpoints(folder_with):
    plain, fp8 = folder_with(), folder_with(quantization_config=FP8)
    assert prepare_job(Settings(model=str(fp8), quantization="fp8"), weights=False).model.fp8
    for folder, name in ((plain, "fp8"), (fp8, "awq")):
        with pytest.raises(ConfigError, match=f"--quantization {name} is not this checkpoint's format"):
            prepare_job(Settings(model=str(folder), quantization=name), weights=False)


@pytest.mark.parametrize(
    ("fields", "algorithm"),
    [({}, "NVFP4_AWQ"), ({}, "W8A8_SQ_PER_CHANNEL"), (dict(quantization_config=FP8), "MIXED_PRECISION")],
)
def test_an_unknown_format_that_only_hf_quant_config_names_is_refused(folder_with, fields, algorithm):
    folder = folder_with(**fields)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    with pytest.raises(ConfigError, match=rf"quantisation is ModelOpt's {algorithm},"):
        prepare_job(Settings(model=str(folder)))  # it has no weights, which would be the next error
