// The GEMM of BF16 rows and 4-bit weights: dense or grouped, plain or gated. kernels/four_bit.py has their layout.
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
// The compiler is also given GATED, SLOTS (at least), a token's CHOICES, and the packing: GROUP, SCALES, ZERO_POINTS
// and TILE_BYTES.

struct Problem {
  const char *x, *w;
  unsigned short* out;
  const int* counts;  // of each slot's rows; null for a dense GEMM
  const int* pairs;  // [slots, rows] where the rows are gathered from tokens
  int* places;  // receives each of those pairs' row of the output
  int rows;  // of a dense GEMM, or the most that a slot can have
  int slots, outputs, row_bytes;
  int splits;  // of a dense GEMM's depth; the parts lie one below the other
  int stacked;  // every slot has room for `rows`; otherwise one follows the other
  int read_once;  // whether the weights should be the first to leave L2
};

enum Scales { BF16, FP16, FP32, E8M0, E4M3 };
constexpr bool E2M1 = SCALES >= E8M0, WIDE_SCALES = SCALES == FP16 || SCALES == FP32;
constexpr int SCALE_BYTES = E2M1 ? 1 : SCALES == FP32 ? 4 : 2, ROW_GROUPS = 128 / GROUP;
constexpr int SCALES_AT = 2048, EXTRAS_AT = SCALES_AT + 32 * ROW_GROUPS * SCALE_BYTES;  // in a tile
constexpr int BANDS = 2 * GROUPS * HEIGHT, WIDTH = BANDS * (GATED ? 16 : 32);  // a team's bands of 32 rows, and outputs
constexpr int OWN_OUTPUTS = HEIGHT * (GATED ? 1 : 2);  // of a thread
constexpr int FEEDERS = 4 / TEAMS * 32, THREADS = 128 * (1 + TEAMS * GROUPS);
constexpr int BATCH = TOKENS < 64 ? 4 / HEIGHT : 2;  // products, 16 deep each, that run while the next are unpacked

struct alignas(16) Work { int steps, rows, column, out_row; };  // no steps ends the kernel

