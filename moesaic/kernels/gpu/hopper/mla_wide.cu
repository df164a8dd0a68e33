// MLA decoding for many heads over a BF16 KV cache, with a latent of 512 and a rotary key of 64. Bound by memory
// with up to 64 heads, and by arithmetic and power with more.
//
// A block has 64 heads, and with 128 the two blocks of a cluster each fetch half of the KV for both. One warp group
// keeps the queries in registers and turns each 64 tokens into weights. Two more each mix half of the latent's
// columns, and between turns refill the buffers. Where arithmetic is the bound each of their warps has a small part in
// that, since any one that did it all would hold up its group.
//
// Everything travels through those buffers: a split's queries before its first tokens, the weights in place of the
// spent rotary keys, and the result in place of the last latents.

// A strip is 64 tokens or heads by 64 columns. Registers hold seven strips of the queries, which is all that fit, and
// that leaves shared memory for three turns of latents and two of rotary keys.
constexpr int STAGES = 3, STRIP_BYTES = 64 * 128, STRIP_CHUNKS = STRIP_BYTES / 16;

constexpr int NOTHING = -1, QUERIES = -2;  // a load is a first slot of the KV cache, or QUERIES less a token
constexpr int ROTARY = 8;  // its strip
constexpr int LEAD = 5;  // the turns by which loads are looked up ahead
struct alignas(16) Cursor { int split, position, end, table_row; };  // the next split, and what is left of this one

struct Shared {
  char latents[STAGES][8][STRIP_BYTES], rotary[2][STRIP_BYTES], last_queries[2][STRIP_BYTES];
  float decays[STAGES][64], inverse_masses[STAGES][64];
  unsigned long long filled[STAGES], rotary_filled[2], scored[STAGES], emptied[STAGES];
  Cursor cursor;
  int loads[8];  // a ring, by turn
};

struct Turn {
  unsigned number = 0;
  DEVICE int stage() const { return number % STAGES; }
  DEVICE int rotary_stage() const { return number % 2; }
  DEVICE void await(unsigned long long& barrier) const { await_phase(shared_address(&barrier), number / STAGES & 1); }
  DEVICE void await_rotary(Shared& shared) const {
    await_phase(shared_address(shared.rotary_filled + rotary_stage()), number / 2 & 1);
  }
};

DEVICE int first_head() { return blockIdx.x * 64; }
DEVICE bool bound_by_arithmetic() { return gridDim.x > 1; }

DEVICE void sync_mixers() { sync_threads<256>(4); }

struct Sources { const TensorMap &cache, &queries; };

DEVICE int next_load(Cursor& cursor, const PagedAttention& p, int last_split) {
  if (cursor.position >= cursor.end) {
    if (cursor.split == last_split) return NOTHING;
    const Span span = p.spans[cursor.split];
    cursor = {cursor.split + 1, span.begin, span.end, span.row * p.table_stride};
    return QUERIES - span.token;
  }
  const int position = cursor.position, page = p.page_table[cursor.table_row + (position >> p.page_bits)];
  cursor.position += 64;
  return page << p.page_bits | position & (1 << p.page_bits) - 1;
}

// A warp does this.
DEVICE void fetch(Shared& shared, const Sources& sources, Turn turn, int strip, int load) {
  if (load == NOTHING) return;
  const bool latent = strip < ROTARY;
  const unsigned target =
      shared_address(latent ? shared.latents[turn.stage()][strip] : shared.rotary[turn.rotary_stage()]);
  const unsigned filled =
      shared_address(latent ? shared.filled + turn.stage() : shared.rotary_filled + turn.rotary_stage());
  const unsigned long long policy = cache_policy(gridDim.x == cluster_size());
  if (!elected()) return;
  if (load < 0) copy_stacked_tile(target, sources.queries, 128 * strip, first_head(), QUERIES - load, filled);
  else if (cluster_size() == 1) copy_tile(target, sources.cache, 128 * strip, load, filled, policy);
  else if (strip % 2 == cluster_rank()) copy_tile_to_pair(target, sources.cache, 128 * strip, load, filled, policy);
  if (strip % 8 == 0) arrive_expecting(filled, latent ? 8 * STRIP_BYTES : STRIP_BYTES);
}

