"""How many drafts a step verifies: as many as were asked for, until the batch is too large for them to pay."""

from itertools import accumulate

import numpy as np

from moesaic.config.settings import Settings
from moesaic.config.speculation import VERIFIED_TOKENS
from moesaic.protocol.steps import Capacity
from moesaic.scheduler.rows import Tokens

SMALL_BATCH = 16  # requests in a group; up to here a step is bound by reading weights, and always drafts in full
# A step's time, in units of what one more token adds to it. On an H200, v3-rank takes 3 ms and 0.06 ms a token.
STEP_COST = 50
MTP_COST = 0.05  # of a plain step, for one layer and the head in a model of DeepSeek-V3's depth
# Acceptance is estimated from about this many recent drafts. While none are made it drifts back to the hoped-for
# rate, so that drafting is tried again.
REMEMBERED_DRAFTS = 2048
HOPED_FOR, DRIFT = 0.85, 0.002


class DraftPolicy:
    def __init__(self, settings: Settings, capacity: Capacity, block: int = 0) -> None:
        """`block` is the tokens that DSpark runs for each request, however few of them are verified."""
        self._block = block
        self.acceptance = HOPED_FOR  # of a draft whose predecessors were accepted
        self._most = settings.drafts
        self._pass_cost = MTP_COST if settings.speculative_algorithm == "NEXTN" else 0
        self._step_tokens = capacity.step_tokens
        self._room = max(capacity.rows, VERIFIED_TOKENS)
        self._graph_tokens = max(capacity.graph_buckets, default=0)

    def choose(self, requests: int, prompts_wait: bool) -> int:
        """`requests` decode on the busiest group. Drafts never cost a step its graph, nor prompts half of its room."""
        room = min(self._room, self._step_tokens // (1 + prompts_wait))
        if requests * self._block > self._step_tokens:
            return 0
        if requests <= self._graph_tokens:
            room = min(room, self._graph_tokens)
        most = min(self._most, max(room // requests - 1, 0))
        if requests <= SMALL_BATCH:
            return most
        plain = STEP_COST + requests
        yields = accumulate(self.acceptance**drafts for drafts in range(most + 1))
        rates = [
            tokens / (plain + drafts * (requests + self._pass_cost * plain)) for drafts, tokens in enumerate(yields)
        ]
        if not (best := rates.index(max(rates))):
            self.acceptance += DRIFT * max(HOPED_FOR - self.acceptance, 0)
        return best

    def observe(self, accepted: Tokens, drafts: int) -> None:
        """For each run that verified `drafts` tokens, how many it accepted."""
        if tried := int(np.minimum(accepted + 1, drafts).sum()):
            self.acceptance += (int(accepted.sum()) / tried - self.acceptance) * tried / (tried + REMEMBERED_DRAFTS)
