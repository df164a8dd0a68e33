// The GEMM for many rows: dense or grouped, plain or gated, in block-scaled FP8 or BF16.
//
// Persistent blocks take tiles of 128 rows by 256 weight rows. One warp group feeds a ring of buffers, and two more
// take 64 rows each. Those drift apart, so one applies scales or writes its tile while the other has the tensor cores.
// A gated tile holds 128 gate rows and their up rows, which makes one quantisation group of the output. In a cluster,
// two blocks take neighbouring rows and each fetches half of the weights for both. gemm_tiles.cuh deals out the tiles.
//
// The compiler is given FP8, GATED, QUANTIZES and these:
// - X_BY_MAP has TMA fetch the rows too, which leaves more of shared memory's speed to the tensor cores,
//   but less of TMA's to the weights.
// - ADDS the results to what is there, in BF16.
// - ROUGH_SILU, where FP8 will round its results far more.
// - ROTATED is how many columns of a query's 128 turn by rope, or 0. With NORMS each head is normed first.
// - NARROW fills more SMs where one tile holds all the rows. A cluster shares those, and takes three times 128 weight
//   rows: each block has one end and half of the middle. Such a GEMM is dense, ungated, in FP8 and of one round.

constexpr int GATHERERS = 96, TILE_BYTES = 128 * 128, BOX_BYTES = 16 * 128;
constexpr int SECOND_ROWS = NARROW ? 64 : 128;  // of the weights, in a tile's second half
constexpr unsigned UNSENT = ~0u;  // a NaN

struct Tile { int steps, rows, stretch, column, second_column, out_row, out_matrix; };  // no steps ends the kernel

// A step takes 128 bytes of depth, and every tile starts at stage 0.
struct Shared {
  char x[STAGES][TILE_BYTES], w[STAGES][2][TILE_BYTES], out[8][2][BOX_BYTES];
  struct alignas(16) Lap { float at[STAGES]; } x_scales[128], w_scales[2];  // come with stage 0
  unsigned long long filled[STAGES], emptied[STAGES], claimed[2];
  Tile tiles[2];  // the newest comes with its first step
  unsigned claims[2];
};

struct Phases {
  unsigned bits;
  DEVICE bool passed(unsigned long long* barriers, int stage) const {
    return phase_passed(shared_address(barriers + stage), bits >> stage & 1);
  }
  DEVICE void await(unsigned long long* barriers, int stage, bool passed = false) {
    if (!passed) await_phase(shared_address(barriers + stage), bits >> stage & 1);
    bits ^= 1 << stage;
  }
};

// One warp does this, and nothing else: it stalls while TMA is busy. All its lanes keep in step, so that the compiler
// has TMA's operands ready in scalar registers when a stage comes free.
DEVICE void fetch_tiles(
    Shared& shared, Phases& phases, const TensorMap& x, const TensorMap& w, const Problem& p,
    const Schedule& schedule, Place& at) {
  const int rank = cluster_rank(), half_apart = at.second_column - at.column;
  const int w_row = at.slot * p.outputs * (GATED ? 2 : 1) + at.column + (at.shares_weights ? rank * half_apart : 0);
  // Busy memory serves each SM by what it has asked for. Two steps at a time from every SM are enough to keep it
  // busy, and then an SM whose tiles take long to multiply gets the same share as the others.
  const bool throttles = p.read_once && !NARROW && !schedule.claims;
  const int claiming_step = schedule.claims && rank == 0 ? max(at.steps - 3, 0) : -1;
  unsigned long long policy = cache_policy(p.read_once && !at.shares_weights);
  asm volatile("" : "+l"(policy));  // or it is chosen again at every step
  unsigned claim = 0;
  ROLLED for (unsigned step = 0; step < at.steps; ++step) {
    const int stage = step % STAGES, byte = (at.first_group + step) * 128, before = at.stage_before;
    const unsigned filled = shared_address(shared.filled + stage), halves = shared_address(shared.w[stage]);
    const unsigned parity_before = phases.bits >> before & 1;
    at.stage_before = at.last_stage, at.last_stage = stage;
    phases.await(shared.emptied, stage);
    if (throttles) await_phase(shared_address(shared.filled + before), parity_before);
    if (elected()) {
      if (at.shares_weights) {
        copy_tile_to_pair(halves + rank * TILE_BYTES, w, byte, w_row, filled, policy);
      } else {
        copy_tile(halves, w, byte, w_row, filled, policy);
        if (NARROW) copy_tile(halves + TILE_BYTES / 2, w, byte, w_row + 64, filled, policy);
        copy_tile(halves + TILE_BYTES, w, byte, w_row + half_apart, filled, policy);
      }
      if (X_BY_MAP && !NARROW)
        copy_tile(shared_address(shared.x[stage]), x, byte, at.first_row + at.row, filled, cache_policy(false));
      if (step == 0)
        shared.tiles[at.mailbox] = {at.steps, at.count - at.row, at.stretch, at.column, at.second_column,
                                    p.stacked ? at.row : at.first_row + at.row, p.stacked ? at.slot : at.part};
      arrive_expecting(filled, (1 + X_BY_MAP) * TILE_BYTES + SECOND_ROWS * 128);
      // Every tile makes one claim, so the last takes the count back to zero.
      if (step == claiming_step) claim = atomicInc(p.claims, schedule.whole_tiles - 1);
    }
    __syncwarp();
  }
  if (schedule.claims && elected()) post_from_first_block(claim, shared.claims[at.mailbox], shared.claimed[at.mailbox]);
}

