// Causal prefill attention in BF16. Bound by arithmetic and power.
//
// Persistent blocks claim tiles of 128 queries of one head. One warp feeds keys and values, BLOCK at a time, and goes
// on to the next tile while this one is written. Two warp groups have 64 queries each. They drift apart, so one's
// softmax runs beside the other's products.
//
// A key has PLAIN strips of 64 columns, and with ROTARY one more that all heads share. The compiler is also given a
// VALUE's size, the GROUP to quantise results by or 0, whether there is a MASK, and how many of the queries' strips are
// HELD in registers.

struct alignas(16) Tile { int first_query, queries, lead, first_key, keys, resumes, ends, key_position; };

struct Problem {
  const Tile* tiles;
  const unsigned* mask;
  unsigned* claims;  // zero between launches
  char *carried, *out;
  float *lse, *out_scales;
  float scale;  // for powers of two
  int tile_count, heads, per_key, query_bytes, key_bytes;  // the bytes are from one head to the next
  int mask_stride, power_of_two;
};

struct Maps { const TensorMap &queries, &keys, &values, &rotary_queries, &rotary_keys; };

constexpr int STAGES = 2, STRIPS = PLAIN + ROTARY, STRIP_BYTES = BLOCK * 128;
constexpr int PART = VALUE < 128 ? VALUE : 128, PARTS = VALUE / PART;  // of a value, for one product each
constexpr int BAND_BYTES = 24 << 20;  // of keys and values that stay in L2 together
#define HIDDEN __uint_as_float(0xFF800000)  // minus infinity, as the score of a key that a query may not see

struct Work { Tile tile; int head; };  // no queries ends the kernel

struct Shared {
  char queries[STRIPS][128 * 128], keys[STAGES][STRIPS][STRIP_BYTES], values[STAGES][VALUE / 64][STRIP_BYTES];
  uint4 results[8][8][PART / 8 + 1];  // eight rows of each warp, padded to spread over the banks
  Work work[2];  // the newest comes with its queries
  unsigned long long queries_filled, queries_emptied;
  unsigned long long keys_filled[STAGES], keys_emptied[STAGES], values_filled[STAGES], values_emptied[STAGES];
};

DEVICE void release(unsigned long long& barrier) { if (threadIdx.x % 32 == 0) arrive(shared_address(&barrier)); }

// Heads go in bands, and a band's tiles go from the longest to the shortest, so that the GPU ends on short ones.
struct Schedule {
  unsigned tiles = 0, band;

  // A whole warp does this. A graph has room for more tiles than are in use.
  DEVICE Schedule(const Problem& p) {
    int keys = 1;
    ROLLED for (int i = threadIdx.x % 32; i < p.tile_count; i += 32)
      if (p.tiles[i].queries) ++tiles, keys = max(keys, p.tiles[i].first_key + p.tiles[i].keys);
    tiles = __reduce_add_sync(~0u, tiles), keys = __reduce_max_sync(~0u, keys);
    band = min(max(BAND_BYTES / (128 * PLAIN + 2 * VALUE) / keys, 1) * p.per_key, p.heads);
  }

  DEVICE Work find(const Problem& p, unsigned number) const {
    if (number >= tiles * p.heads) return {};
    const unsigned first = number / (band * tiles) * band, width = min(band, p.heads - first);
    number -= first * tiles;
    return {p.tiles[number / width], (int)(first + number % width)};
  }
};