struct Shared {
  char x[TEAMS][STAGES][2 * SPAN][TOKENS * 128], w[TEAMS][STAGES][BANDS][SPAN * TILE_BYTES];
  Work work[TEAMS][STAGES];  // comes with its first step
  unsigned long long filled[TEAMS][STAGES], emptied[TEAMS][STAGES];
  float handed[TOGETHER ? (TEAMS - 1) * HEIGHT * TOKENS / 2 : 1][TOGETHER ? 128 * GROUPS : 1];
  int tiles_before[SLOTS + 33], rows_before[SLOTS + 1];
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

// Teams take the work in turns, so those that run together share their operands in L2.
DEVICE void feed(Shared& shared, const Problem& p, int team, bool awaited) {
  constexpr int CHUNKS = 16 * SPAN, APART = FEEDERS / CHUNKS, OWN_ROWS = (TOKENS + APART - 1) / APART;
  const int feeder = threadIdx.x % FEEDERS, first = feeder / CHUNKS, chunk = feeder % CHUNKS;
  const int depth = ceil_div(p.row_bytes, 256), all_steps = depth / SPAN;
  const int share = ceil_div(all_steps, TOGETHER ? TEAMS : p.splits);
  const int columns = ceil_div(p.outputs, WIDTH), per_tile = columns * p.splits, bands = p.outputs / 32;
  const int total = shared.tiles_before[SLOTS] * per_tile;
  const unsigned long long policy = cache_policy(p.read_once);
  Ring ring{team, 0, 1};
  int slot = 0;
  constexpr int TURNS = TOGETHER ? 1 : TEAMS;
  ROLLED for (int index = team % TURNS * gridDim.x + blockIdx.x; index < total; index += TURNS * gridDim.x) {
    const int tile = (unsigned)index / per_tile, within = index - tile * per_tile;
    const int part = p.splits == 1 ? 0 : (unsigned)within / columns, column = (within - part * columns) * WIDTH;
    unsigned later;
    while (!(later = __ballot_sync(~0u, shared.tiles_before[slot + 1 + feeder % 32] > tile))) slot += 32;
    slot += __ffs(later) - 1;
    const int row = (tile - shared.tiles_before[slot]) * TOKENS;
    const int rows = min(shared.rows_before[slot + 1] - shared.rows_before[slot] - row, TOKENS);
    const int first_row = (p.stacked ? slot * p.rows : shared.rows_before[slot]) + row;
    const int first_step = (TOGETHER ? team : part) * share, steps = min(share, all_steps - first_step);

    // Past the last output, a band is fetched again, and its results are dropped.
    const int own_band = min(column / 32 + feeder % (WIDTH / 32), bands - 1);
    const int band = GATED ? (2 * slot + feeder / (WIDTH / 32)) * bands + own_band : slot * bands + own_band;
    const char* w = p.w + ((size_t)band * depth + first_step * SPAN) * TILE_BYTES;
    int sources[OWN_ROWS];
    ROLLED for (int step = 0; step < steps; ++step, ring.advance()) {
      await_phase(ring.emptied(shared), ring.parity);
      if (feeder == 0) {
        if (step == 0) shared.work[team][ring.stage] = {steps, rows, column, first_row + part * p.rows};
        arrive_expecting(ring.filled(shared), BANDS * SPAN * TILE_BYTES);
      }
      __syncwarp();
      if (feeder < BANDS)
        copy_bytes(shared_address(shared.w[team][ring.stage][feeder]), w + step * SPAN * TILE_BYTES, SPAN * TILE_BYTES,
                   ring.filled(shared), policy);
      if (step == 0) {
        if (!awaited) await_inputs(), awaited = true;
        UNROLLED for (int i = 0; i < OWN_ROWS; ++i) {
          const int place = first + APART * i;
          sources[i] = place >= rows ? -1 : GATED && p.pairs ? __ldcg(p.pairs + slot * p.rows + row + place)
                                                             : first_row + place;
        }
        if (GATED && p.pairs) UNROLLED for (int i = 0; i < OWN_ROWS; ++i) {
          if (sources[i] < 0) continue;
          if (column == 0 && chunk == 0) p.places[sources[i]] = first_row + first + APART * i;
          sources[i] = (unsigned)sources[i] / CHOICES;
        }
      }
      const int byte = (first_step + step) * SPAN * 256 + chunk * 16;
      const unsigned x = shared_address(shared.x[team][ring.stage][chunk / 8]);
      UNROLLED for (int i = 0; i < OWN_ROWS; ++i) {
        if (i % 4 == 0 && APART * i >= rows) break;
        copy_chunk(x + swizzled(first + APART * i % 8, chunk % 8) + APART * i / 8 * 1024,
                   p.x + min(byte, p.row_bytes - 16), sources[i], p.row_bytes, byte < p.row_bytes ? 16 : 0);
      }
      arrive_after_copies(ring.filled(shared));
    }
  }
  if (!awaited) await_inputs();
  await_phase(ring.emptied(shared), ring.parity);
  if (feeder == 0) shared.work[team][ring.stage].steps = 0, arrive(ring.filled(shared));
  arrive_after_copies(ring.filled(shared));
  finish_copies();
}

// BYTES from shared memory, in as few loads as can be.
template <int BYTES> DEVICE void load_words(unsigned (&words)[(BYTES + 3) / 4], const char* source) {
  if constexpr (BYTES == 1) words[0] = *(const unsigned char*)source;
  else if constexpr (BYTES == 2) words[0] = *(const unsigned short*)source;
  else {
    struct alignas(BYTES < 16 ? BYTES : 16) Words { unsigned at[BYTES / 4]; };
    const Words loaded = *(const Words*)source;
    UNROLLED for (int i = 0; i < BYTES / 4; ++i) words[i] = loaded.at[i];
  }
}

DEVICE constexpr Pair two_to_the(int power) { return (127 + power) * 0x00800080u; }
DEVICE Pair spread_bytes(unsigned word, bool high) { return __byte_perm(word, 0, high ? 0x4342 : 0x4140); }

// A thread's quarter of one row of a tile.
struct Quarter {
  static constexpr int PAIRS = (ROW_GROUPS + 1) / 2;
  // E2M1's bits, put in their places in a BF16, give 2^-126 times its value. Scales make up for all but this power.
  static constexpr int OWED = E2M1 ? 32 : 0;
  unsigned words[4];
  Pair scales[PAIRS], residues[PAIRS], zero_points[PAIRS];  // a residue is what BF16 lacks of a wider scale