// Three warps bring the scales, and the rows unless TMA does. A thread has one chunk of every twelfth row.
DEVICE void gather_rows(Shared& shared, Phases& phases, const TensorMap& x_map, const Problem& p, const Place& at) {
  constexpr int APART = GATHERERS / 8, OWN_ROWS = (128 + APART - 1) / APART;
  const int first = threadIdx.x / 8 - 4, chunk = threadIdx.x % 8, groups = ceil_div(p.row_bytes, 128);
  const bool gathered = GATED && p.pairs;
  int sources[OWN_ROWS];
  UNROLLED for (int i = 0; i < OWN_ROWS; ++i) {
    const int place = at.row + first + APART * i;
    sources[i] = place >= min(at.count, at.row + 128) ? -1 : gathered ? p.pairs[at.slot * p.rows + place] : place;
  }
  if (gathered) {
    if (at.column == 0 && chunk == 0) UNROLLED for (int i = 0; i < OWN_ROWS; ++i)
      if (sources[i] >= 0) p.places[sources[i]] = at.first_row + at.row + first + APART * i;
    UNROLLED for (int& source : sources) source = source < 0 ? -1 : __umulhi(2 * source, p.per_choice);
  }
  const char* x = p.x + (gathered ? 0 : (size_t)at.first_row * p.row_bytes);
  const int x_scales = gathered ? 0 : p.stacked ? at.slot * p.slot_stride : at.first_row * p.row_stride;
  const int height = p.outputs * (GATED ? 2 : 1), half = chunk / 4, ahead = chunk % 4;
  const int w_block = at.slot * ceil_div(height, 128) + min(half ? at.second_column : at.column, height - 1) / 128;

  // A narrow GEMM's rows are asked for here, so that its weights need not wait for the input.
  const bool fetches_rows = NARROW && uniform(threadIdx.x / 32) == 1;
  ROLLED for (int step = 0; step < at.steps; step += X_BY_MAP && !fetches_rows ? STAGES : 1) {
    const int stage = step % STAGES, group = at.first_group + step, byte = group * 128 + chunk * 16;
    phases.await(shared.emptied, stage);
    const unsigned filled = shared_address(shared.filled + stage);
    if (fetches_rows && elected())
      copy_tile_to_pair(shared_address(shared.x[stage]) + cluster_rank() * TILE_BYTES / 2, x_map, group * 128,
                        64 * cluster_rank(), filled, cache_policy(false));
    if (!X_BY_MAP) {
      const char* start = x + min(byte, p.row_bytes - 16);
      const auto target = [&](int i) {
        return shared_address(shared.x[stage]) + swizzled(first + APART * (i % 2), chunk) + i / 2 * 2 * APART * 128;
      };
      UNROLLED for (int i = 0; i < OWN_ROWS; ++i)
        copy_chunk(target(i), start, sources[i], p.row_bytes, byte < p.row_bytes ? 16 : 0);
      // A full step is bound by power, and multiplying zeros takes less of it than multiplying what was left there.
      if (step < STAGES) UNROLLED for (int i = 0; i < OWN_ROWS; ++i)
        if (sources[i] < 0 && first + APART * i < 128) copy_chunk(target(i), start, 0, 0, 0);
    }
    if (FP8 && stage == 0 && group + ahead < groups) {
      if (first == 0) copy_float(&shared.w_scales[half].at[ahead], p.w_scales + (w_block * groups + group + ahead));
      UNROLLED for (int i = 0; i < OWN_ROWS; i += 2) {
        const int source = !half ? sources[i] : i + 1 < OWN_ROWS ? sources[i + 1] : -1;
        if (source >= 0)
          copy_float(&shared.x_scales[first + APART * (i + half)].at[ahead],
                     p.x_scales + (x_scales + source * p.row_stride + (group + ahead) * p.group_stride));
      }
    }
    if (!X_BY_MAP || stage == 0) arrive_after_copies(filled);
  }
}