// One lane does this. Keys are wanted one block ahead of values.
DEVICE void feed(Shared& shared, const Maps& maps, const Problem& p, const Schedule& schedule) {
  const unsigned long long policy = cache_policy(false);
  unsigned turn = 0, number = blockIdx.x;
  ROLLED for (unsigned round = 0;; ++round) {
    const Work work = schedule.find(p, number);
    const int byte = (unsigned)work.head / p.per_key * p.key_bytes, blocks = ceil_div(work.tile.keys, BLOCK);
    const auto fetch_keys = [&](int block) {
      const unsigned stage = (turn + block) % STAGES, filled = shared_address(shared.keys_filled + stage);
      await_turn(shared.keys_emptied, turn + block + STAGES);
      arrive_expecting(filled, STRIPS * STRIP_BYTES);
      UNROLLED for (int strip = 0; strip < STRIPS; ++strip)
        copy_tile(shared_address(shared.keys[stage][strip]), strip < PLAIN ? maps.keys : maps.rotary_keys,
                  strip < PLAIN ? byte + 128 * strip : 0, work.tile.first_key + block * BLOCK, filled, policy);
    };
    if (blocks) fetch_keys(0);
    const unsigned filled = shared_address(&shared.queries_filled);
    await_phase(shared_address(&shared.queries_emptied), ~round & 1);
    shared.work[round % 2] = work;
    arrive_expecting(filled, blocks ? sizeof shared.queries : 0);
    if (!blocks) return;
    UNROLLED for (int strip = 0; strip < STRIPS; ++strip)
      copy_tile(shared_address(shared.queries[strip]), strip < PLAIN ? maps.queries : maps.rotary_queries,
                strip < PLAIN ? work.head * p.query_bytes + 128 * strip : work.head * 128, work.tile.first_query,
                filled, cache_policy(true));
    ROLLED for (int block = 0; block < blocks; ++block) {
      // Every tile makes one claim, so the last takes the count back to zero.
      if (block + 1 == blocks) number = gridDim.x + atomicInc(p.claims, schedule.tiles * p.heads - 1);
      else fetch_keys(block + 1);
      const unsigned stage = (turn + block) % STAGES, filled = shared_address(shared.values_filled + stage);
      await_turn(shared.values_emptied, turn + block + STAGES);
      arrive_expecting(filled, 2 * VALUE * BLOCK);
      UNROLLED for (int strip = 0; strip < VALUE / 64; ++strip)
        copy_tile(shared_address(shared.values[stage][strip]), maps.values, byte + 128 * strip,
                  work.tile.first_key + block * BLOCK, filled, policy);
    }
    turn += blocks;
  }
}

// The compiler cannot tell that this never changes, so it keeps nothing that follows from it through the main loop.
DEVICE int own_lane() { int lane; asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane)); return lane; }

// A thread's part of a tile: two rows, eight apart. Its masses are those of its own keys.
struct Rows {
  Shared& shared;
  const Problem& p;
  const Work& work;
  const int warp;
  uint4 queries[4 * HELD], weights[BLOCK / 16];
  float scores[BLOCK / 2], mixed[PARTS][PART / 2], peaks[2], masses[2], decays[2];
  unsigned mask_words[2];

  DEVICE int row(int lower) const { return 16 * warp + (unsigned)own_lane() / 4 + 8 * lower; }
  DEVICE size_t place(int row) const { return (size_t)(work.tile.first_query + row) * p.heads + work.head; }

