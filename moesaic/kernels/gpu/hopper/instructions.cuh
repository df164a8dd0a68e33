// Hopper's instructions, by name. An address in shared memory is an `unsigned`.

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

struct alignas(64) TensorMap { unsigned long long opaque[16]; };

DEVICE unsigned shared_address(const void* place) { return (unsigned)__cvta_generic_to_shared(place); }

// Tiles have rows of 128 bytes, whose 16-byte chunks are permuted to spread over the banks.
DEVICE unsigned swizzled(int row, int chunk) { return row * 128 + ((chunk ^ row & 7) << 4); }

DEVICE void await_inputs() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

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
DEVICE void copy_chunk(unsigned target, const char* start, int row, int row_bytes, int bytes) {
  asm volatile(
      "{ .reg .pred real; .reg .b64 source; setp.ge.s32 real, %2, 0; mad.wide.u32 source, %2, %3, %1;"
      " @real cp.async.cg.shared.global [%0], [source], 16, %4; }"
      ::"r"(target), "l"(start), "r"(row), "r"(row_bytes), "r"(bytes) : "memory");
}

DEVICE void copy_float(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

// These two pass words between cores, with no order among them.
DEVICE void store_for_all(uint4* target, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"l"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
}

DEVICE void load_afresh(const uint4* source, float& x, float& y, float& z, float& w) {
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "l"(source));
}

DEVICE unsigned long long cache_policy(bool read_once) {
  unsigned long long policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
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

// To the same place in both blocks of a cluster.
DEVICE void copy_tile_to_pair(
    unsigned target, const TensorMap& map, int byte, int row, unsigned barrier, unsigned long long policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5, %6;"
      ::"r"(target), "l"(&map), "r"(byte), "r"(row), "r"(barrier), "h"((short)3), "l"(policy) : "memory");
}

DEVICE void prefetch_tile(const TensorMap& map, int byte, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(byte), "r"(row));
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Lets the copy engine and the tensor cores read what threads wrote.
DEVICE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A warp's stores to `source` go out as one tile.
DEVICE void send_tile(const TensorMap& map, int byte, int row, int matrix, unsigned source) {
  fence_shared();
  __syncwarp();
  if (threadIdx.x % 32 == 0)
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;"
        ::"l"(&map), "r"(byte), "r"(row), "r"(matrix), "r"(source) : "memory");
}

template <int STILL_PENDING> DEVICE void await_sent_tiles() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_PENDING) : "memory");
  __syncwarp();
}

DEVICE void load_fragment(unsigned* fragment, unsigned source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3]) : "r"(source) : "memory");
}

DEVICE unsigned two_bf16(const float* values) {
  unsigned packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(values[1]), "f"(values[0]));
  return packed;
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

DEVICE void store_bf16_fragment(unsigned target, const float* values) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(target), "r"(two_bf16(values)), "r"(two_bf16(values + 2)), "r"(two_bf16(values + 4)),
               "r"(two_bf16(values + 6)) : "memory");
}

DEVICE void store_two_fp8(unsigned target, float first, float second) {
  asm volatile("{ .reg .b16 both; cvt.rn.satfinite.e4m3x2.f32 both, %2, %1; st.shared.b16 [%0], both; }"
               ::"r"(target), "f"(first), "f"(second) : "memory");
}

// These two round as Triton's do, so that a row's result does not depend on which kernel made it.
DEVICE float divided(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEVICE float exponential(float a) { a *= 1.4426950408889634f; asm("ex2.approx.f32 %0, %0;" : "+f"(a)); return a; }

// A warp group's sums for 64 rows by 128 columns. Entries 4j to 4j + 3 of a thread are two neighbouring columns of the
// j-th eight, first in its upper row and then in the one 8 below.
using Sums = float[64];

#define EIGHT_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                      "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define THIRTY_TWO_SUMS(i) EIGHT_SUMS(i), EIGHT_SUMS(i + 8), EIGHT_SUMS(i + 16), EIGHT_SUMS(i + 24)
#define ALL_SUMS THIRTY_TWO_SUMS(0), THIRTY_TWO_SUMS(32)
#define WGMMA(TYPES, TAIL) asm volatile( \
    "{ .reg .pred add; setp.ne.b32 add, %66, 0; wgmma.mma_async.sync.aligned.m64n128" TYPES " {" \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
    "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, " \
    "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63" \
    "}, %64, %65, add, 1, 1" TAIL "; }" \
    : ALL_SUMS : "l"(operand(x + 2 * k)), "l"(operand(w + 2 * k)), "r"((int)(add || k)))

// Keeps the compiler from moving arithmetic on `sums` past this point.
DEVICE void pin(Sums& sums) { asm volatile("" : ALL_SUMS :: "memory"); }

DEVICE unsigned chunk_number(const void* place) { return (shared_address(place) & 0x3FFFF) >> 4; }

DEVICE unsigned long long operand(unsigned chunk) {
  constexpr unsigned long long SWIZZLED = 1ull << 62, EIGHT_ROWS_APART = (1024ull >> 4) << 32;
  return SWIZZLED | EIGHT_ROWS_APART | chunk;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts 64 rows times 128 weight rows, 128 bytes deep. The tiles are given by `chunk_number`.
template <bool IN_FP8> DEVICE void start_product(Sums& sums, unsigned x, unsigned w, bool add) {
  begin_products();
  UNROLLED for (int k = 0; k < 4; ++k) {
    if (IN_FP8) WGMMA("k32.f32.e4m3.e4m3", "");
    else WGMMA("k16.f32.bf16.bf16", ", 0, 0");
  }
  end_products();
}

DEVICE void finish_products(Sums& sums) { asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL_SUMS :: "memory"); }
