// Attention of up to 64 heads over a window and compressed entries: both kernels of compressed_attention.py, for packed
// vectors of 448 FP8 and 64 BF16 values. Bound by arithmetic.
//
// A turn takes 64 keys. Two warp groups gather them and widen them to fp16, a turn ahead. Two more each mix half of
// their columns, once the first of those has scored them. The SPLITS blocks of a cluster share a token's keys, and then
// merge their results through shared memory. The compiler is also given the GROUP to quantise those by, or 0.

struct Problem {
  const uint4* queries;
  const char *ring, *fresh, *cache;
  const int *rows, *positions, *before, *after, *page_table, *chosen;
  const float *angles, *sinks;
  char* out;  // [groups of heads, tokens, `per_group` heads, 512]
  float* out_scales;
  float eps, scale;  // for powers of two
  int ring_length, fresh_stride, span, to_run_end, table_stride, chosen_stride, most_chosen, ratio;
  int heads, per_group, power_of_two;
};

constexpr int STAGES = 2, STRIP_BYTES = 64 * 128, STRIP_CHUNKS = STRIP_BYTES / 16;  // a strip is 64 by 64 values
constexpr int WARPS = 8;  // that mix, and as many that gather
constexpr int MERGERS = SPLITS > 1 ? WARPS : 2 * WARPS;  // with all of the heads to write, those that gather help
constexpr int APART = 64 * SPLITS;  // a block's turns, in keys
constexpr int EXACT_AT = 448, SCALES_AT = 576;  // in an entry of ENTRY_BYTES

// The result takes the place of the queries.
struct Shared {
  char queries[8][STRIP_BYTES], keys[STAGES][8][STRIP_BYTES], weights[STAGES][STRIP_BYTES];
  float decays[STAGES][64], peaks[64], masses[64], sinks[64];
  unsigned long long filled[STAGES], scored[STAGES], emptied[STAGES];
};

// The keys are numbered from the window's end backwards, and then through the chosen entries.
struct Token {
  int number, row, position, ahead, in_window, in_run, count, first_key;

  DEVICE Token(const Problem& p) : number(blockIdx.x / SPLITS), first_key(blockIdx.x % SPLITS * 64) {
    row = p.rows[number], position = p.positions[number], ahead = p.to_run_end ? p.after[number] : 0;
    in_window = min(position + ahead + 1, p.span), in_run = p.before[number] + ahead;
    count = in_window + min((position + 1) / p.ratio, p.most_chosen);
  }
};

DEVICE void end_turn(unsigned long long* barriers, unsigned turn) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) arrive(shared_address(barriers + turn % STAGES));
}

// Finding a chosen entry takes two loads, one after the other, so each has a turn to itself. A lane has one key.
struct Lookup {
  int key, entry = 0, page = 0, next_entry = 0;

  DEVICE bool listed(const Token& token, int number) const { return number >= token.in_window && number < token.count; }

  // Null past the last key.
  DEVICE const char* advance(const Problem& p, const Token& token) {
    const int back = key;
    const char* start = p.cache + ((size_t)page * PER_PAGE + (unsigned)entry % PER_PAGE) * ENTRY_BYTES;
    key += APART, entry = next_entry;
    if (listed(token, key)) page = __ldcg(p.page_table + (size_t)token.row * p.table_stride + entry / PER_PAGE);
    if (listed(token, key + APART))
      next_entry = __ldcg(p.chosen + (size_t)token.number * p.chosen_stride + (key + APART - token.in_window));
    if (back >= token.in_window) return back < token.count ? start : nullptr;
    if (back <= token.in_run) return p.fresh + (long long)(token.number + token.ahead - back) * p.fresh_stride;
    const unsigned position = token.position + token.ahead - back;
    return p.ring + ((size_t)token.row * p.ring_length + position % p.ring_length) * ENTRY_BYTES;
  }
};

// An eighth of a key: a quarter of every other of its first six strips, and an eighth of the last two.
struct Packed {
  uint4 quarters[3], exact;
  uint2 eighth, scales;

