"""What clients may ask for. docs/limits.md lists the same figures."""

HEADER_BYTES = 64 * 2**10  # with the URL
REQUEST_SECONDS = 30  # for a new connection's first byte, for the headers, and for a pause in the body
BODY_BYTES_PER_SECOND = 8 * 2**10  # the least
IDLE_SECONDS = 75  # between requests; outlasts the idle time of clients and proxies, so they never reuse a dead socket
UNREAD_SECONDS = 300  # for a client that takes nothing of its reply
PIPELINED_REQUESTS = 64

BODY_BYTES = 16 * 2**20
HELD_BODY_BYTES = 2**30  # of all requests that are being read or prepared
JSON_VALUES = 2**18
JSON_TOKEN_IDS = 2**21  # numbers, on the routes that take token ids
NESTING = 64
N = 128
SEQUENCES = 2048  # prompts times n
PROMPT_TOKENS = 2**24  # over all sequences
PROMPT_BYTES, PROMPT_BYTES_PER_TOKEN = 4 * 2**20, 16  # one text may have the first, or the second times the context
ECHOED_BYTES = 16 * 2**20  # in one reply, of text from the request: `echo` times n, or /detokenize
STOPS = 32
STOP_LENGTH = 256
NAMED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
TOP_LOGPROBS = 20
LOGPROBS = 2**22  # in one reply: positions times (1 + the likeliest tokens at each)
GRAMMAR_BYTES = 256 * 2**10
OPEN_SEQUENCES = 65536  # of all clients together, whatever --max-queued-requests says
UNSENT_TOKENS = 16384  # how far a stream's reader may fall behind
