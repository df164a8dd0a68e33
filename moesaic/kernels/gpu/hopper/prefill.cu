// Causal prefill attention in BF16. Bound by arithmetic and power.
//
// Persistent blocks claim tiles of 128 queries of one head. One warp feeds keys and values, BLOCK at a time, and goes
// on to the next tile while this one is written. Two warp groups have 64 queries each. One's softmax runs beside the
// other's products.
//
// Where heads share their keys, a CLUSTER of two blocks takes the same tile of neighbouring heads, and each fetches
// half of the keys and values for both. Reading L2 less leaves more of the power for the clock.
//
// A softmax subtracts its peak only to keep the weights in range, and BF16 has as much range as fp32. So a row's shift
// stays at zero until a score passes HEADROOM, and most blocks need no shift, no exact maximum and no rescaling.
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
constexpr float HEADROOM = 32;  // in powers of two
constexpr int NO_KEY_YET = 1 << 31;  // as a row's limit, which any score reaches
// Whether the queries take the softmax's scale. That rounds them again, by far less than FP8 will round the results.
constexpr bool SCALED = GROUP && HELD == STRIPS;
constexpr bool TAKES_TURNS = BLOCK == 128;  // or the two warp groups can fall into step. Small blocks gain nothing

struct Work { Tile tile; int head; };  // no queries ends the kernel

struct Shared {
  char queries[STRIPS][128 * 128], keys[STAGES][STRIPS][STRIP_BYTES], values[STAGES][VALUE / 64][STRIP_BYTES];
  uint4 results[8][8][PART / 8 + 1];  // eight rows of each warp, padded to spread over the banks
  Work work[2];  // the newest comes with its queries
  unsigned claims[2];
  unsigned long long queries_filled, queries_emptied, claimed[2];
  unsigned long long keys_filled[STAGES], keys_emptied[STAGES], values_filled[STAGES], values_emptied[STAGES];
};

DEVICE void release(unsigned long long& barrier) { if (threadIdx.x % 32 == 0) arrive(shared_address(&barrier)); }

DEVICE void release_in_cluster(unsigned long long& barrier) {
  if (CLUSTER == 1) release(barrier);
  else if (threadIdx.x % 32 < CLUSTER) arrive_in_cluster(in_block(threadIdx.x % 32, shared_address(&barrier)));
}

DEVICE int own_rank() { return CLUSTER == 1 ? 0 : cluster_rank(); }

// Of keys or values.
DEVICE void fetch_strip(char* target, const TensorMap& map, int strip, int byte, int key, unsigned filled) {
  const unsigned long long policy = cache_policy(false);
  if (CLUSTER == 1) copy_tile(shared_address(target), map, byte, key, filled, policy);
  else if (strip % 2 == own_rank()) copy_tile_to_pair(shared_address(target), map, byte, key, filled, policy);
}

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
    number = number * CLUSTER + own_rank();
    if (number >= tiles * p.heads) return {};
    const unsigned first = number / (band * tiles) * band, width = min(band, p.heads - first);
    number -= first * tiles;
    return {p.tiles[number / width], (int)(first + number % width)};
  }
};

