// `_sort_pairs` for many pairs. Their atomics would queue at a few cache lines, so a block first counts its own.

struct Problem {
  const int* slots;
  int *counts, *pairs, *places;  // as in `Buckets`
  int tokens, choices, slot_count;
};

extern "C" __global__ __launch_bounds__(1024) void sort_pairs(const __grid_constant__ Problem p) {
  extern __shared__ int of_slots[];
  const int pair = blockIdx.x * 1024 + threadIdx.x;
  if (threadIdx.x < p.slot_count) of_slots[threadIdx.x] = 0;
  __syncthreads();
  await_inputs();
  const int slot = pair < p.tokens * p.choices ? __ldcg(p.slots + pair) : -1;
  const int within = slot < 0 ? 0 : atomicAdd(of_slots + slot, 1);
  __syncthreads();
  if (threadIdx.x < p.slot_count) of_slots[threadIdx.x] = atomicAdd(p.counts + threadIdx.x, of_slots[threadIdx.x]);
  __syncthreads();
  if (slot >= 0) p.pairs[slot * p.tokens + (p.places[pair] = of_slots[slot] + within)] = pair;
}
