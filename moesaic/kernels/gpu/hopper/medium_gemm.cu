// The dense GEMM for some tens of rows, in block-scaled FP8 or BF16. It lasts a few microseconds, so it is bound by
// latency and by the L2 cache, from which every tile reads the input again.
//
// A tile is ROWS rows by WIDTH outputs, with a warp group for each 64 rows. A block has one of the parts that the depth
// is split into, SHARE steps of 128 bytes, and takes ROUNDS tiles. Its weights are on their way to shared memory,
// or else to L2, before the kernel's input is there.
//
// The compiler is also given FP8, FP32_OUT, STAGES and ASKED_BYTES of shared memory. With a SETTLED input it runs
// beside the kernel before it, and waits for that only to write. BY_MAP has TMA write the results.

struct Problem {
  const float *x_scales, *w_scales;
  char* out;  // [splits, rows, matrices * outputs]
  int matrices;  // each multiplies `rows` of its own
  int rows, outputs, steps, splits;
};

constexpr unsigned STEPS = ROUNDS * SHARE;
constexpr int THREADS = 2 * ROWS;  // that multiply. One more warp fetches
constexpr int BOX_BYTES = 16 * 128;
constexpr int HELD_ROUNDS = SETTLED && BY_MAP && ROUNDS > 1;  // whose results wait in the boxes while the next runs
constexpr int EARLY_STEPS = (160 << 10) / (WIDTH * 128);  // with more from every SM, L2 would drop the first again

struct Shared {
  char x[STAGES][ROWS * 128], w[STAGES][WIDTH * 128], out[THREADS / 32][BY_MAP ? WIDTH / 64 * BOX_BYTES : 2];
  float x_scales[FP8 ? ROWS : 1][SHARE | 1], w_scales[ROUNDS][SHARE];  // padded to spread over the banks
  unsigned long long filled[STAGES], emptied[STAGES];
};

struct Work {
  int part, matrix, first_row, first_step;

  DEVICE Work(const Problem& p) {
    const unsigned row_tile = blockIdx.y / p.splits;
    part = blockIdx.y % p.splits, matrix = row_tile % p.matrices, first_row = row_tile / p.matrices * ROWS;
    first_step = part * SHARE;
  }

  DEVICE int column(int round) const { return (blockIdx.x + round * gridDim.x) * WIDTH; }
};

// One lane does this. Past the depth and the last row, TMA gives zeros.
DEVICE void feed(Shared& shared, const TensorMap& x, const TensorMap& w, const Problem& p, const Work& work) {
  const auto byte = [&](unsigned step) { return (work.first_step + step % SHARE) * 128; };
  const auto weight_row = [&](unsigned step) { return work.matrix * p.outputs + work.column(step / SHARE); };
  const auto filled = [&](unsigned step) { return shared_address(shared.filled + step % STAGES); };
  const auto fetch_weights = [&](unsigned step) {
    arrive_expecting(filled(step), (ROWS + WIDTH) * 128);
    copy_tile(shared_address(shared.w[step % STAGES]), w, byte(step), weight_row(step), filled(step),
              cache_policy(p.rows <= ROWS));
  };
  prefetch_map(x);
  ROLLED for (unsigned step = 0; step < min(STEPS, SETTLED ? 0 : max(STAGES, EARLY_STEPS)); ++step) {
    if (step < STAGES) fetch_weights(step);
    else prefetch_tile(w, byte(step), weight_row(step));
  }
  if (!SETTLED) await_inputs();
  ROLLED for (unsigned step = 0; step < STEPS; ++step) {
    if (step >= STAGES) await_phase(shared_address(shared.emptied + step % STAGES), ~(step / STAGES) & 1);
    if (step >= STAGES || SETTLED) fetch_weights(step);
    copy_stacked_tile(shared_address(shared.x[step % STAGES]), x, byte(step), work.first_row, work.matrix,
                      filled(step));
  }
}

