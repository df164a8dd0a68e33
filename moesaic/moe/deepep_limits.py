"""What DeepEP 1.2 can run, and the memory that it takes. None of this needs the library or a GPU."""

from typing import NamedTuple

from moesaic.arithmetic import ceil_div, round_up
from moesaic.config.errors import ConfigError
from moesaic.config.job import Job

NODE_RANKS = 8  # normal mode takes each run of this many ranks for an NVLink node
NORMAL_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
NORMAL_SMS = 20  # SMs
LOW_LATENCY_HIDDEN = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
MOST_LOW_LATENCY_TOKENS = 1024
LOW_LATENCY_STEP = 256  # tokens of a rank in a step, where there is no other mode; the buffer grows with them


class Modes(NamedTuple):
    normal: bool
    low_latency: bool


class Shape(NamedTuple):
    """What DeepEP's buffer is made for."""

    ranks: int
    slots: int  # on each rank
    hidden: int
    normal: bool
    low_latency_tokens: int  # the most that a rank sends at once in that mode; 0 without it

    @property
    def nvlink_bytes(self) -> int:
        """An upper bound, as is `rdma_bytes`. Each pair of SMs keeps a queue of tokens for each peer."""
        queued = 256 if self.ranks <= NODE_RANKS else 288 if self.ranks <= 64 else 720
        return self.normal * min(self.ranks, NODE_RANKS) * self._queue_bytes(queued)

    @property
    def rdma_bytes(self) -> int:
        """The modes share this buffer. Low-latency mode has four areas, with room for every token in every slot."""
        nodes = self.ranks // NODE_RANKS if self.normal and self.ranks > NODE_RANKS else 0
        message = 2 * self.hidden + self.hidden // 32
        return max(2 * nodes * self._queue_bytes(140), 4 * self.slot_rows * message + (self.slot_rows and 1 << 16))

    @property
    def slot_rows(self) -> int:
        """The rows of a low-latency dispatch's result."""
        return self.slots * self.ranks * self.low_latency_tokens

    def _queue_bytes(self, tokens: int) -> int:
        return NORMAL_SMS // 2 * tokens * (2 * self.hidden + 2100)


def _either(sizes: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, sizes[:-1]))} or {sizes[-1]}"


def normal_obstacle(job: Job) -> str | None:
    ranks, hidden, top_k = job.layout.world_size, job.model.hidden_size, job.model.moe.top_k
    if ranks not in NORMAL_RANKS:
        return f"takes {_either(NORMAL_RANKS)} ranks, not {ranks}"
    if hidden % 256 or hidden >= 8192:
        return f"takes a hidden size that is a multiple of 256 and below 8192, not {hidden}"
    if (slots := job.routed_slots // ranks) > (most := 128 if ranks <= NODE_RANKS else 64):
        return f"takes at most {most} experts per rank on {ranks} ranks, not {slots}"
    if top_k > (most := 32 if ranks <= 8 * NODE_RANKS else 8):  # a token can go to eight nodes
        return f"takes at most {most} experts per token on {ranks} ranks, not {top_k}"
    return None


def low_latency_obstacle(job: Job) -> str | None:
    ranks, hidden, top_k, fp8 = job.layout.world_size, job.model.hidden_size, job.model.moe.top_k, job.model.expert_fp8
    if ranks > NODE_RANKS and ranks % NODE_RANKS:
        return f"takes up to {NODE_RANKS} ranks or a multiple of {NODE_RANKS}, not {ranks}"
    if hidden not in LOW_LATENCY_HIDDEN:
        return f"takes a hidden size of {_either(LOW_LATENCY_HIDDEN)}, not {hidden}"
    if top_k > 11:
        return f"takes at most 11 experts per token, not {top_k}"
    if job.routed_slots > 1024:
        return f"takes at most 1024 expert slots, not {job.routed_slots}"
    if fp8 and fp8.block[1] != 128:
        return f"quantises in groups of 128, and this checkpoint's blocks are {fp8.block[1]} wide"
    return None


def choose_modes(job: Job) -> Modes:
    """`auto` takes those that can run. Raises ConfigError if that leaves none."""
    settings, layout, fp8 = job.settings, job.layout, job.model.expert_fp8
    if layout.world_size == 1:
        raise ConfigError("--moe-a2a-backend deepep needs several ranks, and this job has one. Leave the flag out.")
    if layout.ep_size != layout.world_size:
        raise ConfigError(
            f"--moe-a2a-backend deepep needs each expert whole on one rank. Use --ep-size {layout.world_size}, "
            "or --moe-a2a-backend torch."
        )
    if fp8 and job.model.hidden_size > 128 * fp8.block[1]:
        raise ConfigError(
            f"DeepEP sends at most 128 scales with a token, and this checkpoint's blocks are only {fp8.block[1]} "
            "wide. Use --moe-a2a-backend torch."
        )
    obstacles = {"normal": normal_obstacle(job), "low_latency": low_latency_obstacle(job)}
    asked = [mode for mode in obstacles if settings.deepep_mode in ("auto", mode)]
    usable = [mode for mode in asked if obstacles[mode] is None]
    if not usable:
        reasons = " ".join(f"DeepEP's {mode} mode {obstacles[mode]}." for mode in asked)
        ways_out = [f"--deepep-mode {mode}" for mode, obstacle in obstacles.items() if obstacle is None]
        raise ConfigError(f"{reasons} Use {' or '.join([*ways_out, '--moe-a2a-backend torch'])}.")
    return Modes("normal" in usable, "low_latency" in usable)


def choose_shape(job: Job, step_tokens: int, decode_tokens: int) -> Shape:
    """The arguments are the most that a group dispatches at once: in any step, and in one that only decodes."""
    normal, low_latency = choose_modes(job)
    tokens = ceil_div(decode_tokens if normal else step_tokens, job.layout.attn_tp_size) if low_latency else 0
    ranks = job.layout.world_size
    shape = Shape(ranks, job.routed_slots // ranks, job.model.hidden_size, normal, round_up(tokens, 64))
    if tokens > MOST_LOW_LATENCY_TOKENS or shape.rdma_bytes >= 1 << 35:
        raise ConfigError(
            f"DeepEP's low_latency mode has no room for {tokens} tokens per rank: it takes {MOST_LOW_LATENCY_TOKENS} "
            f"at most, in a buffer of under 32 GiB, and these would need {shape.rdma_bytes / 2**30:.1f} GiB. "
            "Lower --cuda-graph-max-bs."
        )
    return shape
