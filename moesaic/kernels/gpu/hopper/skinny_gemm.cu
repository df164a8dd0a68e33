// The GEMM for few rows: dense or grouped, plain or gated, in block-scaled FP8 or BF16. Bound by streaming the weights,
// or at the smallest sizes by latency.
//
// A tile is 64 weight rows, which are the tensor cores' long side, by ROWS rows of the input. Persistent blocks take
// equal shares of the tiles through a ring of buffers. Each buffer has a warp that fills it, and asks for the weights
// before the kernel's input is there. So a small weight is already in shared memory when its input arrives.
//
// The compiler is given FP8, GATED, ROWS, STAGES, FP32_OUT and these:
// - SLOTS of a grouped GEMM, or 0.
// - KEPT_STEPS, a multiple of a tile's, if the input stays for the next tiles with the same rows, or 0. An SM takes in
//   bytes from L2 little faster than from memory, so fetching rows again slows the weights.
// - ASKED_BYTES of shared memory.
// - QUANTIZES, if the input of an FP8 weight comes in BF16.

struct Problem {
  const char* x;
  const float *x_scales, *w_scales;
  const int *counts, *pairs;  // as in `Buckets`
  char* out;  // [splits, rows or pairs, outputs]
  int rows;  // of a dense GEMM, or the most that a slot can have
  int pairs_per_row, outputs, row_bytes, splits, power_of_two;
};

constexpr int WIDTH = GATED ? 32 : 64, STRIP_BYTES = 64 * 128;
constexpr int INPUTS = KEPT_STEPS ? KEPT_STEPS : STAGES;  // buffers, each for one step
// With no rows to keep, blocks take tiles in turn rather than in stretches. Then they end closer together.
constexpr bool IN_TURN = SLOTS && !KEPT_STEPS;
constexpr bool FOLLOWS_ROUTING = GATED && SLOTS;  // so it cannot know its weights early

// A step takes 256 bytes of depth, in two blocks. A gated tile alternates eight gate rows with their up rows.
struct Shared {
  char w[STAGES][2][STRIP_BYTES], x[INPUTS][2][ROWS * 128];
  float x_scales[INPUTS][2][ROWS], w_scales[STAGES][2][2];  // by block; by gate or up, and then by block
  int targets[STAGES][ROWS];  // each row's place in the result, or -1
  int counts[SLOTS + 1];
  unsigned long long filled[STAGES], emptied[STAGES];
};

// ROWS rows that share a weight matrix, from `first` of its `count`.
struct Batch { int slot, first, count; };

// A block's work. Lane n has the batches of slots n, n + 32 and so on, and they are numbered lane by lane.
struct Schedule {
  int columns, share, first_tile, steps, before = 0, own = 0;

  DEVICE Schedule(const Shared& shared, const Problem& p) {
    int batches = ceil_div(p.rows, ROWS);
    if (SLOTS) {
      const int lane = threadIdx.x % 32;
      UNROLLED for (int slot = 0; slot < SLOTS; slot += 32)
        own += ceil_div(shared.counts[min(slot + lane, SLOTS)], ROWS);
      const int end = running_sum(own, lane);
      before = end - own, batches = __shfl_sync(~0u, end, 31);
    }
    columns = ceil_div(p.outputs, WIDTH), share = ceil_div(p.row_bytes, 256 * p.splits);
    const int tiles = batches * columns * p.splits, rounds = ceil_div(tiles, gridDim.x);
    first_tile = IN_TURN ? blockIdx.x : blockIdx.x * rounds;
    const int left = max(tiles - first_tile, 0);
    steps = (IN_TURN ? ceil_div(left, gridDim.x) : min(left, rounds)) * share;
  }

  DEVICE int tile(int round) const { return first_tile + round * (IN_TURN ? gridDim.x : 1); }

  DEVICE Batch batch(const Shared& shared, const Problem& p, int number) const {
    if (!SLOTS) return {0, number * ROWS, p.rows};
    const int owner = __popc(__ballot_sync(~0u, before + own <= number)), lane = threadIdx.x % 32;
    const int left = number - __shfl_sync(~0u, before, owner), count = shared.counts[min(owner + 32 * lane, SLOTS)];
    const int end = running_sum<(SLOTS + 31) / 32>(ceil_div(count, ROWS), lane);
    const int turn = __ffs(__ballot_sync(~0u, end > left)) - 1;
    const int passed = __shfl_sync(~0u, end - ceil_div(count, ROWS), turn);
    return {owner + 32 * turn, (left - passed) * ROWS, __shfl_sync(~0u, count, turn)};
  }
};

struct Tile {
  int batch, column, part;

  DEVICE Tile(const Schedule& schedule, const Problem& p, unsigned number) {
    const unsigned unsplit = SLOTS ? number : number / p.splits;
    batch = unsplit / schedule.columns, column = unsplit % schedule.columns * WIDTH, part = number - unsplit * p.splits;
  }
};

