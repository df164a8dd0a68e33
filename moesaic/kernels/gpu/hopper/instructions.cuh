// Hopper's instructions, by name. An address in shared memory is an `unsigned`.

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr float LOG2_E = 1.4426950408889634f;

struct alignas(64) TensorMap { unsigned long long opaque[16]; };

DEVICE int ceil_div(int count, int size) { return (unsigned)(count + size - 1) / size; }

DEVICE unsigned shared_address(const void* place) { return (unsigned)__cvta_generic_to_shared(place); }

// Tiles have rows of 128 bytes, whose 16-byte chunks are permuted to spread over the banks.
DEVICE unsigned swizzled(int row, int chunk) { return row * 128 + ((chunk ^ row & 7) << 4); }

DEVICE void await_inputs() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

// Its two halves, for a kernel that lets the next one start later or sooner. launcher.py has the rules.
DEVICE void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void release_successor() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Tells the compiler that a warp's lanes agree.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// True in one lane of a whole warp. Unlike a test of the lane's number, this keeps the compiler's scalars scalar.
DEVICE bool elected() {
  int chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, ~0; selp.b32 %0, 1, 0, one; }" : "=r"(chosen));
  return chosen;
}

template <int COUNT> DEVICE void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory");
}

DEVICE void sync_group(int group) { sync_threads<128>(1 + group); }

// Whole warp groups trade registers.
template <int LEFT> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LEFT)); }
template <int ALL> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(ALL)); }

DEVICE int cluster_size() { int size; asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size)); return size; }
DEVICE int cluster_rank() { int rank; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank)); return rank; }

DEVICE void make_barrier(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
               ::: "memory");
}

// The long time limit lets a warp sleep instead of polling.
DEVICE void await_phase(unsigned barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1, 10000000; @!done bra AGAIN; }"
      ::"r"(barrier), "r"(parity) : "memory");
}

DEVICE bool phase_passed(unsigned barrier, unsigned parity) {
  int passed;
  asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
               : "=r"(passed) : "r"(barrier), "r"(parity) : "memory");
  return passed;
}

DEVICE void arrive(unsigned barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory"); }

DEVICE void arrive_expecting(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void arrive_after_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE unsigned in_block(int rank, unsigned place) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(place) : "r"(rank));
  return place;
}

DEVICE void arrive_in_cluster(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// 16 bytes from a row of the matrix at `start`, unless the row is negative. What lies beyond `bytes` becomes zeros.
// The address is summed in halves, since the assembler makes three instructions of a mad.wide.
DEVICE void copy_chunk(unsigned target, const char* start, int row, int row_bytes, int bytes) {
  asm volatile(
      "{ .reg .pred real; .reg .b32 low, high; .reg .b64 source; setp.ge.s32 real, %2, 0; mov.b64 {low, high}, %1;"
      " mad.lo.cc.u32 low, %2, %3, low; madc.hi.u32 high, %2, %3, high; mov.b64 source, {low, high};"
      " @real cp.async.cg.shared.global [%0], [source], 16, %4; }"
      ::"r"(target), "l"(start), "r"(row), "r"(row_bytes), "r"(bytes) : "memory");
}

DEVICE void copy_float(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// These two pass words between SMs, with no order among them.
DEVICE void store_for_all(uint4* target, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"l"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

DEVICE void load_afresh(const uint4* source, float& x, float& y, float& z, float& w) {
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "l"(source));
}

// Of data that never changes. The compiler cannot put this off until the result is needed.
DEVICE uint4 load_early(const uint4* source) {
  uint4 words;
  asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(source) : "memory");
  return words;
}

DEVICE unsigned long long cache_policy(bool read_once) {
  unsigned long long policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void copy_bytes(unsigned target, const char* source, int bytes, unsigned barrier, unsigned long long policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

DEVICE void copy_tile(
    unsigned target, const TensorMap& map, int byte, int row, unsigned barrier, unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      ::"r"(target), "l"(&map), "r"(byte), "r"(row), "r"(barrier), "l"(policy) : "memory");
}

DEVICE void copy_stacked_tile(unsigned target, const TensorMap& map, int byte, int row, int matrix, unsigned barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               ::"r"(target), "l"(&map), "r"(byte), "r"(row), "r"(matrix), "r"(barrier) : "memory");
}

// Through a `gated_tensor_map`.
DEVICE void copy_gated_tile(
    unsigned target, const TensorMap& map, int byte, int row, unsigned barrier, unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %3, %4}], [%5], %6;"
      ::"r"(target), "l"(&map), "r"(byte), "r"(0), "r"(row / 8), "r"(barrier), "l"(policy) : "memory");
}

