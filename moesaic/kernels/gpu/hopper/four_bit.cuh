// The instructions that only the 4-bit GEMM needs. A `Pair` is two BF16 values.

using Pair = unsigned;

DEVICE Pair times(Pair a, Pair b) { asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
DEVICE Pair minus(Pair a, Pair b) { asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; }
DEVICE Pair times_plus(Pair a, Pair b, Pair c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// One half twice. Written this way, it costs nothing in the instruction that uses it.
DEVICE Pair twice(Pair both, bool high) {
  if (high) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(both));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(both));
  return both;
}

// (bits & mask) | others, in one instruction.
DEVICE unsigned masked_into(unsigned bits, unsigned mask, unsigned others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

DEVICE float from_fp16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE void copy_bytes(unsigned target, const char* source, int bytes, unsigned barrier, unsigned long long policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

template <int COUNT> DEVICE void sync_teams() { asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory"); }
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 72;"); }
DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 216;"); }

template <int STILL_RUNNING> DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

DEVICE void pin_one(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
DEVICE void pin_one(unsigned& value) { asm volatile("" : "+r"(value) :: "memory"); }

#define LIST_96 LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_96 SUMS_64, EIGHT_SUMS(32), EIGHT_SUMS(40)
#define HELD_WGMMA_FOR(COLUMNS, OPERANDS) if constexpr (2 * COUNT == COLUMNS) asm volatile( \
    "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.bf16.bf16 {" LIST_##COLUMNS "}, " OPERANDS ", 1, 1, 1, 0;" \
    : SUMS_##COLUMNS : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(operand(right)));

// As `add_held`, for any of these numbers of columns.
template <int COUNT> DEVICE void add_unpacked(float (&sums)[COUNT], const Pair (&left)[4], unsigned right) {
  HELD_WGMMA_FOR(8, "{%4, %5, %6, %7}, %8")
  HELD_WGMMA_FOR(16, "{%8, %9, %10, %11}, %12")
  HELD_WGMMA_FOR(32, "{%16, %17, %18, %19}, %20")
  HELD_WGMMA_FOR(64, "{%32, %33, %34, %35}, %36")
  HELD_WGMMA_FOR(96, "{%48, %49, %50, %51}, %52")
  HELD_WGMMA_FOR(128, "{%64, %65, %66, %67}, %68")
}
