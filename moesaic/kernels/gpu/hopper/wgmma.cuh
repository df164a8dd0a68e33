// The tensor cores' products. A warp group multiplies 64 rows on the left by 2 * COUNT on the right.
//
// Each thread has COUNT of the sums. Entries 4j to 4j + 3 are two neighbouring columns of the j-th eight, first in its
// upper row and then in the one 8 below. Operands in shared memory are given by `chunk_number`.

#define FOUR_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define EIGHT_SUMS(i) FOUR_SUMS(i), FOUR_SUMS(i + 4)
#define THIRTY_TWO_SUMS(i) EIGHT_SUMS(i), EIGHT_SUMS(i + 8), EIGHT_SUMS(i + 16), EIGHT_SUMS(i + 24)

// By the columns of a product: its sums as the instruction lists them, and as operands.
#define LIST_8 "%0, %1, %2, %3"
#define LIST_16 LIST_8 ", %4, %5, %6, %7"
#define LIST_24 LIST_16 ", %8, %9, %10, %11"
#define LIST_32 LIST_24 ", %12, %13, %14, %15"
#define LIST_40 LIST_32 ", %16, %17, %18, %19"
#define LIST_48 LIST_40 ", %20, %21, %22, %23"
#define LIST_56 LIST_48 ", %24, %25, %26, %27"
#define LIST_64 LIST_56 ", %28, %29, %30, %31"
#define LIST_80 LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define LIST_96 LIST_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define LIST_112 LIST_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define LIST_128 LIST_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define LIST_256 LIST_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, " \
                          "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, " \
                          "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, " \
                          "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_8 FOUR_SUMS(0)
#define SUMS_16 EIGHT_SUMS(0)
#define SUMS_24 SUMS_16, FOUR_SUMS(8)
#define SUMS_32 SUMS_16, EIGHT_SUMS(8)
#define SUMS_40 SUMS_32, FOUR_SUMS(16)
#define SUMS_48 SUMS_32, EIGHT_SUMS(16)
#define SUMS_56 SUMS_48, FOUR_SUMS(24)
#define SUMS_64 THIRTY_TWO_SUMS(0)
#define SUMS_80 SUMS_64, EIGHT_SUMS(32)
#define SUMS_96 SUMS_80, EIGHT_SUMS(40)
#define SUMS_112 SUMS_96, EIGHT_SUMS(48)
#define SUMS_128 SUMS_64, THIRTY_TWO_SUMS(32)
#define SUMS_256 SUMS_128, THIRTY_TWO_SUMS(64), THIRTY_TWO_SUMS(96)

// Keeps the compiler from moving arithmetic on `sums` past this point.
template <int COUNT> DEVICE void pin(float (&sums)[COUNT]) {
  UNROLLED for (int i = 0; i < COUNT; i += 4) asm volatile("" : FOUR_SUMS(i) :: "memory");
}

DEVICE void pin(uint4& words) {
  asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) :: "memory");
}

DEVICE unsigned chunk_number(const void* place) { return (shared_address(place) & 0x3FFFF) >> 4; }

DEVICE unsigned long long operand(unsigned chunk) {
  constexpr unsigned long long SWIZZLED = 1ull << 62, EIGHT_ROWS_APART = (1024ull >> 4) << 32;
  return SWIZZLED | EIGHT_ROWS_APART | chunk;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING> DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

template <int COUNT> DEVICE void finish_products(float (&sums)[COUNT]) {
  await_products<0>();
  pin(sums);
}

#define WGMMA(COLUMNS, TYPES, TAIL, LEFT, RIGHT, ADD) asm volatile( \
    "{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #COLUMNS TYPES \
    " {" LIST_##COLUMNS "}, %" #LEFT ", %" #RIGHT ", add, 1, 1" TAIL "; }" \
    : SUMS_##COLUMNS : "l"(operand(left)), "l"(operand(right)), "r"((int)add))
#define WGMMA_FOR(COLUMNS, ...) \
  if constexpr (2 * COUNT == COLUMNS) { \
    if (IN_FP8) WGMMA(COLUMNS, "k32.f32.e4m3.e4m3", "", __VA_ARGS__); \
    else WGMMA(COLUMNS, "k16.f32.bf16.bf16", ", 0, 0", __VA_ARGS__); \
  }

// 32 bytes deep.
template <bool IN_FP8, int COUNT>
DEVICE void add_product(float (&sums)[COUNT], unsigned left, unsigned right, bool add) {
  static_assert(COUNT >= 4 && COUNT <= 64 && !(COUNT & COUNT - 1));
  WGMMA_FOR(8, 4, 5, 6)
  WGMMA_FOR(16, 8, 9, 10)
  WGMMA_FOR(32, 16, 17, 18)
  WGMMA_FOR(64, 32, 33, 34)
  WGMMA_FOR(128, 64, 65, 66)
}

// In BF16, with a left side that is read transposed: 16 tokens of a strip of 64 columns.
template <int COUNT> DEVICE void add_transposed(float (&sums)[COUNT], unsigned left, unsigned right) {
  constexpr bool add = true;
  if constexpr (COUNT == 4) WGMMA(8, "k16.f32.bf16.bf16", ", 1, 0", 4, 5, 6);
  if constexpr (COUNT == 8) WGMMA(16, "k16.f32.bf16.bf16", ", 1, 0", 8, 9, 10);
  if constexpr (COUNT == 16) WGMMA(32, "k16.f32.bf16.bf16", ", 1, 0", 16, 17, 18);
}

DEVICE void add_fp16_product(float (&sums)[32], unsigned left, unsigned right, bool add) {
  WGMMA(64, "k16.f32.f16.f16", ", 0, 0", 32, 33, 34);
}

