// Unpacking 4-bit weights, and the instructions that only their GEMM needs. A `Pair` is two BF16 values.

enum Scales { BF16, FP16, FP32, E8M0, E5M3 };
constexpr bool E2M1 = SCALES >= E8M0, WIDE_SCALES = SCALES == FP16 || SCALES == FP32;
constexpr int SCALE_BYTES = E2M1 ? 1 : SCALES == FP32 ? 4 : 2, ROW_GROUPS = 128 / GROUP;
constexpr int SCALES_AT = 2048, EXTRAS_AT = SCALES_AT + 32 * ROW_GROUPS * SCALE_BYTES;  // in a tile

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

// Keeps the compiler from working out in advance all that follows from a value, and holding it in registers.
DEVICE int opaque(int value) { asm("" : "+r"(value)); return value; }

// The compiler would branch around such a store and its arithmetic.
template <int COUNT> DEVICE void store_if(bool wanted, unsigned short* target, Pair first, Pair second) {
#define STORE_IF(TYPE, VALUES, ...) asm volatile( \
    "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.global" TYPE " [%1], " VALUES "; }" \
    ::"r"((int)wanted), "l"(target), __VA_ARGS__)
  if (COUNT == 1) STORE_IF(".b16", "%2", "h"((unsigned short)first));
  if (COUNT == 2) STORE_IF(".b32", "%2", "r"(first));
  if (COUNT == 4) STORE_IF(".v2.b32", "{%2, %3}", "r"(first), "r"(second));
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
  // An integer in a BF16's low byte is 2^-133 times itself. So one multiply-add unpacks INT4 with one rounding, where
  // BF16 holds both the scale and its product with the zero point.
  static constexpr bool FUSED = SCALES == BF16 && !ZERO_POINTS && !FP8;
  // E2M1's bits, put in their places, likewise give 2^-126 times its value. Scales make up for all but this power.
  static constexpr int OWED = E2M1 || FUSED ? 32 : 0;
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
      if constexpr (SCALES == E5M3) scales[i] = (spread_bytes(raw[i / 2], i % 2) << 4) + two_to_the(111 - OWED);
      if constexpr (WIDE_SCALES) {
        float exact[2];
        UNROLLED for (int half = 0; half < 2; ++half)
          if constexpr (SCALES == FP16) exact[half] = from_fp16(raw[i] >> 16 * half);
          else exact[half] = __uint_as_float(raw[min(2 * i + half, ROW_GROUPS - 1)]);
        scales[i] = two_bf16(exact);
        exact[0] -= float_of_bf16(scales[i], false), exact[1] -= float_of_bf16(scales[i], true);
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
      const unsigned placed[] = {word << 6, word << 2, __funnelshift_r(word, word, 4)};
      if (nibble < 3) return times(placed[nibble] & 0x81C081C0, scale);
      return times(masked_into(word, 0x81808180, word >> 8 & 0x00400040), scale);
    }
    if (FUSED) {
      const auto scaled = [&](Pair factor) { return twice(times(scales[group / 2], factor), group % 2); };
      const int place = nibble % 2 * 4;
      const Pair code = word >> nibble / 2 * 8 & 0x000F000F << place, minus_eight = two_to_the(3 - OWED) | 0x80008000;
      return times_plus(code, scaled(two_to_the(133 - place - OWED)), scaled(minus_eight));
    }
    const Pair biased = masked_into(word >> 4 * nibble, 0x000F000F, two_to_the(7));  // 128 + code
    const Pair value = minus(biased, ZERO_POINTS ? twice(zero_points[group / 2], group % 2) : zero_points[0]);
    if (WIDE_SCALES) return times_plus(value, scale, times(value, twice(residues[group / 2], group % 2)));
    return times(value, scale);
  }
};

