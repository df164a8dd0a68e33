// The down projection of narrow FP8 experts with many rows. Its results are in INT8, since they are far more bytes
// than its operands, and the weighted sum reads them all again. Bound by the instructions that it takes to write them.
//
// Persistent blocks claim items of 192 rows by a few tiles of 128 outputs. An item's rows stay in shared memory, and
// its weights pass through a ring. Three warp groups have 64 rows each, so one can always use the tensor cores.
//
// The compiler is given the OUTPUTS, the depth in STEPS of 128, and the TILES of an item.

struct Problem {
  const float *x_scales, *w_scales;
  const int* counts;  // of each slot's rows. One slot follows the other, on a multiple of 16
  unsigned* claims;  // zero between launches
  char* out;
  uint2* out_scales;  // see `PartialSum.row_scales`
  int slots;
};

constexpr int ROWS = 192, TILE_BYTES = 128 * 128, ACROSS = OUTPUTS / (128 * TILES);
constexpr int SETS = STEPS <= 2 ? 2 : 1;  // of rows. With more steps, the next item's arrive in time without a second
constexpr int ROOM = (SHARED_BYTES - (13 << 10) - STEPS * ROWS * (128 * SETS + 4)) / TILE_BYTES;
constexpr int STAGES = ROOM < 8 ? ROOM : 8;
static_assert(TILES * STEPS >= STAGES);  // so the feeder is never more than one item ahead

struct Item { int rows, first_row, column, slot; };  // no rows ends the kernel

struct Shared {
  char x[SETS][STEPS][ROWS * 128], w[STAGES][TILE_BYTES], out[12][8 * 128];
  float x_scales[ROWS][STEPS], w_scales[2][TILES][STEPS];  // these and the item come with its first step
  Item items[2];
  unsigned long long filled[STAGES], emptied[STAGES];
};

struct Turn {
  unsigned stage = 0, parity = 0;
  DEVICE void advance() { if (++stage == STAGES) stage = 0, parity ^= 1; }
  DEVICE void await(unsigned long long* ring) const { await_phase(shared_address(ring + stage), parity); }
};

// Items that share weights have neighbouring numbers, and so find them in L2. A block asks for rising numbers.
struct Schedule {
  int items = 0, slot = 0, first_item = 0, first_row = 0;

  // A whole warp does this.
  DEVICE Schedule(const Problem& p) {
    ROLLED for (int i = threadIdx.x % 32; i < p.slots; i += 32) items += ceil_div(p.counts[i], ROWS);
    items = __reduce_add_sync(~0u, items) * ACROSS;
  }

  DEVICE Item find(const Problem& p, int number) {
    if (number >= items) return {};
    ROLLED for (;; ++slot) {
      const unsigned count = p.counts[slot], down = ceil_div(count, ROWS), own = down * ACROSS;
      if (const unsigned within = number - first_item; within < own) {
        const int row = within % down * ROWS;
        return {min((int)count - row, ROWS), first_row + row, (int)(within / down) * 128 * TILES, slot};
      }
      first_item += own, first_row += ceil_div(count, 16) * 16;
    }
  }
};

