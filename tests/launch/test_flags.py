import argparse
import math

import pytest

from moesaic.cli.flag_tables import HELP
from moesaic.cli.flags import add_settings_flags, settings_from_args
from moesaic.cli.main import main
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.protocol.sampling import SamplingParams


def parse(line):
    parser = argparse.ArgumentParser()
    add_settings_flags(parser)
    return settings_from_args(parser.parse_args(line.split()))


def test_every_setting_has_help():
    assert HELP.keys() == set(Settings.__struct_fields__)


def test_an_sglang_recipe():
    line = (
        "--model-path m --tp 16 --dp 16 --enable-dp-attention --ep 16 --trust-remote-code --moe-dense-tp-size 1 "
        "--enable-dp-lm-head --enable-metrics --nnodes 2 --node-rank 1 --dist-init-addr h:5000 "
        "--mem-fraction-static .85"
    )
    nodes = dict(nnodes=2, node_rank=1, dist_init_addr="h:5000")
    assert parse(line) == Settings(
        model="m", tp_size=16, attn_dp_size=16, ep_size=16, mem_fraction_static=0.85, **nodes
    )


def test_deepep_spans_all_ranks_as_in_sglang():
    assert parse("m --tp 8 --moe-a2a-backend deepep --mem-frac .8").ep_size == 8
    assert parse("m --tp 8 --moe-a2a-backend deepep --ep 4").ep_size == 4


def test_vllm_spellings():
    settings = parse("m --tensor-parallel-size 2 --max-model-len 99 --gpu-memory-utilization 0.5 --dtype bf16")
    assert settings == Settings(model="m", tp_size=2, context_length=99, mem_fraction_static=0.5, dtype="bfloat16")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_people_write_it(tmp_path, encoding, monkeypatch):
    monkeypatch.setenv("MOESAIC_ADMIN_API_KEY", "null")
    lines = ["# ours", "model-path: m", "tp_size: '8'", "Port: 1", "api-key: 0123", "disable-radix-cache: yes"]
    lines += ["watchdog-timeout: 1e3", "context-length:", "max-total-tokens: 100_000"]
    (tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    wanted = dict(disable_radix_cache=True, watchdog_timeout=1000, max_total_tokens=100_000, admin_api_key="null")
    assert parse(f"--config {tmp_path}/c.yaml --port 2") == Settings(
        model="m", tp_size=8, port=2, api_key="0123", **wanted
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: m\ntp-szie: 2", "line 2: --tp-szie is not supported. Did you mean --tp-size"),
        ("tp: 2\ntp-size: 4", "line 2: tp-size is set twice"),
        ("model: m\ntp:\xa02\nep: 2", "no-break space"),
        ("- a", "one setting per line"),
        ("port: [1]", "one value"),
        ("model: m\ndisable-radix-cache: maybe", "true or false"),
        ("api-key: 'hunter2", "not valid YAML"),
    ],
)
def test_a_bad_config_file(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause) as error:
        parse(f"--config {tmp_path}/c.yaml")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "No model is named"),
        ("m --model other", "named twice"),
        ("m --dp-size 2", "--enable-dp-attention"),
        ("m --moe-dense-tp-size 2", "--moe-dense-tp-size 2 is not supported"),
        ("m --disaggregation-mode prefill", "--disaggregation-mode is not supported: there is no"),
        ("m --ep-szie=2", "Did you mean --ep-size?"),
        ("m --max-running 2", "Did you mean --max-running-requests?"),
        ("m --enable-ep-moe", "set --ep-size to --tp-size"),
        ("m --tp_size 0", "--tp-size must be an integer from 1"),
        ("m -tp 0", "--tp-size must be an integer from 1"),
        ("m -dp 8 --enable-expert-parallel", "--attn-dp-size D --ep-size T*D"),
        ("m --dtype float16", "one of auto, bfloat16, float32, not 'float16'"),
        ("m --mem-fraction-static nan", "above 0 and at most 1"),
        ("m --page-size 48", "power of two"),
        ("m --nnodes 2", "--dist-init-addr"),
        ("m --attn-dp-size 4 --max-running-requests 2", "at least 4"),
        ("m --port", "expected one argument"),
    ],
)
def test_a_bad_command_line(line, cause, capsys):
    assert main(["serve", *line.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        dict(temperature=math.nan),
        dict(temperature=math.inf),
        dict(temperature="1"),
        dict(top_p=0),
        dict(top_k=True),
        dict(max_tokens=0),
        dict(max_tokens=1.5),
        dict(seed=10**5000),
        dict(min_tokens=17),
        dict(logit_bias={-1: 1}),
        dict(stop=[""]),
        dict(stop="\ud800"),
        dict(regex="a", grammar="b"),
    ],
)
def test_bad_sampling_parameters_are_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        SamplingParams(**options)