// One lane does this. Keys are wanted one block ahead of values.
DEVICE void feed(Shared& shared, const Maps& maps, const Problem& p, const Schedule& schedule) {
  unsigned turn = 0, number = blockIdx.x / CLUSTER;
  ROLLED for (unsigned round = 0;; ++round) {
    const Work work = schedule.find(p, number);
    const int byte = (unsigned)work.head / p.per_key * p.key_bytes, blocks = ceil_div(work.tile.keys, BLOCK);
    const auto fetch_keys = [&](int block) {
      const unsigned stage = (turn + block) % STAGES, filled = shared_address(shared.keys_filled + stage);
      await_turn(shared.keys_emptied, turn + block + STAGES);
      arrive_expecting(filled, STRIPS * STRIP_BYTES);
      UNROLLED for (int strip = 0; strip < STRIPS; ++strip)
        fetch_strip(shared.keys[stage][strip], strip < PLAIN ? maps.keys : maps.rotary_keys, strip,
                    strip < PLAIN ? byte + 128 * strip : 0, work.tile.first_key + block * BLOCK, filled);
    };
    if (blocks) fetch_keys(0);
    const unsigned filled = shared_address(&shared.queries_filled);
    await_phase(shared_address(&shared.queries_emptied), ~round & 1);
    shared.work[round % 2] = work;
    arrive_expecting(filled, blocks ? sizeof shared.queries : 0);
    if (!blocks) break;
    UNROLLED for (int strip = 0; strip < STRIPS; ++strip)
      copy_tile(shared_address(shared.queries[strip]), strip < PLAIN ? maps.queries : maps.rotary_queries,
                strip < PLAIN ? work.head * p.query_bytes + 128 * strip : work.head * 128, work.tile.first_query,
                filled, cache_policy(true));
    ROLLED for (int block = 0; block < blocks; ++block) {
      // Every tile makes one claim, so the last takes the count back to zero.
      if (block + 1 < blocks) fetch_keys(block + 1);
      else if (own_rank() == 0) number = atomicInc(p.claims, schedule.tiles * p.heads / CLUSTER - 1);
      const unsigned stage = (turn + block) % STAGES, filled = shared_address(shared.values_filled + stage);
      await_turn(shared.values_emptied, turn + block + STAGES);
      arrive_expecting(filled, 2 * VALUE * BLOCK);
      UNROLLED for (int strip = 0; strip < VALUE / 64; ++strip)
        fetch_strip(shared.values[stage][strip], maps.values, strip, byte + 128 * strip,
                    work.tile.first_key + block * BLOCK, filled);
    }
    if (CLUSTER > 1) {
      post_from_first_block(number, shared.claims[round % 2], shared.claimed[round % 2]);
      await_turn(shared.claimed, round), number = shared.claims[round % 2];
    }
    turn += blocks, number += gridDim.x / CLUSTER;
  }
  // The other block of a cluster signals into this one until it has emptied every stage. The values are its last.
  if (CLUSTER > 1) UNROLLED for (int i = 0; i < STAGES; ++i) await_turn(shared.values_emptied, turn + i + STAGES);
}

// The compiler cannot tell that this never changes, so it keeps nothing that follows from it through the main loop.
DEVICE unsigned own_lane() { unsigned lane; asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane)); return lane; }

// A thread's part of a tile: two rows, eight apart. Its masses are those of its own keys.
struct Rows {
  Shared& shared;
  const Problem& p;
  const Work& work;
  const int warp;
  uint4 queries[4 * HELD], weights[BLOCK / 16];
  float scores[BLOCK / 2], mixed[PARTS][PART / 2], shifts[2], masses[2], decays[2];
  int limits[2];  // the bits of a score that calls for `move_shifts`
  bool shifted, decayed;  // in any row of the warp
  unsigned mask_words[2];

  DEVICE float& score(int lower, int i) { return scores[i / 2 * 4 + 2 * lower + i % 2]; }
  DEVICE int row(int lower) const { return 16 * warp + own_lane() / 4 + 8 * lower; }
  DEVICE size_t place(int row) const { return (size_t)(work.tile.first_query + row) * p.heads + work.head; }

