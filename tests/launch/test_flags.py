import argparse
import math
import shlex

import pytest

from moesaic.cli.flag_tables import HELP
from moesaic.cli.flags import add_settings_flags, plain_arguments, settings_from_args
from moesaic.cli.main import main
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.launch.logs import set_up_logging
from moesaic.protocol.sampling import SamplingParams


def parse(line):
    parser = argparse.ArgumentParser()
    add_settings_flags(parser)
    return settings_from_args(parser.parse_args(plain_arguments(shlex.split(line))))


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


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-tp 8 --enable-expert-parallel", "--tp-size 8 --ep-size 8"),
        ("-dp 8 --enable-expert-parallel", "--tp-size 8 --attn-dp-size 8 --ep-size 8"),
        ("-tp 2 -dp 4 -ep", "--tp-size 8 --attn-dp-size 4 --ep-size 8"),
        (
            "-tp 2 -dp 8 -ep -dpl 4 -dpr 4 --data-parallel-address h --data-parallel-rpc-port 7 --headless",
            "--tp-size 16 --attn-dp-size 8 --ep-size 16 --nnodes 2 --node-rank 1 --dist-init-addr h:7",
        ),
        ("-tp 16 --nnodes 2 --master-addr h", "--tp-size 16 --nnodes 2 --dist-init-addr h:29501"),
        (
            """--speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 2}'""",
            "--speculative-algorithm NEXTN --speculative-num-steps 2",
        ),
        (
            "--speculative_config.method=ngram --speculative-config.num_speculative_tokens 4",
            "--speculative-algorithm NGRAM --speculative-num-steps 4",
        ),
        ("--max-model-len 128k --max-total-tokens 1.5M", "--context-length 128000 --max-total-tokens 1572864"),
        ("--max-model-len 128K", "--context-length 131072"),
        ("--max-model-len -1", ""),
        ("--kv-cache-dtype bfloat16 --dtype auto", "--dtype bfloat16"),
        ("--hf-overrides.a.b 2 --hf-overrides.a.c yarn", """--hf-overrides '{"a": {"b": 2, "c": "yarn"}}'"""),
        ("--default-chat-template-kwargs.x False", """--default-chat-template-kwargs '{"x": false}'"""),
        (
            """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'""",
            "--disaggregation-mode both --disaggregation-transfer-backend nixl",
        ),
        (
            "--disaggregation-mode decode --prefill-url http://a:1 --prefill-url http://b:1",
            "--disaggregation-mode decode --prefill-url http://a:1 http://b:1",
        ),
        ("--disable-custom-all-reduce", "--collective-backend nccl"),
        ("--distributed-executor-backend mp --chat-template-content-format=string", ""),
    ],
)
def test_vllm_lines_and_their_equals(theirs, ours):
    assert parse(f"m {theirs}") == parse(f"m {ours}")


def test_expert_parallel_takes_the_launchers_ranks(monkeypatch):
    for name, value in dict(RANK="0", WORLD_SIZE="8", LOCAL_RANK="0").items():
        monkeypatch.setenv(name, value)
    assert parse("m -dp 2 -ep") == Settings(model="m", tp_size=8, attn_dp_size=2, ep_size=8)


def test_several_served_names():
    assert parse("m --served-model-name a b 3") == Settings(
        model="m", served_model_name="a", served_model_aliases=("b", "3")
    )
    assert (
        parse("--served-model-name a m") == parse("--served-model-name a --model m") == parse("m --served-model-name a")
    )


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("-dp 16 -ep --max-num-seqs 256", "each of the 16 DP groups gets 16. In vLLM each gets 256"),
        ("--tp 4 --attn-dp-size 4 --max-num-batched-tokens 8K", "--chunked-prefill-size 32768"),
        ("--gpu-memory-utilization 0.9", "working memory"),
        ("--swap-space 16", "--swap-space is ignored"),
        ("--kernel-config.autotune=False", "--kernel-config is ignored"),
        ("-dp 16 -ep --max-running-requests 256 --mem-fraction-static 0.9", None),
        ("-tp 16 --max-num-seqs 256", None),
    ],
)
def test_warnings(line, warning, capsys):
    set_up_logging()
    parse(f"m {line}")
    printed = capsys.readouterr().err
    assert warning in printed if warning else not printed


