// The GEMM of BF16 or FP8 rows and 4-bit weights: dense or grouped, plain or gated. kernels/four_bit.py has the layout.
//
// Weights are unpacked in registers, and are the left side of the tensor cores' products. Tokens are the right side,
// which may be as narrow as they are few. So one kernel is bound by memory in decode and by arithmetic in prefill, and
// unless its depth is split, an output is added up in one order whatever the batch.
//
// A persistent block has TEAMS that share nothing but a table of the slots. A team's feeders fill a ring of STAGES,
// each with SPAN tiles' depth of the weights and of up to TOKENS rows. Its GROUPS warp groups each take HEIGHT times 64
// weight rows. A thread has neighbouring outputs, or an output's gate and up, so results go straight to memory.
// Where tiles are too few for every team, those of a block work TOGETHER on one, each on a part of its depth.
//
// Experts' tiles are of unlike sizes, so where they are deep a team CLAIMS its next one, instead of taking its turn.
// Rows that lie in order can come BY_MAP, which leaves more of the SM to the tensor cores.
//
// The compiler is also given GATED, SLOTS (at least), a token's CHOICES, ASKED_BYTES, and the packing: GROUP, SCALES,
// ZERO_POINTS and TILE_BYTES. With FP8 the rows have a scale for each tile's depth. BY_WARP lets each warp multiply up
// to eight rows on its own, and scale MXFP4 for a whole step at once. That is faster, but may round otherwise.

struct Problem {
  const char *x, *w;
  const float* x_scales;
  unsigned short* out;
  const int* counts;  // of each slot's rows; null for a dense GEMM
  const int* pairs;  // [slots, rows] where the rows are gathered from tokens
  int* places;  // receives each of those pairs' row of the output
  unsigned* claims;  // zero between launches
  int rows;  // of a dense GEMM, or the most that a slot can have
  int slots, outputs, row_bytes;
  int splits;  // of a dense GEMM's depth; the parts lie one below the other
  int stacked;  // every slot has room for `rows`; otherwise one follows the other
  int read_once;  // whether the weights should be the first to leave L2
};

constexpr int BANDS = 2 * GROUPS * HEIGHT, WIDTH = BANDS * (GATED ? 16 : 32);  // a team's bands of 32 rows, and outputs
constexpr int OWN_OUTPUTS = HEIGHT * (GATED ? 1 : 2);  // of a thread
constexpr int FEEDERS = 4 / TEAMS * 32, THREADS = 128 * (1 + TEAMS * GROUPS);
constexpr int STRIPS = FP8 ? SPAN : 2 * SPAN;  // of 128 bytes in a step's rows
// Products, 16 deep each, that run while the next are unpacked. The registers hold no more.
constexpr int BATCH = TOKENS >= 64 ? 2 : HEIGHT == 1 ? 4 : 32 / TOKENS;
constexpr int GRAIN = TOKENS > 64 ? 16 : 8, BOX_ROWS = TOKENS / 4;  // products are a multiple of GRAIN wide
constexpr int SCALED_SPANS = BY_WARP ? SPAN : 1;  // over which a warp's rows of MXFP4 share one scale in FP8
static_assert(!(CLAIMS && TOGETHER) && !(BY_MAP && FP8));

struct alignas(16) Work { int steps, rows, column, out_row; };  // no steps ends the kernel

struct Shared {
  char x[TEAMS][STAGES][STRIPS][TOKENS * 128], w[TEAMS][STAGES][BANDS][SPAN * TILE_BYTES];
  float x_scales[FP8 ? TEAMS : 1][FP8 ? STAGES : 1][SPAN][TOKENS];
  uint2 tables[FP8 ? 256 : 1];
  Work work[TEAMS][STAGES];  // comes with its first step
  unsigned long long filled[TEAMS][STAGES], emptied[TEAMS][STAGES];
  float handed[TOGETHER ? (TEAMS - 1) * HEIGHT * TOKENS / 2 : 1][TOGETHER ? 128 * GROUPS : 1];
  int tiles_before[SLOTS + 33], rows_before[SLOTS + 1], claimed[TEAMS][2];
};

