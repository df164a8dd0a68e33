// MLA decoding for many heads over an FP8 KV cache, with a latent of 512 and a rotary key of 64. Bound by arithmetic.
//
// Widening the cache in shared memory would take more of its speed than the tensor cores leave, so it stays in FP8.
// A block has 64 heads, and takes 64 tokens a turn. One warp group scores them in FP8, with each query as the sum of
// two FP8 terms, which hold all of a BF16's bits. Two more each mix half of the latent's columns. They widen those to
// fp16 in registers, as the left side of their products, and between turns refill the buffers.
//
// The compiler is given BY_MAP where a turn lies in one page, so that TMA can fetch it.

constexpr int STAGES = 4, STRIP_BYTES = 64 * 128, STRIP_CHUNKS = STRIP_BYTES / 16;  // a strip has 128 bytes of 64 rows
constexpr int STEPS = 576 / 32, STORED = BY_MAP ? 6 : 8;  // of the depth; those whose queries do not fit in registers

struct Shared {
  char entries[STAGES][5][STRIP_BYTES], weights[STAGES][STRIP_BYTES], queries[STORED / 2][STRIP_BYTES];
  alignas(8) float decays[STAGES][64], inverse_masses[STAGES][64];
  unsigned long long filled[STAGES], scored[STAGES];
};

DEVICE int first_head() { return blockIdx.x * 64; }

// Four BF16 values times a power of two, as their FP8 roundings and as what those leave.
DEVICE void two_terms(uint2 four, unsigned factor, unsigned& rounded, unsigned& rest) {
  unsigned short terms[2][2];
  UNROLLED for (int half = 0; half < 2; ++half) {
    unsigned pair = half ? four.y : four.x;
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
    asm("{ .reg .b32 back; cvt.rn.satfinite.e4m3x2.f16x2 %0, %2; cvt.rn.f16x2.e4m3x2 back, %0;"
        " sub.f16x2 back, %2, back; cvt.rn.satfinite.e4m3x2.f16x2 %1, back; }"
        : "=h"(terms[0][half]), "=h"(terms[1][half]) : "r"(fp16_of_bf16(pair)));
  }
  rounded = __byte_perm(terms[0][0], terms[0][1], 0x5410), rest = __byte_perm(terms[1][0], terms[1][1], 0x5410);
}

struct Queries {
  unsigned held[2][STEPS - STORED][4];  // the rest, and then the rounded term
  float scales[2];

  DEVICE void load(Shared& shared, const PagedAttention& p, int token) {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const int row = WideSoftmax::own_head(lower), head = min(first_head() + row, p.heads - 1);
      const uint2* source = (const uint2*)p.queries + ((size_t)token * p.heads + head) * 144 + threadIdx.x % 4;
      uint2 fours[2 * STEPS];
      UNROLLED for (int i = 0; i < 2 * STEPS; ++i) fours[i] = __ldcg(source + 4 * i);
      if (!lower) UNROLLED for (int line = 0; line < 9; line += 4)
        prefetch(source + (head + 8 < p.heads) * 8 * 144 + 16 * min(line + threadIdx.x % 4, 8));
      unsigned largest = 0;
      UNROLLED for (uint2 four : fours)
        asm("max.xorsign.abs.bf16x2 %0, %0, %1; max.xorsign.abs.bf16x2 %0, %0, %2;"
            : "+r"(largest) : "r"(four.x), "r"(four.y));
      // The largest value goes to between 128 and 256. The floor keeps a score of -1e30 far below any other.
      unsigned exponent = max(max(largest >> 7 & 255, largest >> 23 & 255), 90u);
      UNROLLED for (int apart = 1; apart < 4; apart *= 2)
        exponent = max(exponent, __shfl_xor_sync(~0u, exponent, apart));
      scales[lower] = p.scale * __uint_as_float(exponent - 7 << 23);
      unsigned own = swizzled(row, 0) + threadIdx.x % 4 * 4;
      asm volatile("" : "+r"(own));  // or the compiler keeps every address in a register from split to split
      UNROLLED for (int i = 0; i < 2 * STEPS; ++i) {
        unsigned terms[2];
        two_terms(fours[i], (261 - exponent) * 0x00800080u, terms[1], terms[0]);
        UNROLLED for (int term = 0; term < 2; ++term) {
          if (i < 2 * STORED) *(unsigned*)(shared.queries[i / 4] + (own ^ 64 * term + i % 4 * 16)) = terms[term];
          else held[term][i / 2 - STORED][i % 2 * 2 + lower] = terms[term];
        }
      }
    }
    fence_shared();
    sync_group(0);
  }

  // FP8 products are added with 14 bits, so the small terms come first, and the rotary columns last.
  DEVICE void start_scoring(float (&sums)[32], Shared& shared, int stage) const {
    const unsigned entries = chunk_number(shared.entries[stage]);
    begin_products();
    UNROLLED for (int term = 0; term < 2; ++term) UNROLLED for (int k = 0; k < STEPS; ++k) {
      const unsigned keys = entries + k / 4 * STRIP_CHUNKS + k % 4 * 2;
      const unsigned stored = chunk_number(shared.queries) + k / 2 * STRIP_CHUNKS + 4 * term + k % 2 * 2;
      if (k < STORED) add_product<true>(sums, stored, keys, term || k);
      else add_held<Held::E4M3>(sums, held[term][max(k - STORED, 0)], operand(keys), true);
    }
    end_products();
  }
};

