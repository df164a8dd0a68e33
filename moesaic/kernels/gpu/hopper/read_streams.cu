// The second kernel of streams.py, for four streams in BF16. Bound by memory, or with few tokens by latency.
//
// A block has one token, and a thread has 16 of its WIDTH columns. One more warp makes the gates of the next update,
// which is a long chain of small steps. The compiler is also given Sinkhorn's ROUNDS, and the GROUP to quantise or 0.

struct Problem {
  const uint4 *streams, *gains;
  const float *sums, *bias, *scales;
  float* gates;  // null where no update follows
  uint4* plain;
  char* out;
  float* out_scales;
  float eps, norm_eps;
  int power_of_two;
};

constexpr int THREADS = WIDTH / 16, TILES = WIDTH / 128;

DEVICE float sigmoid(float logit) { return __fdividef(1, 1 + exponential(-logit)); }
DEVICE float inverse_rms(float squares, int count, const Problem& p) { return rsqrtf(squares / count + p.norm_eps); }

// A lane has one gate. Sinkhorn's rounds only scale rows and columns, so every lane follows just those factors.
DEVICE void make_gates(const Problem& p) {
  const int lane = threadIdx.x % 32;
  const float bias = p.bias[min(lane, 23)], scale = p.scales[lane < 8 ? 1 : 2];
  await_predecessor();
  float sum = 0;
  UNROLLED for (int tile = 0; tile < TILES; ++tile)
    sum += __ldcg(p.sums + ((size_t)blockIdx.x * TILES + tile) * 32 + lane);
  const float logit = sum * inverse_rms(__shfl_sync(~0u, sum, 31), 4 * WIDTH, p) * scale + bias;
  float peak = logit;
  UNROLLED for (int apart = 1; apart < 4; apart *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, apart));
  const float grown = exponential(logit - peak), own = divided(grown, sum_of_row(grown)) + p.eps;
  float between[16], of_rows[] = {1, 1, 1, 1}, of_columns[] = {1, 1, 1, 1};
  UNROLLED for (int i = 0; i < 16; ++i) between[i] = __shfl_sync(~0u, own, 8 + i);
  const auto balance = [&](float (&factors)[4], const float (&others)[4], int stride) {
    UNROLLED for (int i = 0; i < 4; ++i) {
      float total = 0;
      UNROLLED for (int j = 0; j < 4; ++j) total = fmaf(between[i * stride + j * (5 - stride)], others[j], total);
      factors[i] *= reciprocal(fmaf(factors[i], total, p.eps));
    }
  };
  balance(of_columns, of_rows, 1);
  ROLLED for (int round = 1; round < ROUNDS; ++round) balance(of_rows, of_columns, 4), balance(of_columns, of_rows, 1);
  float gate = own;
  UNROLLED for (int i = 0; i < 4; ++i)
    gate *= (lane / 4 == 2 + i ? of_rows[i] : 1) * (lane % 4 == i ? of_columns[i] : 1);
  if (lane >= 4 && lane < 24) p.gates[(size_t)blockIdx.x * 20 + lane - 4] = lane < 8 ? 2 * sigmoid(logit) : gate;
}

DEVICE void read(float* warp_squares, const Problem& p) {
  const int lane = threadIdx.x % 32;
  const uint4 gains[] = {p.gains[threadIdx.x], p.gains[THREADS + threadIdx.x]};
  const float biases[] = {p.bias[0], p.bias[1], p.bias[2], p.bias[3]}, scale = p.scales[0];
  await_predecessor();
  uint4 streams[4][2];
  UNROLLED for (int i = 0; i < 8; ++i)
    streams[i / 2][i % 2] = __ldcg(p.streams + ((size_t)blockIdx.x * 8 + i) * THREADS + threadIdx.x);
  float sums[5] = {}, values[2][8] = {}, squares = 0;
  UNROLLED for (int first = 0; first < TILES; first += 32) {
    if (first + lane >= TILES) continue;
    const float* own = p.sums + ((size_t)blockIdx.x * TILES + first + lane) * 32;
    const float4 logits = *(const float4*)own;
    sums[0] += logits.x, sums[1] += logits.y, sums[2] += logits.z, sums[3] += logits.w, sums[4] += own[31];
  }
  UNROLLED for (float& sum : sums) sum = sum_of_warp(sum);
  UNROLLED for (int stream = 0; stream < 4; ++stream) {
    const float share = sigmoid(sums[stream] * inverse_rms(sums[4], 4 * WIDTH, p) * scale + biases[stream]) + p.eps;
    UNROLLED for (int half = 0; half < 2; ++half) {
      float own[8];
      eight_floats(own, streams[stream][half]);
      UNROLLED for (int i = 0; i < 8; ++i) values[half][i] = fmaf(share, own[i], values[half][i]);
    }
  }
  UNROLLED for (auto& eight : values) {
    eight_floats(eight, packed_bf16(eight));
    UNROLLED for (float value : eight) squares += value * value;
  }
  warp_squares[threadIdx.x / 32] = sum_of_warp(squares), squares = 0;
  sync_threads<THREADS>(1);
  UNROLLED for (int warp = 0; warp < THREADS / 32; ++warp) squares += warp_squares[warp];

  UNROLLED for (int half = 0; half < 2; ++half) {
    const size_t place = ((size_t)blockIdx.x * 2 + half) * THREADS + threadIdx.x;
    float normed[8];
    eight_floats(normed, gains[half]);
    UNROLLED for (int i = 0; i < 8; ++i) normed[i] *= values[half][i] * inverse_rms(squares, WIDTH, p);
    p.plain[place] = packed_bf16(normed);
    if (GROUP) store_eight<GROUP>(normed, p.out, p.out_scales, place, p.power_of_two);
  }
}

extern "C" __global__ __launch_bounds__(THREADS + 32) void read_streams(const __grid_constant__ Problem p) {
  extern __shared__ float warp_squares[];
  release_successor();
  if (uniform(threadIdx.x) < THREADS) read(warp_squares, p);
  else if (p.gates) make_gates(p);
}
