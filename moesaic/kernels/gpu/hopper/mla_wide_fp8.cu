// MLA decoding for many heads over an FP8 KV cache, with a latent of 512 and a rotary key of 64. Bound by arithmetic.
//
// Widening the cache in shared memory would take more of its speed than the tensor cores leave, so it stays in FP8.
// A block has 64 heads, and takes 64 tokens a turn. One warp group scores them in FP8, with each query as the sum of
// two FP8 terms, which hold all of a BF16's bits. Two more each mix half of the latent's columns. They widen those to
// fp16 in registers, as the left side of their products. A fourth group refills the buffers.
//
// With 65 to 128 heads, two BLOCKS form a cluster and trade their weights. Each then mixes half of the columns for all
// of the heads, so a value is widened only once. The compiler is also given BY_MAP where a turn lies in one page, so
// that TMA can fetch it. A split's queries come through the same buffers, as two turns before its first.

constexpr int STAGES = 4, STRIP_BYTES = 64 * 128, STRIP_CHUNKS = STRIP_BYTES / 16;  // a strip has 128 bytes of 64 rows
constexpr int STEPS = 576 / 32, STORED = 8;  // of the depth; those whose queries do not fit in registers
constexpr int ROTARY = 4;  // the strip of the rotary keys, and then of this block's weights. The other block's follow.

struct Shared {
  char entries[STAGES][ROTARY + BLOCKS][STRIP_BYTES], queries[STORED / 2][STRIP_BYTES];
  alignas(16) float factors[STAGES + 1][BLOCKS][64];  // each turn's decays, and after a split's last, 1 / its masses
  unsigned long long filled[STAGES], scored[STAGES], emptied[STAGES];
};

DEVICE int first_head() { return blockIdx.x * 64; }
DEVICE float* factors_of(Shared& shared, unsigned turn) { return shared.factors[turn % (STAGES + 1)][0]; }

// FP8 has the four lowest bits of a BF16's exponent, and the three highest of its fraction. The rest are dropped.
DEVICE unsigned narrowed(uint2 four) {
  return __byte_perm(four.x * 16, four.y * 16, 0x7531) | __byte_perm(four.x, four.y, 0x7531) & 0x80808080;
}

// Four BF16 values times a power of two, as their leading bits in FP8 and as what those leave. They are first made so
// tiny that both types' exponents agree, so that no slow conversion instruction is needed.
DEVICE void two_terms(uint2 four, unsigned factor, unsigned& leading, unsigned& rest) {
  constexpr unsigned TINY = (127 - 120) * 0x00800080u;
  uint2 left;
  const auto scale_and_part = [&](unsigned& both, unsigned& trailing) {
    asm("mul.rn.bf16x2 %0, %0, %1; mul.rn.bf16x2 %0, %0, %2;" : "+r"(both) : "r"(factor), "r"(TINY));
    asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(trailing) : "r"(both), "r"(both & 0xFFF0FFF0));
  };
  scale_and_part(four.x, left.x), scale_and_part(four.y, left.y);
  leading = narrowed(four), rest = narrowed(left);
}

struct Queries {
  unsigned held[2][STEPS - STORED][4];  // the rest, and then the leading term
  float scales[2];

