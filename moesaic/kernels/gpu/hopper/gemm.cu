// The GEMM for many rows: dense or grouped, plain or gated, in block-scaled FP8 or BF16.
//
// Persistent blocks take tiles of 128 rows by 256 weight rows. One warp group feeds a ring of buffers, gathering the
// rows as it goes, and two more take 64 rows each. Those drift apart, so one applies scales or writes its tile while
// the other has the tensor cores. A gated tile holds 128 gate rows and their up rows, which makes one quantisation
// group of the output. In a cluster, two blocks take neighbouring rows and each fetches half of the weights for both.
//
// The compiler is given FP8, GATED and QUANTIZES.

struct Problem {
  const char* x;
  const float *x_scales, *w_scales;
  float* out_scales;
  const int* counts;  // of each slot's rows; null for a dense product
  const int* pairs;  // [slots, rows] where the rows are gathered from tokens
  int* places;  // receives each of those pairs' row of the output
  int rows;  // of a dense product, or the most that a slot can have
  int slots, choices, outputs, row_bytes, splits;
  int stacked;  // every slot has room for `rows`; otherwise one follows the other, on a multiple of 16
  int slot_stride, row_stride, group_stride;  // of `x_scales`
  int power_of_two, x_by_map, read_once;
};

constexpr int STAGES = 4, TILE_BYTES = 128 * 128, BOX_BYTES = 16 * 128;
constexpr int BAND = 16;  // row tiles that pass over the weights together, so that both operands stay in L2

struct Tile { int steps, rows, column, out_row, out_matrix; };  // no steps ends the kernel

// A step takes 128 bytes of depth, and every tile starts at stage 0.
struct Shared {
  char x[STAGES][TILE_BYTES], w[STAGES][2][TILE_BYTES], out[8][2][BOX_BYTES];
  float x_scales[128 * STAGES];  // come with stage 0, for a whole lap
  float2 w_scales[STAGES];
  unsigned long long filled[STAGES], emptied[STAGES];
  Tile tiles[2];  // the newest comes with its first step
};

DEVICE int ceil_div(int count, int size) { return (unsigned)(count + size - 1) / size; }

struct Phases {
  unsigned bits;
  DEVICE void await(unsigned long long* barriers, int stage) {
    await_phase(shared_address(barriers + stage), bits >> stage & 1);
    bits ^= 1 << stage;
  }
};