template <bool GATHERS> DEVICE void feed(Shared& shared, const TensorMap& x, const TensorMap& w, const Problem& p) {
  const int groups = ceil_div(p.row_bytes, 128), share = p.splits == 1 ? groups : ceil_div(groups, p.splits);
  const Cuts cuts(p);
  // A gated grouped GEMM follows the routing that it reads. Any other can fetch weights before its input is there.
  if ((X_BY_MAP && !NARROW) || (GATED && p.counts) || p.claims) await_inputs();

  Schedule schedule(p, cuts.all_tiles(p), groups);
  Phases phases{~0u}, claim_phases{0};
  Place at;
  for (;; at.mailbox ^= 1) {
    at.stretch = WHOLE, at.steps = share;
    const int index = schedule.next(at.stretch, at.steps);
    if (index >= 0) cuts.find_slot(p, index, at), cuts.find_in_slot(p, index, at);
    if (GATHERS) await_inputs();
    if (index < 0) break;
    at.first_group = at.stretch == LAST_STEPS ? groups - at.steps : at.part * share;
    at.steps = min(at.steps, groups - at.first_group);
    if (GATHERS) gather_rows(shared, phases, x, p, at);
    else fetch_tiles(shared, phases, x, w, p, schedule, at);
    __syncwarp();
    if (!schedule.claims) continue;
    claim_phases.await(shared.claimed, at.mailbox);
    schedule.index = schedule.workers + shared.claims[at.mailbox];
  }
  if (!GATHERS && !elected()) return;
  // The other block of a cluster signals into this one until it has emptied every stage.
  for (int stage = 0; stage < (GATHERS ? 1 : STAGES); ++stage) phases.await(shared.emptied, stage);
  if (!GATHERS) shared.tiles[at.mailbox].steps = 0, arrive_expecting(shared_address(shared.filled), 0);
  if (GATHERS) arrive_after_copies(shared_address(shared.filled));
  finish_copies();
}

// The sums are their own signal. A flag would need fences, each as slow as a trip to the busy memory.
DEVICE void hand_over(float (&first)[64], float (&second)[64], const Problem& p, int warp) {
  uint4* sums = p.handed_sums + (blockIdx.x * 8 + warp) * 1024 + threadIdx.x % 32;
  const auto sent = [](float sum) { return min(__float_as_uint(sum), UNSENT - 1); };
  UNROLLED for (int i = 0; i < 128; i += 4) {
    const float* four = (i < 64 ? first : second) + i % 64;
    store_for_all(sums + 8 * i, {sent(four[0]), sent(four[1]), sent(four[2]), sent(four[3])});
  }
}

DEVICE void take_over(float (&first)[64], float (&second)[64], const Problem& p, int warp) {
  uint4* sums = p.handed_sums + ((blockIdx.x - cluster_size()) * 8 + warp) * 1024 + threadIdx.x % 32;
  unsigned largest;
  do {
    UNROLLED for (int i = 0; i < 128; i += 4) {
      float* four = (i < 64 ? first : second) + i % 64;
      load_afresh(sums + 8 * i, four[0], four[1], four[2], four[3]);
    }
    largest = 0;
    UNROLLED for (int i = 0; i < 64; ++i)
      largest = max(largest, max(__float_as_uint(first[i]), __float_as_uint(second[i])));
  } while (__any_sync(~0u, largest == UNSENT));
  UNROLLED for (int i = 0; i < 64; i += 2) store_for_all(sums + 16 * i, {UNSENT, UNSENT, UNSENT, UNSENT});
}

// In BF16 one product can take both halves of the weights, and so reads the rows once.
DEVICE void start_both_halves(float (&first)[64], float (&second)[64], unsigned left, unsigned right) {
  constexpr bool add = true;
  float sums[128];
  UNROLLED for (int i = 0; i < 64; ++i) sums[i] = first[i], sums[64 + i] = second[i];
  begin_products();
  UNROLLED for (int k = 0; k < 4; ++k, left += 2, right += 2)
    WGMMA(256, "k16.f32.bf16.bf16", ", 0, 0", 128, 129, 130);
  end_products();
  UNROLLED for (int i = 0; i < 64; ++i) first[i] = sums[i], second[i] = sums[64 + i];
}