struct Ring {
  int team, stage, parity;
  DEVICE unsigned filled(Shared& shared) const { return shared_address(&shared.filled[team][stage]); }
  DEVICE unsigned emptied(Shared& shared) const { return shared_address(&shared.emptied[team][stage]); }
  DEVICE void advance() { if (++stage == STAGES) stage = 0, parity ^= 1; }
};

// One warp does this. A lane has neighbouring slots.
DEVICE void count_slots(Shared& shared, const Problem& p) {
  constexpr int OWN = SLOTS / 32;
  const int lane = threadIdx.x % 32;
  int counts[OWN], tiles = 0, rows = 0;
  UNROLLED for (int i = 0; i < OWN; ++i)
    counts[i] = lane * OWN + i >= p.slots ? 0 : p.counts ? __ldcg(p.counts + lane * OWN + i) : p.rows;
  UNROLLED for (int count : counts) tiles += ceil_div(count, TOKENS), rows += count;
  UNROLLED for (int apart = 1; apart < 32; apart *= 2) {
    const int more_tiles = __shfl_up_sync(~0u, tiles, apart), more_rows = __shfl_up_sync(~0u, rows, apart);
    if (lane >= apart) tiles += more_tiles, rows += more_rows;
  }
  UNROLLED for (int i = OWN - 1; i >= 0; --i) {
    shared.tiles_before[lane * OWN + i + 1] = tiles, shared.rows_before[lane * OWN + i + 1] = rows;
    tiles -= ceil_div(counts[i], TOKENS), rows -= counts[i];
  }
  shared.tiles_before[SLOTS + 1 + lane] = 0x7FFFFFFF;
  if (lane == 0) shared.tiles_before[0] = shared.rows_before[0] = 0;
}

// A feeder has one chunk of every few rows of a tile.
struct Gatherer {
  static constexpr int CHUNKS = 8 * STRIPS, APART = FEEDERS / CHUNKS, OWN_ROWS = (TOKENS + APART - 1) / APART;
  const int first = threadIdx.x % FEEDERS / CHUNKS, chunk = threadIdx.x % CHUNKS;
  // The eight feeders of a strip each bring some rows' scales. `scaled` is those rows plus one, or zero for none.
  int sources[OWN_ROWS], scaled[(OWN_ROWS + 7) / 8] = {};

  DEVICE void find(const Problem& p, int first_pair, int first_row, int rows, bool tells_places) {
    const int left = opaque(rows - first), place = opaque(first_row + first);
    const int* pairs = p.pairs + opaque(first_pair + first);
    UNROLLED for (int i = 0; i < OWN_ROWS; ++i)
      sources[i] = APART * i >= left ? -1 : GATED && p.pairs ? __ldcg(pairs + APART * i) : place + APART * i;
    if (GATED && p.pairs) UNROLLED for (int i = 0; i < OWN_ROWS; ++i) {
      if (sources[i] < 0) continue;
      if (tells_places && chunk == 0) p.places[sources[i]] = place + APART * i;
      sources[i] = (unsigned)sources[i] / CHOICES;
    }
    if (FP8) UNROLLED for (int i = 0; i < OWN_ROWS; ++i) if (i % 8 == chunk % 8) scaled[i / 8] = 1 + sources[i];
  }

  DEVICE void fetch(Shared& shared, const Ring& ring, const Problem& p, int step, int rows) const {
    const int byte = step * STRIPS * 128 + chunk * 16;
    const unsigned x = shared_address(shared.x[ring.team][ring.stage][chunk / 8]);
    UNROLLED for (int i = 0; i < OWN_ROWS; ++i) {
      if (i % 4 == 0 && APART * i >= rows) break;
      copy_chunk(opaque(x + swizzled(first + APART * i % 8, chunk % 8)) + APART * i / 8 * 1024,
                 p.x + min(byte, p.row_bytes - 16), sources[i], p.row_bytes, byte < p.row_bytes ? 16 : 0);
    }
    if (FP8) UNROLLED for (int i = 0; i < OWN_ROWS; i += 8)
      if (scaled[i / 8])
        copy_float(shared.x_scales[ring.team][ring.stage][chunk / 8] + first + APART * (i + chunk % 8),
                   p.x_scales + (size_t)(scaled[i / 8] - 1) * ceil_div(p.row_bytes, 128) + byte / 128);
    arrive_after_copies(ring.filled(shared));
  }
};

