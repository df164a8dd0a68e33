// The online softmax of a warp group that scores 64 heads against 64 tokens a turn, for others that mix the values.

constexpr float HEADROOM = 8;  // it keeps its peak until a score is this far above it, so the others seldom rescale

// A thread has two heads, eight apart. Its masses are those of its own tokens.
struct WideSoftmax {
  float peaks[2] = {NO_PEAK, NO_PEAK}, masses[2] = {};

  DEVICE static int own_head(int lower) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * lower; }

  // Turns the first `tokens` scores into weights, and the rest into zeros. The scales are for powers of two.
  DEVICE void weigh(float (&sums)[32], int tokens, const float (&scales)[2], float* decays) {
    if (tokens < 64) UNROLLED for (int i = 0; i < 32; ++i)
      if (i / 4 * 8 + i % 2 >= tokens - (int)threadIdx.x % 4 * 2) sums[i] = NO_PEAK;
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      float* row = sums + 2 * lower, largest = row[0];
      UNROLLED for (int j = 1; j < 16; ++j) largest = fmaxf(largest, row[j / 2 * 4 + j % 2]);
      UNROLLED for (int apart = 1; apart < 4; apart *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, apart));
      largest *= scales[lower];
      const float peak = largest > peaks[lower] + HEADROOM ? largest : peaks[lower];
      const float decay = power_of_two(peaks[lower] - peak);
      float mass = masses[lower] * decay;
      UNROLLED for (int j = 0; j < 16; ++j)
        mass += row[j / 2 * 4 + j % 2] = power_of_two(fmaf(row[j / 2 * 4 + j % 2], scales[lower], -peak));
      peaks[lower] = peak, masses[lower] = mass;
      decays[own_head(lower)] = decay;
    }
  }

  // `lse` is that of the first of the block's `heads`.
  DEVICE void finish(float* inverse_masses, float* lse, int heads) const {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const float mass = sum_of_row(masses[lower]);
      inverse_masses[own_head(lower)] = divided(1, mass);
      if (own_head(lower) < heads && threadIdx.x % 4 == 0) lse[own_head(lower)] = peaks[lower] + __log2f(mass);
    }
  }
};
