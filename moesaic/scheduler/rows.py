"""The counters of every running request, in arrays, so that a decode step touches no request's object."""

import numpy as np
import numpy.typing as npt

from moesaic.protocol.steps import NAN_TOKEN
from moesaic.scheduler.sequence import Sequence

Indices = npt.NDArray[np.intp]
Tokens = npt.NDArray[np.int32]

RECENT_TOKENS = 256  # a power of two


class RowTable:
    """Indexed by slot: `group * rows + row`. A group's planner writes only its own slots."""

    def __init__(self, slots: int, vocab_size: int) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.pages: list[list[int]] = [[]] * slots  # each request's `lease.pages`
        self.planned = np.zeros(slots, np.int32)  # positions that have been given to a step
        self.unsettled = np.zeros(slots, np.int32)  # drafts in flight; those accepted will be added to `planned`
        self.decode_until = np.zeros(slots, np.int32)  # the row decodes while `planned` is below this
        self.covered = np.zeros(slots, np.int32)  # positions that have a page
        self.last_step = np.zeros(slots, np.int64)
        self.live = np.zeros(slots, np.bool_)  # False drops what steps in flight still sample
        self.remaining = np.zeros(slots, np.int32)
        self.detailed = np.zeros(slots, np.bool_)  # its next output is more than a token
        self.request_id = np.zeros(slots, np.int64)
        self.client = np.zeros(slots, np.int32)
        self._recent = np.zeros(slots * RECENT_TOKENS, np.int32)  # rings, in which `remaining` gives the next place
        self._watchers = np.zeros(vocab_size + 1, np.int32)  # for each token, the rows that it may stop
        self._watchers[NAN_TOKEN] = 1

    def occupy(self, sequence: Sequence, cached: int, covered: int) -> None:
        slot = sequence.slot
        self.sequences[slot], self.pages[slot] = sequence, sequence.lease.pages
        self.planned[slot], self.covered[slot] = cached, covered
        self.live[slot] = self.detailed[slot] = True
        self.remaining[slot] = sequence.max_length - len(sequence)
        self.request_id[slot], self.client[slot] = sequence.id, sequence.client
        self._watchers[sequence.stop_token_ids] += 1

    def vacate(self, sequence: Sequence) -> None:
        del self.sequences[sequence.slot]
        self._watchers[sequence.stop_token_ids] -= 1

    def decoding(self) -> Indices:
        return (self.planned < self.decode_until).nonzero()[0]

    def append(self, slots: Indices, tokens: Tokens) -> npt.NDArray[np.bool_]:
        """Commit one token to each slot. Returns which of them may end a request or need a detailed output."""
        remaining = self.remaining[slots]
        places = -remaining & RECENT_TOKENS - 1
        self._recent[slots * RECENT_TOKENS + places] = tokens
        self.remaining[slots] = remaining - 1
        for slot in slots[places == RECENT_TOKENS - 1].tolist():
            self.sync(self.sequences[slot])
        return (remaining == 1) | self.detailed[slots] | (self._watchers.take(tokens) > 0)

    def sync(self, sequence: Sequence) -> None:
        """Bring `sequence.tokens` up to date."""
        remained = sequence.max_length - len(sequence)
        start = sequence.slot * RECENT_TOKENS + -remained % RECENT_TOKENS
        sequence.tokens += self._recent[start : start + remained - int(self.remaining[sequence.slot])].tobytes()