DEVICE void feed(Shared& shared, const TensorMap& x_map, const TensorMap& w, const Problem& p) {
  const int thread = threadIdx.x, chunk = thread % 8, blocks = cluster_size(), span = 128 * blocks;
  const int height = p.outputs * (GATED ? 2 : 1), groups = ceil_div(p.row_bytes, 128);
  const int columns = ceil_div(p.outputs, GATED ? 128 : 256) * p.splits, share = ceil_div(groups, p.splits);
  // A gated grouped product follows the routing that it reads. Any other knows its weights before its input is there.
  bool awaited = GATED && p.counts;
  if (awaited) await_inputs();

  int tiles = p.counts ? 0 : ceil_div(p.rows, span);
  if (p.counts) {
    for (int slot = thread % 32; slot < p.slots; slot += 32) tiles += ceil_div(p.counts[slot], span);
    tiles = __reduce_add_sync(~0u, tiles);
  }
  tiles *= columns;
  // Only as many clusters work as keep every round full: a last round with a few could not use the memory's speed.
  const int workers = ceil_div(tiles, max(ceil_div(tiles, gridDim.x / blocks), 1));
  int index = blockIdx.x / blocks < workers ? blockIdx.x / blocks : tiles;

  Phases phases{~0u};
  int slot = 0, first_row = 0, mailbox = 0;
  for (; index < tiles; index += workers, mailbox ^= 1) {
    int count, row_tiles;
    for (;; ++slot) {
      count = p.counts ? p.counts[slot] : p.rows, row_tiles = ceil_div(count, span);
      if (index < row_tiles * columns) break;
      index -= row_tiles * columns, tiles -= row_tiles * columns;
      first_row += p.stacked ? p.rows : ceil_div(count, 16) * 16;
    }
    const int band_size = BAND / blocks, band = index / (band_size * columns) * band_size;
    const int within = index - band * columns, band_height = min(row_tiles - band, band_size);
    const int row = (band + within % band_height) * span + cluster_rank() * 128;
    const int part = within / band_height % p.splits, column = within / band_height / p.splits * (GATED ? 128 : 256);
    const int first_group = part * share, steps = min(share, groups - first_group);
    const int w_row = slot * height + column, half_apart = GATED ? p.outputs : 128;

    if (!awaited) {
      if (thread < 2 * min(STAGES, steps) && row == 0)
        prefetch_tile(w, (first_group + thread / 2) * 128, w_row + thread % 2 * half_apart);
      await_inputs();
      awaited = true;
    }

    const bool by_map = p.x_by_map && !p.pairs && count - row > 64;
    // A thread copies one chunk of every sixteenth row.
    int sources[8];
    UNROLLED for (int i = 0; i < 8; ++i) {
      const int place = row + thread / 8 + 16 * i;
      sources[i] = place >= count ? -1 : p.pairs ? p.pairs[slot * p.rows + place] : place;
    }
    if (p.pairs) {
      UNROLLED for (int i = 0; i < 8; ++i) {
        if (sources[i] < 0) continue;
        if (column == 0 && chunk == 0) p.places[sources[i]] = first_row + row + thread / 8 + 16 * i;
        sources[i] = (unsigned)sources[i] / p.choices;
      }
    }
    const char* x = p.x + (p.pairs ? 0 : (size_t)first_row * p.row_bytes);
    const int x_scales = p.pairs ? 0 : p.stacked ? slot * p.slot_stride : first_row * p.row_stride;
    const int w_scales = (slot * ceil_div(height, 128) + min(column + thread % 2 * half_apart, height - 1) / 128) * groups;

    for (int step = 0; step < steps; ++step) {
      const int stage = step % STAGES, group = first_group + step, byte = group * 128 + chunk * 16;
      const unsigned filled = shared_address(shared.filled + stage), halves = shared_address(shared.w[stage]);
      phases.await(shared.emptied, stage);
      if (thread == 0) {
        if (step == 0)
          shared.tiles[mailbox] = {steps, count - row, column, p.stacked ? row : first_row + row, p.stacked ? slot : part};
        arrive_expecting(filled, 2 * TILE_BYTES + (by_map ? TILE_BYTES : 0));
        if (by_map) {
          copy_tile(shared_address(shared.x[stage]), x_map, group * 128, first_row + row, filled, cache_policy(false));
        }
        if (blocks == 2) {
          copy_tile_to_pair(halves + cluster_rank() * TILE_BYTES, w, group * 128, w_row + cluster_rank() * half_apart, filled);
        } else {
          copy_tile(halves, w, group * 128, w_row, filled, cache_policy(p.read_once));
          copy_tile(halves + TILE_BYTES, w, group * 128, w_row + half_apart, filled, cache_policy(p.read_once));
        }
      }
      const unsigned target = shared_address(shared.x[stage]) + swizzled(thread / 8, chunk);
      const char* start = x + min(byte, p.row_bytes - 16);
      if (!by_map) UNROLLED for (int i = 0; i < 8; ++i)
        copy_chunk(target + i * BOX_BYTES, start, sources[i], p.row_bytes, byte < p.row_bytes ? 16 : 0);
      if (FP8) {
        if (thread < 2) copy_float(shared_address(shared.w_scales + stage) + 4 * thread, p.w_scales + w_scales + group);
        if (stage == 0 && group + chunk % 4 < groups) {
          UNROLLED for (int i = 0; i < 8; i += 2) {
            const int source = chunk < 4 ? sources[i] : sources[i + 1];
            if (source >= 0)
              copy_float(shared_address(shared.x_scales + (thread / 8 + 16 * (i + chunk / 4)) * STAGES + chunk % 4),
                         p.x_scales + (x_scales + source * p.row_stride + (group + chunk % 4) * p.group_stride));
          }
        }
      }
      arrive_after_copies(filled);
    }
  }
  if (!awaited) await_inputs();
  // The other block of a cluster signals into this one until it has emptied every stage.
  for (int stage = 0; stage < STAGES; ++stage) phases.await(shared.emptied, stage);
  if (thread == 0) shared.tiles[mailbox].steps = 0, arrive_expecting(shared_address(shared.filled), 0);
  arrive_after_copies(shared_address(shared.filled));
  asm volatile("cp.async.wait_all;" ::: "memory");
}

DEVICE void add_scaled(Sums& total, const Sums& block, float upper, float lower) {
  UNROLLED for (int i = 0; i < 64; ++i) total[i] = fmaf(block[i], i & 2 ? lower : upper, total[i]);
  pin(total);
}

// Each warp writes its 16 rows through two boxes of its own.
DEVICE void write_bf16(const Sums& sums, const TensorMap& out, const Tile& tile, int column, unsigned boxes) {
  const int lane = threadIdx.x % 32;
  UNROLLED for (int box = 0; box < 2; ++box) {
    await_sent_tiles<1>();
    UNROLLED for (int k = 0; k < 4; ++k)
      store_bf16_fragment(boxes + box * BOX_BYTES + swizzled(lane % 16, 2 * k + lane / 16), sums + 32 * box + 8 * k);
    send_tile(out, 2 * column + 128 * box, tile.out_row, tile.out_matrix, boxes + box * BOX_BYTES);
  }
}