  DEVICE void begin() {
    const unsigned lane = own_lane();
    UNROLLED for (int k = 0; k < 4 * HELD; ++k)
      load_fragment(&queries[k].x,
                    shared_address(shared.queries[k / 4]) + swizzled(16 * warp + lane % 16, k % 4 * 2 + lane / 16));
    peaks[0] = peaks[1] = NO_PEAK;
    masses[0] = masses[1] = lane % 4 == 0;  // a row's add up to 1, which its first visible key decays to nothing
    UNROLLED for (auto& sums : mixed) UNROLLED for (float& sum : sums) sum = 0;
    if (uniform(work.tile.resumes)) UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const size_t own = place(min(row(lower), work.tile.queries - 1));
      peaks[lower] = __ldcg(p.lse + own);
      UNROLLED for (int j = 0; j < VALUE / 8; ++j) {
        const unsigned both = __ldcg((const unsigned*)p.carried + own * (VALUE / 2) + 4 * j + lane % 4);
        float* pair = mixed[j / (PART / 8)] + j % (PART / 8) * 4 + 2 * lower;
        pair[0] = __uint_as_float(both << 16), pair[1] = __uint_as_float(both & ~0xFFFF);
      }
    }
  }

  // See `mask_place`. Rows past the tile's repeat its last.
  DEVICE void load_mask(int block) {
    if (MASK) UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const size_t query = work.tile.first_query + min(row(lower), work.tile.queries - 1);
      const unsigned first = work.tile.key_position + block * BLOCK;
      mask_words[lower] = __ldcg(p.mask + query * p.mask_stride + first / 128 * 4 + threadIdx.x % 4);
    }
  }

  DEVICE void start_scores(unsigned turn) {
    const unsigned own = chunk_number(shared.queries) + warp / 4 * 64 * 8;
    const unsigned keys = chunk_number(shared.keys[turn % STAGES]);
    begin_products();
    UNROLLED for (int k = 0; k < 4 * STRIPS; ++k) {
      const unsigned right = keys + k / 4 * STRIP_BYTES / 16 + k % 4 * 2;
      if (k < 4 * HELD) add_held<Held::BF16>(scores, &queries[k % (4 * HELD)].x, operand(right), k);
      else add_product<false>(scores, own + k / 4 * 128 * 8 + k % 4 * 2, right, k);
    }
    end_products();
  }

  DEVICE void start_mix(unsigned turn) {
    constexpr unsigned TO_NEXT_STRIP = STRIP_BYTES / 16 << 16, PART_CHUNKS = 2 * STRIP_BYTES / 16;
    const unsigned values = chunk_number(shared.values[turn % STAGES]) | TO_NEXT_STRIP;
    await_turn(shared.values_filled, turn);
    begin_products();
    UNROLLED for (int k = 0; k < BLOCK / 16; ++k) UNROLLED for (int part = 0; part < PARTS; ++part)
      add_held<Held::BF16, true>(mixed[part], &weights[k].x, operand(values + part * PART_CHUNKS + 128 * k), true);
    end_products();
  }

  DEVICE void finish_mix(unsigned turn) {
    await_products<0>();
    UNROLLED for (auto& sums : mixed) pin(sums);
    UNROLLED for (uint4& words : weights) pin(words);
    release(shared.values_emptied[turn % STAGES]);
  }

  // Turns the scores into weights, in place.
  template <bool AT_EDGE> DEVICE void soften(int block) {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const auto score = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * lower + i % 2]; };
      if (MASK) {
        const unsigned bits = mask_words[lower] >> block * BLOCK % 128 / 4;
        UNROLLED for (int i = 0; i < BLOCK / 4; ++i) if (!(bits >> i & 1)) score(i) = HIDDEN;
      } else if (AT_EDGE) {
        const int last = min(work.tile.lead + row(lower), work.tile.keys - 1) - block * BLOCK - threadIdx.x % 4 * 2;
        UNROLLED for (int i = 0; i < BLOCK / 4; ++i) if (i / 2 * 8 + i % 2 > last) score(i) = HIDDEN;
      }
      float largest[] = {score(0), score(1)};
      UNROLLED for (int i = 2; i < BLOCK / 4; ++i) largest[i % 2] = fmaxf(largest[i % 2], score(i));
      float peak = fmaxf(largest[0], largest[1]);
      UNROLLED for (int apart = 1; apart < 4; apart *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, apart));
      peak = fmaxf(__fmul_rn(peak, p.scale), peaks[lower]);
      decays[lower] = power_of_two(peaks[lower] - peak), peaks[lower] = peak;
      float mass = __fmul_rn(masses[lower], decays[lower]);
      UNROLLED for (int i = 0; i < BLOCK / 4; ++i) mass += score(i) = power_of_two(fmaf(score(i), p.scale, -peak));
      masses[lower] = mass;
    }
    pin(scores);
  }

  DEVICE void prepare_mix() {
    UNROLLED for (int k = 0; k < BLOCK / 16; ++k) weights[k] = packed_bf16(scores + 8 * k), pin(weights[k]);
    if (__any_sync(~0u, decays[0] != 1 || decays[1] != 1))
      UNROLLED for (auto& sums : mixed) UNROLLED for (int i = 0; i < PART / 2; ++i) sums[i] *= decays[i / 2 % 2];
    UNROLLED for (auto& sums : mixed) pin(sums);
  }

  // A warp turns eight rows around at a time, for wide stores. Rows past the tile's repeat its last.
  DEVICE void write() {
    constexpr int CHUNKS = PART / 8;
    const unsigned lane = own_lane(), ends = uniform(work.tile.ends);
    auto& staged = shared.results[warp];
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const int first = 16 * warp + 8 * lower, rows = uniform(work.tile.queries) - first;
      if (rows <= 0) break;
      const float mass = sum_of_row(masses[lower]), inverse = divided(1, mass);
      if (!ends && lane / 4 < rows) p.lse[place(row(lower))] = peaks[lower] + __log2f(mass);
      UNROLLED for (int part = 0; part < PARTS; ++part) {
        __syncwarp();
        UNROLLED for (int j = 0; j < CHUNKS; j += 4) {
          float values[8];
          UNROLLED for (int i = 0; i < 8; ++i) values[i] = mixed[part][4 * (j + i / 2) + 2 * lower + i % 2] * inverse;
          store_fragment(shared_address(staged[lane % 8] + j + lane / 8), values);
        }
        __syncwarp();
        float values[CHUNKS / 4][8];
        const auto own_row = [&](int i) { return min((32 * i + lane) / CHUNKS, rows - 1u); };
        const auto target = [&](int i) { return (place(first + own_row(i)) * PARTS + part) * CHUNKS + lane % CHUNKS; };
        UNROLLED for (int i = 0; i < CHUNKS / 4; ++i) eight_floats(values[i], staged[own_row(i)][lane % CHUNKS]);
        if (GROUP && ends) UNROLLED for (int i = 0; i < CHUNKS / 4; ++i)
          store_eight<GROUP>(values[i], p.out, p.out_scales, target(i), p.power_of_two);
        else UNROLLED for (int i = 0; i < CHUNKS / 4; ++i)
          store_eight<0>(values[i], ends ? p.out : p.carried, nullptr, target(i), false);
      }
    }
  }
};