  DEVICE void load(const char* tile, int row) {
    load_words<16>(words, tile + row * 64 + threadIdx.x % 4 * 16);
    unsigned raw[(ROW_GROUPS * SCALE_BYTES + 3) / 4], raw_zeros[(ROW_GROUPS + 3) / 4];
    load_words<ROW_GROUPS * SCALE_BYTES>(raw, tile + SCALES_AT + row * ROW_GROUPS * SCALE_BYTES);
    if (ZERO_POINTS) load_words<ROW_GROUPS>(raw_zeros, tile + EXTRAS_AT + row * ROW_GROUPS);
    UNROLLED for (int i = 0; i < PAIRS; ++i) {
      zero_points[i] = two_to_the(7) | (ZERO_POINTS ? spread_bytes(raw_zeros[i / 2], i % 2) : 0x00080008);
      if constexpr (SCALES == BF16) scales[i] = raw[i];
      if constexpr (SCALES == E8M0) scales[i] = (spread_bytes(raw[i / 2], i % 2) << 7) + two_to_the(-1 - OWED);
      if constexpr (SCALES == E4M3) scales[i] = times(spread_bytes(raw[i / 2], i % 2) << 4, two_to_the(120));
      if constexpr (SCALES == E4M3) scales[i] = times(scales[i], two_to_the(126 - OWED));
      if constexpr (WIDE_SCALES) {
        float exact[2];
        UNROLLED for (int half = 0; half < 2; ++half)
          if constexpr (SCALES == FP16) exact[half] = from_fp16(raw[i] >> 16 * half);
          else exact[half] = __uint_as_float(raw[min(2 * i + half, ROW_GROUPS - 1)]);
        scales[i] = two_bf16(exact);
        exact[0] -= __uint_as_float(scales[i] << 16), exact[1] -= __uint_as_float(scales[i] & 0xFFFF0000);
        residues[i] = two_bf16(exact);
      }
    }
  }

  // The thread's two of the columns from 8 * `eighth`.
  DEVICE Pair unpacked(int eighth) const {
    const int nibble = eighth % 4, group = eighth * 8 / GROUP;
    const unsigned word = words[eighth / 4];
    const Pair scale = twice(scales[group / 2], group % 2);
    if (E2M1) {  // see E2M1_MOVES
      const unsigned placed[] = {word << 6, word << 2, __funnelshift_r(word, word, 4), word};
      return times(nibble < 3 ? placed[nibble] & 0x81C081C0 : masked_into(word, 0x81808180, word >> 8 & 0x00400040), scale);
    }
    const Pair biased = masked_into(word >> 4 * nibble, 0x000F000F, two_to_the(7));  // 128 + code
    const Pair value = minus(biased, ZERO_POINTS ? twice(zero_points[group / 2], group % 2) : zero_points[0]);
    if (WIDE_SCALES) return times_plus(value, scale, times(value, twice(residues[group / 2], group % 2)));
    return times(value, scale);
  }
};

// Leaves the sums of all teams with the first.
template <int COUNT> DEVICE void add_up(Shared& shared, float (&sums)[HEIGHT][COUNT], int team) {
  const int member = (threadIdx.x - 128) % (128 * GROUPS);
  const auto handed = [&](int from, int i) -> float& { return shared.handed[(from - 1) * HEIGHT * COUNT + i][member]; };
  sync_teams<THREADS - 128>();
  if (team) UNROLLED for (int i = 0; i < HEIGHT * COUNT; ++i) handed(team, i) = sums[i / COUNT][i % COUNT];
  sync_teams<THREADS - 128>();
  if (!team) UNROLLED for (int from = 1; from < TEAMS; ++from)
    UNROLLED for (int i = 0; i < HEIGHT * COUNT; ++i) sums[i / COUNT][i % COUNT] += handed(from, i);
}

// Product h has the thread's quarters 2h, as its upper row, and 2h + 1.
template <int COLUMNS> DEVICE void multiply(Shared& shared, Ring& ring, const Problem& p, Work work, int own_output) {
  const auto band = [&](int quarter) { return own_output / 32 + (GATED ? quarter % 2 * BANDS / 2 : 0); };
  const auto row = [&](int quarter) { return own_output % 32 + (GATED ? quarter / 2 : quarter); };
  float sums[HEIGHT][COLUMNS / 2] = {}, factors[2];
  UNROLLED for (int side = 0; side < 2; ++side) {
    factors[side] = 1ull << Quarter::OWED;
    if (SCALES == E4M3)
      factors[side] *= ((const float*)(shared.w[ring.team][ring.stage][band(side)] + EXTRAS_AT))[row(side) / 8];
  }

  ROLLED for (int step = 0; step < work.steps; ++step, ring.advance()) {
    if (step) await_phase(ring.filled(shared), ring.parity);
    fence_shared();
    const unsigned x = chunk_number(shared.x[ring.team][ring.stage]);
    UNROLLED for (int span = 0; span < SPAN; ++span) {
      Quarter quarters[2 * HEIGHT];
      UNROLLED for (int i = 0; i < 2 * HEIGHT; ++i)
        quarters[i].load(shared.w[ring.team][ring.stage][band(i)] + span * TILE_BYTES, row(i));
      UNROLLED for (int first = 0; first < 8; first += BATCH) {
        Pair left[BATCH][HEIGHT][4];
        UNROLLED for (int k = 0; k < BATCH; ++k)
          UNROLLED for (int h = 0; h < HEIGHT; ++h)
            UNROLLED for (int i = 0; i < 4; ++i)
              left[k][h][i] = quarters[2 * h + i % 2].unpacked(2 * (first + k) + i / 2), pin_one(left[k][h][i]);
        if (span == 0 && first == 0) UNROLLED for (auto& each : sums) UNROLLED for (float& sum : each) pin_one(sum);
        begin_products();
        UNROLLED for (int k = first; k < first + BATCH; ++k)
          UNROLLED for (int h = 0; h < HEIGHT; ++h)
            add_unpacked(sums[h], left[k - first][h], x + (2 * span + k / 4) * TOKENS * 8 + k % 4 * 2);
        end_products();
        await_products<1>();
      }
    }
    await_products<0>();
    UNROLLED for (auto& each : sums) UNROLLED for (float& sum : each) pin_one(sum);
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ring.emptied(shared));
  }