// A mixing warp is done with a turn. Once all are, its buffers get the loads of later turns.
DEVICE void release(
    Shared& shared, const Sources& sources, const PagedAttention& p, Turn turn, int warp, int last_split) {
  const Turn second{turn.number + 2}, third{turn.number + STAGES};
  const unsigned emptied = shared_address(shared.emptied + turn.stage());
  if (elected()) {
    if (cluster_size() == 2) arrive_in_cluster(in_block(cluster_rank() ^ 1, emptied));
    arrive(emptied);
  }
  const int second_load = uniform(shared.loads[second.number % 8]), load = uniform(shared.loads[third.number % 8]);
  if (warp == 7) {
    Cursor cursor = shared.cursor;
    shared.loads[(turn.number + LEAD) % 8] = next_load(cursor, p, last_split);
    __syncwarp();
    shared.cursor = cursor;
  }
  __syncwarp();
  // The rotary keys get their buffer late, so they should be near by then. A busy memory is better left alone.
  if (bound_by_arithmetic() && warp == 3 && load >= 0 && cluster_rank() == 0 && elected())
    prefetch_tile(sources.cache, 128 * ROTARY, load);
  turn.await(shared.emptied[turn.stage()]);
  if (warp == 1) fetch(shared, sources, second, ROTARY, second_load);
  if (bound_by_arithmetic()) fetch(shared, sources, third, warp, load);
  else if (warp == 1) ROLLED for (int strip = 0; strip < 8; ++strip) fetch(shared, sources, third, strip, load);
}

// The mixing warps fill the buffers for the first turns.
DEVICE void start_fetching(
    Shared& shared, const Sources& sources, const PagedAttention& p, int warp, int first, int last) {
  const auto fetch_all = [&](Turn turn, int load) {
    fetch(shared, sources, turn, warp, uniform(load));
    if (warp == 1 && turn.number < 2) fetch(shared, sources, turn, ROTARY, uniform(load));  // they have two buffers
  };
  Cursor cursor{first};
  const int queries = next_load(cursor, p, last), second = next_load(cursor, p, last);
  // Half of the first tokens can start for L2 now. Any more would hold up the queries.
  if (!bound_by_arithmetic() && second >= 0 && warp < 4 && elected()) prefetch_tile(sources.cache, 128 * warp, second);
  await_inputs();
  fetch_all({0}, queries), fetch_all({1}, second);
  const int third = next_load(cursor, p, last);
  fetch_all({2}, third);
  if (warp == 7) {
    shared.loads[2] = third;
    ROLLED for (int turn = STAGES; turn < LEAD; ++turn) shared.loads[turn] = next_load(cursor, p, last);
    shared.cursor = cursor;
  }
  sync_mixers();
}

DEVICE void score(Shared& shared, const PagedAttention& p, int first, int last) {
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  const unsigned fragments = swizzled(16 * warp + lane % 16, lane / 16);
  const auto announce = [&](unsigned turn) { if (elected()) arrive(shared_address(shared.scored + turn % STAGES)); };
  Turn turn;
  ROLLED for (int split = first; split < last; ++split) {
    const int tokens = uniform(p.spans[split].end - p.spans[split].begin);
    turn.await(shared.filled[turn.stage()]), turn.await_rotary(shared);
    UNROLLED for (int i = 0, chunk = threadIdx.x; i < STRIP_CHUNKS / 128; ++i, chunk += 128) {
      ((uint4*)shared.last_queries[0])[chunk] = ((uint4*)shared.latents[turn.stage()][7])[chunk];
      ((uint4*)shared.last_queries[1])[chunk] = ((uint4*)shared.rotary[turn.rotary_stage()])[chunk];
    }
    fence_shared();
    unsigned queries[28][4];
    UNROLLED for (int k = 0; k < 28; ++k)
      load_fragment(queries[k], shared_address(shared.latents[turn.stage()][k / 4]) + (fragments ^ k % 4 * 32));
    sync_group(0);
    announce(turn.number++);

    WideSoftmax softmax;
    ROLLED for (int left = tokens; left > 0; left -= 64, ++turn.number) {
      float sums[32];
      const int stage = turn.stage();
      const unsigned latents = chunk_number(shared.latents[stage]);
      const unsigned rotary = chunk_number(shared.rotary[turn.rotary_stage()]);
      UNROLLED for (int k = 0; k < 36; ++k) {
        if (k == 0) turn.await(shared.filled[stage]), begin_products();
        if (k == 32) turn.await_rotary(shared), begin_products();
        const unsigned keys = (k < 32 ? latents + k / 4 * STRIP_CHUNKS : rotary) + k % 4 * 2;
        const unsigned last_queries = chunk_number(shared.last_queries) + k / 32 * STRIP_CHUNKS + k % 4 * 2;
        if (k < 28) add_held<Held::BF16>(sums, queries[k % 28], operand(keys), k);
        else add_product<false>(sums, last_queries, keys, true);
      }
      end_products();
      // The turn before is announced only now, so that its mixing has the tensor cores during this softmax.
      if (bound_by_arithmetic() && left < tokens) announce(turn.number - 1);
      finish_products(sums);
      sync_group(0);  // all four warps have read the rotary keys
      softmax.weigh<false>(
          sums, left, left == tokens, {p.scale, p.scale}, shared.rotary[turn.rotary_stage()], shared.decays[stage]);
      if (left <= 64) {
        softmax.finish(shared.inverse_masses[stage], p.lse + split * p.heads + first_head(), p.heads - first_head());
        // The rest of a page may hold NaNs, which a weight of zero would not silence.
        ROLLED for (int token = left + threadIdx.x / 64; token < 64; token += 2)
          ((uint4*)shared.latents[turn.stage()][threadIdx.x % 64 / 8])[8 * token + lane % 8] = {};
      }
      fence_shared();
      if (!bound_by_arithmetic() || left <= 64) announce(turn.number);
    }
  }
}