// The `tile`-th 128 rows, through a `dealt_tensor_map`.
DEVICE void copy_dealt_tile(
    unsigned target, const TensorMap& map, int byte, int tile, unsigned barrier, unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %3, %3, %4}], [%5], %6;"
      ::"r"(target), "l"(&map), "r"(byte), "r"(0), "r"(tile), "r"(barrier), "l"(policy) : "memory");
}

// To the same place in both blocks of a cluster.
DEVICE void copy_tile_to_pair(
    unsigned target, const TensorMap& map, int byte, int row, unsigned barrier, unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5, %6;"
      ::"r"(target), "l"(&map), "r"(byte), "r"(row), "r"(barrier), "h"((short)3), "l"(policy) : "memory");
}

// From this block's shared memory to another's, whose barrier counts the bytes.
DEVICE void send_bytes(unsigned target, unsigned source, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "r"(source), "r"(bytes), "r"(barrier) : "memory");
}

// Likewise for one word. Outside a cluster this is an illegal instruction.
DEVICE void send_word(unsigned target, unsigned word, unsigned barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               ::"r"(target), "r"(word), "r"(barrier) : "memory");
}

// One lane in each of a cluster's one or two blocks does this. When the phase ends, `box` has the first block's word.
DEVICE void post_from_first_block(unsigned word, unsigned& box, unsigned long long& barrier) {
  const unsigned posted = shared_address(&barrier);
  if (cluster_rank()) return arrive_expecting(posted, sizeof word);
  box = word, arrive(posted);
  if (cluster_size() == 2) send_word(in_block(1, shared_address(&box)), word, in_block(1, posted));
}

DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

DEVICE void prefetch_bytes(const void* start, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

DEVICE void prefetch_tile(const TensorMap& map, int byte, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(byte), "r"(row));
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Lets TMA and the tensor cores read what threads wrote.
DEVICE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A warp's stores to `source` go out as one tile, which may be added to what is there. `column` counts the map's
// elements, which are bytes unless they are added.
template <bool ADDED = false>
DEVICE void send_tile(const TensorMap& map, int column, int row, int matrix, unsigned source) {
  fence_shared();
  __syncwarp();
#define SEND(HOW, ADD) asm volatile( \
    HOW ".bulk.tensor.3d.global.shared::cta" ADD ".bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;" \
    ::"l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(source) : "memory")
  if (threadIdx.x % 32 == 0) {
    if (ADDED) SEND("cp.reduce.async", ".add");
    else SEND("cp.async", "");
  }
}

template <int STILL_PENDING> DEVICE void await_sent_tiles() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_PENDING) : "memory");
  __syncwarp();
}

DEVICE void load_fragment(unsigned* fragment, unsigned source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3]) : "r"(source) : "memory");
}

DEVICE void load_transposed_fragment(unsigned* fragment, unsigned source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3]) : "r"(source) : "memory");
}

DEVICE uint2 load_transposed_half(unsigned source) {
  uint2 half;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(half.x), "=r"(half.y) : "r"(source) : "memory");
  return half;
}

// Of a warp's eight by eight 16-bit values.
DEVICE unsigned transposed(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

DEVICE unsigned two_bf16(const float* values) {
  unsigned packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(values[1]), "f"(values[0]));
  return packed;
}

DEVICE uint4 packed_bf16(const float* values) {
  return {two_bf16(values), two_bf16(values + 2), two_bf16(values + 4), two_bf16(values + 6)};
}

DEVICE float float_of_bf16(unsigned both, bool high) { return __uint_as_float(high ? both & ~0xFFFF : both << 16); }

DEVICE void eight_floats(float* values, uint4 bf16) {
  const unsigned words[] = {bf16.x, bf16.y, bf16.z, bf16.w};
  UNROLLED for (int i = 0; i < 8; ++i) values[i] = float_of_bf16(words[i / 2], i % 2);
}

// From the FP8 values in the low 16 bits.
DEVICE unsigned widened_pair(unsigned narrow) {
  float values[2];
  asm("{ .reg .b32 both; .reg .f16 low, high; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {low, high}, both;"
      " cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values[0]), "=f"(values[1]) : "h"((unsigned short)narrow));
  return two_bf16(values);
}

DEVICE uint4 eight_bf16(unsigned first, unsigned second) {
  return {widened_pair(first), widened_pair(first >> 16), widened_pair(second), widened_pair(second >> 16)};
}

DEVICE unsigned two_fp16(const float* values) {
  unsigned packed;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(values[1]), "f"(values[0]));
  return packed;
}

DEVICE unsigned fp16_of_bf16(unsigned both) {
  const float values[] = {float_of_bf16(both, false), float_of_bf16(both, true)};
  return two_fp16(values);
}