// The feeding warps share out the strips. A box may reach into the next slot's rows, whose results are dropped.
DEVICE void fetch_boxes(Shared& shared, const Ring& ring, const TensorMap& x, int step, int first_row, int boxes) {
  const int warp = uniform(threadIdx.x % FEEDERS / 32);
  if (!elected()) return;
  ROLLED for (int strip = warp; strip < STRIPS; strip += FEEDERS / 32)
    ROLLED for (int row = 0; row < boxes * BOX_ROWS; row += BOX_ROWS)
      copy_tile(shared_address(shared.x[ring.team][ring.stage][strip]) + row * 128, x, (step * STRIPS + strip) * 128,
                first_row + row, ring.filled(shared), cache_policy(false));
  arrive(ring.filled(shared));  // or a warp with no strip could fall a lap behind
}

// Teams take the work in rising order, so those that run together share their operands in L2.
DEVICE void feed(Shared& shared, const TensorMap& x, const Problem& p, int team, bool awaited) {
  const int feeder = threadIdx.x % FEEDERS;
  const int depth = ceil_div(p.row_bytes, FP8 ? 128 : 256), all_steps = depth / SPAN;
  const int share = ceil_div(all_steps, TOGETHER ? TEAMS : p.splits);
  const int columns = ceil_div(p.outputs, WIDTH), per_tile = columns * p.splits, bands = p.outputs / 32;
  const int total = shared.tiles_before[SLOTS] * per_tile;
  const unsigned long long policy = cache_policy(p.read_once);
  Ring ring{team, 0, 1};
  int slot = 0;
  constexpr int TURNS = TOGETHER ? 1 : TEAMS;
  ROLLED for (int index = team % TURNS * gridDim.x + blockIdx.x, mailbox = 0; index < total; mailbox ^= 1) {
    const int tile = (unsigned)index / per_tile, within = index - tile * per_tile;
    const int part = p.splits == 1 ? 0 : (unsigned)within / columns, column = (within - part * columns) * WIDTH;
    unsigned later;
    while (!(later = __ballot_sync(~0u, shared.tiles_before[slot + 1 + feeder % 32] > tile))) slot += 32;
    slot += __ffs(later) - 1;
    int row = 0, rows = shared.rows_before[slot + 1] - shared.rows_before[slot];
    if (rows > TOKENS) {  // tiles of one size keep pace, and so read the slot's weights from memory only once
      const unsigned grains = ceil_div(rows, GRAIN), tiles = ceil_div(rows, TOKENS);
      const unsigned own = tile - shared.tiles_before[slot], longer = grains % tiles;
      row = (own * (grains / tiles) + min(own, longer)) * GRAIN;
      rows = min((int)(grains / tiles + (own < longer)) * GRAIN, rows - row);
    }
    const int first_row = (p.stacked ? slot * p.rows : shared.rows_before[slot]) + row;
    const int first_step = (TOGETHER ? team : part) * share, steps = min(share, all_steps - first_step);
    const int boxes = BY_MAP ? ceil_div(rows, BOX_ROWS) : 0;

    // Past the last output, a band is fetched again, and its results are dropped.
    const int own_band = min(column / 32 + feeder % (WIDTH / 32), bands - 1);
    const int band = GATED ? (2 * slot + feeder / (WIDTH / 32)) * bands + own_band : slot * bands + own_band;
    const char* w = p.w + ((size_t)band * depth + first_step * SPAN) * TILE_BYTES;
    Gatherer gatherer;
    int claim;
    ROLLED for (int step = 0; step < steps; ++step, ring.advance()) {
      await_phase(ring.emptied(shared), ring.parity);
      if (feeder == 0) {
        if (step == 0) shared.work[team][ring.stage] = {steps, rows, column, first_row + part * p.rows};
        arrive_expecting(ring.filled(shared), BANDS * SPAN * TILE_BYTES + boxes * STRIPS * BOX_ROWS * 128);
      }
      __syncwarp();
      if (feeder < BANDS)
        copy_bytes(shared_address(shared.w[team][ring.stage][feeder]), w + step * SPAN * TILE_BYTES, SPAN * TILE_BYTES,
                   ring.filled(shared), policy);
      if (step == 0) {
        if (!awaited) await_inputs(), awaited = true;
        if (!BY_MAP) gatherer.find(p, slot * p.rows + row, first_row, rows, column == 0);
      }
      if (BY_MAP) fetch_boxes(shared, ring, x, first_step + step, first_row, boxes);
      else gatherer.fetch(shared, ring, p, first_step + step, rows);
      // Every tile makes one claim, so the last takes the count back to zero.
      if (CLAIMS && feeder == 0 && step == max(steps - 3, 0)) claim = atomicInc(p.claims, total - 1);
    }
    if (CLAIMS) {
      if (feeder == 0) shared.claimed[team][mailbox] = claim;
      sync_threads<FEEDERS>(1 + team);
      index = shared.claimed[team][mailbox];
    }
    index += TURNS * gridDim.x;
  }
  if (!awaited) await_inputs();
  await_phase(ring.emptied(shared), ring.parity);
  if (feeder == 0) shared.work[team][ring.stage].steps = 0, arrive(ring.filled(shared));
  if (!BY_MAP || feeder % 32 == 0) arrive(ring.filled(shared));
  finish_copies();
}