  DEVICE void load(Shared& shared, float scale, unsigned turn) {
    const auto strip = [&](int number) { return shared.entries[(turn + number / 5) % STAGES][number % 5]; };
    unsigned row = swizzled(WideSoftmax::own_head(0), 0), largest[2] = {}, factors[2];
    asm volatile("" : "+r"(row));  // or the compiler keeps every address in a register from split to split
    await_turn(shared.filled, turn), await_turn(shared.filled, turn + 1);
    _Pragma("unroll 3") for (int number = 0; number < 9; ++number) UNROLLED for (int i = 0; i < 4; ++i) {
      const int chunk = threadIdx.x % 8 ^ i % 2 * 4;
      const uint4 eight = *(const uint4*)(strip(number) + (row & ~127) + i / 2 * 1024 + 16 * chunk);
      UNROLLED for (int j = 0; j < 4; ++j)
        asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest[i / 2]) : "r"((&eight.x)[j]));
    }
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      // The largest value goes to between 128 and 256. The floor keeps a score of -1e30 far below any other.
      unsigned exponent = max(max(largest[lower] >> 7 & 255, largest[lower] >> 23 & 255), 90u);
      UNROLLED for (int apart = 1; apart < 4; apart *= 2)
        exponent = max(exponent, __shfl_xor_sync(~0u, exponent, apart));
      scales[lower] = scale * __uint_as_float(exponent - 7 << 23), factors[lower] = (261 - exponent) * 0x00800080u;
    }
    UNROLLED for (int i = 0; i < 2 * STEPS; ++i) UNROLLED for (int lower = 0; lower < 2; ++lower) {
      unsigned terms[2];
      const uint2 four = *(const uint2*)(strip(i / 4) + (row ^ threadIdx.x % 4 * 8 ^ i % 4 * 32) + 1024 * lower);
      two_terms(four, factors[lower], terms[1], terms[0]);
      UNROLLED for (int term = 0; term < 2; ++term) {
        const unsigned place = (row + threadIdx.x % 4 * 4 ^ 64 * term + i % 4 * 16) + 1024 * lower;
        if (i < 2 * STORED) *(unsigned*)(shared.queries[i / 4] + place) = terms[term];
        else held[term][i / 2 - STORED][i % 2 * 2 + lower] = terms[term];
      }
    }
    fence_shared();
    sync_group(0);
  }

  // FP8 products are added with 14 bits, so the small terms come first, and the rotary columns last.
  // `meanwhile` is called in each term, when the tensor cores have work queued.
  template <typename Task>
  DEVICE void start_scoring(float (&sums)[32], Shared& shared, int stage, Task meanwhile) const {
    const unsigned entries = chunk_number(shared.entries[stage]);
    begin_products();
    UNROLLED for (int term = 0; term < 2; ++term) UNROLLED for (int k = 0; k < STEPS; ++k) {
      const unsigned keys = entries + k / 4 * STRIP_CHUNKS + k % 4 * 2;
      const unsigned stored = chunk_number(shared.queries) + k / 2 * STRIP_CHUNKS + 4 * term + k % 2 * 2;
      if (k == STORED) meanwhile(term), begin_products();
      if (k < STORED) add_product<true>(sums, stored, keys, term || k);
      else add_held<Held::E4M3>(sums, held[term][max(k - STORED, 0)], operand(keys), true);
    }
    end_products();
  }
};

// A warp's weights and factors go to the other block, where they follow that one's own.
DEVICE void publish(Shared& shared, unsigned turn, bool last) {
  const int row = 16 * uniform(threadIdx.x / 32), other = cluster_rank() ^ 1;
  const auto send = [&](const void* first, int row_bytes) {
    const unsigned source = shared_address(first) + row * row_bytes;
    send_bytes(in_block(other, source + 64 * row_bytes), source, 16 * row_bytes,
               in_block(other, shared_address(shared.scored + turn % STAGES)));
  };
  fence_shared();
  if (BLOCKS == 1 || !elected()) return;
  send(shared.entries[turn % STAGES][ROTARY], 128), send(factors_of(shared, turn), 4);
  if (last) send(factors_of(shared, turn + 1), 4);
}

DEVICE void score(Shared& shared, const PagedAttention& p, int first, int last) {
  const int lane = threadIdx.x % 32;
  const auto announce = [&](unsigned turn, int sent_row_bytes) {
    if (elected()) arrive_expecting(shared_address(shared.scored + turn % STAGES), (BLOCKS - 1) * 16 * sent_row_bytes);
  };
  unsigned turn = 0;
  ROLLED for (int split = first; split < last; ++split) {
    const int tokens = uniform(p.spans[split].end - p.spans[split].begin);
    Queries queries;
    queries.load(shared, p.scale, turn);
    announce(turn++, 0), announce(turn++, 0);
    WideSoftmax softmax;
    ROLLED for (int left = tokens; left > 0; left -= 64, ++turn) {
      const int stage = turn % STAGES;
      float sums[32];
      await_turn(shared.filled, turn);
      if (!BY_MAP) fence_shared();
      // The turn before is announced late, so that its mixing has the tensor cores during this softmax.
      queries.start_scoring(sums, shared, stage, [&](int term) {
        if (left < tokens) term ? announce(turn - 1, 128 + 4) : publish(shared, turn - 1, false);
      });
      finish_products(sums);
      sync_group(0);  // all four warps have read the rotary keys
      softmax.weigh<true>(
          sums, left, left == tokens, queries.scales, shared.entries[stage][ROTARY], factors_of(shared, turn));
    }
    softmax.finish(factors_of(shared, turn), p.lse + split * p.heads + first_head(), p.heads - first_head());
    // The rest of a page may hold NaNs, which a weight of zero would not silence.
    if (BY_MAP) ROLLED for (int token = (tokens - 1) % 64 + 1 + threadIdx.x / 32; token < 64; token += 4)
      ((uint4*)shared.entries[(turn - 1) % STAGES][lane / 8])[8 * token + lane % 8] = {};
    publish(shared, turn - 1, true), announce(turn - 1, 128 + 4 + 4);
  }
}

