"""The scheduler and one worker in the test's process, with a cache in which whatever was never written is a NaN."""

from collections import defaultdict
from types import SimpleNamespace

import torch

from moesaic.protocol.sampling import unpack_logprobs
from tests.speculation.in_process import Engine


class PoisonedEngine(Engine):
    @torch.inference_mode()
    def __init__(self, folder, **settings):
        super().__init__(folder, **dict(max_running_requests=4) | settings)
        torch.set_num_threads(1)
        for tensor in self.runner.state.kv_cache.rings.tensors():
            tensor.view(torch.uint8).fill_(255)

    def complete(self, prompts, sampling):
        """As `LLM.generate`."""
        outputs, take = defaultdict(list), self.scheduler.take_outputs

        def noted():
            messages = take()
            for message in messages.values():
                for output in message.outputs:
                    outputs[output.id].append(output)
            return messages

        self.scheduler.take_outputs = noted
        tokens = self.generate([(prompt, sampling) for prompt in prompts])
        del self.scheduler.take_outputs
        self.scheduler.planner.groups[0].cache.check_idle()
        return [
            SimpleNamespace(
                prompt_token_ids=prompt,
                token_ids=tokens[n],
                cached_tokens=outputs[n][0].cached_tokens,
                logprobs=[score for output in outputs[n] for score in output.logprobs or ()],
                prompt_logprobs=outputs[n][0].prompt_logprobs and list(unpack_logprobs(outputs[n][0].prompt_logprobs)),
            )
            for n, prompt in enumerate(prompts)
        ]
