// The first kernel of streams.py, for four streams in BF16. Bound by memory, or with few tokens by latency.
//
// A block has 128 columns, and keeps their part of the mixer's weight in registers. It takes 16 tokens at a time. Each
// thread mixes 8 columns of one token, and then each warp multiplies half of one stream's columns by the weight.
//
// The compiler is given the update's form: its TERMS, and whether it is WEIGHTED and IN_FP32.

struct Problem {
  const char* rows;  // these four as in `PartialSum`
  const float* weights;
  const int* places;
  const unsigned short* plus;
  unsigned short* streams;
  const float *gates, *mixer;
  float* sums;  // [tokens, blocks of columns, 32]: terms of each gate's logit, and last that of the sum of squares
  int tokens, width, plus_stride, gate_count;
};

struct Shared {
  uint4 streams[16][4 * 16 + 4];  // padded to spread over the banks
  float2 logits[8][16][12];
};

// A thread's operands, for 8 of each 32 columns. The weight is fp32, and two BF16 terms keep 16 bits of it.
struct Mixer {
  uint4 terms[2][3][2];  // by 32 columns, by 8 gates, and rounded or the rest

  DEVICE Mixer(const Problem& p) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const float* first = p.mixer + warp / 2 * p.width + blockIdx.y * 128 + warp % 2 * 64 + lane % 4 * 8;
    alignas(16) float values[2][3][8];
    UNROLLED for (int k = 0; k < 2; ++k) UNROLLED for (int j = 0; j < 3; ++j) UNROLLED for (int i = 0; i < 2; ++i) {
      const float* of_gate = first + min(8 * j + lane / 4, p.gate_count - 1) * 4 * p.width;
      ((float4*)values[k][j])[i] = ((const float4*)of_gate)[8 * k + i];
    }
    UNROLLED for (int k = 0; k < 2; ++k) UNROLLED for (int j = 0; j < 3; ++j) {
      float rounded[8];
      eight_floats(rounded, terms[k][j][0] = packed_bf16(values[k][j]));
      UNROLLED for (int i = 0; i < 8; ++i) values[k][j][i] -= rounded[i];
      terms[k][j][1] = packed_bf16(values[k][j]);
    }
  }

  DEVICE void multiply(Shared& shared) const {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float sums[3][4] = {};
    UNROLLED for (int k = 0; k < 2; ++k) {
      const int chunk = 8 * warp + 4 * k + lane % 4;
      const uint4 upper = shared.streams[lane / 4][chunk], lower = shared.streams[lane / 4 + 8][chunk];
      UNROLLED for (int j = 0; j < 3; ++j) UNROLLED for (const uint4& term : terms[k][j]) {
        add_warp_product<false>(sums[j], {upper.x, lower.x, upper.y, lower.y}, term.x, term.y);
        add_warp_product<false>(sums[j], {upper.z, lower.z, upper.w, lower.w}, term.z, term.w);
      }
    }
    UNROLLED for (int j = 0; j < 3; ++j) UNROLLED for (int lower = 0; lower < 2; ++lower)
      shared.logits[warp][lane / 4 + 8 * lower][4 * j + lane % 4] = {sums[j][2 * lower], sums[j][2 * lower + 1]};
  }
};

// All loads come before any arithmetic, so that they are in flight together.
DEVICE void add_up_update(float (&total)[8], const Problem& p, int token, int column) {
  float weights[TERMS + 1];
  int rows[TERMS + 1];
  uint4 terms[TERMS + 1][1 + IN_FP32] = {};
  UNROLLED for (int term = 0; term < TERMS; ++term) {
    const int pair = token * TERMS + term;
    weights[term] = WEIGHTED ? __ldcg(p.weights + pair) : 1;
    rows[term] = !WEIGHTED ? term * p.tokens + token : p.places ? __ldcg(p.places + pair) : pair;
  }
  const uint4 plus = p.plus ? __ldcg((const uint4*)(p.plus + (size_t)token * p.plus_stride + column)) : uint4{};
  UNROLLED for (int term = 0; term < TERMS; ++term) UNROLLED for (int i = 0; i <= IN_FP32; ++i)
    if (weights[term] != 0)
      terms[term][i] = __ldcg((const uint4*)(p.rows + ((size_t)rows[term] * p.width + column << 1 + IN_FP32)) + i);
  eight_floats(total, plus);
  UNROLLED for (int term = 0; term < TERMS; ++term) {
    float values[8];
    if (IN_FP32) memcpy(values, terms[term], sizeof terms[term]);
    else eight_floats(values, terms[term][0]);
    UNROLLED for (int i = 0; i < 8; ++i) total[i] = fmaf(weights[term], values[i], total[i]);
  }
}

// Returns the sum of the new values' squares.
DEVICE float mix(Shared& shared, const Problem& p, int token) {
  const int column = blockIdx.y * 128 + threadIdx.x % 16 * 8;
  const auto place = [&](int stream) { return (uint4*)(p.streams + ((size_t)token * 4 + stream) * p.width + column); };
  uint4 old[4];
  float4 gates[5];
  float added[8], squares = 0;
  UNROLLED for (int stream = 0; stream < 4; ++stream) old[stream] = __ldcg(place(stream));
  if (TERMS) {
    UNROLLED for (int i = 0; i < 5; ++i) gates[i] = __ldcg((const float4*)p.gates + 5 * token + i);
    add_up_update(added, p, token, column);
  }
  UNROLLED for (int target = 0; target < 4; ++target) {
    float mixed[8];
    if (!TERMS) eight_floats(mixed, old[target]);
    else {
      UNROLLED for (int i = 0; i < 8; ++i) mixed[i] = (&gates[0].x)[target] * added[i];
      UNROLLED for (int source = 0; source < 4; ++source) {
        float values[8];
        eight_floats(values, old[source]);
        UNROLLED for (int i = 0; i < 8; ++i) mixed[i] = fmaf((&gates[1 + source].x)[target], values[i], mixed[i]);
      }
      *place(target) = packed_bf16(mixed);
    }
    shared.streams[threadIdx.x / 16][16 * target + threadIdx.x % 16] = packed_bf16(mixed);
    UNROLLED for (float value : mixed) squares += value * value;
  }
  return squares;
}

extern "C" __global__ __launch_bounds__(256, 2) void write_streams(const __grid_constant__ Problem p) {
  extern __shared__ __align__(16) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES);
  Shared& shared = *(Shared*)memory;
  release_successor();
  const Mixer mixer(p);
  await_predecessor();
  ROLLED for (int first = 16 * blockIdx.x; first < p.tokens; first += 16 * gridDim.x) {
    const int row = threadIdx.x / 16, token = first + row, pair = threadIdx.x % 16;
    float squares = token < p.tokens ? mix(shared, p, token) : 0;
    UNROLLED for (int apart = 1; apart < 16; apart *= 2) squares += __shfl_xor_sync(~0u, squares, apart);
    __syncthreads();
    mixer.multiply(shared);
    __syncthreads();
    float2 total = {0, pair == 15 ? squares : 0};
    if (pair < 12) UNROLLED for (const auto& part : shared.logits)
      total.x += part[row][pair].x, total.y += part[row][pair].y;
    if (token < p.tokens) ((float2*)p.sums)[((size_t)token * gridDim.y + blockIdx.y) * 16 + pair] = total;
  }
}