  // Entries straddle the cache's sectors, so L1 saves asking for many twice.
  DEVICE void load(const char* entry) {
    *this = {};
    if (!entry) return;
    UNROLLED for (int pair = 0; pair < 3; ++pair)
      quarters[pair] = __ldca((const uint4*)entry + 8 * pair + threadIdx.x % 8);
    eighth = __ldca((const uint2*)entry + 8 * 6 + threadIdx.x % 8);
    exact = __ldca((const uint4*)(entry + EXACT_AT) + threadIdx.x % 8);
    scales = __ldca((const uint2*)(entry + SCALES_AT));
  }

  DEVICE void widen(char* strips, int row) const {
    const int own = threadIdx.x % 8, odd = own / 4;
    const auto store = [&](int strip, int chunk, unsigned x, unsigned y, unsigned scale) {
      *(uint4*)(strips + strip * STRIP_BYTES + swizzled(row, chunk)) = {
          scaled_fp16(x, 0, scale), scaled_fp16(x, 1, scale), scaled_fp16(y, 0, scale), scaled_fp16(y, 1, scale)};
    };
    UNROLLED for (int pair = 0; pair < 3; ++pair) {  // the odd strip's lanes go backwards, to spread over the banks
      const unsigned scale = fp16_of_e8m0((pair < 2 ? scales.x : scales.y) >> pair % 2 * 16 + 8 * odd);
      const auto [x, y, z, w] = quarters[pair];
      store(2 * pair + odd, own % 4 * 2 + odd, odd ? z : x, odd ? w : y, scale);
      store(2 * pair + odd, own % 4 * 2 + !odd, odd ? x : z, odd ? y : w, scale);
    }
    store(6, own, eighth.x, eighth.y, fp16_of_e8m0(scales.y >> 16));
    *(uint4*)(strips + 7 * STRIP_BYTES + swizzled(row, own)) = {
        fp16_of_bf16(exact.x), fp16_of_bf16(exact.y), fp16_of_bf16(exact.z), fp16_of_bf16(exact.w)};
  }
};

// A warp has eight keys, which go to L2 in one turn, to registers in the next, and then to shared memory. They and the
// choice among them are older than the queries' GEMM, so this does not wait.
DEVICE void gather(Shared& shared, const Problem& p, const Token& token) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 % WARPS * 8;
  Lookup lookup{token.first_key + first + lane % 8 - 2 * APART};
  const char* entries;
  Packed held[2];
  ROLLED for (int turn = -4; token.first_key + turn * APART < token.count; ++turn) {
    if (turn >= 0) {
      await_turn(shared.emptied, turn + STAGES);
      UNROLLED for (int i = 0; i < 2; ++i) held[i].widen(shared.keys[turn % STAGES][0], first + 4 * i + lane / 8);
      fence_shared();  // waits for loads too, so none is under way here
      end_turn(shared.filled, turn);
    }
    const char* coming = lookup.advance(p, token);
    if (turn >= -1) UNROLLED for (int i = 0; i < 2; ++i)
      held[i].load((const char*)__shfl_sync(~0u, (size_t)entries, 4 * i + lane / 8));
    entries = coming;
    if (turn >= -1 && entries) UNROLLED for (int line = 0; line < 2; ++line)
      prefetch(entries + min(128 * (lane / 8 + 4 * line), SCALES_AT));
  }
}

// A warp takes one head at a time, and a lane has eight columns of each half. The last eight lanes' second ones turn.
struct Columns {
  float4 cos = {1, 1, 1, 1}, sin = {};

  DEVICE Columns(const Problem& p, const Token& token) {
    const float4* angles = (const float4*)(p.angles + (size_t)token.position * 64) + threadIdx.x % 8;
    if (threadIdx.x % 32 >= 24) cos = angles[0], sin = angles[8];
  }

  DEVICE static uint4* of(Shared& shared, int row, int half) {
    return (uint4*)(shared.queries[4 * half + threadIdx.x % 32 / 8] + swizzled(row, threadIdx.x % 8));
  }

