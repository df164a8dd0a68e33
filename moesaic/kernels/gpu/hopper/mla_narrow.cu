// MLA decoding of up to 32 heads over a BF16 KV cache, with a latent of 512 and a rotary key of 64. Bound by memory.
//
// The cache is the tensor cores' long side and the HEADS are the short one, so one warp group does all the arithmetic.
// A turn takes 64 tokens, in nine strips of 64 columns. One more warp fills a ring of STAGES with three strips each,
// and another fetches each split's queries.

constexpr int STRIP_BYTES = 64 * 128, OWN = HEADS / 4;  // a thread's heads

struct Shared {
  char strips[STAGES][3][STRIP_BYTES], queries[9][HEADS * 128], weights[HEADS * 128];
  float4 peaks[HEADS], masses[HEADS];  // each warp's
  unsigned long long filled[STAGES], emptied[STAGES], queries_filled, queries_emptied;
};

// The cache is older than the kernel that makes the queries, so this does not wait. A lane looks up one of 32 turns.
DEVICE void fetch_cache(Shared& shared, const TensorMap& cache, const PagedAttention& p, int split, int last_split) {
  for (int stage = 0, parity = 1; split < last_split; ++split) {
    const Span span = p.spans[split];
    int pages;
    ROLLED for (int turn = 0, start = span.begin; start < span.end; start += 64, ++turn) {
      if (turn % 32 == 0) pages = page_of(p, span, start + 64 * (threadIdx.x % 32));
      const int slot = slot_in(p, __shfl_sync(~0u, pages, turn % 32), start);
      ROLLED for (int third = 0; third < 3; ++third) {
        const unsigned filled = shared_address(shared.filled + stage);
        // With more than two stages in flight, some SMs crowd out the others.
        await_phase(shared_address(shared.filled + (stage + STAGES - 2) % STAGES), parity ^ stage >= 2);
        await_phase(shared_address(shared.emptied + stage), parity);
        if (elected()) {
          arrive_expecting(filled, 3 * STRIP_BYTES);
          UNROLLED for (int i = 0; i < 3; ++i)
            copy_tile(shared_address(shared.strips[stage][i]), cache, 128 * (3 * third + i), slot, filled,
                      cache_policy(true));
        }
        if (++stage == STAGES) stage = 0, parity ^= 1;
      }
    }
  }
}

DEVICE void fetch_queries(Shared& shared, const TensorMap& queries, const PagedAttention& p, int first, int last) {
  const unsigned filled = shared_address(&shared.queries_filled);
  prefetch_map(queries);
  ROLLED for (int split = first; split < last; ++split) {
    const int token = p.spans[split].token;
    if (split == first) await_inputs();
    else await_phase(shared_address(&shared.queries_emptied), split - first - 1 & 1);
    arrive_expecting(filled, sizeof shared.queries);
    ROLLED for (int strip = 0; strip < 9; ++strip)
      copy_stacked_tile(shared_address(shared.queries[strip]), queries, 128 * strip, 0, token, filled);
  }
}

// Every product has the heads as its columns, so a thread has the same ones in all.
DEVICE int own_head(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
DEVICE int sum_index(int i, int lower) { return i / 2 * 4 + 2 * lower + i % 2; }

// Leaves each warp's share of each head in `shares`.
template <typename Join> DEVICE void pool(float4* shares, float (&own)[OWN], Join join) {
  UNROLLED for (int i = 0; i < OWN; ++i) {
    UNROLLED for (int apart = 4; apart < 32; apart *= 2) own[i] = join(own[i], __shfl_xor_sync(~0u, own[i], apart));
    if (threadIdx.x % 32 < 4) (&shares[own_head(i)].x)[threadIdx.x / 32] = own[i];
  }
  sync_group(0);
  UNROLLED for (int i = 0; i < OWN; ++i) {
    const float4 all = shares[own_head(i)];
    own[i] = join(join(all.x, all.y), join(all.z, all.w));
  }
}

struct Softmax {
  float mixed[8][HEADS / 2] = {}, peak[OWN], mass[OWN] = {};

  DEVICE Softmax() { UNROLLED for (float& each : peak) each = NO_PEAK; }

  DEVICE void weigh(Shared& shared, float (&scores)[HEADS / 2], int tokens, float scale) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float higher[OWN];
    UNROLLED for (int i = 0; i < HEADS / 2; ++i)
      scores[i] = 16 * warp + lane / 4 + i / 2 % 2 * 8 < tokens ? scores[i] * scale : 2 * NO_PEAK;
    UNROLLED for (int i = 0; i < OWN; ++i)
      higher[i] = fmaxf(peak[i], fmaxf(scores[sum_index(i, 0)], scores[sum_index(i, 1)]));
    pool(shared.peaks, higher, [](float a, float b) { return fmaxf(a, b); });
    UNROLLED for (int i = 0; i < OWN; ++i) {
      const float decay = power_of_two(peak[i] - higher[i]);
      peak[i] = higher[i], mass[i] *= decay;
      UNROLLED for (int lower = 0; lower < 2; ++lower) {
        mass[i] += scores[sum_index(i, lower)] = power_of_two(scores[sum_index(i, lower)] - peak[i]);
        UNROLLED for (auto& strip : mixed) strip[sum_index(i, lower)] *= decay;
      }
    }
    UNROLLED for (int j = 0; j < HEADS / 8; ++j) UNROLLED for (int lower = 0; lower < 2; ++lower)
      ((unsigned*)(shared.weights + swizzled(8 * j + lane / 4, 2 * warp + lower)))[lane % 4] =
          transposed(two_bf16(scores + 4 * j + 2 * lower));
  }

  DEVICE void write(Shared& shared, const PagedAttention& p, size_t first_place) {
    const int lane = threadIdx.x % 32;
    pool(shared.masses, mass, [](float a, float b) { return a + b; });
    UNROLLED for (int i = 0; i < OWN; ++i) {
      if (threadIdx.x < 4 && own_head(i) < p.heads) p.lse[first_place + own_head(i)] = peak[i] + __log2f(mass[i]);
      mass[i] = reciprocal(mass[i]);
    }
    UNROLLED for (int j = 0; j < HEADS / 8; ++j) {
      const int head = 8 * j + lane / 4;
      unsigned* out = (unsigned*)p.partials + (first_place + head) * 256 + threadIdx.x / 32 * 8 + lane % 4;
      UNROLLED for (int strip = 0; strip < 8; ++strip) UNROLLED for (int lower = 0; lower < 2; ++lower) {
        const float* sums = mixed[strip] + 4 * j + 2 * lower;
        const float pair[] = {sums[0] * mass[2 * j], sums[1] * mass[2 * j + 1]};
        const unsigned columns = transposed(two_bf16(pair));
        if (head < p.heads) out[32 * strip + 4 * lower] = columns;
      }
    }
  }
};

