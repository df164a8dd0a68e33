"""Record a release: at its commit, run `python -m tests.released.record`, and commit the folder that it writes.

The tests hold the present code to every such folder. Never edit one to make a test pass.
"""

import json
import shutil
import socket
import tempfile
from pathlib import Path

from moesaic import __version__
from moesaic.kernels.gpu import tuning
from tests.checkpoints import tiny_checkpoint
from tests.released import command_line, http_api
from tests.released.command_line import moesaic
from tests.released.facts import write_facts
from tests.released.python_api import python_facts

CONFIG = """\
# Dashes and underscores, aliases, SGLang's flags, and an empty value.
model-path: deepseek-ai/DeepSeek-V3
tensor-parallel-size: 16
dp-size: 8
enable-dp-attention: true
ep_size: 16
kv-cache-dtype: fp8
mem-frac: .85
max-model-len: 32_768
disable-radix-cache: yes
enable-eplb: false
trust-remote-code: true
speculative-algorithm: EAGLE
speculative-num-draft-tokens: 3
served-model-name: "007"
watchdog-timeout: 60
page-size:
"""


def run(*arguments):
    status, printed = moesaic(*arguments)
    assert status == 0, printed


def record_expert_files(client, files):
    client.post("/start_expert_distribution_record").raise_for_status()
    for suffix in ("pt", "json"):
        client.post("/flush_cache").raise_for_status()  # so that both dumps count the same tokens
        http_api.generate(client, 8)
        dump = client.post("/dump_expert_distribution_record", json={"format": suffix}).json()["path"]
        shutil.copyfile(dump, files / f"loads.{suffix}")
    run("eplb", "plan", files / "loads.pt", "--redundant", 2, "-o", files / "placement.json")


def record_profile(client, files, model, scratch):
    """Only the summaries are kept, since Moesaic never reads a trace."""
    client.post("/start_profile").raise_for_status()
    http_api.generate(client, 2)
    (files / "profile").mkdir()
    for summary in Path(client.post("/stop_profile").json()["path"]).glob("*.collectives.json"):
        text = summary.read_text().replace(json.dumps(socket.gethostname()), '"node0"').replace(str(model), "tiny")
        (files / "profile" / summary.name).write_text(text)
    run("profile", "report", files / "profile", "-o", scratch / "report.html")
    shutil.copyfile(scratch / "report.json", files / "profile-report.json")


def record_tuning(files):
    """`moesaic tune` needs a GPU, so its writer is given one shipped entry of each sort."""
    shipped = tuning.read_tuning(tuning.HOPPER_TUNING)
    sorts = {(*name.split()[:2], entry.large, entry.library): name for name, entry in shipped.items()}
    tuning.write_tuning(files / "tuning.json", "NVIDIA H200", {name: shipped[name] for name in sorts.values()})


def main():
    release = Path(__file__).parent / __version__
    (files := release / "files").mkdir(parents=True)
    write_facts(release / "flags.txt", command_line.flag_facts())
    write_facts(release / "settings.txt", command_line.setting_facts(command_line.lines_to_record()))
    write_facts(release / "python.txt", python_facts())
    (files / "config.yaml").write_text(CONFIG)
    defaults, read = command_line.settings_of("MODEL"), command_line.settings_of("--config", files / "config.yaml")
    changed = {name: value for name, value in read.items() if value != defaults[name]}
    (files / "config-settings.json").write_text(json.dumps(changed, indent=2) + "\n")
    record_tuning(files)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = tiny_checkpoint("deepseek_v3", scratch / "model")
        with http_api.servers(model, scratch) as clients:
            write_facts(release / "routes.txt", http_api.route_facts(clients))
            write_facts(release / "requests.txt", http_api.request_facts(clients))
            write_facts(release / "replies.txt", http_api.reply_facts(clients))
            write_facts(release / "metrics.txt", http_api.metric_facts(clients))
            record_expert_files(clients["moesaic"], files)
            record_profile(clients["moesaic"], files, model, scratch)


if __name__ == "__main__":
    main()