// Leaves the sums of all teams with the first.
template <int COUNT> DEVICE void add_up(Shared& shared, float (&sums)[HEIGHT][COUNT], int team) {
  const int member = (threadIdx.x - 128) % (128 * GROUPS);
  const auto handed = [&](int from, int i) -> float& { return shared.handed[(from - 1) * HEIGHT * COUNT + i][member]; };
  sync_threads<THREADS - 128>(1);
  if (team) UNROLLED for (int i = 0; i < HEIGHT * COUNT; ++i) handed(team, i) = sums[i / COUNT][i % COUNT];
  sync_threads<THREADS - 128>(1);
  if (!team) UNROLLED for (int from = 1; from < TEAMS; ++from)
    UNROLLED for (int i = 0; i < HEIGHT * COUNT; ++i) sums[i / COUNT][i % COUNT] += handed(from, i);
}

// Where a thread's weights are in a stage. Product h has its quarters 2h, as the upper row, and 2h + 1.
struct Own {
  int output;
  DEVICE int row(int quarter) const { return output % 32 + (GATED ? quarter / 2 : quarter); }
  DEVICE const char* tile(Shared& shared, const Ring& ring, int quarter, int span) const {
    return shared.w[ring.team][ring.stage][output / 32 + (GATED ? quarter % 2 * BANDS / 2 : 0)] + span * TILE_BYTES;
  }
};

template <int COUNT> DEVICE void pin_all(float (&sums)[HEIGHT][COUNT]) { UNROLLED for (auto& each : sums) pin(each); }

template <int COUNT> DEVICE void add_in_bf16(float (&sums)[HEIGHT][COUNT], Shared& shared, const Ring& ring, Own own) {
  constexpr bool ALONE = BY_WARP && COUNT == 4;
  constexpr int DEEP = ALONE ? 2 : BATCH;
  const auto& x = shared.x[ring.team][ring.stage];
  if (!ALONE && !BY_MAP) fence_shared();
  UNROLLED for (int span = 0; span < SPAN; ++span) {
    Quarter quarters[2 * HEIGHT];
    UNROLLED for (int i = 0; i < 2 * HEIGHT; ++i) quarters[i].load(own.tile(shared, ring, i, span), own.row(i));
    UNROLLED for (int first = 0; first < 8; first += DEEP) {
      uint4 left[DEEP][HEIGHT];
      UNROLLED for (int k = 0; k < DEEP; ++k) UNROLLED for (int h = 0; h < HEIGHT; ++h) {
        UNROLLED for (int i = 0; i < 4; ++i)
          (&left[k][h].x)[i] = quarters[2 * h + i % 2].unpacked(2 * (first + k) + i / 2);
        if (!ALONE) pin(left[k][h]);
      }
      if constexpr (ALONE) {
        unsigned right[4];
        const int lane = threadIdx.x % 32;
        load_fragment(right, shared_address(x[2 * span + first / 4]) + swizzled(lane % 8, first % 4 * 2 + lane / 8));
        UNROLLED for (int k = 0; k < 2; ++k) UNROLLED for (int h = 0; h < HEIGHT; ++h)
          add_warp_product<false>(sums[h], left[k][h], right[2 * k], right[2 * k + 1]);
      } else {
        if (span == 0 && first == 0) pin_all(sums);
        begin_products();
        UNROLLED for (int k = first; k < first + DEEP; ++k) UNROLLED for (int h = 0; h < HEIGHT; ++h)
          add_held<Held::BF16>(sums[h], &left[k - first][h].x,
                               operand(chunk_number(x)) + (8 * TOKENS * (2 * span + k / 4) + k % 4 * 2), true);
        end_products();
        await_products<1>();
      }
    }
  }
  if (!ALONE) await_products<0>(), pin_all(sums);
}