// Adds 16 tokens' weights times their values: strips of 64 tokens by 64 columns, which are read transposed.
// There are two in fp16, or four in BF16.
template <int COUNT> DEVICE void add_strips(float (&sums)[COUNT], unsigned left, unsigned strips) {
  const unsigned right = strips | 64 * 128 / 16 << 16, add = true;  // with the chunks from one strip to the next
  static_assert(COUNT == 64 || COUNT == 128);
  if constexpr (COUNT == 64) WGMMA(128, "k16.f32.f16.f16", ", 0, 1", 64, 65, 66);
  else WGMMA(256, "k16.f32.bf16.bf16", ", 0, 1", 128, 129, 130);
}

// 128 bytes deep.
template <bool IN_FP8, int COUNT>
DEVICE void start_product(float (&sums)[COUNT], unsigned left, unsigned right, bool add) {
  begin_products();
  UNROLLED for (int k = 0; k < 4; ++k) add_product<IN_FP8>(sums, left + 2 * k, right + 2 * k, add || k);
  end_products();
}

// Adds a block of FP8 products, by the scales of a thread's upper and lower row.
template <int COUNT>
DEVICE void add_scaled(float (&total)[COUNT], const float (&block)[COUNT], float upper, float lower) {
  UNROLLED for (int i = 0; i < COUNT; ++i) total[i] = fmaf(block[i], i & 2 ? lower : upper, total[i]);
  pin(total);
}

enum class Held { BF16, FP16, E4M3 };

#define HELD_WGMMA(COLUMNS, TYPES, TAIL, OPERANDS, ADD) asm volatile( \
    "{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #COLUMNS TYPES \
    " {" LIST_##COLUMNS "}, " OPERANDS ", add, 1, 1" TAIL "; }" \
    : SUMS_##COLUMNS : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"((int)add))
#define HELD_WGMMA_FOR(COLUMNS, ...) \
  if constexpr (2 * COUNT == COLUMNS) { \
    if (TYPE == Held::E4M3) HELD_WGMMA(COLUMNS, "k32.f32.e4m3.e4m3", "", __VA_ARGS__); \
    else if (TYPE == Held::FP16) HELD_WGMMA(COLUMNS, "k16.f32.f16.f16", ", 0", __VA_ARGS__); \
    else if (TRANSPOSED) HELD_WGMMA(COLUMNS, "k16.f32.bf16.bf16", ", 1", __VA_ARGS__); \
    else HELD_WGMMA(COLUMNS, "k16.f32.bf16.bf16", ", 0", __VA_ARGS__); \
  }

// With the left side in registers, and 32 bytes deep. The right side is an `operand`, to which chunks may be added:
// in a long run of products, that takes fewer instructions than an `operand` for each.
template <Held TYPE, bool TRANSPOSED = false, int COUNT>
DEVICE void add_held(float (&sums)[COUNT], const unsigned* left, size_t right, bool add) {
  static_assert(TYPE == Held::BF16 || !TRANSPOSED);
  HELD_WGMMA_FOR(8, "{%4, %5, %6, %7}, %8", 9)
  else HELD_WGMMA_FOR(16, "{%8, %9, %10, %11}, %12", 13)
  else HELD_WGMMA_FOR(24, "{%12, %13, %14, %15}, %16", 17)
  else HELD_WGMMA_FOR(32, "{%16, %17, %18, %19}, %20", 21)
  else HELD_WGMMA_FOR(40, "{%20, %21, %22, %23}, %24", 25)
  else HELD_WGMMA_FOR(48, "{%24, %25, %26, %27}, %28", 29)
  else HELD_WGMMA_FOR(56, "{%28, %29, %30, %31}, %32", 33)
  else HELD_WGMMA_FOR(64, "{%32, %33, %34, %35}, %36", 37)
  else HELD_WGMMA_FOR(80, "{%40, %41, %42, %43}, %44", 45)
  else HELD_WGMMA_FOR(96, "{%48, %49, %50, %51}, %52", 53)
  else HELD_WGMMA_FOR(112, "{%56, %57, %58, %59}, %60", 61)
  else HELD_WGMMA_FOR(128, "{%64, %65, %66, %67}, %68", 69)
  else static_assert(COUNT < 0);
}

// As `add_held`, 128 deep and to the end. The right side's second 64 values are `apart` chunks after its first.
template <Held TYPE = Held::BF16>
DEVICE void multiply_held(float (&sums)[32], uint4 (&left)[8], unsigned right, int apart) {
  UNROLLED for (uint4& each : left) asm volatile("" : "+r"(each.x), "+r"(each.y), "+r"(each.z), "+r"(each.w));
  begin_products();
  UNROLLED for (int k = 0; k < 8; ++k)
    add_held<TYPE>(sums, &left[k].x, operand(right + k / 4 * apart + k % 4 * 2), k);
  end_products();
  finish_products(sums);
}

#define WARP_PRODUCT(TYPES) asm( \
    "mma.sync.aligned.m16n8k16.row.col.f32" TYPES ".f32 {" LIST_8 "}, {%4, %5, %6, %7}, {%8, %9}, {" LIST_8 "};" \
    : SUMS_8 : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(first), "r"(second))

// A warp alone multiplies 16 rows by 8 columns, 16 deep, in fp16 or BF16.
template <bool IN_FP16>
DEVICE void add_warp_product(float (&sums)[4], const uint4& left, unsigned first, unsigned second) {
  if (IN_FP16) WARP_PRODUCT(".f16.f16");
  else WARP_PRODUCT(".bf16.bf16");
}

// Four lanes share a row.
DEVICE float sum_of_row(float own) {
  own += __shfl_xor_sync(~0u, own, 1);
  return own + __shfl_xor_sync(~0u, own, 2);
}
