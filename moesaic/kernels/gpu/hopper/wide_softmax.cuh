// The online softmax of a warp group that scores 64 heads against 64 tokens a turn, for others that mix the values.

// The peaks stay as they are until a thread's weights of a turn add up to more than this, which fp16 can still hold.
// So few turns need look for their largest scores, and the other groups seldom rescale.
constexpr float MOST_WEIGHT = 4096;

// A thread has two heads, eight apart. Its masses are those of its own tokens.
struct WideSoftmax {
  float peaks[2] = {NO_PEAK, NO_PEAK}, masses[2] = {};

  DEVICE static int own_head(int lower) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * lower; }

  DEVICE void raise_peaks(const float (&sums)[32], const float (&scales)[2], float (&decay)[2]) {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      float largest = sums[2 * lower];
      UNROLLED for (int j = 1; j < 16; ++j) largest = fmaxf(largest, sums[j / 2 * 4 + 2 * lower + j % 2]);
      UNROLLED for (int apart = 1; apart < 4; apart *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, apart));
      const float peak = fmaxf(peaks[lower], largest * scales[lower]);
      masses[lower] *= decay[lower] = power_of_two(peaks[lower] - peak), peaks[lower] = peak;
    }
  }

  // Writes the weights of the first `tokens` scores to a strip, and zeros for the rest. Scales are for powers of two.
  template <bool IN_FP16>
  DEVICE void weigh(float (&sums)[32], int tokens, bool first, const float (&scales)[2], char* strip, float* decays) {
    const int lane = threadIdx.x % 32;
    const unsigned fragments = swizzled(threadIdx.x / 32 * 16 + lane % 16, lane / 16);
    if (tokens < 64) UNROLLED for (int i = 0; i < 32; ++i)
      if (i / 4 * 8 + i % 2 >= tokens - lane % 4 * 2) sums[i] = NO_PEAK;
    float decay[] = {1, 1}, added[2];
    ROLLED for (bool raises = first;; raises = true) {
      if (raises) raise_peaks(sums, scales, decay);
      UNROLLED for (int k = 0; k < 4; ++k) {
        float weights[8];
        UNROLLED for (int i = 0, lower; i < 8; ++i) {
          lower = i / 2 % 2, weights[i] = power_of_two(fmaf(sums[8 * k + i], scales[lower], -peaks[lower]));
          added[lower] = k || i != 2 * lower ? added[lower] + weights[i] : weights[i];
        }
        store_fragment<IN_FP16>(shared_address(strip) + (fragments ^ k * 32), weights);
      }
      if (raises || !__any_sync(~0u, fmaxf(added[0], added[1]) > MOST_WEIGHT)) break;
    }
    UNROLLED for (int lower = 0; lower < 2; ++lower)
      masses[lower] += added[lower], decays[own_head(lower)] = decay[lower];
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