// One tile's products run while the next is unpacked.
template <int COUNT> DEVICE void add_in_fp8(float (&sums)[HEIGHT][COUNT], Shared& shared, const Ring& ring, Own own) {
  const size_t x = operand(chunk_number(shared.x[ring.team][ring.stage]));
  float block[HEIGHT][COUNT], scales[2 * HEIGHT];
  const auto add_block = [&](int span) {
    const float2* of_tokens = (const float2*)shared.x_scales[ring.team][ring.stage][span] + threadIdx.x % 4;
    await_products<0>(), pin_all(block);
    UNROLLED for (int j = 0; j < COUNT; j += 4) {
      const float2 both = of_tokens[j];
      UNROLLED for (int h = 0; h < HEIGHT; ++h) UNROLLED for (int i = 0; i < 4; ++i)
        sums[h][j + i] = fmaf(block[h][j + i], scales[2 * h + i / 2] * (i % 2 ? both.y : both.x), sums[h][j + i]);
    }
    pin_all(sums);
  };
  fence_shared();
  unsigned largest = 0;
  UNROLLED for (int span = 0; span < SPAN; ++span) {
    if (E2M1 && span % SCALED_SPANS == 0) {
      static_assert(!FP8 || (HEIGHT == 1 && SPAN <= 4));
      const auto powers = [&](int i) {
        return powers_of(own.tile(shared, ring, i, span + threadIdx.x % SCALED_SPANS), own.row(i));
      };
      largest = largest_power(powers(0), powers(1));
    }
    ToFp8<E2M1> quarters[2 * HEIGHT];
    uint4 left[4][HEIGHT];
    UNROLLED for (int i = 0; i < 2 * HEIGHT; ++i)
      quarters[i].load(own.tile(shared, ring, i, span), own.row(i), shared_address(shared.tables), largest);
    UNROLLED for (int k = 0; k < 4; ++k) UNROLLED for (int h = 0; h < HEIGHT; ++h)
      quarters[2 * h].unpack(k, left[k][h].x, left[k][h].z), quarters[2 * h + 1].unpack(k, left[k][h].y, left[k][h].w);
    UNROLLED for (auto& each : left) UNROLLED for (uint4& words : each) pin(words);
    if (span) add_block(span - 1);
    UNROLLED for (int i = 0; i < 2 * HEIGHT; ++i) scales[i] = quarters[i].scale;
    begin_products();
    UNROLLED for (int k = 0; k < 4; ++k) UNROLLED for (int h = 0; h < HEIGHT; ++h)
      add_held<Held::E4M3>(block[h], &left[k][h].x, x + (span * TOKENS * 8 + 2 * k), k);
    end_products();
  }
  add_block(SPAN - 1);
}

