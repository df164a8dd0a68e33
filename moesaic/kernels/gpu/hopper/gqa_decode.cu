// Paged grouped-query decoding, over a KV cache in BF16 or FP8. Bound by reading the cache.
//
// A block has one KV head, up to 16 of its query heads, and one worker's splits. One warp fetches 64 tokens a turn by
// TMA, and runs ahead across the ends of splits. A team of four warps takes a turn. Each warp has 16 of its tokens and
// a softmax of its own, so the warps meet only at the end of a split. Widening FP8 to fp16 takes two teams.
//
// The compiler is given FP8, SIZE, STAGES and ASKED_BYTES.

constexpr int TEAMS = FP8 ? 2 : 1, WARPS = 4 * TEAMS;
constexpr int HEAD_CHUNKS = FP8 ? SIZE / 16 : SIZE / 8;  // of 16 bytes, in a key or a value
constexpr int BOX_BYTES = 64 * 128, BOXES = HEAD_CHUNKS / 4, IN_FLIGHT = 8 / BOXES;

struct Shared {
  char entries[STAGES][BOXES][BOX_BYTES];
  union {  // padded to spread over the banks
    unsigned queries[16][SIZE / 2 + (FP8 ? 8 : 4)];
    float mixed[WARPS][8][SIZE + (FP8 ? 16 : 8)];
  };
  float2 peak_and_mass[WARPS][8];
  unsigned long long filled[STAGES], emptied[STAGES];
};

// The kernel before this one writes the step's tokens, which end their contexts. Earlier ones need not wait for it.
DEVICE void feed(Shared& shared, const TensorMap& kv_cache, const PagedAttention& p, int first_split, int last_split) {
  const int lane = threadIdx.x % 32, byte = blockIdx.x % p.kv_heads * BOXES * 128;
  unsigned turn = 0;
  bool awaited = false;
  ROLLED for (int split = first_split; split < last_split; ++split) {
    const Span span = p.spans[split];
    ROLLED for (int start = span.begin; start < span.end; start += 32 * 64) {
      const int position = start + 64 * lane, count = min((span.end - start + 63) / 64, 32);
      const int own_slot = slot_in(p, page_of(p, span, position), position);
      ROLLED for (int i = 0; i < count; ++i, ++turn) {
        const int slot = __shfl_sync(~0u, own_slot, i), stage = turn % STAGES;
        const unsigned filled = shared_address(shared.filled + stage);
        if (!awaited && start + 64 * (i + 1) + p.step_tokens > span.end) await_predecessor(), awaited = true;
        await_phase(shared_address(shared.emptied + stage), (turn / STAGES + 1) % 2);
        // With more in flight, some SMs crowd out the others.
        if (STAGES > IN_FLIGHT && turn >= IN_FLIGHT) await_turn(shared.filled, turn - IN_FLIGHT);
        if (elected()) {
          arrive_expecting(filled, BOXES * BOX_BYTES);
          UNROLLED for (int box = 0; box < BOXES; ++box)
            copy_tile(shared_address(shared.entries[stage][box]), kv_cache, byte + 128 * box, slot, filled,
                      cache_policy(true));
        }
      }
    }
  }
}

