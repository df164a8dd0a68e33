// Takes attention's results out of a latent space of 512 with an FP8 weight, and merges each token's splits. Bound by
// how fast one SM can read.
//
// A block has 128 of one head's outputs, whose weights it widens into registers as the tensor cores' left operand. The
// product comes before the merge: splits lie in order, so TMA can fetch them, and a product is a quarter as wide.

struct Problem {
  const int* of_token;  // null where each token is one split
  const float *lse, *scales;
  char* out;
  float* out_scales;  // null for a BF16 result
  int tokens, tile, heads, head_rows, value, roomy, power_of_two;
};

constexpr int STRIP_BYTES = 64 * 128, BOX_BYTES = 16 * 128, STAGES = 2;

// A turn takes 64 splits.
struct Shared {
  char weights[4][2 * STRIP_BYTES], latents[STAGES][8][STRIP_BYTES];
  float values[64][132], lse[64];  // padded to spread over the banks
  unsigned long long weights_filled[4], filled[STAGES][4];
  int starts[MOST_TOKENS + 1];
};

// A warp does this, and a lane has one box.
DEVICE void fetch(Shared& shared, const TensorMap& latents, int head, int stage, int first, int last) {
  const int strip = threadIdx.x % 32 / 4, box = threadIdx.x % 4, boxes = min(max(last - first + 15, 0) / 16, 4);
  const unsigned filled = shared_address(shared.filled[stage] + strip / 2);
  if (threadIdx.x % 8 == 0) arrive_expecting(filled, 2 * boxes * BOX_BYTES);
  __syncwarp();
  if (box < boxes)
    copy_tile(shared_address(shared.latents[stage][strip]) + box * BOX_BYTES, latents, 1024 * head + 128 * strip,
              first + 16 * box, filled, cache_policy(true));
}

DEVICE void widen(uint4 (&fragments)[8], const char* weights) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  UNROLLED for (int k = 0; k < 8; ++k) {
    const auto* upper = (const unsigned short*)(weights + swizzled(row, k)) + threadIdx.x % 4, *lower = upper + 512;
    fragments[k] = {widened_pair(upper[0]), widened_pair(lower[0]), widened_pair(upper[4]), widened_pair(lower[4])};
  }
}

// Sixteen lanes have a token. They take its splits one by one, so its bits do not depend on where a turn ends.
struct Merge {
  float peak = -1e30f, mass = 0, mixed[8] = {};

  DEVICE void add(const float* row, float log_sum) {
    alignas(16) float values[8];
    UNROLLED for (int i = 0; i < 2; ++i) ((float4*)values)[i] = ((const float4*)row)[threadIdx.x % 16 * 2 + i];
    const float higher = fmaxf(peak, log_sum);
    const float decay = power_of_two(peak - higher), share = power_of_two(log_sum - higher);
    UNROLLED for (int i = 0; i < 8; ++i) mixed[i] = fmaf(values[i], share, mixed[i] * decay);
    peak = higher, mass = fmaf(mass, decay, share);
  }

  DEVICE void write(const Problem& p, int token) {
    const size_t group = (size_t)token * gridDim.y + blockIdx.y, place = 16 * group + threadIdx.x % 16;
    const float inverse_mass = mass == 0 ? 0 : divided(1, mass);
    float largest = SMALLEST_AMAX;
    UNROLLED for (float& each : mixed) largest = fmaxf(largest, fabsf(each *= inverse_mass));
    if (!p.out_scales) {
      ((uint4*)p.out)[place] = packed_bf16(mixed);
      return;
    }
    largest = __uint_as_float(__reduce_max_sync(0xFFFFu << (threadIdx.x & 16), __float_as_uint(largest)));
    const float scale = fp8_scale(largest, p.power_of_two);
    if (threadIdx.x % 16 == 0) p.out_scales[group] = scale;
    ((uint2*)p.out)[place] = packed_fp8(mixed, divided(1, scale));
  }
};