DEVICE void score(Shared& shared, const PagedAttention& p, int first, int last) {
  const int lane = threadIdx.x % 32;
  const unsigned fragments = swizzled(threadIdx.x / 32 * 16 + lane % 16, lane / 16);
  const auto announce = [&](unsigned turn) { if (lane == 0) arrive(shared_address(shared.scored + turn % STAGES)); };
  unsigned turn = 0;
  await_inputs();
  ROLLED for (int split = first; split < last; ++split) {
    const int tokens = uniform(p.spans[split].end - p.spans[split].begin);
    Queries queries;
    queries.load(shared, p, p.spans[split].token);
    WideSoftmax softmax;
    ROLLED for (int left = tokens; left > 0; left -= 64, ++turn) {
      const int stage = turn % STAGES;
      float sums[32];
      await_turn(shared.filled, turn);
      if (!BY_MAP) fence_shared();
      queries.start_scoring(sums, shared, stage);
      // The turn before is announced only now, so that its mixing has the tensor cores during this softmax.
      if (left < tokens) announce(turn - 1);
      finish_products(sums);
      softmax.weigh(sums, left, queries.scales, shared.decays[stage]);
      UNROLLED for (int k = 0; k < 4; ++k)
        store_fragment<true>(shared_address(shared.weights[stage]) + (fragments ^ k * 32), sums + 8 * k);
      if (left <= 64) {
        softmax.finish(shared.inverse_masses[stage], p.lse + split * p.heads + first_head(), p.heads - first_head());
        // The rest of a page may hold NaNs, which a weight of zero would not silence.
        if (BY_MAP) ROLLED for (int token = left + threadIdx.x / 32; token < 64; token += 4)
          ((uint4*)shared.entries[stage][lane / 8])[8 * token + lane % 8] = {};
      }
      fence_shared();
      __syncwarp();
      if (left <= 64) announce(turn);
    }
  }
}

// The mixing threads all do this, four to a token. Its slot is looked up a turn before it is fetched.
struct Feeder {
  int split, position = 0, end = 0, table_row, page = 0;

  DEVICE int own_position() const { return position + (BY_MAP ? 0 : threadIdx.x % 256 / 4); }

  DEVICE void advance(const PagedAttention& p, int last_split) {
    if ((position += 64) >= end && split < last_split) {
      const Span span = p.spans[split++];
      position = uniform(span.begin), end = uniform(span.end), table_row = uniform(span.row) * p.table_stride;
    }
    if (own_position() < end) page = __ldcg(p.page_table + table_row + (own_position() >> p.page_bits));
  }

  DEVICE void fill(Shared& shared, const TensorMap& cache, const PagedAttention& p, int stage, int last_split) {
    if (position >= end) return;
    const unsigned filled = shared_address(shared.filled + stage), entries = shared_address(shared.entries[stage]);
    const int slot = slot_in(p, page, own_position());
    if (!BY_MAP) {
      const unsigned target = entries + swizzled(threadIdx.x % 256 / 4, threadIdx.x % 4);
      const char* source = p.kv_cache + (size_t)slot * 576 + threadIdx.x % 4 * 16;
      UNROLLED for (int i = 0; i < 9; ++i)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((target ^ i % 2 * 64) + i / 2 * STRIP_BYTES),
                     "l"(source + 64 * i), "r"(own_position() < end ? 16 : 0) : "memory");
      arrive_after_copies(filled);
    } else if (uniform(threadIdx.x / 32) == 4 && elected()) {
      arrive_expecting(filled, 5 * STRIP_BYTES);
      UNROLLED for (int strip = 0; strip < 5; ++strip)
        copy_tile(entries + strip * STRIP_BYTES, cache, 128 * strip, slot, filled, cache_policy(gridDim.x == 1));
    }
    advance(p, last_split);
  }
};

