// Reductions over a warp and across thread blocks. They add in a fixed order, so results are deterministic.
#pragma once

#include "arch.h"

namespace refimpl {

constexpr unsigned kFullMask = 0xffffffffu;
constexpr int kNThreads = 256;
constexpr int kNWarps = kNThreads / 32;

__device__ __forceinline__ int get_lane_index() { return threadIdx.x % 32; }

// For kernels of kNThreads threads with one warp per row.
__device__ __forceinline__ int64_t get_global_warp_index() { return int64_t(blockIdx.x) * kNWarps + threadIdx.x / 32; }
inline unsigned get_block_count(int64_t warp_count) {
  return unsigned(maximum<int64_t>(ceil_div(warp_count, kNWarps), 1));
}

template <class T>
__device__ __forceinline__ T warp_reduce_sum(T value) {
  for (int offset = 16; offset > 0; offset /= 2) value += __shfl_xor_sync(kFullMask, value, offset);
  return value;
}

// Sums over the four lanes that share a row of an MMA accumulator.
__device__ __forceinline__ float quad_reduce_sum(float value) {
  for (int offset = 1; offset < 4; offset *= 2) value += __shfl_xor_sync(kFullMask, value, offset);
  return value;
}

// The RowLoop of the shared maths: a warp iterates over one row. A lane visits the same columns in every loop.
struct WarpLoop {
  template <class Function>
  static __device__ __forceinline__ void for_each(int64_t count, Function function) {
    for (int64_t k = get_lane_index(); k < count; k += 32) function(k);
  }

  template <class Function>
  static __device__ __forceinline__ auto reduce_sum(int64_t count, Function function) -> decltype(function(0)) {
    decltype(function(0)) sum = 0;
    for_each(count, [&](int64_t k) { sum += function(k); });
    return warp_reduce_sum(sum);
  }

  template <class Function>
  static __device__ __forceinline__ float reduce_max(int64_t count, Function function) {
    float result = -INFINITY;
    for_each(count, [&](int64_t k) { result = maximum(result, function(k)); });
    for (int offset = 16; offset > 0; offset /= 2) result = maximum(result, __shfl_xor_sync(kFullMask, result, offset));
    return result;
  }
};

// Returns true in the last of `block_count` blocks to arrive, which may then read what the others have written.
// This saves a launch. `counter` must start at 0, and every thread of the block must call it.
__device__ __forceinline__ bool is_last_block(unsigned* counter, unsigned block_count) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();  // the whole block has written its results
  if (threadIdx.x == 0) {
    is_last = atomicAdd(counter, 1u) == block_count - 1;
    __threadfence();
  }
  __syncthreads();  // is_last is set
  return is_last;
}

}  // namespace refimpl
