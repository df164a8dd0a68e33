"""The clauses of deterministic inference, as things to do to a server. JSON carries every float exactly."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.gpu.models import as_flags
from tests.launch.jobs import SERVE, Jobs, wait_for
from tests.models.agreement import random_tokens

SAMPLED = dict(temperature=1.3, top_p=0.9, top_k=100, repetition_penalty=1.2, frequency_penalty=0.3, sampling_seed=7)
REPEATING = dict(temperature=5, logit_bias={5: 100, 6: 97}, sampling_seed=1)
SPECULATING = dict(speculative_algorithm="NGRAM", speculative_num_steps=3)
REBALANCING = dict(enable_eplb=True, eplb_rebalance_num_iterations=4, eplb_min_gain=0)


@contextmanager
def serving(folder, model, command=SERVE, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    with Jobs(folder) as job:
        job.start(*command, model, "--port=0", "--enable-deterministic-inference", *as_flags(settings))
        job.wait_until_ready()
        assert "Deterministic inference: " in job.log
        yield job


def counter(job, name):
    return job.ask("/server_info")["counters"][name]


def _body(requests, score_prompts=False, **extras):
    prompts, params = zip(*requests, strict=True)
    scoring = dict(return_logprob=True, top_logprobs_num=5, logprob_start_len=0 if score_prompts else -1)
    return dict(
        input_ids=prompts, sampling_params=[dict(ignore_eos=True, **each) for each in params], **scoring, **extras
    )


def _bits(answer):
    return {name: value for name, value in answer["meta_info"].items() if name.endswith("_logprobs") and value}


@dataclass
class Promise:
    """Requests, and what each gave when it ran alone from an empty cache."""

    page: int
    long: int  # tokens of a prompt; whole pages, and more than attention takes in one pass
    requests: dict = field(default_factory=dict)
    expected: dict = field(default_factory=dict)

    @property
    def cache_tokens(self):
        """The two requests that end just before a page's edge then have one spare page between them."""
        return self.long + 3 * self.page

    def learn(self, job):
        greedy = dict(temperature=0)
        self.requests = {
            "long": (random_tokens(self.long - 4, 1), greedy | dict(max_new_tokens=8)),
            "edge": (random_tokens(2 * self.page - 4, 2), SAMPLED | dict(max_new_tokens=8)),
            "one": (random_tokens(1, 3), greedy | dict(max_new_tokens=4)),
            "talk": (random_tokens(self.page - 5, 4), SAMPLED | dict(max_new_tokens=24)),
            "odd": (random_tokens(2 * self.page + 1, 5), SAMPLED | dict(max_new_tokens=3)),
            # It repeats itself, so some drafts stand. With the GPU's sizes, its segments double on the way.
            "loop": (random_tokens(7 * self.page - 9, 6), REPEATING | dict(max_new_tokens=20)),
        }
        for name in [*self.requests, "reply"]:
            if name == "reply":  # its prompt holds a page that "talk" generated
                said = [entry[1] for entry in self.expected["talk"]["output_token_logprobs"]]
                self.requests[name] = self.requests["talk"][0] + said, greedy | dict(max_new_tokens=3)
            self.flush(job)
            (answer,) = job.ask("/generate", _body([self.requests[name]], score_prompts=True))
            self.expected[name] = _bits(answer)
            assert len(self.expected[name]["output_top_logprobs"]) == self.requests[name][1]["max_new_tokens"]

    def flush(self, job):
        assert job.status("/flush_cache", {}) == 200

    def check(self, job, names, **extras):
        """Send these requests at once. Returns how many tokens of each were cached."""
        answers = job.ask("/generate", _body([self.requests[name] for name in names], **extras))
        for name, answer in zip(names, answers, strict=True):
            self._compare(name, answer)
        return [answer["meta_info"]["cached_tokens"] for answer in answers]

    def _compare(self, name, answer):
        found = _bits(answer)
        assert "output_token_logprobs" in found
        for kind, entries in found.items():
            pairs = enumerate(zip(entries, self.expected[name][kind], strict=True))
            wrong = [(at, ours, theirs) for at, (ours, theirs) in pairs if ours != theirs]
            assert not wrong, f"{name}: {len(wrong)} of {len(entries)} {kind} differ, first {wrong[0]}"

    def in_one_batch(self, job):
        """Other requests use up part of each step, so the chunks fall elsewhere than they did alone."""
        self.flush(job)
        self.check(job, ["odd", "one", "talk", "edge", "reply", "long"], score_prompts=True)

    def from_the_prefix_cache(self, job):
        self.flush(job)
        assert self.check(job, ["odd", "odd", "talk"], data_parallel_rank=0) == [0, 2 * self.page, 0]
        # One token is left of the first prompt. The second may not take the page that holds another's output.
        assert self.check(job, ["odd", "reply"], data_parallel_rank=0) == [2 * self.page, 0]

    def after_a_preemption(self, job):
        """Needs a cache of `cache_tokens`."""
        self.flush(job)
        before = counter(job, "preemptions")
        self.check(job, ["long", "edge"], data_parallel_rank=0)
        assert counter(job, "preemptions") > before

    def with_speculation(self, job):
        self.check(job, ["loop", "one"])
        assert 0 < counter(job, "speculative_accepted_tokens") < counter(job, "speculative_drafted_tokens")

    def after_a_recovery(self, job, rank):
        worker, before, answer = job.worker(rank), counter(job, "worker_restarts"), None
        with job.open("/generate", _body([self.requests["talk"]], stream=True)) as stream:
            for line in stream:
                if line.startswith(b"data: {"):
                    answer = json.loads(line[6:])
                    if worker is not None and len(answer["output_ids"]) > 2:
                        worker = worker.kill()
        self._compare("talk", answer)
        wait_for(lambda: counter(job, "worker_restarts") == before + 1)
        job.wait_until_ready()