  DEVICE void begin() {
    const unsigned lane = own_lane();
    UNROLLED for (int k = 0; k < 4 * HELD; ++k)
      load_fragment(&queries[k].x,
                    shared_address(shared.queries[k / 4]) + swizzled(16 * warp + lane % 16, k % 4 * 2 + lane / 16));
    if (SCALED) UNROLLED for (uint4& words : queries) {
      UNROLLED for (int i = 0; i < 4; ++i) (&words.x)[i] = scaled_bf16((&words.x)[i], p.scale);
      pin(words);
    }
    UNROLLED for (int lower = 0; lower < 2; ++lower) shifts[lower] = masses[lower] = 0, limits[lower] = NO_KEY_YET;
    UNROLLED for (auto& sums : mixed) UNROLLED for (float& sum : sums) sum = 0;
    if (uniform(work.tile.resumes)) UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const size_t own = place(min(row(lower), work.tile.queries - 1));
      const float lse = __ldcg(p.lse + own);
      if (lse > NO_PEAK)
        shifts[lower] = fabsf(lse) < HEADROOM ? 0 : rintf(lse), limits[lower] = __float_as_int(HEADROOM);
      const float mass = power_of_two(lse - shifts[lower]);
      masses[lower] = mass / 4;
      UNROLLED for (int j = 0; j < VALUE / 8; ++j) {
        const unsigned both = __ldcg((const unsigned*)p.carried + own * (VALUE / 2) + 4 * j + lane % 4);
        float* pair = mixed[j / (PART / 8)] + j % (PART / 8) * 4 + 2 * lower;
        pair[0] = float_of_bf16(both, false) * mass, pair[1] = float_of_bf16(both, true) * mass;
      }
    }
    shifted = __any_sync(~0u, shifts[0] != 0 || shifts[1] != 0);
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
    release_in_cluster(shared.values_emptied[turn % STAGES]);
  }

  // A row's shift depends on its own scores alone. It falls only at the first key that the row sees.
  DEVICE void move_shifts() {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      float peak = HIDDEN;
      UNROLLED for (int i = 0; i < BLOCK / 4; ++i) peak = fmaxf(peak, score(lower, i));
      UNROLLED for (int apart = 1; apart < 4; apart *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, apart));
      const bool begins = limits[lower] == NO_KEY_YET && peak != HIDDEN;
      const float rise = (begins ? fabsf(peak) : peak) >= HEADROOM ? rintf(peak) : 0;
      if (begins) limits[lower] = __float_as_int(HEADROOM);
      shifts[lower] += rise, decays[lower] = begins ? 1 : power_of_two(-rise), masses[lower] *= decays[lower];
      UNROLLED for (int i = 0; i < BLOCK / 4; ++i) score(lower, i) -= rise;
    }
    shifted = __any_sync(~0u, shifts[0] != 0 || shifts[1] != 0);
    decayed = __any_sync(~0u, decays[0] != 1 || decays[1] != 1);
  }

  // Turns the scores into weights, in place.
  template <bool AT_EDGE, bool FIRST = false> DEVICE void soften(int block) {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      if (MASK) {
        const unsigned bits = mask_words[lower] >> block * BLOCK % 128 / 4;
        UNROLLED for (int i = 0; i < BLOCK / 4; ++i) if (!(bits >> i & 1)) score(lower, i) = HIDDEN;
      } else if (AT_EDGE) {
        const int last = min(work.tile.lead + row(lower), work.tile.keys - 1) - block * BLOCK - threadIdx.x % 4 * 2;
        UNROLLED for (int i = 0; i < BLOCK / 4; ++i) if (i / 2 * 8 + i % 2 > last) score(lower, i) = HIDDEN;
      }
    }
    // An instruction that reads fewer registers takes less from the tensor cores.
    if (shifted) {
      UNROLLED for (int i = 0; i < BLOCK / 2; ++i)
        scores[i] = fmaf(scores[i], SCALED ? 1 : p.scale, -shifts[i / 2 % 2]);
      pin(scores);
    } else if (!SCALED) {
      UNROLLED for (float& score : scores) score *= p.scale;
      pin(scores);
    }
    if (FIRST && __all_sync(~0u, fabsf(score(0, 0)) < HEADROOM && fabsf(score(1, 0)) < HEADROOM))
      limits[0] = limits[1] = __float_as_int(HEADROOM);  // no row's peak is too low
    // Positive floats compare as their bits do, and one instruction takes the largest of three integers.
    int largest[] = {NO_KEY_YET, NO_KEY_YET};
    UNROLLED for (int i = 0; i < BLOCK / 2; ++i)
      largest[i / 2 % 2] = max(largest[i / 2 % 2], __float_as_int(scores[i]));
    decayed = false;
    if (__any_sync(~0u, largest[0] >= limits[0] || largest[1] >= limits[1])) move_shifts();
    UNROLLED for (int i = 0; i < BLOCK / 2; ++i) masses[i / 2 % 2] += scores[i] = power_of_two(scores[i]);
    pin(scores);
  }

  DEVICE void prepare_mix() {
    UNROLLED for (int k = 0; k < BLOCK / 16; ++k) weights[k] = packed_bf16(scores + 8 * k), pin(weights[k]);
    if (decayed)
      UNROLLED for (auto& sums : mixed) UNROLLED for (int i = 0; i < PART / 2; ++i) sums[i] *= decays[i / 2 % 2];
    UNROLLED for (auto& sums : mixed) pin(sums);
  }

  // A warp turns eight rows around at a time, for wide stores. A row of one part is a quantisation group.
  template <bool IN_FP8> DEVICE void write_part(int lower, int part, float inverse, int rows, char* out) {
    constexpr int CHUNKS = PART / (IN_FP8 ? 16 : 8);
    const unsigned lane = own_lane(), first = 16 * warp + 8 * lower;
    const auto value = [&](int i) { return mixed[part][i / 2 * 4 + 2 * lower + i % 2]; };
    auto& staged = shared.results[warp];
    __syncwarp();
    if constexpr (IN_FP8) {
      float largest = 0;
      UNROLLED for (int i = 0; i < PART / 4; ++i) largest = fmaxf(largest, fabsf(value(i)));
      const float own[] = {largest * inverse}, scale = group_scale<4>(own, p.power_of_two);
      if (lane / 4 < rows) p.out_scales[place(first + lane / 4) * PARTS + part] = scale;
      const float factor = inverse * divided(1, scale);
      const unsigned pairs = shared_address(staged[lane / 4]) + lane % 4 * 2;
      UNROLLED for (int i = 0; i < PART / 4; i += 2)
        store_two_fp8(pairs + 4 * i, value(i) * factor, value(i + 1) * factor);
    } else UNROLLED for (int j = 0; j < CHUNKS; j += 4) {
      float values[8];
      UNROLLED for (int i = 0; i < 8; ++i) values[i] = value(2 * j + i) * inverse;
      store_fragment(shared_address(staged[lane % 8] + j + lane / 8), values);
    }
    __syncwarp();
    UNROLLED for (int i = 0; i < CHUNKS / 4; ++i) if (const int own = (32 * i + lane) / CHUNKS; own < rows)
      ((uint4*)out)[(place(first + own) * PARTS + part) * CHUNKS + lane % CHUNKS] = staged[own][lane % CHUNKS];
  }

  DEVICE void write() {
    const unsigned ends = uniform(work.tile.ends);
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const int rows = uniform(work.tile.queries) - 16 * warp - 8 * lower;
      if (rows <= 0) break;
      const float mass = sum_of_row(masses[lower]), inverse = mass == 0 ? 0 : divided(1, mass);
      if (!ends && own_lane() / 4 < rows)
        p.lse[place(row(lower))] = mass == 0 ? NO_PEAK : shifts[lower] + __log2f(mass);
      UNROLLED for (int part = 0; part < PARTS; ++part) {
        if (GROUP && ends) write_part<true>(lower, part, inverse, rows, p.out);
        else write_part<false>(lower, part, inverse, rows, ends ? p.out : p.carried);
      }
    }
  }
};

