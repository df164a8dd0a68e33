"""The counters of every running request, in arrays, so that a decode step touches no request's object."""

import numpy as np
import numpy.typing as npt

from moesaic.protocol.steps import NAN_TOKEN
from moesaic.scheduler.sequence import Sequence

Indices = npt.NDArray[np.intp]
Tokens = npt.NDArray[np.int32]

RECENT_TOKENS = 256  # a power of two


class RowTable:
    """Indexed by job row, which is `group * rows + row`. A group's planner writes only its own."""

    def __init__(self, job_rows: int, vocab_size: int) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.pages: list[list[int]] = [[]] * job_rows  # each request's `lease.pages`
        self.planned = np.zeros(job_rows, np.int32)  # positions that have been given to a step
        self.unsettled = np.zeros(job_rows, np.int32)  # drafts in flight; those accepted will be added to `planned`
        self.decode_until = np.zeros(job_rows, np.int32)  # the row decodes while `planned` is below this
        self.covered = np.zeros(job_rows, np.int32)  # positions that have a page
        self.snapshot_at = np.zeros(job_rows, np.int32)  # the page's end at which its output gets the next snapshot
        self.last_step = np.zeros(job_rows, np.int64)
        self.live = np.zeros(job_rows, np.bool_)  # False drops what steps in flight still sample
        self.remaining = np.zeros(job_rows, np.int32)
        self.detailed = np.zeros(job_rows, np.bool_)  # its next output is more than a token
        self.request_id = np.zeros(job_rows, np.int64)
        self.client = np.zeros(job_rows, np.int32)
        self._recent = np.zeros(job_rows * RECENT_TOKENS, np.int32)  # rings, in which `remaining` gives the next place
        self._watchers = np.zeros(vocab_size + 1, np.int32)  # for each token, the rows that it may stop
        self._watchers[NAN_TOKEN] = 1

    def occupy(self, sequence: Sequence, cached: int, covered: int) -> None:
        job_row = sequence.job_row
        self.sequences[job_row], self.pages[job_row] = sequence, sequence.lease.pages
        self.planned[job_row], self.covered[job_row] = cached, covered
        self.live[job_row] = self.detailed[job_row] = True
        self.remaining[job_row] = sequence.max_length - len(sequence)
        self.request_id[job_row], self.client[job_row] = sequence.id, sequence.client
        self._watchers[sequence.stop_token_ids] += 1

    def vacate(self, sequence: Sequence) -> None:
        del self.sequences[sequence.job_row]
        self._watchers[sequence.stop_token_ids] -= 1

    def decoding(self) -> Indices:
        return (self.planned < self.decode_until).nonzero()[0]

    def append(self, job_rows: Indices, tokens: Tokens) -> npt.NDArray[np.bool_]:
        """Commit one token to each row. Returns which of them may end a request or need a detailed output."""
        remaining = self.remaining[job_rows]
        places = -remaining & RECENT_TOKENS - 1
        self._recent[job_rows * RECENT_TOKENS + places] = tokens
        self.remaining[job_rows] = remaining - 1
        for job_row in job_rows[places == RECENT_TOKENS - 1].tolist():
            self.sync(self.sequences[job_row])
        return (remaining == 1) | self.detailed[job_rows] | (self._watchers.take(tokens) > 0)

    def sync(self, sequence: Sequence) -> None:
        """Bring `sequence.tokens` up to date."""
        remained = sequence.max_length - len(sequence)
        start = sequence.job_row * RECENT_TOKENS + -remained % RECENT_TOKENS
        sequence.tokens += self._recent[start : start + remained - int(self.remaining[sequence.job_row])].tobytes()