extern "C" __global__ __launch_bounds__(256, 1) void project(
    const __grid_constant__ TensorMap up, const __grid_constant__ TensorMap latents,
    const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES && MOST_TOKENS <= 256);
  Shared& shared = *(Shared*)memory;
  release_successor();
  const int head = blockIdx.y * 128 / p.value, first_row = (head + 1) * (p.head_rows - p.value) + blockIdx.y * 128;
  const int first_token = blockIdx.x * p.tile, tokens = min(p.tile, p.tokens - first_token);
  const auto start_of = [&](int token) { return p.of_token ? p.of_token[first_token + token] : first_token + token; };
  if (p.roomy && start_of(0) == start_of(tokens)) return await_inputs();
  if (threadIdx.x < 4) {
    const unsigned filled = shared_address(shared.weights_filled + threadIdx.x);
    for (int stage = 0; stage < STAGES; ++stage) make_barrier(shared_address(shared.filled[stage] + threadIdx.x), 1);
    make_barrier(filled, 1), fence_shared(), arrive_expecting(filled, 2 * STRIP_BYTES);
    copy_tile(shared_address(shared.weights[threadIdx.x]), up, 128 * threadIdx.x, first_row, filled,
              cache_policy(gridDim.x == 1));
  }
  if (threadIdx.x == 32) prefetch_map(latents);
  float scales[4];
  UNROLLED for (int block = 0; block < 4; ++block)
    scales[block] = p.scales[(first_row + threadIdx.x / 32 * 16) / 128 * 4 + block];
  const int last = start_of(tokens);
  if (threadIdx.x < tokens) shared.starts[threadIdx.x] = start_of(threadIdx.x);
  if (threadIdx.x == 0) shared.starts[tokens] = last;
  __syncthreads();
  await_inputs();
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  int first = shared.starts[0], token = threadIdx.x / 16;
  if (warp == 0)
    ROLLED for (int stage = 0; stage < STAGES; ++stage) fetch(shared, latents, head, stage, first + 64 * stage, last);

  uint4 fragments[4][8] = {};  // left unset, they would not be kept from turn to turn
  Merge merge;
  ROLLED for (int turn = 0; turn == 0 || first < last; ++turn, first += 64) {
    const int stage = turn % STAGES, end = min(first + 64, last), own = first + threadIdx.x;
    const float log_sum = p.lse && own < end ? __ldcg(p.lse + own * p.heads + head) : 0;
    float total[32] = {}, sums[32];
    UNROLLED for (int block = 0; block < 4; ++block) {
      if (turn == 0) {
        await_phase(shared_address(shared.weights_filled + block), 0);
        widen(fragments[block], shared.weights[block]);
      }
      await_phase(shared_address(shared.filled[stage] + block), turn / STAGES & 1);
      multiply_held(sums, fragments[block], chunk_number(shared.latents[stage][2 * block]), STRIP_BYTES / 16);
      UNROLLED for (int i = 0; i < 32; ++i) total[i] = fmaf(sums[i], scales[block], total[i]);
    }
    __syncthreads();  // this turn's latents and the last one's values have been read
    if (warp == 0) fetch(shared, latents, head, stage, first + 64 * STAGES, last);
    UNROLLED for (int i = 0; i < 32; ++i)
      shared.values[i / 4 * 8 + lane % 4 * 2 + i % 2][16 * warp + lane / 4 + (i & 2) * 4] = total[i];
    if (threadIdx.x < 64) shared.lse[threadIdx.x] = log_sum;
    __syncthreads();

    ROLLED for (; token < tokens; token += 16) {
      const int stop = shared.starts[token + 1];
      _Pragma("unroll 2") for (int row = max(shared.starts[token] - first, 0); row < min(stop, end) - first; ++row)
        merge.add(shared.values[row], shared.lse[row]);
      if (stop > end) break;
      merge.write(p, first_token + token), merge = {};
    }
    __syncwarp();
  }
}