  DEVICE void turn(float (&values)[8], float sign) const {
    UNROLLED for (int i = 0; i < 4; ++i) {
      const float even = values[2 * i], odd = values[2 * i + 1], c = (&cos.x)[i], s = sign * (&sin.x)[i];
      values[2 * i] = even * c - odd * s, values[2 * i + 1] = odd * c + even * s;
    }
  }
};

DEVICE void sync_warps() { sync_threads<32 * WARPS>(1); }

// Norms and rotates them.
DEVICE void await_queries(Shared& shared, const Problem& p, const Token& token) {
  const Columns columns(p, token);
  const auto head = [&](int row) { return min(blockIdx.y * 64 + row, p.heads - 1); };
  if (threadIdx.x < 64) copy_float(shared.sinks + threadIdx.x, p.sinks + head(threadIdx.x));
  await_inputs();
  ROLLED for (int row = threadIdx.x / 32; row < 64; row += WARPS) UNROLLED for (int half = 0; half < 2; ++half)
    copy_chunk(shared_address(Columns::of(shared, row, half)), (const char*)(p.queries + 32 * half + threadIdx.x % 32),
               token.number * p.heads + head(row), 1024, 16);
  finish_copies();
  _Pragma("unroll 2") for (int row = threadIdx.x / 32; row < 64; row += WARPS) {
    float values[2][8], squares = 0;
    UNROLLED for (int half = 0; half < 2; ++half) {
      eight_floats(values[half], *Columns::of(shared, row, half));
      UNROLLED for (float value : values[half]) squares += value * value;
    }
    const float factor = rsqrtf(sum_of_warp(squares) / 512 + p.eps) * p.scale;
    columns.turn(values[1], 1);
    UNROLLED for (int half = 0; half < 2; ++half) {
      float* own = values[half];
      UNROLLED for (float& value : values[half]) value *= factor;
      *Columns::of(shared, row, half) = {two_fp16(own), two_fp16(own + 2), two_fp16(own + 4), two_fp16(own + 6)};
    }
  }
  fence_shared();
  sync_warps();
}

DEVICE int upper_row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

DEVICE void score(WideSoftmax& softmax, Shared& shared, unsigned turn, int keys) {
  const int stage = turn % STAGES;
  const unsigned queries = chunk_number(shared.queries), entries = chunk_number(shared.keys[stage]);
  float scores[32];
  await_turn(shared.filled, turn);
  begin_products();
  UNROLLED for (int k = 0; k < 32; ++k) {
    const unsigned offset = k / 4 * STRIP_CHUNKS + k % 4 * 2;
    add_fp16_product(scores, queries + offset, entries + offset, k);
  }
  end_products();
  finish_products(scores);
  softmax.weigh<true>(scores, keys, turn == 0, {1, 1}, shared.weights[stage], shared.decays[stage]);
  fence_shared();
  end_turn(shared.scored, turn);
}

template <bool SCORES> DEVICE void mix(Shared& shared, const Token& token) {
  constexpr int HALF = !SCORES;
  WideSoftmax softmax;
  float mixed[2][64] = {};  // one product as wide as both would need more registers than the block starts with
  unsigned turn = 0;
  ROLLED for (int key = token.first_key; key < token.count; key += APART, ++turn) {
    const int stage = turn % STAGES;
    if (SCORES) score(softmax, shared, turn, token.count - key);
    await_turn(shared.scored, turn);
    const float decays[] = {shared.decays[stage][upper_row()], shared.decays[stage][upper_row() + 8]};
    if (turn && __any_sync(~0u, decays[0] != 1 || decays[1] != 1))
      UNROLLED for (auto& sums : mixed) UNROLLED for (int i = 0; i < 64; ++i) sums[i] *= decays[i / 2 % 2];
    UNROLLED for (auto& sums : mixed) pin(sums);
    begin_products();
    UNROLLED for (int k = 0; k < 4; ++k) UNROLLED for (int quarter = 0; quarter < 2; ++quarter)
      add_strips(mixed[quarter], chunk_number(shared.weights[stage]) + 2 * k,
                 chunk_number(shared.keys[stage][4 * HALF + 2 * quarter]) + 128 * k);
    end_products();
    finish_products(mixed[0]), pin(mixed[1]);
    end_turn(shared.emptied, turn);
  }
  const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
  UNROLLED for (int k = 0; k < 16; ++k)
    store_fragment(shared_address(shared.queries[4 * HALF + k / 4]) + swizzled(row, k % 4 * 2 + lane / 16),
                   mixed[k / 8] + k % 8 * 8);
  if (SCORES) UNROLLED for (int lower = 0; lower < 2; ++lower) {
    shared.peaks[upper_row() + 8 * lower] = softmax.peaks[lower];
    shared.masses[upper_row() + 8 * lower] = sum_of_row(softmax.masses[lower]);
  }
}