struct Feeder {
  Shared& shared;
  const TensorMap &cache, &queries;
  const PagedAttention& p;

  // Until both blocks have mixed what the turn's stage last held.
  DEVICE void await_room(unsigned turn) const { await_turn(shared.emptied, turn + STAGES); }

  DEVICE void fetch_queries(unsigned turn, int token) const {
    ROLLED for (int first = 0; first < 9; first += 5, ++turn) {
      const unsigned filled = shared_address(shared.filled + turn % STAGES), strips = first ? 4 : 5;
      await_room(turn);
      if (threadIdx.x == 384) {
        arrive_expecting(filled, strips * STRIP_BYTES);
        ROLLED for (int strip = 0; strip < strips; ++strip)
          copy_stacked_tile(shared_address(shared.entries[turn % STAGES][strip]), queries, 128 * (first + strip),
                            first_head(), token, filled);
      } else if (!BY_MAP) arrive(filled);
      __syncwarp();
    }
  }

  DEVICE void fetch_page(unsigned turn, const Span& span, int start) const {
    const unsigned filled = shared_address(shared.filled + turn % STAGES);
    const int slot = uniform(slot_in(p, page_of(p, span, start), start));
    const unsigned long long policy = cache_policy(gridDim.x == BLOCKS);
    await_room(turn);
    if (!elected()) return;
    arrive_expecting(filled, 5 * STRIP_BYTES);
    ROLLED for (int strip = cluster_rank(); strip < 5; strip += BLOCKS) {
      const unsigned target = shared_address(shared.entries[turn % STAGES][strip]);
      if (BLOCKS == 1) copy_tile(target, cache, 128 * strip, slot, filled, policy);
      else copy_tile_to_pair(target, cache, 128 * strip, slot, filled, policy);
    }
  }

  // Four threads copy a token. Tokens past the end become zeros.
  DEVICE void gather(unsigned turn, const Span& span, int start) const {
    const int row = threadIdx.x % 128 / 4, position = start + row;
    const unsigned target = shared_address(shared.entries[turn % STAGES]) + swizzled(row, threadIdx.x % 4);
    int slots[2];
    UNROLLED for (int j = 0; j < 2; ++j) slots[j] = slot_in(p, page_of(p, span, position + 32 * j), position + 32 * j);
    await_room(turn);
    UNROLLED for (int j = 0; j < 2; ++j) {
      const char* source = p.kv_cache + (size_t)slots[j] * 576 + threadIdx.x % 4 * 16;
      UNROLLED for (int i = 0; i < 9; ++i)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"((target ^ i % 2 * 64) + i / 2 * STRIP_BYTES + j * 32 * 128), "l"(source + 64 * i),
                     "r"(position + 32 * j < span.end ? 16 : 0) : "memory");
    }
    arrive_after_copies(shared_address(shared.filled + turn % STAGES));
  }

  DEVICE void feed(int first, int last) const {
    if (first == last) await_inputs();
    unsigned turn = 0;
    ROLLED for (int split = first; split < last; ++split) {
      const Span span = p.spans[split];
      if (split > first) fetch_queries(turn, span.token);
      turn += 2;
      ROLLED for (int start = span.begin; start < span.end; start += 64, ++turn) {
        if (BY_MAP) fetch_page(turn, span, start);
        else gather(turn, span, start);
        // The cache was written at least two kernels ago, so its first tokens did not wait for the queries.
        if (turn == 2) await_inputs(), fetch_queries(0, span.token);
      }
    }
    ROLLED for (int i = 0; i < STAGES; ++i) await_room(turn + i);  // the other block still signals to this one
  }
};

// A warp has 16 of each 64 columns. Transposing moves two bytes as one, so a thread's upper and lower rows are two
// neighbouring columns. The heads are the products' short side.
struct Mixed {
  static constexpr int STRIPS = 2 / BLOCKS;
  float sums[2 * STRIPS][32 * BLOCKS] = {};

  DEVICE void scale(const float* of_heads) {
    UNROLLED for (int j = 0; j < 8 * BLOCKS; ++j) {
      const float2 both = ((const float2*)of_heads)[4 * j + threadIdx.x % 4];
      UNROLLED for (auto& each : sums) UNROLLED for (int i = 0; i < 4; ++i) each[4 * j + i] *= i % 2 ? both.y : both.x;
    }
  }

