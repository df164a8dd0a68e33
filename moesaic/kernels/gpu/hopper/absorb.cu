// Takes queries into MLA's latent space, at DeepSeek-V3's sizes and with an FP8 weight. Bound by writing the result.
//
// A block has one head and up to 128 tokens. Each of its warp groups has one block of the weight, which it widens
// straight into registers as the tensor cores' left operand. The compiler is given FP32_PARTS.

struct Problem {
  const char* parts;
  const float *scales, *angles;
  const int *positions, *of_token;  // with the second, tokens that have no split are not wanted
  uint4* out;
  long long part_bytes;
  int token_bytes, part_count, tokens, tile, interleaved;
};

constexpr int STRIP_BYTES = 64 * 128, VALUE_BYTES = FP32_PARTS ? 4 : 2;

struct Shared {
  char weights[4][2 * STRIP_BYTES], queries[2][2 * STRIP_BYTES], out[8][2][STRIP_BYTES];
  unsigned long long filled[4];
};

DEVICE void add_eight(float* sums, const char* source) {
  UNROLLED for (int half = 0; half < VALUE_BYTES / 2; ++half) {
    const uint4 loaded = __ldcg((const uint4*)source + half);
    const unsigned words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    UNROLLED for (int i = 0; i < 4; ++i) {
      if (FP32_PARTS) sums[4 * half + i] += __uint_as_float(words[i]);
      else sums[2 * i] += float_of_bf16(words[i], false), sums[2 * i + 1] += float_of_bf16(words[i], true);
    }
  }
}

// COUNT runs of eight of a query's values, `apart` runs from each other.
template <int COUNT> DEVICE void add_parts(float (&sums)[8 * COUNT], const Problem& p, int token, int run, int apart) {
  const char* source = p.parts + (size_t)token * p.token_bytes + (blockIdx.y * 192 + 8 * run) * VALUE_BYTES;
  ROLLED for (int part = 0; part < p.part_count; ++part, source += p.part_bytes)
    UNROLLED for (int i = 0; i < COUNT; ++i) add_eight(sums + 8 * i, source + 8 * apart * i * VALUE_BYTES);
}

// A thread has eight of a token's 32 pairs.
template <bool INTERLEAVED> DEVICE void rotate(const Problem& p, int token, int position) {
  constexpr int APART = INTERLEAVED ? 1 : 4;
  const int quarter = threadIdx.x % 4, run = INTERLEAVED ? 2 * quarter : quarter;
  alignas(16) float angles[16], values[16] = {};
  UNROLLED for (int i = 0; i < 4; ++i)
    ((float4*)angles)[i] = ((const float4*)p.angles)[16 * position + i / 2 * 8 + 2 * quarter + i % 2];
  add_parts<2>(values, p, token, 16 + run, APART);
  UNROLLED for (int i = 0; i < 8; ++i) {
    float &first = values[INTERLEAVED ? 2 * i : i], &second = values[INTERLEAVED ? 2 * i + 1 : i + 8];
    const float turned = first * angles[i] - second * angles[8 + i];
    second = second * angles[i] + first * angles[8 + i], first = turned;
  }
  uint4* out = p.out + ((size_t)token * gridDim.y + blockIdx.y) * 72 + 64 + run;
  out[0] = packed_bf16(values), out[APART] = packed_bf16(values + 8);
}

extern "C" __global__ __launch_bounds__(512, 1) void absorb(
    const __grid_constant__ TensorMap up, const __grid_constant__ TensorMap out, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared = *(Shared*)memory;
  const int head = blockIdx.y, first = blockIdx.x * p.tile, tokens = min(p.tile, p.tokens - first);
  const int group = uniform(threadIdx.x / 128), warp = uniform(threadIdx.x / 32 % 4), lane = threadIdx.x % 32;
  if (p.of_token && p.of_token[first] == p.of_token[first + tokens]) return await_inputs();
  const unsigned weights = shared_address(shared.weights[group]), filled = shared_address(shared.filled + group);
  if (threadIdx.x % 128 == 0) {
    make_barrier(filled, 1), fence_shared(), arrive_expecting(filled, 2 * STRIP_BYTES);
    copy_tile(weights, up, 128 * group, 256 * head, filled, cache_policy(gridDim.x == 1));
  }
  if (threadIdx.x == 32) prefetch_map(out);
  const int own = threadIdx.x / 4, position = own < tokens ? p.positions[first + own] : 0;
  const float scale = p.scales[8 * head + group];
  await_inputs();

  float plain[32] = {};
  if (own < tokens) add_parts<4>(plain, p, first + own, lane % 4, 4);
  UNROLLED for (int i = 0; i < 4; ++i)
    *(uint4*)(shared.queries[i / 2] + swizzled(own, i % 2 * 4 + lane % 4)) = packed_bf16(plain + 8 * i);
  fence_shared();
  __syncthreads();

  await_phase(filled, 0);
  ROLLED for (int strip = 2 * group; strip < 2 * group + 2; ++strip) {
    // Transposing moves two bytes as one, so a thread's upper and lower rows are two neighbouring latents.
    uint4 fragments[8];
    UNROLLED for (int k = 0; k < 8; k += 2) {
      unsigned narrow[4];
      load_transposed_fragment(narrow, weights + swizzled(16 * k + lane, strip % 2 * 4 + warp));
      UNROLLED for (int i = 0; i < 4; ++i) narrow[i] = __byte_perm(narrow[i], 0, 0x3120);
      fragments[k] = eight_bf16(narrow[0], narrow[1]), fragments[k + 1] = eight_bf16(narrow[2], narrow[3]);
    }
    ROLLED for (int done = 0; done < tokens; done += 64) {
      float sums[32];
      multiply_held(sums, fragments, chunk_number(shared.queries) + 8 * done, 2 * STRIP_BYTES / 16);
      char* staged = shared.out[strip][done / 64];
      UNROLLED for (int j = 0; j < 16; ++j) {
        const float pair[] = {sums[j / 2 * 4 + j % 2] * scale, sums[j / 2 * 4 + j % 2 + 2] * scale};
        const int token = j / 2 * 8 + lane % 4 * 2 + j % 2;
        *(unsigned*)(staged + swizzled(token, 2 * warp + lane / 16) + lane / 4 % 4 * 4) = two_bf16(pair);
      }
      fence_shared();
      sync_group(group);
      if (done + 16 * warp < tokens)
        send_tile(out, 1152 * head + 128 * strip, first + done + 16 * warp, 0, shared_address(staged) + 2048 * warp);
    }
  }
  if (own < tokens) p.interleaved ? rotate<true>(p, first + own, position) : rotate<false>(p, first + own, position);
  await_sent_tiles<0>();
}
