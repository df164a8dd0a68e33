// As `project.cu`, for so few tokens and heads that a block has four tokens at most. Bound by latency.
//
// A block has 64 KiB of one head's weight: 128 outputs in FP8, or 64 in BF16. They wait in registers, as the tensor
// cores' left operand. That leaves half of an SM's registers and nearly all of its shared memory, so this kernel starts
// beside attention, and the output projection beside it. The compiler is given FP8 and ASKED_BYTES.
//
// Four teams of two warps share out the tokens, and so a token's splits. Each merges its own into one column of the
// product. A token's columns are merged in the end.

struct Problem {
  const int* of_token;
  const uint4 *latents, *weights;
  const float *lse, *scales;
  char* out;
  float* out_scales;  // null for a BF16 result
  int tokens, tile, heads, head_rows, value, power_of_two;
};

constexpr int OUTPUTS = FP8 ? 128 : 64, ROW_CHUNKS = FP8 ? 32 : 64;  // a chunk has 16 bytes
constexpr int TEAMS = 4, DEPTH = 10;  // the splits that a team loads at once

// Padded to spread over the banks.
struct Shared {
  uint4 merged[TEAMS][65];
  float values[TEAMS][132], lse[TEAMS];
};

// A warp has 16 rows, or in BF16 half of their depth. A thread has neighbouring columns, here as in the latents.
struct Weights {
  uint4 upper[8], lower[8];
  float scale;  // the four lanes of a row each have that of one block of columns

  DEVICE static int first_chunk() { return threadIdx.x / 32 / (OUTPUTS / 16) * 32 + threadIdx.x % 4; }

  DEVICE void load(const Problem& p, int first_row) {
    const int row = first_row + threadIdx.x / 32 % (OUTPUTS / 16) * 16 + threadIdx.x % 32 / 4;
    const uint4* source = p.weights + row * ROW_CHUNKS + first_chunk();
    UNROLLED for (int i = 0; i < 8; ++i)
      upper[i] = load_early(source + 4 * i), lower[i] = load_early(source + 8 * ROW_CHUNKS + 4 * i);
    if (FP8) scale = p.scales[row / 128 * 4 + threadIdx.x % 4];
  }

  // An FP8 weight is widened to fp16, and so has its latents in that.
  DEVICE void multiply(Shared& shared) const {
    const int lane = threadIdx.x % 32;
    const uint4* own = shared.merged[lane / 4 % TEAMS] + first_chunk() * (FP8 ? 2 : 1);
    float sums[4][4] = {}, totals[4] = {};
    UNROLLED for (int i = 0; i < 8; ++i) UNROLLED for (int half = 0; half <= FP8; ++half) {
      const uint4 right = own[FP8 ? 8 * i + half : 4 * i];
      UNROLLED for (int k = 0; k < 2; ++k) {
        const auto pair = [&](const uint4& row, int later) {
          return FP8 ? fp16_of_fp8((&row.x)[2 * half + k], later) : (&row.x)[2 * k + later];
        };
        const uint4 left = {pair(upper[i], 0), pair(lower[i], 0), pair(upper[i], 1), pair(lower[i], 1)};
        add_warp_product<FP8>(sums[i / 2], left, (&right.x)[2 * k], (&right.x)[2 * k + 1]);
      }
    }
    UNROLLED for (int block = 0; block < 4; ++block) {
      const float factor = FP8 ? __shfl_sync(~0u, scale, block) : 1;
      UNROLLED for (int i = 0; i < 4; ++i) totals[i] = fmaf(sums[block][i], factor, totals[i]);
    }
    if (lane % 4 * 2 < TEAMS) UNROLLED for (int i = 0; i < 4; ++i)
      shared.values[lane % 4 * 2 + i % 2][threadIdx.x / 32 * 16 + lane / 4 + i / 2 * 8] = totals[i];
  }
};

