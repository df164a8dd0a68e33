"""What clients may ask for. docs/api.md lists the same figures."""

BODY_BYTES = 16 * 2**20
NESTING = 64
N = 128
SEQUENCES = 2048  # prompts times n
PROMPT_TOKENS = 2**24  # over all sequences
STOPS = 32
STOP_LENGTH = 256
NAMED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
TOP_LOGPROBS = 20
GRAMMAR_BYTES = 256 * 2**10
OPEN_SEQUENCES = 65536  # of all clients together, whatever --max-queued-requests says
UNSENT_TOKENS = 16384  # how far a stream's reader may fall behind
