// What the attention kernels share. Those that read an FP8 KV cache widen it to fp16.

struct alignas(16) Span { int token, row, begin, end; };

struct PagedAttention {
  const unsigned* queries;  // pairs of BF16
  const char* kv_cache;
  const int *page_table, *of_worker;
  const Span* spans;
  uint4* partials;
  float* lse;
  float scale;  // for powers of two
  int table_stride, page_bits, heads, kv_heads, step_tokens;
};

constexpr float NO_PEAK = -1e30f;  // and twice this is the score of a token that is not there

// A ring has a barrier for each of its stages.
template <int COUNT> DEVICE void await_turn(unsigned long long (&ring)[COUNT], unsigned turn) {
  await_phase(shared_address(ring + turn % COUNT), turn / COUNT & 1);
}

DEVICE int page_of(const PagedAttention& p, const Span& span, int position) {
  return position < span.end ? __ldcg(p.page_table + span.row * p.table_stride + (position >> p.page_bits)) : 0;
}

DEVICE int slot_in(const PagedAttention& p, int page, int position) {
  return page << p.page_bits | position & (1 << p.page_bits) - 1;
}

// Twice, from the low byte.
DEVICE unsigned fp16_of_e8m0(unsigned byte) {
  const float power = __uint_as_float((byte & 255) << 23), both[] = {power, power};
  return two_fp16(both);
}

DEVICE unsigned scaled_fp16(unsigned four, bool high, unsigned scale) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(scale) : "r"(fp16_of_fp8(four, high)));
  return scale;
}

// Of two values. The factor is taken as two BF16 terms, so that the products are all but rounded once.
DEVICE unsigned scaled_bf16(unsigned both, float factor) {
  const float rounded = __uint_as_float(__float_as_uint(factor) & ~0xFFFF);
  const float terms[] = {rounded, rounded, factor - rounded, factor - rounded};
  asm("{ .reg .b32 rest; mul.rn.bf16x2 rest, %0, %2; fma.rn.bf16x2 %0, %0, %1, rest; }"
      : "+r"(both) : "r"(two_bf16(terms)), "r"(two_bf16(terms + 2)));
  return both;
}

// Adds 16 columns of FP8 values, loaded transposed for 8 tokens and the next 8. Transposing moves two bytes as one, so
// the even and the odd columns are a product each.
DEVICE void mix_fp8(float (*mixed)[4], const uint4& weights, unsigned early, unsigned late) {
  early = __byte_perm(early, 0, 0x3120), late = __byte_perm(late, 0, 0x3120);
  add_warp_product<true>(mixed[0], weights, fp16_of_fp8(early, 0), fp16_of_fp8(late, 0));
  add_warp_product<true>(mixed[1], weights, fp16_of_fp8(early, 1), fp16_of_fp8(late, 1));
}

// The online softmax's rescaling, for one of a thread's rows.
template <int COUNT> DEVICE void raise_peak(float higher, float& peak, float& mass, float (&mixed)[COUNT][4], int row) {
  UNROLLED for (int apart = 1; apart < 4; apart *= 2) higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, apart));
  const float decay = power_of_two(peak - higher);
  peak = higher, mass *= decay;
  UNROLLED for (auto& columns : mixed) columns[2 * row] *= decay, columns[2 * row + 1] *= decay;
}