  if (TOGETHER) add_up(shared, sums, ring.team);
  if ((TOGETHER && ring.team) || work.column + own_output >= p.outputs) return;
  const int first_token = threadIdx.x % 4 * 2;
  unsigned short* out = p.out + (size_t)(work.out_row + first_token) * p.outputs + work.column + own_output;
  UNROLLED for (int i = 0; i < COLUMNS / 4; ++i) {
    const int token = i / 2 * 8 + i % 2;
    float results[4] = {};
    UNROLLED for (int h = 0; h < HEIGHT; ++h) {
      const float upper = sums[h][i / 2 * 4 + i % 2] * factors[0], lower = sums[h][i / 2 * 4 + i % 2 + 2] * factors[1];
      if (GATED) results[h] = swiglu(upper, lower);
      else results[2 * h] = upper, results[2 * h + 1] = lower;
    }
    if (first_token + token >= work.rows) continue;
    unsigned short* target = out + token * p.outputs;
    if (OWN_OUTPUTS == 1) *target = two_bf16(results);
    if (OWN_OUTPUTS == 2) *(unsigned*)target = two_bf16(results);
    if (OWN_OUTPUTS == 4) *(uint2*)target = {two_bf16(results), two_bf16(results + 2)};
  }
}

DEVICE void work_through(Shared& shared, const Problem& p, int team) {
  const int own_output = (threadIdx.x - 128) % (128 * GROUPS) / 4 * OWN_OUTPUTS;
  for (Ring ring{team, 0, 0};;) {
    await_phase(ring.filled(shared), ring.parity);
    Work work = shared.work[team][ring.stage];
    work.steps = uniform(work.steps);
    if (!work.steps) return;
    const int rows = uniform(work.rows);  // a slot's last tile takes narrower products
    if (TOKENS > 8 && TOKENS <= 32 && rows <= 8) multiply<8>(shared, ring, p, work, own_output);
    else if (TOKENS > 16 && TOKENS <= 64 && rows <= 16) multiply<16>(shared, ring, p, work, own_output);
    else if (TOKENS > 32 && rows <= 32) multiply<32>(shared, ring, p, work, own_output);
    else if (TOKENS > 64 && rows <= 64) multiply<64>(shared, ring, p, work, own_output);
    else if (TOKENS > 96 && rows <= 96) multiply<96>(shared, ring, p, work, own_output);
    else multiply<TOKENS>(shared, ring, p, work, own_output);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void four_bit_gemm(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *(Shared*)memory;
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 4 && threadIdx.x % 32 < TEAMS * STAGES) {
    make_barrier(shared_address(shared.filled) + threadIdx.x % 32 * 8, FEEDERS + 1);
    make_barrier(shared_address(shared.emptied) + threadIdx.x % 32 * 8, 4 * GROUPS);
    fence_shared();
  }
  // A gated grouped GEMM follows the routing that it reads. Any other can fetch weights before its input is there.
  const bool awaited = GATED && p.counts;
  if (awaited && warp < 4) await_inputs();
  if (warp == 0) count_slots(shared, p);
  __syncthreads();
  constexpr bool NEEDS_REGISTERS = THREADS == 384 && HEIGHT * TOKENS > 128;
  if (warp < 4) {
    if (NEEDS_REGISTERS) give_up_registers();
    if (warp * 32 / FEEDERS < TEAMS) feed(shared, p, warp * 32 / FEEDERS, awaited);
  } else {
    if (NEEDS_REGISTERS) take_registers();
    work_through(shared, p, (warp - 4) / (4 * GROUPS));
  }
}
