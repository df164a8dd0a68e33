// Attention of up to 64 heads over a window and compressed entries: compressed_attention.py's first kernel, for packed
// vectors of 448 FP8 and 64 BF16 values. Bound by arithmetic.
//
// A turn takes 64 keys. One warp group gathers them and widens them to fp16, a turn ahead. Another scores them and
// mixes the first half of their columns, and a third mixes the second half.

struct Problem {
  const uint4* queries;
  const char *ring, *fresh, *cache;
  const int *rows, *positions, *before, *after, *page_table, *chosen;
  const float* angles;
  unsigned short* partials;
  float* lse;
  float eps, scale;  // for powers of two
  int ring_length, fresh_stride, span, to_run_end, table_stride, chosen_stride, most_chosen, ratio, per_page;
  int heads, splits;
};

constexpr int STAGES = 2, STRIP_BYTES = 64 * 128, STRIP_CHUNKS = STRIP_BYTES / 16;  // a strip is 64 by 64 values
constexpr int EXACT_AT = 448, SCALES_AT = 576;  // in an entry of ENTRY_BYTES

struct Shared {
  char queries[8][STRIP_BYTES], keys[STAGES][8][STRIP_BYTES], weights[STAGES][STRIP_BYTES];
  float decays[STAGES][64], inverse_masses[STAGES][64];
  unsigned long long filled[STAGES], scored[STAGES], emptied[STAGES];
};

// The keys are numbered from the window's end backwards, and then through the chosen entries.
struct Token {
  int number, row, position, ahead, in_window, in_run, count, first_key;

  DEVICE Token(const Problem& p) : number(blockIdx.x / p.splits), first_key(blockIdx.x % p.splits * 64) {
    row = p.rows[number], position = p.positions[number], ahead = p.to_run_end ? p.after[number] : 0;
    in_window = min(position + ahead + 1, p.span), in_run = p.before[number] + ahead;
    count = in_window + min((position + 1) / p.ratio, p.most_chosen);
  }
};

DEVICE void await_turn(unsigned long long* barriers, unsigned turn) {
  await_phase(shared_address(barriers + turn % STAGES), turn / STAGES & 1);
}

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
    const int apart = 64 * p.splits, back = key;
    const char* start = p.cache + ((size_t)page * p.per_page + (unsigned)entry % p.per_page) * ENTRY_BYTES;
    key += apart, entry = next_entry;
    if (listed(token, key)) page = __ldcg(p.page_table + (size_t)token.row * p.table_stride + entry / p.per_page);
    if (listed(token, key + apart))
      next_entry = __ldcg(p.chosen + (size_t)token.number * p.chosen_stride + (key + apart - token.in_window));
    if (back >= token.in_window) return back < token.count ? start : nullptr;
    if (back <= token.in_run) return p.fresh + (long long)(token.number + token.ahead - back) * p.fresh_stride;
    const unsigned position = token.position + token.ahead - back;
    return p.ring + ((size_t)token.row * p.ring_length + position % p.ring_length) * ENTRY_BYTES;
  }
};

// An eighth of each of a key's strips.
struct Packed {
  uint2 rounded[7], scales;
  uint4 exact;

  DEVICE void load(const char* entry) {
    *this = {};
    if (!entry) return;
    UNROLLED for (int strip = 0; strip < 7; ++strip)
      rounded[strip] = __ldcg((const uint2*)entry + 8 * strip + threadIdx.x % 8);
    exact = __ldcg((const uint4*)(entry + EXACT_AT) + threadIdx.x % 8);
    scales = __ldcg((const uint2*)(entry + SCALES_AT));
  }

