// MLA decoding of 16 heads over an FP8 KV cache, with a latent of 512 and a rotary key of 64. Bound by reading it.
//
// With so few heads, a warp group's GEMM would be mostly padding, and would need the cache widened in shared memory.
// Here each warp widens only what it multiplies, to fp16 in registers. In a turn of 64 tokens it scores 8 of them, and
// then mixes 64 of the latent's columns over all 64. One more warp gathers the tokens, so pages may have any size.

constexpr int WARPS = 8, STAGES = 4, CHUNKS = 576 / 16;
constexpr int PITCH = 16 * (CHUNKS + 1);  // padded to spread over the banks

struct Shared {
  char entries[STAGES][64][PITCH];
  uint4 queries[CHUNKS][32];  // each lane's operands
  float4 scores[2][WARPS][32];  // likewise, by the turn's parity
  unsigned long long filled[STAGES], emptied[STAGES];
};

// Four lanes copy a token. Tokens past the end become zeros.
DEVICE void gather(Shared& shared, const PagedAttention& p, int first_split, int last_split) {
  const int lane = threadIdx.x % 32;
  const char* source = p.kv_cache + lane % 4 * 16;
  unsigned turn = 0;
  await_inputs();
  ROLLED for (int split = first_split; split < last_split; ++split) {
    const Span span = p.spans[split];
    int pages[8];
    const auto look_up = [&](int start) {
      UNROLLED for (int i = 0; i < 8; ++i) pages[i] = page_of(p, span, start + 8 * i + lane / 4);
    };
    look_up(span.begin);
    ROLLED for (int start = span.begin; start < span.end; start += 64, ++turn) {
      const int stage = turn % STAGES;
      int slots[8];
      UNROLLED for (int i = 0; i < 8; ++i) slots[i] = slot_in(p, pages[i], start + 8 * i + lane / 4);
      look_up(start + 64);
      await_phase(shared_address(shared.emptied + stage), (turn / STAGES + 1) % 2);
      const unsigned target = shared_address(shared.entries[stage][lane / 4]) + lane % 4 * 16;
      UNROLLED for (int i = 0; i < 8; ++i) {
        const bool real = start + 8 * i + lane / 4 < span.end;
        UNROLLED for (int byte = 0; byte < 576; byte += 64)
          copy_chunk(target + 8 * i * PITCH + byte, source + byte, real ? slots[i] : 0, 576, real ? 16 : 0);
      }
      arrive_after_copies(shared_address(shared.filled + stage));
    }
  }
  finish_copies();
}

DEVICE void sync_warps() { sync_threads<32 * WARPS>(1); }

// A thread gets four neighbouring columns of a key, so the queries' columns are dealt out likewise.
DEVICE void load_queries(uint4 (&queries)[CHUNKS], Shared& shared, const uint2* first_head, int heads) {
  const int lane = threadIdx.x % 32;
  uint2 loaded[(CHUNKS + WARPS - 1) / WARPS][2];
  UNROLLED for (int first = 0; first < CHUNKS; first += WARPS)
    UNROLLED for (int row = 0; row < 2; ++row) {
      const int head = lane / 4 + 8 * row, chunk = first + threadIdx.x / 32;
      const bool real = head < heads && chunk < CHUNKS;
      loaded[first / WARPS][row] = real ? __ldcg(first_head + 4 * (head * CHUNKS + chunk) + lane % 4) : uint2{};
    }
  UNROLLED for (int first = 0; first < CHUNKS; first += WARPS) {
    const auto& [upper, lower] = loaded[first / WARPS];
    if (first + threadIdx.x / 32 < CHUNKS)
      shared.queries[first + threadIdx.x / 32][lane] = {
          fp16_of_bf16(upper.x), fp16_of_bf16(lower.x), fp16_of_bf16(upper.y), fp16_of_bf16(lower.y)};
  }
  sync_warps();
  UNROLLED for (int chunk = 0; chunk < CHUNKS; ++chunk) queries[chunk] = shared.queries[chunk][lane];
}

DEVICE float4 score(const uint4 (&queries)[CHUNKS], unsigned entries, int tokens, float scale) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 8;
  float sums[2][4] = {};
  UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk += 4) {
    unsigned keys[4];
    load_fragment(keys, entries + (first + lane % 8) * PITCH + 16 * (chunk + lane / 8));
    UNROLLED for (int i = 0; i < 4; ++i)
      add_warp_product<true>(sums[i % 2], queries[chunk + i], fp16_of_fp8(keys[i], 0), fp16_of_fp8(keys[i], 1));
  }
  const auto own = [&](int i) {
    return first + lane % 4 * 2 + i % 2 < tokens ? (sums[0][i] + sums[1][i]) * scale : 2 * NO_PEAK;
  };
  return {own(0), own(1), own(2), own(3)};
}