DEVICE void await_other_group(int own) { sync_threads<256>(1 + own); }
DEVICE void pass_to_other_group(int own) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - own) : "memory"); }

// The scores of a block, with the mixing of the block before it.
template <bool AT_EDGE> DEVICE void advance(Rows& rows, int block, int blocks, unsigned turn) {
  Shared& shared = rows.shared;
  rows.load_mask(block);
  await_turn(shared.keys_filled, turn);
  if (TAKES_TURNS) await_other_group(rows.warp / 4);
  rows.start_scores(turn), rows.start_mix(turn - 1);
  if (TAKES_TURNS) pass_to_other_group(rows.warp / 4);
  await_products<1>(), pin(rows.scores);
  release_in_cluster(shared.keys_emptied[turn % STAGES]);
  if (HELD < STRIPS && block + 1 == blocks) release(shared.queries_emptied);
  rows.soften<AT_EDGE>(block);
  rows.finish_mix(turn - 1), rows.prepare_mix();
}

DEVICE void attend(Shared& shared, const Problem& p) {
  const int warp = uniform(threadIdx.x / 32 - 4);
  if (TAKES_TURNS && warp >= 4) pass_to_other_group(1);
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
    release_in_cluster(shared.keys_emptied[turn % STAGES]);
    if (HELD == STRIPS || blocks == 1) release(shared.queries_emptied);
    if (inside > 0) rows.soften<false, true>(0);
    else rows.soften<true>(0);
    rows.prepare_mix();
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
    make_barrier(shared_address(shared.keys_emptied + threadIdx.x), 8 * CLUSTER);
    make_barrier(shared_address(shared.values_filled + threadIdx.x), 1);
    make_barrier(shared_address(shared.values_emptied + threadIdx.x), 8 * CLUSTER);
    make_barrier(shared_address(shared.claimed + threadIdx.x), 1);
    fence_shared();
  }
  if (threadIdx.x == 32) prefetch_map(queries), prefetch_map(keys), prefetch_map(values);
  __syncthreads();
  if (CLUSTER > 1) publish_barriers();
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