// The scores of a block, with the mixing of the block before it.
template <bool AT_EDGE> DEVICE void advance(Rows& rows, int block, int blocks, unsigned turn) {
  Shared& shared = rows.shared;
  rows.load_mask(block);
  await_turn(shared.keys_filled, turn);
  rows.start_scores(turn), rows.start_mix(turn - 1);
  await_products<1>(), pin(rows.scores);
  release(shared.keys_emptied[turn % STAGES]);
  if (HELD < STRIPS && block + 1 == blocks) release(shared.queries_emptied);
  rows.soften<AT_EDGE>(block);
  rows.finish_mix(turn - 1), rows.prepare_mix();
}

DEVICE void attend(Shared& shared, const Problem& p) {
  const int warp = uniform(threadIdx.x / 32 - 4);
  ROLLED for (unsigned round = 0, turn = 0;; ++round) {
    await_phase(shared_address(&shared.queries_filled), round & 1);
    const Work& work = shared.work[round % 2];
    const int keys = uniform(work.tile.keys), blocks = ceil_div(keys, BLOCK);
    if (!blocks) return;
    const int inside = MASK ? blocks : min(uniform(work.tile.lead) + warp / 4 * 64 + 1, keys) / BLOCK;
    Rows rows{shared, p, work, warp};
    rows.begin(), rows.load_mask(0);
    await_turn(shared.keys_filled, turn);
    rows.start_scores(turn);
    finish_products(rows.scores);
    release(shared.keys_emptied[turn % STAGES]);
    if (HELD == STRIPS || blocks == 1) release(shared.queries_emptied);
    rows.soften<true>(0), rows.prepare_mix();
    int block = 1;
    ROLLED for (; block < inside; ++block) advance<false>(rows, block, blocks, turn + block);
    if (!MASK) ROLLED for (; block < blocks; ++block) advance<true>(rows, block, blocks, turn + block);
    turn += blocks;
    rows.start_mix(turn - 1), rows.finish_mix(turn - 1);
    rows.write();
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void prefill(
    const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap keys,
    const __grid_constant__ TensorMap values, const __grid_constant__ TensorMap rotary_queries,
    const __grid_constant__ TensorMap rotary_keys, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(&shared.queries_filled + threadIdx.x), threadIdx.x ? 8 : 1);
    make_barrier(shared_address(shared.keys_filled + threadIdx.x), 1);
    make_barrier(shared_address(shared.keys_emptied + threadIdx.x), 8);
    make_barrier(shared_address(shared.values_filled + threadIdx.x), 1);
    make_barrier(shared_address(shared.values_emptied + threadIdx.x), 8);
    fence_shared();
  }
  if (threadIdx.x == 32) prefetch_map(queries), prefetch_map(keys), prefetch_map(values);
  __syncthreads();
  if (uniform(threadIdx.x / 128) == 0) {
    give_up_registers<24>();
    if (uniform(threadIdx.x / 32)) return;
    const Schedule schedule(p);
    await_inputs();
    if (elected()) feed(shared, {queries, keys, values, rotary_queries, rotary_keys}, p, schedule);
  } else {
    take_registers<240>();
    await_inputs();
    attend(shared, p);
  }
}
