// A token's weighted sum of INT8 rows, and with NORMS the rest of `fused_add_rms_norm`. Bound by memory.
//
// A block has a token, and a thread has 16 columns. The compiler is also given the WIDTH, the number of TERMS, and the
// GROUP to quantise the normed values by or 0.

struct Problem {
  const uint4* rows;  // these five as in `PartialSum`
  const float* weights;
  const int* places;
  const uint4* plus;
  const unsigned short* row_scales;
  uint4* residual;
  const uint4* gains;
  uint4 *plain, *out;  // `plain` may be null where there is a GROUP
  float* out_scales;
  float update_scale, eps;
  int plus_stride, power_of_two;
};

constexpr int THREADS = WIDTH / 16, AHEAD_BYTES = 3 << 20;
static_assert(THREADS / 32 * sizeof(float) <= ASKED_BYTES);

DEVICE void widen(float (&values)[16], const uint4 (&bf16)[2]) {
  eight_floats(values, bf16[0]), eight_floats(values + 8, bf16[1]);
}

// All loads come before any arithmetic, so that they are in flight together.
DEVICE void add_up(float (&total)[16], const Problem& p) {
  const unsigned group = threadIdx.x / 2, own_scale = group / 16 * 16 + group % 4 * 4 + group / 4 % 4;
  float factors[TERMS];
  unsigned places[TERMS], scales[TERMS] = {};
  uint4 terms[TERMS] = {};
  UNROLLED for (int term = 0; term < TERMS; ++term) {
    factors[term] = p.weights[blockIdx.x * TERMS + term];
    places[term] = p.places[blockIdx.x * TERMS + term];
  }
  UNROLLED for (int term = 0; term < TERMS; ++term) if (factors[term] != 0) {
    terms[term] = __ldcg(p.rows + threadIdx.x + (size_t)places[term] * THREADS);
    scales[term] = __ldcg(p.row_scales + own_scale + (size_t)places[term] * (THREADS / 2));
  }
  // As the second lowest byte of this float, a value is converted in one instruction rather than two.
  constexpr float BASE = 1 << 15;
  float excess = 0;
  UNROLLED for (int term = 0; term < TERMS; ++term) excess += factors[term] *= __uint_as_float(scales[term] << 16);
  UNROLLED for (float& sum : total) sum = -(BASE + 128) * excess;
  UNROLLED for (int term = 0; term < TERMS; ++term) UNROLLED for (int i = 0; i < 16; ++i) {
    const unsigned lifted = (&terms[term].x)[i / 4] ^ 0x80808080;  // by 128
    const unsigned raised = __byte_perm(lifted, __float_as_uint(BASE), 0x7604 | i % 4 << 4);
    total[i] = fmaf(__uint_as_float(raised), factors[term], total[i]);
  }
  if (p.plus) {
    const uint4* own = p.plus + (size_t)blockIdx.x * p.plus_stride / 8 + 2 * threadIdx.x;
    float values[16];
    widen(values, {own[0], own[1]});
    UNROLLED for (int i = 0; i < 16; ++i) total[i] += values[i];
  }
}

// A block adds up and then waits for its norm, so its own loads cannot keep the memory busy.
DEVICE void prefetch_later_token(const Problem& p) {
  const unsigned token = blockIdx.x + AHEAD_BYTES / (WIDTH * TERMS), pair = token * TERMS + threadIdx.x;
  if (threadIdx.x >= TERMS || token >= gridDim.x || p.weights[pair] == 0) return;
  const size_t row = p.places[pair];
  prefetch_bytes(p.rows + row * THREADS, WIDTH), prefetch_bytes(p.row_scales + row * (WIDTH / 32), WIDTH / 16);
}

DEVICE float sum_of_block(float own) {
  extern __shared__ float of_warps[];
  own = sum_of_warp(own);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return sum_of_warp(threadIdx.x % 32 < THREADS / 32 ? of_warps[threadIdx.x % 32] : 0);
}

extern "C" __global__ __launch_bounds__(THREADS, TERMS <= 10 && THREADS <= 448 ? 896 / THREADS : 1) void sum_int8(
    const __grid_constant__ Problem p) {
  const size_t own = (size_t)blockIdx.x * THREADS + threadIdx.x;
  float values[16];
  await_inputs();
  prefetch_later_token(p);
#if NORMS
  uint4 stream[] = {p.residual[2 * own], p.residual[2 * own + 1]};
  float update[16], gains[16], squares = 0;
  add_up(update, p), widen(values, stream);
  UNROLLED for (int i = 0; i < 16; ++i) values[i] = fmaf(update[i], p.update_scale, values[i]);
  UNROLLED for (int i = 0; i < 2; ++i) p.residual[2 * own + i] = stream[i] = packed_bf16(values + 8 * i);
  widen(values, stream), widen(gains, {__ldg(p.gains + 2 * threadIdx.x), __ldg(p.gains + 2 * threadIdx.x + 1)});
  UNROLLED for (float value : values) squares += value * value;
  const float shrink = rsqrtf(sum_of_block(squares) * (1.f / WIDTH) + p.eps);
  UNROLLED for (int i = 0; i < 16; ++i) values[i] = values[i] * shrink * gains[i];
#else
  add_up(values, p);
#endif
  if (p.plain) UNROLLED for (int i = 0; i < 2; ++i) p.plain[2 * own + i] = packed_bf16(values + 8 * i);
#if GROUP
  const float factor = divided(1, p.out_scales[own / (GROUP / 16)] = group_scale<GROUP>(values, p.power_of_two));
  const uint2 low = packed_fp8(values, factor), high = packed_fp8(values + 8, factor);
  p.out[own] = {low.x, low.y, high.x, high.y};
#endif
}