DEVICE void sync_splits() {
  if (SPLITS > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else sync_threads<32 * MERGERS>(2);
}

// Each block takes a share of the heads. A sink is one more key, with a value of zeros.
DEVICE void merge(Shared& shared, const Problem& p, const Token& token) {
  const Columns columns(p, token);
  Shared* splits[SPLITS];
  UNROLLED for (int rank = 0; rank < SPLITS; ++rank)
    if (SPLITS == 1) splits[rank] = &shared;
    else asm("mapa.u64 %0, %1, %2;" : "=l"(splits[rank]) : "l"(&shared), "r"(rank));
  sync_splits();
  const int rows = min(p.heads - blockIdx.y * 64, 64), first = uniform(threadIdx.x / 32) * SPLITS + blockIdx.x % SPLITS;
  _Pragma("unroll 2") for (int row = first; row < rows; row += MERGERS * SPLITS) {
    const float sink = shared.sinks[row] * LOG2_E;
    float peak = sink, values[2][8] = {};
    UNROLLED for (Shared* split : splits) peak = fmaxf(peak, split->peaks[row]);
    float mass = power_of_two(sink - peak);
    UNROLLED for (Shared* split : splits) {
      const float share = power_of_two(split->peaks[row] - peak);
      mass += share * split->masses[row];
      UNROLLED for (int half = 0; half < 2; ++half) {
        float own[8];
        eight_floats(own, *Columns::of(*split, row, half));
        UNROLLED for (int i = 0; i < 8; ++i) values[half][i] += share * own[i];
      }
    }
    columns.turn(values[1], -1);
    const unsigned head = blockIdx.y * 64 + row, group = head / p.per_group;
    const size_t place = (size_t)(group * (gridDim.x / SPLITS - 1) + token.number) * p.per_group + head;
    UNROLLED for (int half = 0; half < 2; ++half) {
      UNROLLED for (float& value : values[half]) value *= reciprocal(mass);
      store_eight<GROUP>(values[half], p.out, p.out_scales, 64 * place + 32 * half + threadIdx.x % 32, p.power_of_two);
    }
  }
  if (SPLITS > 1) sync_splits();  // the others may still be reading
}

extern "C" __global__ __launch_bounds__(512, 1) void compressed_attention(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES);
  Shared& shared = *(Shared*)memory;
  const Token token(p);
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), WARPS);
    make_barrier(shared_address(shared.scored + threadIdx.x), 4);
    make_barrier(shared_address(shared.emptied + threadIdx.x), WARPS);
  }
  __syncthreads();
  const int group = uniform(threadIdx.x / 128);
  if (group >= 2) {
    give_up_registers<80>();
    gather(shared, p, token);
    if (MERGERS > WARPS) merge(shared, p, token);  // its barrier stands for the wait
    return;
  }
  await_queries(shared, p, token);
  if (group == 0) take_registers<192>(), mix<true>(shared, token);
  else take_registers<160>(), mix<false>(shared, token);
  merge(shared, p, token);
}