DEVICE void await_scales(Shared& shared, const Problem& p, const Work& work) {
  const auto scaled = [&](int step) { return min(work.first_step + step, p.steps - 1); };
  if (FP8) ROLLED for (int i = threadIdx.x; i < STEPS; i += THREADS) {
    const int block = work.matrix * ceil_div(p.outputs, 128) + min(work.column(i / SHARE), p.outputs - 1) / 128;
    copy_float(&shared.w_scales[0][i], p.w_scales + block * p.steps + scaled(i % SHARE));
  }
  if (!SETTLED) await_predecessor();
  if (!FP8) return;
  ROLLED for (unsigned i = threadIdx.x; i < ROWS * SHARE; i += THREADS) {
    const int row = work.matrix * p.rows + min(work.first_row + i / SHARE, p.rows - 1);
    copy_float(&shared.x_scales[i / SHARE][i % SHARE], p.x_scales + row * p.steps + scaled(i % SHARE));
  }
  asm volatile("cp.async.wait_all; bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

// The first `columns` of a thread's upper or lower row. Neighbouring lanes first trade values, so that the row's four
// lanes fill a 32-byte sector at a time.
DEVICE void write_bf16(const float (&sums)[WIDTH / 2], int lower, unsigned short* row, int columns) {
  const bool odd = threadIdx.x % 2;
  const int own = odd * 8 + (threadIdx.x & 2) * 2;
  UNROLLED for (int j = 0; j < WIDTH / 16; ++j) {
    const unsigned early = two_bf16(sums + 8 * j + 2 * lower), late = two_bf16(sums + 8 * j + 2 * lower + 4);
    const unsigned traded = __shfl_xor_sync(~0u, odd ? early : late, 1);
    if (16 * j + own < columns) *(uint2*)(row + 16 * j + own) = {odd ? traded : early, odd ? late : traded};
  }
}

DEVICE void write(const float (&sums)[WIDTH / 2], const Problem& p, const Work& work, int upper_row, int column) {
  UNROLLED for (int lower = 0; lower < 2; ++lower) {
    const int row = work.first_row + upper_row + 8 * lower, columns = row < p.rows ? p.outputs - column : 0;
    const size_t place = ((size_t)(work.part * p.rows + row) * p.matrices + work.matrix) * p.outputs + column;
    if (!FP32_OUT) write_bf16(sums, lower, (unsigned short*)p.out + place, columns);
    else UNROLLED for (int j = 0; j < WIDTH / 8; ++j)
      if (8 * j < columns)
        ((float2*)p.out)[place / 2 + 4 * j + threadIdx.x % 4] = {sums[4 * j + 2 * lower], sums[4 * j + 2 * lower + 1]};
  }
}

// A warp leaves its 16 rows in boxes of its own, for TMA to write in whole lines.
DEVICE void fill_boxes(const float (&sums)[WIDTH / 2], unsigned boxes) {
  const int lane = threadIdx.x % 32;
  await_sent_tiles<0>();
  UNROLLED for (int k = 0; k < WIDTH / 16; ++k)
    store_fragment(boxes + k / 4 * BOX_BYTES + swizzled(lane % 16, k % 4 * 2 + lane / 16), sums + 8 * k);
}

DEVICE void send_boxes(unsigned boxes, const TensorMap& out, const Problem& p, const Work& work, int round) {
  const int byte = 2 * (work.matrix * p.outputs + work.column(round)), row = work.first_row + threadIdx.x / 32 * 16;
  UNROLLED for (int box = 0; box < WIDTH / 64; ++box)
    if (work.column(round) + 64 * box < p.outputs)
      send_tile(out, byte + 128 * box, row, work.part, boxes + box * BOX_BYTES);
}

DEVICE void multiply(Shared& shared, const TensorMap& out, const Problem& p, const Work& work) {
  const int upper_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, group = uniform(threadIdx.x / 128);
  const unsigned boxes = shared_address(shared.out) + threadIdx.x / 32 * sizeof shared.out[0];
  int stage = 0, parity = 0;
  await_scales(shared, p, work);
  ROLLED for (int round = 0; round < ROUNDS; ++round) {
    float total[WIDTH / 2] = {}, block[WIDTH / 2];
    ROLLED for (int step = 0; step < SHARE; ++step) {
      await_phase(shared_address(shared.filled + stage), parity);
      pin(total);
      start_product<FP8>(FP8 ? block : total, chunk_number(shared.x[stage]) + group * 64 * 8,
                         chunk_number(shared.w[stage]), !FP8);
      float scales[2];
      if (FP8) UNROLLED for (int lower = 0; lower < 2; ++lower)
        scales[lower] = shared.x_scales[upper_row + 8 * lower][step] * shared.w_scales[round][step];
      finish_products(FP8 ? block : total);
      if (threadIdx.x % 32 == 0) arrive(shared_address(shared.emptied + stage));
      if (FP8) UNROLLED for (int i = 0; i < WIDTH / 2; ++i) total[i] = fmaf(block[i], scales[i / 2 % 2], total[i]);
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    if (SETTLED && round == HELD_ROUNDS) await_inputs();
    if (HELD_ROUNDS && round == 1) send_boxes(boxes, out, p, work, 0);
    if (BY_MAP) fill_boxes(total, boxes);
    else write(total, p, work, upper_row, work.column(round));
    if (BY_MAP && round >= HELD_ROUNDS) send_boxes(boxes, out, p, work, round);
  }
  if (BY_MAP) await_sent_tiles<0>();
}

extern "C" __global__ __launch_bounds__(THREADS + 32, 1) void medium_gemm(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, const __grid_constant__ TensorMap out,
    const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES);
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), 1);
    make_barrier(shared_address(shared.emptied + threadIdx.x), THREADS / 32);
    fence_shared();
  }
  if (threadIdx.x == THREADS) prefetch_map(w);
  if (BY_MAP && threadIdx.x == 32) prefetch_map(out);
  __syncthreads();
  const Work work(p);
  if (uniform(threadIdx.x) < THREADS) multiply(shared, out, p, work);
  else if (elected()) feed(shared, x, w, p, work);
}
