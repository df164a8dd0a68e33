// The indexer's scores of compressed entries, for up to 64 heads and packed keys of 128 FP8 values. Bound by memory.
//
// A block is a warp group with one token. Keys go from memory straight to the registers that the tensor cores read, 64
// at a time. A thread gets neighbouring columns of a key, so the queries' columns are dealt out likewise.

struct Problem {
  const uint4* queries;
  const float* weights;
  const char* cache;
  const int *rows, *positions, *page_table;
  float* scores;
  int heads, weights_stride, table_stride, stride, top_k, ratio;
};

constexpr int AHEAD = 3;  // the turns by which keys are asked into L2

// A thread's quarter of each of two keys' two groups.
struct Keys {
  uint4 values[2][2];
  unsigned short scales[2];

  DEVICE void load(const char* const (&entries)[2]) {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      UNROLLED for (int group = 0; group < 2; ++group)
        values[lower][group] = __ldcg((const uint4*)entries[lower] + 4 * group + threadIdx.x % 4);
      scales[lower] = __ldcg((const unsigned short*)(entries[lower] + 128));
    }
  }

  DEVICE void widen(uint4 (&left)[8]) const {
    UNROLLED for (int group = 0; group < 2; ++group) {
      const unsigned upper_scale = fp16_of_e8m0(scales[0] >> 8 * group);
      const unsigned lower_scale = fp16_of_e8m0(scales[1] >> 8 * group);
      UNROLLED for (int k = 0; k < 4; ++k) {
        const unsigned upper = (&values[0][group].x)[k], lower = (&values[1][group].x)[k];
        left[4 * group + k] = {scaled_fp16(upper, upper_scale), scaled_fp16(lower, lower_scale),
                               scaled_fp16(upper >> 16, upper_scale), scaled_fp16(lower >> 16, lower_scale)};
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
  extern __shared__ __align__(1024) char queries[];
  const int token = blockIdx.x, finished = (p.positions[token] + 1) / p.ratio, apart = 64 * gridDim.y;
  if (finished <= p.top_k || 64 * blockIdx.y >= finished) return await_inputs();
  const int* pages = p.page_table + (size_t)p.rows[token] * p.table_stride;
  const int upper_key = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const auto entry = [&](int first, int lower) -> unsigned { return min(first + upper_key + 8 * lower, finished - 1); };
  const auto page = [&](int first, int lower) { return __ldcg(pages + entry(first, lower) / PER_PAGE); };
  const auto start = [&](int page, int first, int lower) {
    return p.cache + ((size_t)page * PER_PAGE + entry(first, lower) % PER_PAGE) * ENTRY_BYTES;
  };
  // The four lanes that share two keys each ask for one end of one.
  const int own = threadIdx.x % 2, first_key = 64 * blockIdx.y;
  const auto ask_early = [&](int page, int first) { prefetch(start(page, first, own) + threadIdx.x / 2 % 2 * 128); };
  const bool asks = gridDim.y > 1;  // the many tokens of a prompt share their keys, and find them in L2
  int next_pages[] = {page(first_key, 0), page(first_key, 1), 0};
  if (asks) {
    int early[AHEAD];
    UNROLLED for (int turn = 0; turn < AHEAD; ++turn) early[turn] = page(first_key + turn * apart, own);
    next_pages[2] = page(first_key + AHEAD * apart, own);
    UNROLLED for (int turn = 0; turn < AHEAD; ++turn) ask_early(early[turn], first_key + turn * apart);
  }
  Keys keys;
  const auto fetch = [&](int first) {
    keys.load({start(next_pages[0], first, 0), start(next_pages[1], first, 1)});
    UNROLLED for (int lower = 0; lower < 2; ++lower) next_pages[lower] = page(first + apart, lower);
    if (asks) ask_early(next_pages[2], first + AHEAD * apart), next_pages[2] = page(first + (AHEAD + 1) * apart, own);
  };
  await_inputs();
  float gains[16];
  UNROLLED for (int i = 0; i < 16; ++i) {
    const int head = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    gains[i] = head < p.heads ? p.weights[(size_t)token * p.weights_stride + head] : 0;
  }
  load_queries(queries, p);
  fetch(first_key);

  ROLLED for (int first = first_key; first < finished; first += apart) {
    uint4 left[8];
    float products[32];
    keys.widen(left);
    if (first + apart < finished) fetch(first + apart);
    multiply_held<true>(products, left, chunk_number(queries), 64 * 128 / 16);
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      float score = 0;
      UNROLLED for (int i = 0; i < 16; ++i) score += fmaxf(products[i / 2 * 4 + 2 * lower + i % 2], 0) * gains[i];
      score = sum_of_row(score);
      if (const int key = first + upper_key + 8 * lower; key < finished)
        p.scores[(size_t)token * p.stride + key] = score;
    }
  }
}