// One lane does this.
DEVICE void feed(Shared& shared, const TensorMap& x, const TensorMap& w, const Problem& p, Schedule& schedule) {
  const unsigned long long policy = cache_policy(false);
  Turn turn{0, 1};
  Item next = schedule.find(p, blockIdx.x);
  await_inputs();
  ROLLED for (unsigned round = 0;; ++round) {
    const Item item = next;
    const int w_block = (item.slot * OUTPUTS + item.column) / 128, groups = ceil_div(item.rows, 64);
    const unsigned long long w_policy = cache_policy(p.counts[item.slot] <= ROWS);
    turn.await(shared.emptied);
    shared.items[round % 2] = item;
    if (!item.rows) return arrive(shared_address(shared.filled + turn.stage));
    unsigned claim;
    ROLLED for (int tile = 0; tile < TILES; ++tile) {
      // Every item makes one claim, so the last takes the count back to zero.
      if (tile == TILES - 2) claim = atomicInc(p.claims, schedule.items - 1);
      if (tile == TILES - 1) next = schedule.find(p, gridDim.x + claim);
      ROLLED for (int step = 0; step < STEPS; ++step, turn.advance()) {
        const unsigned filled = shared_address(shared.filled + turn.stage);
        const int scale_bytes = ceil_div(item.rows, 16) * 16 * STEPS * 4;
        turn.await(shared.emptied);
        const int item_bytes = groups * 64 * 128 + (step ? 0 : scale_bytes + 4 * TILES * STEPS);
        arrive_expecting(filled, TILE_BYTES + (tile ? 0 : item_bytes));
        copy_dealt_tile(shared_address(shared.w[turn.stage]), w, 128 * step, w_block + tile, filled, w_policy);
        if (tile) continue;
        if (SETS == 1 && STEPS < STAGES && round)  // the last step that read the rows before
          Turn{(turn.stage + STAGES - STEPS) % STAGES, turn.parity ^ (turn.stage >= STEPS)}.await(shared.emptied);
        ROLLED for (int group = 0; group < groups; ++group)
          copy_tile(shared_address(shared.x[round % SETS][step]) + group * 64 * 128, x, 128 * step,
                    item.first_row + 64 * group, filled, policy);
        if (step) continue;
        copy_bytes(shared_address(shared.x_scales), (const char*)(p.x_scales + (size_t)item.first_row * STEPS),
                   scale_bytes, filled, policy);
        copy_bytes(shared_address(shared.w_scales[round % 2]), (const char*)(p.w_scales + w_block * STEPS),
                   4 * TILES * STEPS, filled, policy);
      }
    }
  }
}

// Of a warp's 8 upper or lower rows, in which the true values are `unit` times the sums. The weights' rows were dealt
// so that a thread has 32 neighbouring outputs. It keeps their scales for four tiles, to write whole sectors.
DEVICE void write(const float (&sums)[64], int lower, float unit, unsigned staged, char* out, uint2& scales) {
  constexpr float LARGEST = 126.4f;  // the scale may be rounded down by a 256th
  constexpr float ROUNDER = 3 << 22;  // a sum with this has the nearest integer in its low bits
  const auto sum = [&](int i) { return sums[i / 2 * 4 + 2 * lower + i % 2]; };
  float largest[] = {fabsf(sum(0)), fabsf(sum(1))};
  UNROLLED for (int i = 2; i < 32; ++i) largest[i % 2] = larger_or_nan(largest[i % 2], fabsf(sum(i)));
  const float exact = larger_or_nan(largest[0], largest[1]) * fabsf(unit * (1 / LARGEST));
  const float both[] = {0, larger_or_nan(exact, 1e-30f)}, rounded = __uint_as_float(two_bf16(both));
  scales = {__byte_perm(scales.x, scales.y, 0x5432), __byte_perm(scales.y, __float_as_uint(rounded), 0x7632)};
  const float factor = unit * reciprocal(rounded);
  const auto one = [&](int i) { return __float_as_uint(fmaf(sum(i), factor, ROUNDER)); };
  const auto two = [&](int i) { return __byte_perm(one(i), one(i + 1), 0x40); };
  const auto four = [&](int i) { return __byte_perm(two(i), two(i + 2), 0x5410); };
  const unsigned lane = threadIdx.x % 32;
  __syncwarp();
  UNROLLED for (int i = 0; i < 32; i += 16)
    store_shared(staged + swizzled(lane / 4, lane % 4 * 2 + i / 16), {four(i), four(i + 4), four(i + 8), four(i + 12)});
  __syncwarp();
  UNROLLED for (int row = 0; row < 8; row += 4)
    *(uint4*)(out + row * OUTPUTS) = load_shared(staged + swizzled(row + lane / 8, lane % 8));
}

