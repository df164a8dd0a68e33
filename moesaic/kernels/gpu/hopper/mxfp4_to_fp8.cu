// Copies MXFP4 that is packed for FP8 activations to FP8 with a scale for each 128 by 128. Bound by memory.
//
// A block has one such square, which is four tiles. A thread has 16 columns of one row of each.

struct Problem {
  const char* tiles;
  uint4* values;
  float* scales;
  int depth;  // in tiles
};

extern "C" __global__ __launch_bounds__(256) void mxfp4_to_fp8(const __grid_constant__ Problem p) {
  extern __shared__ unsigned largest_of_warps[];
  const int row = threadIdx.x / 8, group = threadIdx.x % 8 / 2, across = blockIdx.x % p.depth;
  const size_t first_band = blockIdx.x / p.depth * 4;
  unsigned words[4][4], powers[4], largest = 0;
  UNROLLED for (int band = 0; band < 4; ++band) {
    const char* tile = p.tiles + ((first_band + band) * p.depth + across) * TILE_BYTES;
    UNROLLED for (int i = 0; i < 4; ++i) words[band][i] = ((const unsigned*)tile)[16 * row + 4 * i + group];
    powers[band] = (unsigned char)tile[SCALES_AT + 4 * row + group];
  }
  UNROLLED for (unsigned power : powers) largest = max(largest, power);
  largest_of_warps[threadIdx.x / 32] = __reduce_max_sync(~0u, largest);
  __syncthreads();
  largest = __reduce_max_sync(~0u, largest_of_warps[threadIdx.x % 8]);
  await_inputs();
  if (threadIdx.x == 0) p.scales[blockIdx.x] = __uint_as_float(largest << 23) / (1 << TABLE_POWER);
  UNROLLED for (int band = 0; band < 4; ++band) {
    const uint2 table = make_table(largest - powers[band]);
    const auto four = [&](int i) { return looked_up(table, words[band][i], threadIdx.x % 2); };
    p.values[(((first_band + band) * 32 + row) * p.depth + across) * 8 + threadIdx.x % 8] = {
        four(0), four(1), four(2), four(3)};
  }
}