// A warp has 16 of each 64 columns. Transposing moves two bytes as one, so a thread's upper and lower rows are two
// neighbouring columns. The heads are the products' short side.
struct Mixed {
  float sums[4][32] = {};

  DEVICE void scale(const float* of_heads) {
    UNROLLED for (int j = 0; j < 8; ++j) {
      const float2 both = ((const float2*)of_heads)[4 * j + threadIdx.x % 4];
      UNROLLED for (auto& each : sums) UNROLLED for (int i = 0; i < 4; ++i) each[4 * j + i] *= i % 2 ? both.y : both.x;
    }
  }

  // One product runs while the next one's operand is widened.
  DEVICE void add(unsigned strips, unsigned weights) {
    const unsigned own = strips + swizzled(threadIdx.x % 16, threadIdx.x / 32 % 4 + threadIdx.x % 32 / 16 * 4);
    UNROLLED for (auto& each : sums) pin(each);
    UNROLLED for (int k = 0; k < 4; ++k) UNROLLED for (int strip = 0; strip < 2; ++strip) {
      unsigned narrow[4];
      load_transposed_fragment(narrow, own + strip * STRIP_BYTES + k * 16 * 128);
      UNROLLED for (int i = 0; i < 2; ++i) {
        uint4 left = eight_fp16(__byte_perm(narrow[2 * i], 0, 0x3120), __byte_perm(narrow[2 * i + 1], 0, 0x3120));
        pin(left), begin_products();
        add_held<Held::FP16>(sums[2 * strip + i], &left.x, operand(weights + 2 * k), true);
        end_products(), await_products<1>();
      }
    }
    await_products<0>();
    UNROLLED for (auto& each : sums) pin(each);
  }

  DEVICE void write(const PagedAttention& p, int split, int half) const {
    const int head = first_head() + threadIdx.x % 4 * 2;
    unsigned* out = (unsigned*)p.partials + ((size_t)split * p.heads + head) * 256 + 128 * half + threadIdx.x % 128 / 4;
    UNROLLED for (int i = 0; i < 16; ++i) {
      const int later = i / 2 * 8 + i % 2;
      if (head + later < p.heads) UNROLLED for (int part = 0; part < 4; ++part) {
        const float pair[] = {sums[part][i / 2 * 4 + i % 2], sums[part][i / 2 * 4 + i % 2 + 2]};
        out[256 * later + 32 * part] = two_bf16(pair);
      }
    }
  }
};

DEVICE void mix(Shared& shared, const TensorMap& cache, const PagedAttention& p, int first, int last, int half) {
  // The cache was written at least two kernels ago, so its first tokens need not wait for the queries.
  if (!BY_MAP) await_inputs();  // but a selection of them may be newer
  Feeder feeder{first};
  feeder.advance(p, last);
  ROLLED for (int stage = 0; stage < STAGES; ++stage) feeder.fill(shared, cache, p, stage, last);
  if (BY_MAP) await_inputs();
  unsigned turn = 0;
  ROLLED for (int split = first; split < last; ++split) {
    Mixed mixed;
    ROLLED for (int left = uniform(p.spans[split].end - p.spans[split].begin); left > 0; left -= 64, ++turn) {
      const int stage = turn % STAGES;
      await_turn(shared.scored, turn);
      const float2 decays = ((const float2*)shared.decays[stage])[threadIdx.x % 32];
      if (__any_sync(~0u, decays.x != 1 || decays.y != 1)) mixed.scale(shared.decays[stage]);
      mixed.add(shared_address(shared.entries[stage][2 * half]), uniform(chunk_number(shared.weights[stage])));
      if (left <= 64) mixed.scale(shared.inverse_masses[stage]);
      asm volatile("bar.sync 2, 256;" ::: "memory");
      feeder.fill(shared, cache, p, stage, last);
    }
    mixed.write(p, split, half);
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void mla_wide_fp8(
    const __grid_constant__ TensorMap cache, const __grid_constant__ PagedAttention p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *(Shared*)memory;
  const int first = uniform(p.of_worker[blockIdx.y]), last = uniform(p.of_worker[blockIdx.y + 1]);
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), BY_MAP ? 1 : 256);
    make_barrier(shared_address(shared.scored + threadIdx.x), 4);
    fence_shared();
  }
  __syncthreads();
  const int group = uniform(threadIdx.x / 128);
  if (group == 0) score(shared, p, first, last);
  else mix(shared, cache, p, first, last, group - 1);
}