DEVICE void multiply(Shared& shared, const Problem& p) {
  const int warp = uniform(threadIdx.x / 32 - 4);
  const unsigned lane = threadIdx.x % 32;
  const auto release = [&](Turn turn) { if (lane == 0) arrive(shared_address(shared.emptied + turn.stage)); };
  Turn turn;
  ROLLED for (unsigned round = 0;; ++round) {
    turn.await(shared.filled);
    const Item& item = shared.items[round % 2];
    const int rows = uniform(item.rows);
    if (!rows) return;
    if (rows <= warp / 4 * 64) {
      ROLLED for (int step = 0; step < TILES * STEPS; ++step)
        turn.await(shared.filled), __syncwarp(), release(turn), turn.advance();
      continue;
    }
    // Sums are kept in units of their first step's scale, which saves multiplying that step.
    float x_scales[2][STEPS];
    UNROLLED for (int lower = 0; lower < 2; ++lower) UNROLLED for (int step = 0; step < STEPS; ++step) {
      x_scales[lower][step] = shared.x_scales[16 * warp + lane / 4 + 8 * lower][step];
      if (step) x_scales[lower][step] *= reciprocal(x_scales[lower][0]);
    }
    const unsigned x = chunk_number(shared.x[round % SETS]) + warp / 4 * 64 * 8;
    const size_t corner = (size_t)(item.first_row + 16 * warp) * OUTPUTS + item.column;
    char* out = p.out + corner + (lane / 8 * OUTPUTS + lane % 8 * 16);
    uint2 *out_scales = p.out_scales + corner / 128 + (lane / 4 * (OUTPUTS / 128) + lane % 4), scales[2] = {};
    ROLLED for (int tile = 0; tile < TILES; ++tile, out += 128) {
      float sums[64], block[64];
      const auto start = [&](float (&into)[64], int step) {
        const Turn own = turn;
        turn.await(shared.filled), turn.advance();
        start_product<true>(into, x + step * ROWS * 8, chunk_number(shared.w) + own.stage * TILE_BYTES / 16, false);
        return own;
      };
      const Turn first = start(sums, 0);
      const float* w_scales = shared.w_scales[round % 2][tile];
      const float w_unit = fabsf(w_scales[0]) < 1e-15f ? 1e-15f : w_scales[0];  // a block of zeros may have none
      if (STEPS == 1) finish_products(sums), release(first);
      UNROLLED for (int step = 1; step < STEPS; ++step) {
        const Turn own = start(block, step);
        const float ratio = w_scales[step] * reciprocal(w_unit);
        if (step == 1) await_products<1>(), release(first);
        finish_products(block), pin(sums), release(own);
        add_scaled(sums, block, x_scales[0][step] * ratio, x_scales[1][step] * ratio);
      }
      if (rows <= 16 * warp) continue;
      UNROLLED for (int lower = 0; lower < 2; ++lower)
        write(sums, lower, x_scales[lower][0] * w_unit, shared_address(shared.out[warp]), out + lower * 8 * OUTPUTS,
              scales[lower]);
      if (tile % 4 == 3) out_scales[tile - 3] = scales[0], out_scales[tile - 3 + 8 * OUTPUTS / 128] = scales[1];
    }
  }
}

extern "C" __global__ __launch_bounds__(512, 1) void narrow_down(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), 1);
    make_barrier(shared_address(shared.emptied + threadIdx.x), 12);
    fence_shared();
  }
  if (threadIdx.x == 32) prefetch_map(x), prefetch_map(w);
  __syncthreads();
  if (uniform(threadIdx.x / 128) == 0) {
    give_up_registers<32>();
    if (uniform(threadIdx.x / 32)) return;
    Schedule schedule(p);
    if (elected()) feed(shared, x, w, p, schedule);
  } else {
    take_registers<160>();
    multiply(shared, p);
  }
}