// Each half of the warp has a row.
DEVICE void copy_rows(Shared& shared, const Problem& p, int input, int group, int rows, int sources) {
  const int lane = threadIdx.x % 32, byte = group * 128 + lane % 16 * 16;
  const unsigned block = shared_address(shared.x[input][lane / 8 % 2]);
  const char* start = p.x + min(byte, p.row_bytes - 16);
  UNROLLED for (int done = 0; done < ROWS; done += 2) {
    if (done % 8 == 0 && done >= rows) break;
    const int row = done + lane / 16, source = __shfl_sync(~0u, sources, row);
    copy_chunk(block + swizzled(row, lane % 8), start, source, p.row_bytes, byte < p.row_bytes ? 16 : 0);
  }
}

// Eight plain rows on their way to FP8. Each half of the warp has one of a row's two groups.
struct PlainRows {
  uint4 held[8];

  DEVICE void load(const Problem& p, int group, int first, int sources) {
    const int column = group * 128 + threadIdx.x % 32 * 8;
    UNROLLED for (int i = 0; i < 8; ++i) {
      const int source = __shfl_sync(~0u, sources, first + i);
      held[i] = {};
      if (source >= 0 && column < p.row_bytes)
        held[i] = __ldcg((const uint4*)(p.x + 2 * ((size_t)source * p.row_bytes + column)));
    }
  }

  DEVICE void quantize(Shared& shared, const Problem& p, int input, int first, int rows) const {
    const int lane = threadIdx.x % 32;
    UNROLLED for (int i = 0; i < 8; ++i) {
      if (i && i % 2 == 0 && first + i >= rows) break;
      float values[8];
      eight_floats(values, held[i]);
      const float scale = group_scale<128>(values, p.power_of_two);
      char* place = shared.x[input][lane / 16] + swizzled(first + i, lane / 2 % 8) + lane % 2 * 8;
      *(uint2*)place = packed_fp8(values, divided(1, scale));
      if (lane % 16 == 0) shared.x_scales[input][lane / 16][first + i] = scale;
    }
  }
};

// A load takes as long as the whole ring, since it queues behind the weights. So the warp never waits for one while
// its buffer stands empty, unless the rows are many.
DEVICE void feed(Shared& shared, const TensorMap& w, const Problem& p, const Schedule& schedule, int stage) {
  static_assert(ROWS <= 32 && !(QUANTIZES && GATED));  // a lane has one row
  const int lane = threadIdx.x % 32, groups = ceil_div(p.row_bytes, 128), height = p.outputs * (1 + GATED);
  const unsigned filled = shared_address(shared.filled + stage), strips = shared_address(shared.w[stage]);
  int held_batch = -1, held_group = -1, target;
  Batch batch;
  ROLLED for (unsigned step = stage, lap = 0; step < schedule.steps; step += STAGES, ++lap) {
    const Tile tile(schedule, p, schedule.tile(step / schedule.share));
    const int group = 2 * (tile.part * schedule.share + step % schedule.share);
    const int input = KEPT_STEPS ? step % INPUTS : stage;
    const bool other_batch = tile.batch != held_batch;
    const bool other_rows = KEPT_STEPS ? min(step, tile.column / WIDTH * schedule.share) < KEPT_STEPS
                                       : other_batch || group != held_group;
    if (other_batch) {
      batch = schedule.batch(shared, p, tile.batch);
      const int place = batch.first + lane;
      const bool present = lane < ROWS && place < batch.count;
      target = !present ? -1 : SLOTS ? __ldcg(p.pairs + batch.slot * p.rows + place) : place;
    }
    held_batch = tile.batch, held_group = group;
    PlainRows plain;
    if (QUANTIZES && other_rows && lap) plain.load(p, group, 0, target);

    await_phase(shared_address(shared.emptied + stage), ~lap & 1);
    // Past the depth both operands are zeros, so any scale will do.
    const auto scaled = [&](int block) { return min(group + block, groups - 1); };
    if (FP8 && lane < 2 + 2 * GATED) {
      const int row = batch.slot * ceil_div(height, 128) + (tile.column + lane / 2 * p.outputs) / 128;
      copy_float(shared.w_scales[stage][lane / 2] + lane % 2, p.w_scales + row * groups + scaled(lane % 2));
    }
    if (elected()) {
      const int row = batch.slot * height + tile.column;
      const unsigned long long policy = cache_policy(batch.count <= ROWS);
      arrive_expecting(filled, 2 * STRIP_BYTES);
      UNROLLED for (int block = 0; block < 2; ++block) {
        if (GATED) copy_gated_tile(strips + block * STRIP_BYTES, w, 128 * (group + block), row, filled, policy);
        else copy_tile(strips + block * STRIP_BYTES, w, 128 * (group + block), row, filled, policy);
      }
    }
    if (other_batch && lane < ROWS) shared.targets[stage][lane] = target;
    if (other_rows) {
      const int source = FOLLOWS_ROUTING && target >= 0 ? (unsigned)target / p.pairs_per_row : target;
      if (!FOLLOWS_ROUTING && !lap) await_predecessor();
      const int rows = min(batch.count - batch.first, ROWS);
      if (QUANTIZES) {
        ROLLED for (int first = 0; first < rows; first += 8) {
          if (first || !lap) plain.load(p, group, first, source);
          plain.quantize(shared, p, input, first, rows);
        }
        fence_shared();
      } else {
        copy_rows(shared, p, input, group, rows, source);
        if (FP8) UNROLLED for (int block = 0; block < 2; ++block)
          if (source >= 0)
            copy_float(shared.x_scales[input][block] + lane, p.x_scales + source * groups + scaled(block));
      }
    }
    arrive_after_copies(filled);
    __syncwarp();
    if (elected()) arrive(filled);  // for what the warp stored
  }
  finish_copies();
}