// A thread has two heads, eight apart, which are its upper and lower rows of every product.
struct Softmax {
  float mixed[8][4] = {}, peak[2] = {NO_PEAK, NO_PEAK}, mass[2] = {};

  DEVICE void add(const float4 (&scores)[WARPS][32], unsigned entries) {
    const int lane = threadIdx.x % 32;
    float higher[] = {peak[0], peak[1]};
    UNROLLED for (const auto& eight : scores) {
      const float4 own = eight[lane];
      higher[0] = fmaxf(higher[0], fmaxf(own.x, own.y)), higher[1] = fmaxf(higher[1], fmaxf(own.z, own.w));
    }
    UNROLLED for (int row = 0; row < 2; ++row) raise_peak(higher[row], peak[row], mass[row], mixed, row);

    const auto weights = [&](float first, float second, int row) {
      const float both[] = {power_of_two(first - peak[row]), power_of_two(second - peak[row])};
      mass[row] += both[0] + both[1];
      return two_fp16(both);
    };
    _Pragma("unroll 2") for (int k = 0; k < 4; ++k) {
      const float4 early = scores[2 * k][lane], late = scores[2 * k + 1][lane];
      const uint4 left = {weights(early.x, early.y, 0), weights(early.z, early.w, 1), weights(late.x, late.y, 0),
                          weights(late.z, late.w, 1)};
      UNROLLED for (int chunk = 0; chunk < 4; chunk += 2) {
        unsigned values[4];
        const int column = threadIdx.x / 32 * 64 + 16 * (chunk + lane / 16);
        load_transposed_fragment(values, entries + (16 * k + lane % 16) * PITCH + column);
        UNROLLED for (int i = 0; i < 2; ++i) mix_fp8(mixed + 2 * (chunk + i), left, values[2 * i], values[2 * i + 1]);
      }
    }
  }

  DEVICE void write(const PagedAttention& p, size_t first_place, int heads) {
    const int lane = threadIdx.x % 32;
    UNROLLED for (int row = 0; row < 2; ++row) {
      const int head = lane / 4 + 8 * row;
      const float total = sum_of_row(mass[row]), inverse = divided(1, total);
      if (head >= heads) continue;
      if (threadIdx.x < 32 && lane % 4 == 0) p.lse[first_place + head] = peak[row] + __log2f(total);
      uint2* out = (uint2*)p.partials + (first_place + head) * 128 + threadIdx.x / 32 * 16 + lane % 4;
      UNROLLED for (int chunk = 0; chunk < 4; ++chunk) {
        float values[4];
        UNROLLED for (int i = 0; i < 4; ++i) values[i] = mixed[2 * chunk + i % 2][2 * row + i / 2] * inverse;
        out[4 * chunk] = {two_bf16(values), two_bf16(values + 2)};
      }
    }
  }
};

DEVICE void attend(Shared& shared, const PagedAttention& p, int first_split, int last_split) {
  const int first_head = 16 * blockIdx.x, heads = min(p.heads - first_head, 16);
  unsigned turn = 0;
  ROLLED for (int split = first_split; split < last_split; ++split) {
    const Span span = p.spans[split];
    if (split == first_split) await_inputs();
    uint4 queries[CHUNKS];
    load_queries(queries, shared, (const uint2*)p.queries + ((size_t)span.token * p.heads + first_head) * 144, heads);
    Softmax softmax;
    ROLLED for (int tokens = span.end - span.begin; tokens > 0; tokens -= 64, ++turn) {
      const int stage = turn % STAGES;
      const unsigned entries = shared_address(shared.entries[stage]);
      await_phase(shared_address(shared.filled + stage), turn / STAGES % 2);
      shared.scores[turn % 2][threadIdx.x / 32][threadIdx.x % 32] = score(queries, entries, tokens, p.scale);
      sync_warps();
      softmax.add(shared.scores[turn % 2], entries);
      __syncwarp();
      if (threadIdx.x % 32 == 0) arrive(shared_address(shared.emptied + stage));
    }
    softmax.write(p, (size_t)split * p.heads + first_head, heads);
  }
}

extern "C" __global__ __launch_bounds__(32 * WARPS + 128, 1) void mla_fp8(const __grid_constant__ PagedAttention p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= BLOCK_BYTES);
  Shared& shared = *(Shared*)memory;
  const int first_split = p.of_worker[blockIdx.y], last_split = p.of_worker[blockIdx.y + 1];
  if (first_split == last_split) return await_inputs();
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), 32);
    make_barrier(shared_address(shared.emptied + threadIdx.x), WARPS);
  }
  __syncthreads();
  // Registers are traded by whole warp groups, so three idle warps come with the one that gathers.
  if (uniform(threadIdx.x / 32) >= WARPS) {
    give_up_registers<56>();
    if (threadIdx.x / 32 == WARPS) gather(shared, p, first_split, last_split);
  } else {
    take_registers<224>();
    attend(shared, p, first_split, last_split);
  }
}