// The eight magnitudes of E2M1 in FP8, for a group that is `halvings` below the largest under the same FP8 scale.
// They are exact up to 14 halvings. What is smaller than that, the tensor cores' FP8 sums would drop anyway.
constexpr int TABLE_POWER = 6;
DEVICE uint2 make_table(int halvings) {
  constexpr float MAGNITUDES[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  return packed_fp8(MAGNITUDES, __int_as_float(max(127 + TABLE_POWER - halvings, 0) << 23));
}

// A word's first four columns, or its second. Magnitudes pick bytes of the table, and the signs already stand by byte.
DEVICE unsigned looked_up(uint2 table, unsigned word, bool second) {
  unsigned magnitudes = masked_into(word, 0x77777777, 0) >> 16 * second;  // with `&`, each half would get a mask
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(magnitudes) : "r"(table.x), "r"(table.y));
  return masked_into(word << 4 * second, 0x80808080, magnitudes);
}

DEVICE unsigned powers_of(const char* tile, int row) { return ((const unsigned*)(tile + SCALES_AT))[row]; }

// Of all the bytes in a warp's words.
DEVICE unsigned largest_power(unsigned first, unsigned second) {
  const auto larger = [](unsigned a, unsigned b) { asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); return a; };
  const unsigned in_top_bytes = larger(larger(first, second), larger(first << 8, second << 8));
  return __reduce_max_sync(~0u, max(in_top_bytes, in_top_bytes << 16)) >> 24;
}

// As `Quarter`, for MXFP4 that is unpacked to FP8. A word has eight columns of one group.
struct Mxfp4ToFp8 {
  unsigned words[4], powers, largest_table;
  float scale;

  DEVICE void load(const char* tile, int row, unsigned tables, unsigned largest) {
    load_words<16>(words, tile + row * 64 + threadIdx.x % 4 * 16);
    powers = powers_of(tile, row), scale = __uint_as_float(largest << 23), largest_table = tables + 8 * largest;
  }

  DEVICE void unpack(int group, unsigned& first, unsigned& second) const {
    unsigned table, low, high;
    asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(table) : "r"(powers), "r"(0xF8u << 8 * group), "r"(largest_table));
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(low), "=r"(high) : "r"(table));
    first = looked_up({low, high}, words[group], false), second = looked_up({low, high}, words[group], true);
  }
};

// Likewise for INT4 with one scale in a row of the tile. Every value from -8 to 7 is exact in FP8.
struct Int4ToFp8 {
  unsigned words[4];
  float scale;

  DEVICE void load(const char* tile, int row, unsigned, unsigned) {
    load_words<16>(words, tile + row * 64 + threadIdx.x % 4 * 16);
    unsigned raw[1];
    load_words<SCALE_BYTES>(raw, tile + SCALES_AT + row * SCALE_BYTES);
    scale = SCALES == FP16 ? from_fp16(raw[0]) : __uint_as_float(SCALES == BF16 ? raw[0] << 16 : raw[0]);
  }

  // A code's low bits pick a byte from 0 to 7 and one from -8 to -1. Its top bit, spread over a byte, keeps the first.
  DEVICE void unpack(int group, unsigned& first, unsigned& second) const {
    const auto picked = [](unsigned low_bits, unsigned top_bits) {
      unsigned from_zero, negative;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(from_zero) : "r"(0x44403800), "r"(0x4E4C4A48), "r"(low_bits));
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(negative) : "r"(0xCACCCED0), "r"(0xB8C0C4C8), "r"(low_bits));
      asm("prmt.b32 %0, %0, 0, 0xBA98;" : "+r"(top_bits));
      return from_zero & top_bits | negative & ~top_bits;
    };
    const unsigned word = words[group], low_bits = masked_into(word, 0x77777777, 0);
    first = picked(low_bits, word), second = picked(low_bits >> 16, word << 4);
  }
};

template <bool MXFP4> struct ToFp8 : Int4ToFp8 {};
template <> struct ToFp8<true> : Mxfp4ToFp8 {};