DEVICE void write(const float (&sums)[ROWS / 2], const int* targets, const Problem& p, const Tile& tile) {
  const int lane = threadIdx.x % 32, first = tile.column + threadIdx.x / 32 * (WIDTH / 4);
  const auto place = [&](int target, int column) { return (size_t)(tile.part * p.rows + target) * p.outputs + column; };
  UNROLLED for (int j = 0; j < ROWS / 8; ++j) UNROLLED for (int lower = 0; lower < 2 - GATED; ++lower) {
    float pair[] = {sums[4 * j + 2 * lower], sums[4 * j + 2 * lower + 1]};
    if (GATED) UNROLLED for (int i = 0; i < 2; ++i) pair[i] = swiglu(pair[i], sums[4 * j + 2 + i]);
    const int column = first + 8 * lower;
    if (FP32_OUT) {
      UNROLLED for (int i = 0; i < 2; ++i) {
        const int target = targets[8 * j + lane % 4 * 2 + i];
        if (target >= 0 && column < p.outputs) ((float*)p.out)[place(target, column + lane / 4)] = pair[i];
      }
    } else {
      const unsigned neighbours = transposed(two_bf16(pair));
      const int target = targets[8 * j + lane / 4];
      if (target >= 0 && column < p.outputs)
        *(unsigned*)(p.out + 2 * place(target, column + lane % 4 * 2)) = neighbours;
    }
  }
}

DEVICE void multiply(Shared& shared, const Problem& p, const Schedule& schedule) {
  int stage = 0, parity = 0;
  await_inputs();
  ROLLED for (int step = 0, round = 0; step < schedule.steps; ++round) {
    const Tile tile(schedule, p, schedule.tile(round));
    float total[ROWS / 2] = {};
    ROLLED for (int left = schedule.share; left--; ++step) {
      await_phase(shared_address(shared.filled + stage), parity);
      const int input = KEPT_STEPS ? (unsigned)step % INPUTS : stage;
      const unsigned w = chunk_number(shared.w[stage]), x = chunk_number(shared.x[input]);
      float sums[2][ROWS / 2];
      if (!QUANTIZES) fence_shared();
      pin(total), begin_products();
      UNROLLED for (int k = 0; k < 4; ++k) UNROLLED for (int block = 0; block < 2; ++block)
        add_product<FP8>(FP8 ? sums[block] : total, w + block * STRIP_BYTES / 16 + 2 * k,
                         x + block * ROWS * 8 + 2 * k, !FP8 || k);
      end_products();
      if (FP8) {
        float scales[2][ROWS / 2];
        UNROLLED for (int block = 0; block < 2; ++block) UNROLLED for (int i = 0; i < ROWS / 2; i += 2) {
          const float2 of_rows = ((float2*)shared.x_scales[input][block])[i / 4 * 4 + threadIdx.x % 4];
          const float of_weight = shared.w_scales[stage][GATED && i % 4][block];
          scales[block][i] = of_rows.x * of_weight, scales[block][i + 1] = of_rows.y * of_weight;
        }
        finish_products(sums[0]), pin(sums[1]);
        UNROLLED for (int block = 0; block < 2; ++block) UNROLLED for (int i = 0; i < ROWS / 2; ++i)
          total[i] = fmaf(sums[block][i], scales[block][i], total[i]);
      } else {
        finish_products(total);
      }
      if (!left) write(total, shared.targets[stage], p, tile);
      __syncwarp();
      if (elected()) arrive(shared_address(shared.emptied + stage));
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
  }
}

extern "C" __global__ __launch_bounds__(128 + 32 * STAGES, SLOTS && ROWS < 32 ? 2 : 1) void skinny_gemm(
    const __grid_constant__ TensorMap w, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES && SLOTS <= 1024 && INPUTS >= STAGES);
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), 32 + 2);
    make_barrier(shared_address(shared.emptied + threadIdx.x), 4);
    fence_shared();
  }
  if (threadIdx.x == 32) prefetch_map(w);
  if (FOLLOWS_ROUTING) await_predecessor();
  if (SLOTS) UNROLLED for (int first = 0; first <= SLOTS; first += 128 + 32 * STAGES) {
    const int slot = first + threadIdx.x;
    if (slot <= SLOTS) shared.counts[slot] = slot < SLOTS ? __ldcg(p.counts + slot) : 0;
  }
  __syncthreads();
  const Schedule schedule(shared, p);
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) multiply(shared, p, schedule);
  else feed(shared, w, p, schedule, warp - 4);
}