DEVICE void mix(
    Shared& shared, const Sources& sources, const TensorMap& partials, const PagedAttention& p, int first, int last,
    int half) {
  const int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32 % 4), own_row = 16 * warp + lane / 4;
  Turn turn;
  const auto end_turn = [&] { release(shared, sources, p, {turn.number++}, 4 * half + warp, last); };
  start_fetching(shared, sources, p, 4 * half + warp, first, last);
  ROLLED for (int split = first; split < last; ++split) {
    const int tokens = uniform(p.spans[split].end - p.spans[split].begin);
    turn.await(shared.scored[turn.stage()]);  // of the queries
    float sums[128] = {};
    ROLLED for (int left = tokens; left > 0; left -= 64) {
      end_turn();
      turn.await(shared.scored[turn.stage()]);
      const float upper = shared.decays[turn.stage()][own_row], lower = shared.decays[turn.stage()][own_row + 8];
      if (__any_sync(~0u, upper != 1 || lower != 1))
        UNROLLED for (int i = 0; i < 128; ++i) sums[i] *= i & 2 ? lower : upper;
      const unsigned weights = uniform(chunk_number(shared.rotary[turn.rotary_stage()]));
      const unsigned latents = uniform(chunk_number(shared.latents[turn.stage()][4 * half]));
      asm volatile("" : SUMS_256 :: "memory");
      begin_products();
      UNROLLED for (int k = 0; k < 4; ++k) add_strips(sums, weights + 2 * k, latents + 128 * k);
      end_products();
      asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS_256 :: "memory");
    }
    const float upper = shared.inverse_masses[turn.stage()][own_row];
    const float lower = shared.inverse_masses[turn.stage()][own_row + 8];
    UNROLLED for (int i = 0; i < 128; ++i) sums[i] *= i & 2 ? lower : upper;
    sync_group(1 + half);  // all four warps have read the latents
    UNROLLED for (int strip = 0; strip < 4; ++strip) {
      const unsigned box = shared_address(shared.latents[turn.stage()][4 * half + strip]) + 16 * warp * 128;
      UNROLLED for (int k = 0; k < 4; ++k)
        store_fragment(box + swizzled(lane % 16, 2 * k + lane / 16), sums + 32 * strip + 8 * k);
      send_tile(partials, 128 * (4 * half + strip), first_head() + 16 * warp, split, box);
    }
    await_sent_tiles<0>();
    // Nothing is left to fetch after the last split, but a block must outlast its neighbour's signals.
    if (split + 1 < last || cluster_size() == 2) end_turn();
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void mla_wide(
    const __grid_constant__ TensorMap cache, const __grid_constant__ TensorMap queries,
    const __grid_constant__ TensorMap partials, const __grid_constant__ PagedAttention p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *(Shared*)memory;
  const int worker = blockIdx.y, first = p.of_worker[worker], last = p.of_worker[worker + 1];
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), 1);
    if (threadIdx.x < 2) make_barrier(shared_address(shared.rotary_filled + threadIdx.x), 1);
    make_barrier(shared_address(shared.scored + threadIdx.x), 4);
    make_barrier(shared_address(shared.emptied + threadIdx.x), 8 * cluster_size());
  }
  if (threadIdx.x == 32) prefetch_map(cache), prefetch_map(queries), prefetch_map(partials);
  __syncthreads();
  publish_barriers();
  const Sources sources{cache, queries};
  const int group = uniform(threadIdx.x / 128);
  if (group == 0) {
    take_registers<184>();
    score(shared, p, uniform(first), uniform(last));
  } else {
    give_up_registers<160>();
    mix(shared, sources, partials, p, uniform(first), uniform(last), group - 1);
  }
}
