"""Real prefill and decode jobs."""

import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

from moesaic.protocol.sampling import TokenLogprobs
from tests.launch.jobs import SERVE, Jobs, free_port, wait_for

PAGE = 16
# Without the second, UCX would find that the two jobs share a machine, and bypass the network.
ENVIRONMENT = dict(MOESAIC_JOB_SECRET="kv tests", UCX_TLS="^sm,cuda_ipc")
SMALL = ["--device", "cpu", "--page-size", PAGE, "--max-total-tokens", 2048, "--chunked-prefill-size", 80]


class Server(Jobs):
    """`on` is a prefix for the command, such as `Nodes.on`."""

    def __init__(self, folder, model, *flags, host="127.0.0.1", on=(), sizes=SMALL, **environment):
        super().__init__(Path(tempfile.mkdtemp(dir=folder)))
        self.port, self.bootstrap_port = free_port(), free_port()
        self.url = f"http://{host}:{self.port}"
        where = ["--host", host, "--port", self.port, "--disaggregation-bootstrap-port", self.bootstrap_port]
        self._command, self._environment = [*on, *SERVE, model, *sizes, *where, *flags], ENVIRONMENT | environment
        self.launch()

    def launch(self):
        self._readies = self.log.count("Ready at") if self.commands else 0
        self.start(*self._command, **self._environment)

    def wait_until_ready(self):
        self.wait_for_log(rf"(?s)(Ready at.*){{{self._readies + 1}}}")
        wait_for(lambda: self.status("/ready") == 200, lambda: self.log)

    def metric(self, name):
        """Summed over DP groups."""
        with self.open("/metrics") as reply:
            values = re.findall(rf"^moesaic_{name}(?:_total)?(?:{{.*}})? (\S+)$", reply.read().decode(), re.MULTILINE)
        assert values, f"there is no metric {name}"
        return sum(map(float, values))

    def wait_until_idle(self):
        """Then it holds no page for anyone."""
        names = ["running_requests", "waiting_requests", "cache_used_tokens"]
        wait_for(lambda: not any(map(self.metric, names)), lambda: self.log)

    def complete(self, prompt, tokens=6, score_prompt=False, **fields):
        """As much of a `Completion` as `assert_agrees` reads."""
        body = generate_body(prompt, tokens, score_prompt) | fields
        return as_completion(prompt, self.ask("/generate", body), score_prompt)


def generate_body(prompt, tokens=6, score_prompt=False):
    sampling = dict(max_new_tokens=tokens, temperature=0, ignore_eos=True)
    scores = dict(return_logprob=True, top_logprobs_num=8, logprob_start_len=0 if score_prompt else -1)
    return dict(input_ids=prompt, sampling_params=sampling, **scores)


def as_completion(prompt, reply, score_prompt=False):
    def scores(side):
        pairs = zip(info[f"{side}_token_logprobs"], info[f"{side}_top_logprobs"], strict=True)
        return [TokenLogprobs(own[0], [e[1] for e in top], [e[0] for e in top]) for own, top in pairs if top]

    info = reply["meta_info"]
    return SimpleNamespace(
        prompt_token_ids=prompt,
        token_ids=reply["output_ids"],
        logprobs=scores("output"),
        prompt_logprobs=scores("input") if score_prompt else None,
        cached_tokens=info["cached_tokens"],
    )


def prefill_job(folder, model, *flags, **options):
    return Server(folder, model, "--disaggregation-mode", "prefill", *flags, **options)


def decode_job(folder, model, prefills, *flags, **options):
    urls = ["--prefill-url", *(job.url for job in prefills), "--remote-prefill-min-tokens", 0] if prefills else []
    return Server(folder, model, "--disaggregation-mode", "decode", *urls, *flags, **options)


def wait_until_paired(decode, *prefills):
    for job in (*prefills, decode):
        job.wait_until_ready()
    wait_for(lambda: decode.metric("usable_prefill_jobs") == len(prefills), lambda: decode.log)