DEVICE void write_fp8(const Sums& sums, const TensorMap& out, const Tile& tile, const Problem& p, unsigned box) {
  const int lane = threadIdx.x % 32;
  await_sent_tiles<0>();
  UNROLLED for (int lower = 0; lower < 2; ++lower) {
    const int row = lane / 4 + 8 * lower;
    float largest = SMALLEST_AMAX;
    UNROLLED for (int j = 0; j < 32; ++j) largest = fmaxf(largest, fabsf(sums[j / 2 * 4 + 2 * lower + j % 2]));
    UNROLLED for (int apart = 1; apart < 4; apart *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, apart));
    float scale = divided(largest, FP8_MAX);
    if (p.power_of_two) scale = __int_as_float(__float_as_int(scale) + 0x7FFFFF & 0x7F800000);
    if (lane % 4 == 0 && row < tile.rows)
      p.out_scales[(tile.out_matrix * p.rows + tile.out_row + row) * ceil_div(p.outputs, 128) + tile.column / 128] = scale;
    const float inverse = divided(1, scale);
    UNROLLED for (int j = 0; j < 16; ++j)
      store_two_fp8(box + swizzled(row, j / 2) + j % 2 * 8 + lane % 4 * 2, sums[4 * j + 2 * lower] * inverse,
                    sums[4 * j + 2 * lower + 1] * inverse);
  }
  send_tile(out, tile.column, tile.out_row, tile.out_matrix, box);
}

DEVICE void multiply(Shared& shared, const TensorMap& out, const Problem& p) {
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32 - 4, 0);
  const auto release = [&](int stage) {
    if (lane < cluster_size()) arrive_in_cluster(in_block(lane, shared_address(shared.emptied + stage)));
  };
  // A shuffled value is kept in its register. The compiler would work these out anew in every step.
  const unsigned own_rows = __shfl_sync(~0u, shared_address(shared.x) + swizzled(16 * warp + lane % 16, lane / 16), lane);
  const int own_scales = __shfl_sync(~0u, 64 * warp + lane, lane);
  unsigned x[16];
  float upper_lap, lower_lap, upper, lower;  // of the four lanes that share two rows, each holds one stage's scales
  float2 w_scales;
  const auto load_stage = [&](int stage) {
    UNROLLED for (int k = 0; k < 4; ++k) load_fragment(x + 4 * k, (own_rows ^ 32 * k) + stage * TILE_BYTES);
    if (!FP8) return;
    if (stage == 0) upper_lap = shared.x_scales[own_scales], lower_lap = shared.x_scales[own_scales + 8 * STAGES];
    upper = __shfl_sync(~0u, upper_lap, stage, STAGES), lower = __shfl_sync(~0u, lower_lap, stage, STAGES);
    w_scales = shared.w_scales[stage];
  };
  Phases phases{0};
  for (int mailbox = 0;; mailbox ^= 1) {
    phases.await(shared.filled, 0);
    const int steps = __shfl_sync(~0u, shared.tiles[mailbox].steps, 0);
    if (!steps) break;
    if (__shfl_sync(~0u, shared.tiles[mailbox].rows, 0) <= warp / 4 * 64) {
      for (int step = 0; step < steps; ++step) {
        if (step) phases.await(shared.filled, step % STAGES);
        __syncwarp();
        release(step % STAGES);
      }
      continue;
    }

    Sums first = {}, second = {}, block;
    load_stage(0);
    for (int left = steps; left > 0;) {
      UNROLLED for (int stage = 0; stage < STAGES; ++stage) {
        const unsigned halves = shared_address(shared.w[stage]);
        if (FP8) {
          start_product<true>(block, x, halves, false);
          finish_products(block);
          add_scaled(first, block, upper * w_scales.x, lower * w_scales.x);
          start_product<true>(block, x, halves + TILE_BYTES, false);
          finish_products(block);
        } else {
          pin(first), pin(second);
          start_product<false>(first, x, halves, true);
          start_product<false>(second, x, halves + TILE_BYTES, true);
          finish_products(first), pin(second);
        }
        release(stage);
        const float second_upper = upper * w_scales.y, second_lower = lower * w_scales.y;
        if (--left) phases.await(shared.filled, (stage + 1) % STAGES);
        load_stage((stage + 1) % STAGES);  // unused after the last step
        if (FP8) add_scaled(second, block, second_upper, second_lower);
        if (!left) break;
      }
    }

    Tile tile = shared.tiles[mailbox];
    tile.rows -= 16 * warp, tile.out_row += 16 * warp;
    if (tile.rows <= 0) continue;
    const unsigned boxes = shared_address(shared.out[warp]);
    if (GATED) UNROLLED for (int i = 0; i < 64; ++i) first[i] = divided(first[i], 1 + exponential(-first[i])) * second[i];
    if (QUANTIZES) write_fp8(first, out, tile, p, boxes);
    else write_bf16(first, out, tile, tile.column, boxes);
    if (!GATED) write_bf16(second, out, tile, tile.column + 128, boxes);
  }
  await_sent_tiles<0>();
}

extern "C" __global__ __launch_bounds__(384, 1) void gemm(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, const __grid_constant__ TensorMap out,
    const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), 128 + 1);
    make_barrier(shared_address(shared.emptied + threadIdx.x), 8 * cluster_size());
  }
  if (threadIdx.x == 32) prefetch_map(x), prefetch_map(w), prefetch_map(out);
  __syncthreads();
  publish_barriers();
  if (__shfl_sync(~0u, threadIdx.x / 128, 0) == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    feed(shared, x, w, p);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply(shared, out, p);
  }
}