// A thread has two heads, eight apart, which are its upper and lower rows of every product.
struct Softmax {
  uint4 queries[SIZE / 16];
  float mixed[SIZE / 8][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, mass[2] = {};

  // A thread gets four neighbouring columns of an FP8 key, so the queries' columns are dealt out likewise.
  DEVICE void load_queries(const Shared& shared) {
    const int lane = threadIdx.x % 32;
    UNROLLED for (int k = 0; k < SIZE / 16; ++k) {
      const auto operand = [&](int row, int half) {
        const int head = lane / 4 + 8 * row, pair = 8 * k + (FP8 ? lane % 4 * 2 + half : lane % 4 + 4 * half);
        const unsigned both = shared.queries[head][pair];
        return FP8 ? fp16_of_bf16(both) : both;
      };
      queries[k] = {operand(0, 0), operand(1, 0), operand(0, 1), operand(1, 1)};
    }
  }

  // Where a lane points to load chunks `chunk` and `chunk + 1` of the warp's tokens.
  DEVICE static unsigned place(unsigned entries, int chunk) {
    const int lane = threadIdx.x % 32;
    return entries + chunk / 8 * BOX_BYTES + swizzled(threadIdx.x / 32 % 4 * 16 + lane % 16, chunk % 8 + lane / 16);
  }

  DEVICE void add(unsigned entries, int tokens, float scale) {
    const int left = tokens - threadIdx.x % 4 * 2;  // from this thread's first token on
    float scores[2][4] = {};
    UNROLLED for (int chunk = 0; chunk < HEAD_CHUNKS; chunk += 2) {
      unsigned keys[4];
      load_fragment(keys, place(entries, chunk));
      if constexpr (!FP8) {
        UNROLLED for (int i = 0; i < 2; ++i)
          add_warp_product<false>(scores[i], queries[chunk / 2], keys[i], keys[2 + i]);
      } else UNROLLED for (int i = 0; i < 4; ++i) {
        const unsigned first = fp16_of_fp8(keys[i], 0), second = fp16_of_fp8(keys[i], 1);
        add_warp_product<true>(scores[i % 2], queries[chunk + i / 2], first, second);
      }
    }

    unsigned packed[4];
    UNROLLED for (int row = 0; row < 2; ++row) {
      float own[4], higher = peak[row];
      UNROLLED for (int i = 0; i < 4; ++i) {
        own[i] = i / 2 * 8 + i % 2 < left ? scores[i / 2][2 * row + i % 2] * scale : 2 * NO_PEAK;
        higher = fmaxf(higher, own[i]);
      }
      raise_peak(higher, peak[row], mass[row], mixed, row);
      UNROLLED for (float& each : own) mass[row] += each = power_of_two(each - peak[row]);
      UNROLLED for (int i = 0; i < 4; i += 2) packed[row + i] = FP8 ? two_fp16(own + i) : two_bf16(own + i);
    }
    const uint4 weights = {packed[0], packed[1], packed[2], packed[3]};

    // The rest of a page may hold NaNs, which a weight of zero would not silence.
    const auto kept = [&](int token) { return token + 1 < left ? ~0u : token < left ? 0xFFFFu : 0u; };
    UNROLLED for (int chunk = 0; chunk < HEAD_CHUNKS; chunk += 2) {
      unsigned values[4];
      load_transposed_fragment(values, place(entries, HEAD_CHUNKS + chunk));
      UNROLLED for (int i = 0; i < 2; ++i) {
        const unsigned early = values[2 * i] & kept(0), late = values[2 * i + 1] & kept(8);
        if constexpr (FP8) mix_fp8(mixed + 2 * (chunk + i), weights, early, late);
        else add_warp_product<false>(mixed[chunk + i], weights, early, late);
      }
    }
  }

  // The first eight heads, or the second.
  DEVICE void publish(Shared& shared, int row) const {
    const int warp = threadIdx.x / 32, head = threadIdx.x % 32 / 4, own = threadIdx.x % 4;
    shared.peak_and_mass[warp][head] = {peak[row], sum_of_row(mass[row])};
    UNROLLED for (int j = 0; j < SIZE / 8; ++j) UNROLLED for (int i = 0; i < 2; ++i) {
      const int column = FP8 ? j / 2 * 16 + own * 4 + 2 * i + j % 2 : 8 * j + 2 * own + i;
      shared.mixed[warp][head][column] = mixed[j][2 * row + i];
    }
  }
};

DEVICE void sync_teams() { sync_threads<32 * WARPS>(1); }

// The warps all need the same queries, so each brings a part.
DEVICE void share_queries(Shared& shared, const unsigned* first_head, int heads) {
  constexpr int CHUNKS = SIZE / 8;
  UNROLLED for (int first = 0; first < 16 * CHUNKS; first += 32 * WARPS) {
    const int head = (first + threadIdx.x) / CHUNKS, chunk = threadIdx.x % CHUNKS;
    if (head < 16)
      copy_chunk(shared_address(shared.queries[head] + 4 * chunk), (const char*)(first_head + 4 * chunk),
                 min(head, heads - 1), 2 * SIZE, 16);
  }
  finish_copies();
  sync_teams();
}

// A thread has four columns in each half of one head.
DEVICE void merge_warps(const Shared& shared, const PagedAttention& p, size_t first_place, int heads) {
  const int head = threadIdx.x / (SIZE / 8), four = threadIdx.x % (SIZE / 8);
  if (head >= heads) return;
  float peak = NO_PEAK, mass = 0, mixed[8] = {};
  UNROLLED for (int warp = 0; warp < WARPS; ++warp) peak = fmaxf(peak, shared.peak_and_mass[warp][head].x);
  UNROLLED for (int warp = 0; warp < WARPS; ++warp) {
    const float2 own = shared.peak_and_mass[warp][head];
    const float share = power_of_two(own.x - peak);
    alignas(16) float values[8];
    UNROLLED for (int i = 0; i < 2; ++i)
      ((float4*)values)[i] = ((float4*)shared.mixed[warp][head])[i * SIZE / 8 + four];
    UNROLLED for (int i = 0; i < 8; ++i) mixed[i] = fmaf(values[i], share, mixed[i]);
    mass = fmaf(own.y, share, mass);
  }
  const float inverse = divided(1, mass);
  UNROLLED for (float& each : mixed) each *= inverse;
  uint2* out = (uint2*)p.partials + (first_place + head) * (SIZE / 4) + four;
  UNROLLED for (int i = 0; i < 2; ++i) out[i * SIZE / 8] = {two_bf16(mixed + 4 * i), two_bf16(mixed + 4 * i + 2)};
  if (four == 0) p.lse[first_place + head] = peak + __log2f(mass);
}

DEVICE void attend(Shared& shared, const PagedAttention& p, int first_split, int last_split) {
  const int warp = uniform(threadIdx.x / 32), per_key = p.heads / p.kv_heads, within = blockIdx.x / p.kv_heads * 16;
  const int first_head = blockIdx.x % p.kv_heads * per_key + within, heads = min(per_key - within, 16);
  unsigned turn = 0;
  ROLLED for (int split = first_split; split < last_split; ++split) {
    const Span span = p.spans[split];
    if (split == first_split) await_inputs();
    else sync_teams();  // the last merge is over
    share_queries(shared, p.queries + ((size_t)span.token * p.heads + first_head) * (SIZE / 2), heads);
    Softmax softmax;
    softmax.load_queries(shared);
    ROLLED for (int start = span.begin; start < span.end; start += 64, ++turn) {
      if (turn % TEAMS != warp / 4) continue;
      const int stage = turn % STAGES, tokens = span.end - start - warp % 4 * 16;
      await_phase(shared_address(shared.filled + stage), turn / STAGES % 2);
      if (tokens > 0) softmax.add(shared_address(shared.entries[stage]), tokens, p.scale);
      __syncwarp();
      if (threadIdx.x % 32 == 0) arrive(shared_address(shared.emptied + stage));
    }
    UNROLLED for (int row = 0; row < 2; ++row) {
      if (8 * row >= heads) break;
      sync_teams();  // the queries have been read, or the first heads merged
      softmax.publish(shared, row);
      sync_teams();
      merge_warps(shared, p, (size_t)split * p.heads + first_head + 8 * row, min(heads - 8 * row, 8));
    }
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS + 32, 1) void gqa_decode(
    const __grid_constant__ TensorMap kv_cache, const __grid_constant__ PagedAttention p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES && STAGES % TEAMS == 0);
  Shared& shared = *(Shared*)memory;
  const int first_split = p.of_worker[blockIdx.y], last_split = p.of_worker[blockIdx.y + 1];
  if (first_split == last_split) return await_inputs();
  if (threadIdx.x == 32) prefetch_map(kv_cache);
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), 1);
    make_barrier(shared_address(shared.emptied + threadIdx.x), 4);
    fence_shared();
  }
  __syncthreads();
  if (uniform(threadIdx.x / 32) == WARPS) feed(shared, kv_cache, p, first_split, last_split);
  else attend(shared, p, first_split, last_split);
}