template <int COLUMNS> DEVICE void multiply(Shared& shared, Ring& ring, const Problem& p, Work work, Own own) {
  float sums[HEIGHT][COLUMNS / 2] = {}, factors[2];
  UNROLLED for (int side = 0; side < 2; ++side) {
    factors[side] = FP8 && E2M1 ? 1.f / (1 << TABLE_POWER) : 1ull << Quarter::OWED;
    if (SCALES == E5M3)
      factors[side] *= ((const float*)(own.tile(shared, ring, side, 0) + EXTRAS_AT))[own.row(side) / 8];
  }
  ROLLED for (int step = 0; step < work.steps; ++step, ring.advance()) {
    if (step) await_phase(ring.filled(shared), ring.parity);
    if constexpr (FP8) add_in_fp8(sums, shared, ring, own);
    else add_in_bf16(sums, shared, ring, own);
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ring.emptied(shared));
  }

  if (TOGETHER) add_up(shared, sums, ring.team);
  if ((TOGETHER && ring.team) || work.column + own.output >= p.outputs) return;
  const int first_token = threadIdx.x % 4 * 2, left = opaque(work.rows - first_token);
  unsigned short* out = p.out + (size_t)(work.out_row + first_token) * p.outputs + work.column + own.output;
  UNROLLED for (int i = 0; i < COLUMNS / 4; ++i) {
    const int token = i / 2 * 8 + i % 2;
    float results[4] = {};
    UNROLLED for (int h = 0; h < HEIGHT; ++h) {
      const float upper = sums[h][i / 2 * 4 + i % 2] * factors[0], lower = sums[h][i / 2 * 4 + i % 2 + 2] * factors[1];
      if (GATED) results[h] = swiglu(upper, lower);
      else results[2 * h] = upper, results[2 * h + 1] = lower;
    }
    store_if<OWN_OUTPUTS>(token < left, out + token * p.outputs, two_bf16(results), two_bf16(results + 2));
  }
}

// With the narrowest products that hold the rows.
template <int COLUMNS> DEVICE void multiply_fitting(Shared& shared, Ring& ring, const Problem& p, Work work, Own own) {
  if constexpr (COLUMNS < TOKENS)
    if (work.rows > COLUMNS) return multiply_fitting<COLUMNS + GRAIN>(shared, ring, p, work, own);
  multiply<COLUMNS>(shared, ring, p, work, own);
}

DEVICE void work_through(Shared& shared, const Problem& p, int team) {
  const Own own{(int)(threadIdx.x - 128) % (128 * GROUPS) / 4 * OWN_OUTPUTS};
  for (Ring ring{team, 0, 0};;) {
    await_phase(ring.filled(shared), ring.parity);
    Work work = shared.work[team][ring.stage];
    work.steps = uniform(work.steps);
    if (!work.steps) return;
    work.rows = uniform(work.rows);
    multiply_fitting<(TOKENS > 32 ? 2 : 1) * GRAIN>(shared, ring, p, work, own);
    __syncwarp();  // or the compiler keeps the ring's place in every lane, at a tenth more instructions
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void four_bit_gemm(
    const __grid_constant__ TensorMap x, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= ASKED_BYTES);
  Shared& shared = *(Shared*)memory;
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 4 && threadIdx.x % 32 < TEAMS * STAGES) {
    make_barrier(shared_address(shared.filled) + threadIdx.x % 32 * 8, 1 + (BY_MAP ? FEEDERS / 32 : FEEDERS));
    make_barrier(shared_address(shared.emptied) + threadIdx.x % 32 * 8, 4 * GROUPS);
    fence_shared();
  }
  if (BY_MAP && threadIdx.x == 32) prefetch_map(x);
  // A gated grouped GEMM follows the routing that it reads. Any other can fetch weights before its input is there.
  const bool awaited = GATED && p.counts;
  if (awaited && warp < 4) await_inputs();
  if (FP8 && E2M1 && warp >= 4)
    for (int i = threadIdx.x - 128; i < 256; i += THREADS - 128) shared.tables[i] = make_table(i);
  if (warp == 0) count_slots(shared, p);
  __syncthreads();
  constexpr bool NEEDS_REGISTERS = HEIGHT * TOKENS * (1 + FP8) > (THREADS == 384 ? 128 : 64);
  if (warp < 4) {
    if (NEEDS_REGISTERS) give_up_registers<THREADS == 384 ? 72 : 56>();
    if (warp * 32 / FEEDERS < TEAMS) feed(shared, x, p, warp * 32 / FEEDERS, awaited);
  } else {
    if (NEEDS_REGISTERS) take_registers<THREADS == 384 ? 216 : 104>();
    work_through(shared, p, (warp - 4) / (4 * GROUPS));
  }
}