  DEVICE void widen(char* target) const {
    UNROLLED for (int strip = 0; strip < 7; ++strip) {
      const float power = __uint_as_float(((strip < 4 ? scales.x : scales.y) >> strip % 4 * 8 & 255) << 23);
      const float both[] = {power, power};
      const auto scaled = [scale = two_fp16(both)](unsigned narrow) {
        unsigned wide = fp16_of_fp8(narrow);
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(wide) : "r"(scale));
        return wide;
      };
      const auto [x, y] = rounded[strip];
      *(uint4*)(target + strip * STRIP_BYTES) = {scaled(x), scaled(x >> 16), scaled(y), scaled(y >> 16)};
    }
    *(uint4*)(target + 7 * STRIP_BYTES) = {
        fp16_of_bf16(exact.x), fp16_of_bf16(exact.y), fp16_of_bf16(exact.z), fp16_of_bf16(exact.w)};
  }
};

// A warp has 16 keys. They and the choice among them are at least two kernels old, so this does not wait.
DEVICE void gather(Shared& shared, const Problem& p, const Token& token) {
  const int lane = threadIdx.x % 32, first = threadIdx.x % 128 / 32 * 16, apart = 64 * p.splits;
  Lookup lookup{token.first_key + first + lane % 16 - 2 * apart};
  ROLLED for (int early = 0; early < 2; ++early) lookup.advance(p, token);
  Packed held[4];
  const auto load = [&](int i, const char* entries) {
    held[i].load((const char*)__shfl_sync(~0u, (size_t)entries, 4 * i + lane / 8));
  };
  const char* entries = lookup.advance(p, token);
  UNROLLED for (int i = 0; i < 4; ++i) load(i, entries);
  ROLLED for (int key = token.first_key, turn = 0; key < token.count; key += apart, ++turn) {
    entries = lookup.advance(p, token);
    await_turn(shared.emptied, turn + STAGES);
    UNROLLED for (int i = 0; i < 4; ++i) {
      held[i].widen(shared.keys[turn % STAGES][0] + swizzled(first + 4 * i + lane / 8, lane % 8));
      load(i, entries);
    }
    fence_shared();
    end_turn(shared.filled, turn);
  }
}

// A warp norms and rotates eight heads. The last eight lanes have the rotary columns.
DEVICE void await_queries(Shared& shared, const Problem& p, const Token& token) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 8;
  const float4* angles = (const float4*)(p.angles + (size_t)token.position * 64) + lane % 8;
  const float4 turns[] = {lane < 24 ? float4{1, 1, 1, 1} : angles[0], lane < 24 ? float4{} : angles[8]};
  await_inputs();
  uint4 loaded[8][2] = {};
  UNROLLED for (int row = 0; row < 8; ++row) UNROLLED for (int half = 0; half < 2; ++half)
    if (const int head = blockIdx.y * 64 + first + row; head < p.heads)
      loaded[row][half] = __ldcg(p.queries + ((size_t)token.number * p.heads + head) * 64 + 32 * half + lane);
  UNROLLED for (int row = 0; row < 8; ++row) {
    float values[2][8], squares = 0;
    UNROLLED for (int half = 0; half < 2; ++half) {
      eight_floats(values[half], loaded[row][half]);
      UNROLLED for (float value : values[half]) squares += value * value;
    }
    const float factor = rsqrtf(sum_of_warp(squares) / 512 + p.eps) * p.scale;
    UNROLLED for (int i = 0; i < 4; ++i) {
      const float cos = (&turns[0].x)[i], sin = (&turns[1].x)[i], even = values[1][2 * i], odd = values[1][2 * i + 1];
      values[1][2 * i] = even * cos - odd * sin, values[1][2 * i + 1] = odd * cos + even * sin;
    }
    UNROLLED for (int half = 0; half < 2; ++half) {
      float* own = values[half];
      UNROLLED for (float& value : values[half]) value *= factor;
      *(uint4*)(shared.queries[4 * half + lane / 8] + swizzled(first + row, lane % 8)) = {
          two_fp16(own), two_fp16(own + 2), two_fp16(own + 4), two_fp16(own + 6)};
    }
  }
  fence_shared();
  asm volatile("bar.sync 1, 256;" ::: "memory");
}

DEVICE int upper_row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }

struct Softmax {
  float peak[2] = {NO_PEAK, NO_PEAK}, mass[2] = {};

  DEVICE void score(Shared& shared, unsigned turn, int keys) {
    const int stage = turn % STAGES, lane = threadIdx.x % 32;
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
    if (keys < 64) UNROLLED for (int i = 0; i < 32; ++i)
      if (i / 4 * 8 + lane % 4 * 2 + i % 2 >= keys) scores[i] = 2 * NO_PEAK;
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const auto own = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * lower + i % 2]; };
      float higher = peak[lower], added = 0;
      UNROLLED for (int i = 0; i < 16; ++i) higher = fmaxf(higher, own(i));
      UNROLLED for (int apart = 1; apart < 4; apart *= 2) higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, apart));
      const float decay = power_of_two(peak[lower] - higher);
      UNROLLED for (int i = 0; i < 16; ++i) added += own(i) = power_of_two(own(i) - higher);
      peak[lower] = higher, mass[lower] = mass[lower] * decay + sum_of_row(added);
      const int row = upper_row() + 8 * lower;
      UNROLLED for (int j = 0; j < 8; ++j)
        ((unsigned*)(shared.weights[stage] + swizzled(row, j)))[lane % 4] = two_fp16(&own(2 * j));
      shared.decays[stage][row] = decay, shared.inverse_masses[stage][row] = __frcp_rn(mass[lower]);
    }
    fence_shared();
    end_turn(shared.scored, turn);
  }
};

template <int HALF> DEVICE void attend(Shared& shared, const Problem& p, const Token& token) {
  Softmax softmax;
  float mixed[128] = {};
  unsigned turn = 0;
  ROLLED for (int key = token.first_key; key < token.count; key += 64 * p.splits, ++turn) {
    const int stage = turn % STAGES;
    if (HALF == 0) softmax.score(shared, turn, token.count - key);
    await_turn(shared.scored, turn);
    const float decays[] = {shared.decays[stage][upper_row()], shared.decays[stage][upper_row() + 8]};
    UNROLLED for (int i = 0; i < 128; ++i) mixed[i] *= decays[i / 2 % 2];
    pin(mixed), begin_products();
    UNROLLED for (int k = 0; k < 4; ++k)
      add_strips<true>(mixed, chunk_number(shared.weights[stage]) + 2 * k,
                       chunk_number(shared.keys[stage][4 * HALF]) + 128 * k);
    end_products();
    finish_products(mixed);
    end_turn(shared.emptied, turn);
  }
  UNROLLED for (int lower = 0; lower < 2; ++lower) {
    const int row = upper_row() + 8 * lower, head = blockIdx.y * 64 + row;
    const size_t place = (size_t)blockIdx.x * p.heads + head;
    store_bf16_row(mixed, lower, shared.inverse_masses[(turn - 1) % STAGES][row], p.partials + place * 512 + 256 * HALF,
                   head < p.heads ? 256 : 0);
    if (HALF == 0 && head < p.heads) p.lse[place] = softmax.peak[lower] + __log2f(softmax.mass[lower]);
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void compressed_attention(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES);
  Shared& shared = *(Shared*)memory;
  const Token token(p);
  if (token.first_key >= token.count) {
    await_inputs();
    const int head = blockIdx.y * 64 + threadIdx.x;
    if (threadIdx.x < 64 && head < p.heads) p.lse[(size_t)blockIdx.x * p.heads + head] = -__int_as_float(0x7F800000);
    return;
  }
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), 4);
    make_barrier(shared_address(shared.scored + threadIdx.x), 4);
    make_barrier(shared_address(shared.emptied + threadIdx.x), 8);
  }
  __syncthreads();
  const int group = uniform(threadIdx.x / 128);
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 136;");
    return gather(shared, p, token);
  }
  await_queries(shared, p, token);
  if (group == 1) return attend<1>(shared, p, token);
  asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
  attend<0>(shared, p, token);
}