// From the low two FP8 values of a word, or the high two. It is one instruction, where BF16 would take four.
DEVICE unsigned fp16_of_fp8(unsigned four, bool high) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(four));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(four) : "h"(halves[high]));
  return four;
}

DEVICE uint4 eight_fp16(unsigned first, unsigned second) {
  return {fp16_of_fp8(first, 0), fp16_of_fp8(first, 1), fp16_of_fp8(second, 0), fp16_of_fp8(second, 1)};
}

template <bool IN_FP16 = false> DEVICE void store_fragment(unsigned target, const float* values) {
  const auto two = [&](int first) { return IN_FP16 ? two_fp16(values + first) : two_bf16(values + first); };
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(target), "r"(two(0)), "r"(two(2)), "r"(two(4)), "r"(two(6)) : "memory");
}

DEVICE unsigned short two_fp8(float first, float second) {
  unsigned short both;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(both) : "f"(first), "f"(second));
  return both;
}

DEVICE uint2 packed_fp8(const float* values, float factor) {
  unsigned pairs[4];
  UNROLLED for (int i = 0; i < 4; ++i) pairs[i] = two_fp8(values[2 * i] * factor, values[2 * i + 1] * factor);
  return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

DEVICE void store_two_fp8(unsigned target, float first, float second) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(target), "h"(two_fp8(first, second)) : "memory");
}

DEVICE void store_shared(unsigned target, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
}

DEVICE uint4 load_shared(unsigned source) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "r"(source) : "memory");
  return words;
}

DEVICE float larger_or_nan(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

// Over the lanes up to and including this one. It is right for the first LANES.
template <int LANES = 32> DEVICE int running_sum(int own, int lane) {
  UNROLLED for (int apart = 1; apart < LANES; apart *= 2) own += __shfl_up_sync(~0u, own, apart) * (lane >= apart);
  return own;
}

DEVICE float sum_of_warp(float own) {
  UNROLLED for (int apart = 1; apart < 32; apart *= 2) own += __shfl_xor_sync(~0u, own, apart);
  return own;
}

DEVICE float reciprocal(float a) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a)); return a; }
DEVICE float power_of_two(float a) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a)); return a; }

// These two round as Triton's do, so that a row's result does not depend on which kernel made it.
DEVICE float divided(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEVICE float exponential(float a) { a *= LOG2_E; asm("ex2.approx.f32 %0, %0;" : "+f"(a)); return a; }

DEVICE float fp8_scale(float largest, bool rounded_up) {
  const float scale = divided(largest, FP8_MAX);
  return rounded_up ? __int_as_float(__float_as_int(scale) + 0x7FFFFF & 0x7F800000) : scale;
}

// Of a quantisation group that neighbouring lanes have.
template <int IN_GROUP, int COUNT> DEVICE float group_scale(const float (&values)[COUNT], bool rounded_up) {
  float largest = SMALLEST_AMAX;
  UNROLLED for (float value : values) largest = fmaxf(largest, fabsf(value));
  UNROLLED for (int apart = 1; apart < IN_GROUP / COUNT; apart *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, apart));
  return fp8_scale(largest, rounded_up);
}

// Writes the `place`-th eight values of some `Activations`, in BF16 if IN_GROUP is 0. Neighbouring lanes have a group.
template <int IN_GROUP>
DEVICE void store_eight(const float (&values)[8], char* out, float* scales, size_t place, bool rounded_up) {
  if constexpr (IN_GROUP == 0) ((uint4*)out)[place] = packed_bf16(values);
  else {
    const float scale = scales[place / (IN_GROUP / 8)] = group_scale<IN_GROUP>(values, rounded_up);
    ((uint2*)out)[place] = packed_fp8(values, divided(1, scale));
  }
}

// silu(gate) * up. The compiler may be given a SWIGLU_LIMIT, which leaves a NaN as it is.
//
// It has the bits of Triton's, except that a silu under 2e-36 becomes zero. A ROUGH silu is off by up to 1/4096 of the
// gate, and takes one of the slow special-function instructions instead of two.
template <bool ROUGH = false> DEVICE float swiglu(float gate, float up) {
#ifdef SWIGLU_LIMIT
  gate = gate > SWIGLU_LIMIT ? SWIGLU_LIMIT : gate;
  up = fabsf(up) > SWIGLU_LIMIT ? copysignf(SWIGLU_LIMIT, up) : up;
#endif
  if (!ROUGH) return gate * reciprocal(1 + power_of_two(-gate * LOG2_E)) * up;
  float half = gate * 0.5f, tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
  return fmaf(half, tanh, half) * up;
}
