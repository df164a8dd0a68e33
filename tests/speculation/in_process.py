"""The real scheduler and one real worker in the test's process, where a test can watch them."""

from collections import defaultdict, deque

import torch

from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.protocol.requests import Request
from moesaic.protocol.steps import pack
from moesaic.scheduler.scheduler import Scheduler
from moesaic.worker.main import load_runner


class Engine:
    @torch.inference_mode()
    def __init__(self, folder, **settings):
        job = prepare_job(Settings(**dict(model=str(folder), device="cpu", max_total_tokens=4096) | settings))
        self.runner, self.capacity = load_runner(job, RankPlacement(), None)
        for pages in self.runner.state.kv_cache.page_views():
            pages.view(torch.uint8).fill_(255)  # NaNs: an entry that nobody wrote must not go unseen
        self.scheduler = Scheduler(job)
        self.scheduler.start(self.capacity)
        self.counters = self.scheduler.counters

    @torch.inference_mode()
    def generate(self, requests):
        """Each is a prompt and its parameters. Returns their tokens. A step is always planned ahead."""
        self.scheduler.submit(0, [Request(id=n, token_ids=pack(p), sampling=s) for n, (p, s) in enumerate(requests)])
        tokens, unreported = defaultdict(list), deque()
        while self.scheduler.open or unreported:
            while plans := self.scheduler.plan():
                unreported.append(self.runner.run(plans[0]).result(plans[0].header.step, 0))
            self.scheduler.report(unreported.popleft())
            for message in self.scheduler.take_outputs().values():
                for output in message.outputs:
                    assert output.failure is None, output.message
                    tokens[output.id] += output.token_ids
        return [tokens[n] for n in range(len(requests))]