DEVICE void attend(Shared& shared, const PagedAttention& p, int first_split, int last_split) {
  int stage = 0, parity = 0;
  ROLLED for (int split = first_split; split < last_split; ++split) {
    const Span span = p.spans[split];
    Softmax softmax;
    await_phase(shared_address(&shared.queries_filled), split - first_split & 1);
    ROLLED for (int tokens = uniform(span.end - span.begin); tokens > 0; tokens -= 64) {
      int stages[3];
      const auto strip = [&](int number) { return shared.strips[stages[number / 3]][number % 3]; };
      UNROLLED for (int& own : stages) {
        await_phase(shared_address(shared.filled + (own = stage)), parity);
        if (++stage == STAGES) stage = 0, parity ^= 1;
      }
      float scores[HEADS / 2];
      begin_products();
      UNROLLED for (int k = 0; k < 36; ++k)
        add_product<false>(scores, chunk_number(strip(k / 4)) + k % 4 * 2,
                           chunk_number(shared.queries[k / 4]) + k % 4 * 2, k);
      end_products();
      finish_products(scores);
      softmax.weigh(shared, scores, tokens, p.scale);
      if (tokens <= 64 && threadIdx.x == 0) arrive(shared_address(&shared.queries_emptied));
      // The rest of a page may hold NaNs, which a weight of zero would not silence.
      ROLLED for (int row = tokens + threadIdx.x / 8; row < 64; row += 16)
        UNROLLED for (int number = 0; number < 8; ++number) ((uint4*)strip(number))[8 * row + threadIdx.x % 8] = {};
      fence_shared();
      sync_group(0);
      UNROLLED for (auto& sums : softmax.mixed) pin(sums);
      begin_products();
      UNROLLED for (int k = 0; k < 4; ++k) UNROLLED for (int number = 0; number < 8; ++number)
        add_transposed(softmax.mixed[number], chunk_number(strip(number)) + 128 * k,
                       chunk_number(shared.weights) + 2 * k);
      end_products();
      finish_products(softmax.mixed[0]);
      UNROLLED for (auto& sums : softmax.mixed) pin(sums);
      if (threadIdx.x % 32 == 0) UNROLLED for (int own : stages) arrive(shared_address(shared.emptied + own));
    }
    softmax.write(shared, p, (size_t)split * p.heads);
  }
}

extern "C" __global__ __launch_bounds__(192, 1) void mla_narrow(
    const __grid_constant__ TensorMap cache, const __grid_constant__ TensorMap queries,
    const __grid_constant__ PagedAttention p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES);
  Shared& shared = *(Shared*)memory;
  const int first_split = p.of_worker[blockIdx.x], last_split = p.of_worker[blockIdx.x + 1];
  if (threadIdx.x == 128) prefetch_map(cache);
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), 1);
    make_barrier(shared_address(shared.emptied + threadIdx.x), 4);
    if (threadIdx.x < 2)
      make_barrier(shared_address(threadIdx.x ? &shared.queries_filled : &shared.queries_emptied), 1);
    fence_shared();
  }
  __syncthreads();
  if (first_split == last_split) return await_inputs();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) attend(shared, p, first_split, last_split);
  else if (warp == 4) fetch_cache(shared, cache, p, first_split, last_split);
  else if (elected()) fetch_queries(shared, queries, p, first_split, last_split);
}