// A thread has eight columns, and for the shares a lane has one split.
DEVICE void merge(Shared& shared, const Problem& p, int head, int first, int last) {
  const int lane = threadIdx.x % 32;
  float peak = NO_PEAK, mass = 0, mixed[8] = {};
  ROLLED for (; first < last; first += DEPTH) {
    const int count = min(last - first, DEPTH);
    const float log_sum = lane % 16 < count ? __ldcg(p.lse + (first + lane % 16) * p.heads + head) : 2 * NO_PEAK;
    const uint4* source = p.latents + ((size_t)first * p.heads + head) * 64 + threadIdx.x % 64;
    uint4 loaded[DEPTH];
    UNROLLED for (int i = 0; i < DEPTH; ++i) loaded[i] = i < count ? __ldcg(source + i * p.heads * 64) : uint4{};
    float higher = fmaxf(peak, log_sum);
    UNROLLED for (int apart = 1; apart < 16; apart *= 2) higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, apart));
    const float decay = power_of_two(peak - higher), shares = power_of_two(log_sum - higher);
    peak = higher, mass *= decay;
    UNROLLED for (float& each : mixed) each *= decay;
    UNROLLED for (int i = 0; i < DEPTH; ++i) {
      if (i == DEPTH / 2 && i >= count) break;
      const float share = __shfl_sync(~0u, shares, i);
      float values[8];
      eight_floats(values, loaded[i]), mass += share;
      UNROLLED for (int j = 0; j < 8; ++j) mixed[j] = fmaf(values[j], share, mixed[j]);
    }
  }
  const float inverse = mass == 0 ? 0 : reciprocal(mass);
  UNROLLED for (float& each : mixed) each *= inverse;
  const auto two = [&](int i) { return FP8 ? two_fp16(mixed + i) : two_bf16(mixed + i); };
  shared.merged[threadIdx.x / 64][threadIdx.x % 64] = {two(0), two(2), two(4), two(6)};
  if (threadIdx.x % 64 == 0) shared.lse[threadIdx.x / 64] = mass == 0 ? NO_PEAK : peak + __log2f(mass);
}

// A warp has a token, and a lane four of its outputs.
DEVICE void write(const Shared& shared, const Problem& p, int token, int first_team, int teams) {
  const int lane = threadIdx.x % 32, four = lane % (OUTPUTS / 4);
  float peak = NO_PEAK, mass = 0, values[4] = {}, largest = SMALLEST_AMAX;
  UNROLLED for (int i = 0; i < TEAMS; ++i) if (i < teams) peak = fmaxf(peak, shared.lse[first_team + i]);
  UNROLLED for (int i = 0; i < TEAMS; ++i) if (i < teams) {
    const float share = power_of_two(shared.lse[first_team + i] - peak), *own = shared.values[first_team + i];
    UNROLLED for (int j = 0, column = 4 * four; j < 4; ++j, ++column)
      values[j] = fmaf(FP8 ? own[column] : own[column] + own[64 + column], share, values[j]);
    mass += share;
  }
  UNROLLED for (float& each : values) largest = fmaxf(largest, fabsf(each *= reciprocal(mass)));
  const size_t group = (size_t)token * gridDim.y + blockIdx.y, place = OUTPUTS / 4 * group + four;
  if (!FP8 || !p.out_scales) {
    ((uint2*)p.out)[place] = {two_bf16(values), two_bf16(values + 2)};
    return;
  }
  const float scale = fp8_scale(__uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest))), p.power_of_two);
  UNROLLED for (float& each : values) each *= divided(1, scale);
  p.out_scales[group] = scale;
  ((unsigned*)p.out)[place] = two_fp8(values[0], values[1]) | (unsigned)two_fp8(values[2], values[3]) << 16;
}

extern "C" __global__ __launch_bounds__(256, 2) void project_few(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES);
  Shared& shared = *(Shared*)memory;
  release_successor();
  const int first_token = blockIdx.x * p.tile, tokens = min(p.tile, p.tokens - first_token), teams = TEAMS / tokens;
  const int head = blockIdx.y * OUTPUTS / p.value, team = threadIdx.x / 64, warp = threadIdx.x / 32;
  const int token = min(team / teams, tokens - 1), begin = p.of_token[first_token + token];
  const int splits = p.of_token[first_token + token + 1] - begin;
  Weights weights;
  weights.load(p, (head + 1) * (p.head_rows - p.value) + blockIdx.y * OUTPUTS);
  const int first = uniform(begin + splits * (team % teams) / teams);
  const int last = uniform(begin + splits * (team % teams + 1) / teams);
  await_inputs();
  merge(shared, p, head, first, last);
  __syncthreads();
  weights.multiply(shared);
  __syncthreads();
  if (warp < tokens) write(shared, p, first_token + warp, warp * teams, teams);
}