def test_a_config_file_with_objects_and_lists(tmp_path, capsys):
    lines = ["model: m", "served-model-name: [a, b]", "hf-overrides:", "  rope_scaling: {rope_type: yarn, factor: 4}"]
    lines += ['speculative-config: \'{"method": "mtp"}\'', "dp: 2", "enable-expert-parallel: true", "max-num-seqs: 8"]
    (tmp_path / "c.yaml").write_text("\n".join(lines))
    set_up_logging()
    from_file = parse(f"--config {tmp_path}/c.yaml")
    assert "In vLLM each gets 8" in capsys.readouterr().err
    assert from_file == parse(
        "m --served-model-name a b --hf-overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor 4 "
        "--speculative-algorithm NEXTN --tp 2 --attn-dp-size 2 --ep 2 --max-running-requests 8"
    )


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
        ("m --disaggregation-mode prefill --disaggregation-transfer-backend mooncake", "Use nixl"),
        ("m --prefill-url http://a:1", "needs --disaggregation-mode decode"),
        ("m --disaggregation-mode decode --prefill-url http://a:1 a:2", "such as http://node1:30000, not 'a:2'"),
        ("m --hicache-size 100", "need --enable-hierarchical-cache"),
        ("m --enable-hierarchical-cache --disable-radix-cache", "needs the prefix cache"),
        ("m --hicache-storage-backend file", "no cache tier beyond host memory"),
        ("m --kv-events-config.endpiont x", "unknown field `endpiont`"),
        ("m --kv-events-config.endpoint 5557", "Expected `str`"),
        ("m --kv-transfer-config.kv_connector LMCacheConnectorV1", "needs kv_connector NixlConnector"),
        ("m --ep-szie=2", "Did you mean --ep-size?"),
        ("m --max-running 2", "Did you mean --max-running-requests?"),
        ("m --enable-ep-moe", "set --ep-size to --tp-size"),
        ("m --tp_size 0", "--tp-size must be an integer from 1"),
        ("m -tp 0", "--tp-size must be an integer from 1"),
        ("m -dp 8 --enable-expert-parallel --ep-size 4", "means --ep-size 8, but that is given as 4"),
        ("m -tp 8 -dp 8 --enable-expert-parallel --enable-dp-attention", "give --ep-size instead"),
        ("m -tp x -dp 8 --enable-expert-parallel", "--tp-size must be an integer"),
        ("m -dp x --enable-expert-parallel", "--dp must be an integer"),
        ("m -dp 16 -dpl 6 -ep", "as many DP groups"),
        ("m -dp 16 -dpl 8 -dpr 8 -dpa h -ep", "--headless on the others"),
        ("m --headless", "--headless on the others"),
        ("m --master-port 1", "needs --master-addr"),
        ("m -dcp 8", "--decode-context-parallel-size 8 is not supported"),
        ("m --speculative-config.method eagle3", "method 'eagle3', which is not supported"),
        ("m --speculative-config.method mtp --speculative-config.model other", "has 'model'"),
        ("m --speculative-config.method mtp --speculative-config.num_speculative_tokens 99", "from 1 to 15"),
        ("m --speculative-config.method", "needs a value"),
        ("m --speculative-config.method mtp --speculative-algorithm ngram", "Give one"),
        ("m --hf-overrides {rope:1}", "--hf-overrides must be a JSON object"),
        ("m --json-model-override-args [1]", "--json-model-override-args must be a JSON object"),
        ("m --pooler-config.a 1", "--pooler-config is not supported"),
        ("m --kv-cache-dtype bfloat16 --dtype float32", "means --dtype bfloat16"),
        ("m --tokenizer-mode mistral", "is not supported"),
        ("m --chat-template-content-format openai", "is not supported"),
        ("m --max-model-len 12q", "--context-length must be an integer"),
        ("m --health-port 30000", "a port of its own"),
        ("m --drain-timeout -1", "from 0"),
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