// Each warp writes its 16 rows through two boxes of its own.
template <int COUNT>
DEVICE void write_bf16(const float (&sums)[COUNT], const TensorMap& out, const Tile& tile, int column, unsigned boxes) {
  const int lane = threadIdx.x % 32;
  UNROLLED for (int box = 0; box < COUNT / 32; ++box) {
    await_sent_tiles<1>();
    UNROLLED for (int k = 0; k < 4; ++k)
      store_fragment(boxes + box * BOX_BYTES + swizzled(lane % 16, 2 * k + lane / 16), sums + 32 * box + 8 * k);
    send_tile<ADDS>(out, (column + 64 * box) * (ADDS ? 1 : 2), tile.out_row, tile.out_matrix, boxes + box * BOX_BYTES);
  }
}

DEVICE void write_fp8(const float (&sums)[64], const TensorMap& out, const Tile& tile, const Problem& p, unsigned box) {
  const int lane = threadIdx.x % 32;
  await_sent_tiles<0>();
  UNROLLED for (int lower = 0; lower < 2; ++lower) {
    const int row = lane / 4 + 8 * lower;
    float largest = SMALLEST_AMAX;
    UNROLLED for (int j = 0; j < 32; ++j) largest = fmaxf(largest, fabsf(sums[j / 2 * 4 + 2 * lower + j % 2]));
    UNROLLED for (int apart = 1; apart < 4; apart *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, apart));
    const float scale = fp8_scale(largest, p.power_of_two);
    if (lane % 4 == 0 && row < tile.rows)
      p.out_scales[(tile.out_matrix * p.rows + tile.out_row + row) * ceil_div(p.outputs, 128) + tile.column / 128] =
          scale;
    const float inverse = divided(1, scale);
    UNROLLED for (int j = 0; j < 16; ++j)
      store_two_fp8(box + swizzled(row, j / 2) + j % 2 * 8 + lane % 4 * 2, sums[4 * j + 2 * lower] * inverse,
                    sums[4 * j + 2 * lower + 1] * inverse);
  }
  send_tile(out, tile.column, tile.out_row, tile.out_matrix, box);
}

// A tile is two heads, and a thread has both columns of each pair that turns.
DEVICE void rotate(float (&first)[64], float (&second)[64], const Tile& tile, const Rotation& rotation) {
  constexpr int EIGHTS = ROTATED / 16;  // from a column to its partner
  const int lane = threadIdx.x % 32;
  const float2* angles[2];
  UNROLLED for (int lower = 0; lower < 2; ++lower) {
    const int position = __ldcg(rotation.positions + tile.out_row + min(lane / 4 + 8 * lower, tile.rows - 1));
    angles[lower] = rotation.angles + (size_t)position * (ROTATED / 2) + lane % 4;
  }
  if (NORMS) UNROLLED for (int head = 0; head < 2; ++head) {
    float (&sums)[64] = head ? second : first;
    float shrinks[2] = {};
    UNROLLED for (int i = 0; i < 64; ++i) shrinks[i / 2 % 2] = fmaf(sums[i], sums[i], shrinks[i / 2 % 2]);
    UNROLLED for (float& shrink : shrinks) shrink = rsqrtf(sum_of_row(shrink) / 128 + rotation.eps);
    UNROLLED for (int i = 0; i < 64; ++i) {
      const unsigned gains = __ldg(rotation.gains + i / 4 * 4 + lane % 4);
      sums[i] *= shrinks[i / 2 % 2] * float_of_bf16(gains, i % 2);
    }
  }
  UNROLLED for (int lower = 0; lower < 2; ++lower) UNROLLED for (int j = 0; j < EIGHTS; ++j) {
    const float2 cosines = __ldg(angles[lower] + 4 * j), sines = __ldg(angles[lower] + 4 * (EIGHTS + j));
    UNROLLED for (int i = 0; i < 4; ++i) {
      float* pair = (i / 2 ? second : first) + 4 * j + 2 * lower + i % 2;
      const float cosine = i % 2 ? cosines.y : cosines.x, sine = i % 2 ? sines.y : sines.x;
      const float left = pair[0], right = pair[4 * EIGHTS];
      pair[0] = fmaf(left, cosine, -right * sine), pair[4 * EIGHTS] = fmaf(right, cosine, left * sine);
    }
  }
}