  // One product runs while the next one's operand is widened. Loading more at once would take too many registers.
  DEVICE void add(unsigned strips, unsigned weights) {
    const unsigned own = strips + swizzled(threadIdx.x % 16, threadIdx.x / 32 % 4);
    UNROLLED for (auto& each : sums) pin(each);
    UNROLLED for (int n = 0; n < 8 * STRIPS; ++n) {
      const int part = n % (2 * STRIPS), k = n / (2 * STRIPS);
      const uint2 narrow = load_transposed_half((own ^ part % 2 * 64) + part / 2 * STRIP_BYTES + k * 16 * 128);
      uint4 left = eight_fp16(__byte_perm(narrow.x, 0, 0x3120), __byte_perm(narrow.y, 0, 0x3120));
      pin(left), begin_products();
      add_held<Held::FP16>(sums[part], &left.x, operand(weights + 2 * k), true);
      end_products(), await_products<1>();
    }
    await_products<0>();
    UNROLLED for (auto& each : sums) pin(each);
  }

  // The block's own heads come first.
  DEVICE void write(const PagedAttention& p, int split, int first_strip) const {
    UNROLLED for (int block = 0; block < BLOCKS; ++block) {
      int head = (first_head() ^ 64 * block) + threadIdx.x % 4 * 2;
      asm volatile("" : "+r"(head));  // as for the queries' rows
      unsigned* out =
          (unsigned*)p.partials + ((size_t)split * p.heads + head) * 256 + 64 * first_strip + threadIdx.x % 128 / 4;
      UNROLLED for (int i = 0; i < 16; ++i) {
        const int later = i / 2 * 8 + i % 2, at = 32 * block + i / 2 * 4 + i % 2;
        if (later < p.heads - head) UNROLLED for (int part = 0; part < 2 * STRIPS; ++part) {
          const float pair[] = {sums[part][at], sums[part][at + 2]};
          out[256 * later + 32 * part] = two_bf16(pair);
        }
      }
    }
  }
};

DEVICE void mix(Shared& shared, const PagedAttention& p, int first, int last, int half) {
  const int first_strip = (2 * cluster_rank() + half) * Mixed::STRIPS;
  unsigned turn = 0;
  const auto end_turn = [&] {
    const unsigned emptied = shared_address(shared.emptied + turn++ % STAGES);
    if (elected()) UNROLLED for (int block = 0; block < BLOCKS; ++block) arrive_in_cluster(in_block(block, emptied));
  };
  ROLLED for (int split = first; split < last; ++split) {
    const int tokens = uniform(p.spans[split].end - p.spans[split].begin);
    ROLLED for (int i = 0; i < 2; ++i) await_turn(shared.scored, turn), end_turn();  // of the queries
    Mixed mixed;
    ROLLED for (int left = tokens; left > 0; left -= 64) {
      const int stage = turn % STAGES;
      await_turn(shared.scored, turn);
      const float4 decays = ((const float4*)factors_of(shared, turn))[threadIdx.x % (16 * BLOCKS)];
      if (left < tokens && __any_sync(~0u, fminf(fminf(decays.x, decays.y), fminf(decays.z, decays.w)) < 1))
        mixed.scale(factors_of(shared, turn));
      mixed.add(
          shared_address(shared.entries[stage][first_strip]), uniform(chunk_number(shared.entries[stage][ROTARY])));
      if (left <= 64) mixed.scale(factors_of(shared, turn + 1));
      end_turn();
    }
    mixed.write(p, split, first_strip);
  }
}

extern "C" __global__ __launch_bounds__(512, 1) void mla_wide_fp8(
    const __grid_constant__ TensorMap cache, const __grid_constant__ TensorMap queries,
    const __grid_constant__ PagedAttention p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *(Shared*)memory;
  const int first = uniform(p.of_worker[blockIdx.y]), last = uniform(p.of_worker[blockIdx.y + 1]);
  if (threadIdx.x < STAGES) {
    make_barrier(shared_address(shared.filled + threadIdx.x), BY_MAP ? 1 : 128);
    make_barrier(shared_address(shared.scored + threadIdx.x), 4);
    make_barrier(shared_address(shared.emptied + threadIdx.x), 8 * BLOCKS);
  }
  if (threadIdx.x == 32) prefetch_map(cache), prefetch_map(queries);
  __syncthreads();
  publish_barriers();
  if (!BY_MAP) await_inputs();  // which may be a selection of tokens, with the spans' ends
  const int group = uniform(threadIdx.x / 128);
  if (group == 0) take_registers<152>(), score(shared, p, first, last);
  else if (group < 3) take_registers<168>(), mix(shared, p, first, last, group - 1);
  else {
    give_up_registers<24>();
    if (!BY_MAP || uniform(threadIdx.x / 32) == 12) Feeder{shared, cache, queries, p}.feed(first, last);
  }
}
