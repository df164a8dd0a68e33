// The indexer's scores of compressed entries, for up to 64 heads and packed keys of 128 FP8 values. Bound by memory.
//
// A block is a warp group with one token. Keys come 64 at a time through a ring of buffers, and are widened in the
// registers that the tensor cores read. A thread gets neighbouring columns of a key, and of the queries likewise.

struct Problem {
  const uint4* queries;
  const float* weights;
  const char* cache;
  const int *rows, *positions, *page_table;
  float* scores;
  int heads, weights_stride, table_stride, stride, top_k, ratio;
};

constexpr int STAGES = 2, PIECE = PER_PAGE < 64 ? PER_PAGE : 64;  // the keys of a turn that lie together

struct Shared {
  char queries[2 * 64 * 128], keys[STAGES][64 * ENTRY_BYTES];
  unsigned long long filled[STAGES];
};

// Neighbouring rows of a product are keys that stand four apart, which spreads them over the banks.
DEVICE int own_key(int lower) { return threadIdx.x / 32 * 16 + (threadIdx.x & 4) + threadIdx.x % 32 / 8 + 8 * lower; }

// A thread's quarter of each of two keys' two groups.
struct Keys {
  uint4 values[2][2];
  unsigned short scales[2];

  DEVICE Keys(const char* entries) {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const char* entry = entries + own_key(lower) * ENTRY_BYTES;
      UNROLLED for (int group = 0; group < 2; ++group)
        values[lower][group] = ((const uint4*)entry)[4 * group + threadIdx.x % 4];
      scales[lower] = *(const unsigned short*)(entry + 128);
    }
  }

  DEVICE void widen(uint4 (&left)[8]) const {
    UNROLLED for (int group = 0; group < 2; ++group) {
      const unsigned upper_scale = fp16_of_e8m0(scales[0] >> 8 * group);
      const unsigned lower_scale = fp16_of_e8m0(scales[1] >> 8 * group);
      UNROLLED for (int k = 0; k < 4; ++k) {
        const unsigned upper = (&values[0][group].x)[k], lower = (&values[1][group].x)[k];
        left[4 * group + k] = {scaled_fp16(upper, 0, upper_scale), scaled_fp16(lower, 0, lower_scale),
                               scaled_fp16(upper, 1, upper_scale), scaled_fp16(lower, 1, lower_scale)};
      }
    }
  }
};

// Each 8 columns that a thread loads are a pair in each of four chunks.
DEVICE void load_queries(char* queries, const Problem& p) {
  uint4 loaded[8] = {};
  UNROLLED for (int i = 0; i < 8; ++i)
    if (8 * i + threadIdx.x / 16 < p.heads)
      loaded[i] = __ldcg(p.queries + (size_t)blockIdx.x * p.heads * 16 + 128 * i + threadIdx.x);
  const int eighth = threadIdx.x % 16;
  UNROLLED for (int i = 0; i < 8; ++i) UNROLLED for (int pair = 0; pair < 4; ++pair) {
    char* chunk = queries + eighth / 8 * 64 * 128 + swizzled(8 * i + threadIdx.x / 16, eighth % 2 * 4 + pair);
    ((unsigned*)chunk)[eighth / 2 % 4] = fp16_of_bf16((&loaded[i].x)[pair]);
  }
  fence_shared();
  __syncthreads();
}

extern "C" __global__ __launch_bounds__(128, 4) void score_entries(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES && PIECE > 1);
  Shared& shared = *(Shared*)memory;
  const int token = blockIdx.x, finished = (p.positions[token] + 1) / p.ratio, apart = 64 * gridDim.y;
  if (finished <= p.top_k || 64 * blockIdx.y >= finished) return await_inputs();

  // A lane has one piece, and looks its page up a turn early. The keys are older than the queries' GEMM.
  const int* pages = p.page_table + (size_t)p.rows[token] * p.table_stride;
  const bool fetches = threadIdx.x < 64 / PIECE;
  const auto piece = [&](int first) { return min(first + PIECE * (int)threadIdx.x, (finished - 1) / PIECE * PIECE); };
  const auto page_for = [&](int first) { return fetches ? __ldcg(pages + piece(first) / PER_PAGE) : 0; };
  const auto fetch = [&](int stage, int first, int page) {
    if (!fetches || first >= finished) return;
    const unsigned filled = shared_address(shared.filled + stage);
    arrive_expecting(filled, PIECE * ENTRY_BYTES);
    copy_bytes(shared_address(shared.keys[stage]) + threadIdx.x * PIECE * ENTRY_BYTES,
               p.cache + ((size_t)page * PER_PAGE + piece(first) % PER_PAGE) * ENTRY_BYTES, PIECE * ENTRY_BYTES, filled,
               cache_policy(gridDim.y > 1));  // the many tokens of a prompt share their keys
  };
  int early[STAGES + 1];
  UNROLLED for (int turn = 0; turn <= STAGES; ++turn) early[turn] = page_for(64 * blockIdx.y + turn * apart);
  if (threadIdx.x < STAGES) make_barrier(shared_address(shared.filled + threadIdx.x), 64 / PIECE), fence_shared();
  __syncwarp();
  UNROLLED for (int turn = 0; turn < STAGES; ++turn) fetch(turn, 64 * blockIdx.y + turn * apart, early[turn]);
  await_inputs();
  float gains[16];
  UNROLLED for (int i = 0; i < 16; ++i) {
    const int head = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    gains[i] = head < p.heads ? p.weights[(size_t)token * p.weights_stride + head] : 0;
  }
  load_queries(shared.queries, p);

  int page = early[STAGES], stage = 0, parity = 0;
  ROLLED for (int first = 64 * blockIdx.y; first < finished; first += apart) {
    uint4 left[8];
    float products[32];
    await_phase(shared_address(shared.filled + stage), parity);
    Keys(shared.keys[stage]).widen(left);
    __syncthreads();
    fetch(stage, first + STAGES * apart, page), page = page_for(first + (STAGES + 1) * apart);
    if (++stage == STAGES) stage = 0, parity ^= 1;
    multiply_held<Held::FP16>(products, left, chunk_number(shared.queries), 64 * 128 / 16);
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      float score = 0;
      UNROLLED for (int i = 0; i < 16; ++i) score += fmaxf(products[i / 2 * 4 + 2 * lower + i % 2], 0) * gains[i];
      score = sum_of_row(score);
      if (const int key = first + own_key(lower); key < finished) p.scores[(size_t)token * p.stride + key] = score;
    }
  }
}