DEVICE void multiply(Shared& shared, const TensorMap& out, const Problem& p) {
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32 - 4);
  const auto release = [&](int stage) {
    if (lane < cluster_size()) arrive_in_cluster(in_block(lane, shared_address(shared.emptied + stage)));
  };
  const unsigned own_rows = chunk_number(shared.x) + warp / 4 * 64 * 8, weights = chunk_number(shared.w);
  Phases phases{0};
  for (int mailbox = 0;; mailbox ^= 1) {
    phases.await(shared.filled, 0);
    const int steps = uniform(shared.tiles[mailbox].steps);
    if (!steps) break;
    const int rows = uniform(shared.tiles[mailbox].rows);
    if (rows <= warp / 4 * 64) {
      for (int step = 0; step < steps; ++step) {
        if (step) phases.await(shared.filled, step % STAGES);
        __syncwarp();
        release(step % STAGES);
      }
      continue;
    }

    float first[64] = {}, second[SECOND_ROWS / 2] = {}, block[64];
#if NARROW
    float second_block[32];
#else
    auto& second_block = block;
    if (uniform(shared.tiles[mailbox].stretch) == LAST_STEPS && rows > 16 * warp) take_over(first, second, p, warp);
#endif
    constexpr int CHUNKS = TILE_BYTES / 16;
#if FP8
    for (int left = steps; left > 0;) {
      const Shared::Lap upper = shared.x_scales[16 * warp + lane / 4];
      const Shared::Lap lower = shared.x_scales[16 * warp + lane / 4 + 8];
      const Shared::Lap first_scales = shared.w_scales[0], second_scales = shared.w_scales[1];
      UNROLLED for (int stage = 0; stage < STAGES; ++stage) {
        const unsigned x = own_rows + stage * CHUNKS, w = weights + 2 * stage * CHUNKS;
        if (!X_BY_MAP) fence_shared();
        start_product<true>(block, x, w, false);
        finish_products(block);
        add_scaled(first, block, upper.at[stage] * first_scales.at[stage], lower.at[stage] * first_scales.at[stage]);
        start_product<true>(second_block, x, w + CHUNKS, false);
        const bool next_is_there = phases.passed(shared.filled, (stage + 1) % STAGES);
        finish_products(second_block);
        release(stage);
        add_scaled(second, second_block, upper.at[stage] * second_scales.at[stage],
                   lower.at[stage] * second_scales.at[stage]);
        if (!--left) break;
        phases.await(shared.filled, (stage + 1) % STAGES, next_is_there);
      }
    }
#else
    ROLLED for (unsigned step = 0; step < steps; ++step) {
      const int stage = step % STAGES;
      if (step) phases.await(shared.filled, stage);
      if (!X_BY_MAP) fence_shared();
      pin(first), pin(second);
      start_both_halves(first, second, own_rows + stage * CHUNKS, weights + 2 * stage * CHUNKS);
      finish_products(first), pin(second);
      release(stage);
    }
#endif

    Tile tile = shared.tiles[mailbox];
    tile.rows -= 16 * warp, tile.out_row += 16 * warp;
    if (tile.rows <= 0) continue;
#if !NARROW
    if (tile.stretch == FIRST_STEPS) {
      hand_over(first, second, p, warp);
      continue;
    }
    if (GATED) UNROLLED for (int i = 0; i < 64; ++i) first[i] = swiglu<ROUGH_SILU>(first[i], second[i]);
    if (ROTATED && tile.column < p.rotation.columns) rotate(first, second, tile, p.rotation);
#endif
    const unsigned boxes = shared_address(shared.out[warp]);
    if (QUANTIZES) write_fp8(first, out, tile, p, boxes);
    else write_bf16(first, out, tile, tile.column, boxes);
    if (!GATED) write_bf16(second, out, tile, tile.second_column, boxes);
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
    make_barrier(shared_address(shared.filled + threadIdx.x), threadIdx.x && X_BY_MAP ? 1 : GATHERERS + 1);
    make_barrier(shared_address(shared.emptied + threadIdx.x), 8 * cluster_size());
    if (threadIdx.x < 2) make_barrier(shared_address(shared.claimed + threadIdx.x), 1);
  }
  if (threadIdx.x == 32) prefetch_map(x), prefetch_map(w), prefetch_map(out);
  __syncthreads();
  publish_barriers();
  if (uniform(threadIdx.x / 128) == 0) {
    give_up_registers<56>();
    if (uniform(threadIdx.x / 32)) feed<true>(shared, x, w, p);
    else feed<false>(shared, x, w, p);
  } else {
    take_registers<224>();
    multiply(shared, out, p);
  }
}
