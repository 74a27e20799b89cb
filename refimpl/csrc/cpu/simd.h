// SIMD helpers for the CPU kernels, on the vector extensions of GCC and Clang.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "../common.h"

namespace refimpl {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using FloatVector = float __attribute__((vector_size(4 * kLanes)));
using IntVector = int32_t __attribute__((vector_size(4 * kLanes)));
using UintVector = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector = FloatVector>
inline Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

// Not a memcpy, after which the compiler must assume that any index or pointer has changed.
inline void store(float* destination, FloatVector vector) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(destination) = vector;
}

inline FloatVector broadcast(float value) { return value - FloatVector{}; }

inline IntVector make_lane_indices() {
  IntVector indices;
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

inline double horizontal_sum(FloatVector vector) {
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

template <>
inline FloatVector elementwise_sqrt(FloatVector x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Accurate to about 1 ulp. Returns 0 for x < -80, so that no subnormal value reaches a matrix product.
template <class T>
HOST_DEVICE_INLINE T fast_exp2(T x) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, UintVector>;
  constexpr float kRoundingBias = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  const T biased = x + kRoundingBias;
  const T f = x - (biased - kRoundingBias);
  const T high_terms = ((1.535336e-4f * f + 1.339887e-3f) * f + 9.618437e-3f) * f + 5.550332e-2f;
  const T mantissa = ((high_terms * f + 2.402265e-1f) * f + kLn2) * f + 1.f;
  return bit_cast<T>((bit_cast<Bits>(mantissa) + (bit_cast<Bits>(biased) << 23)) & (x < -80.f ? Bits{} : ~Bits{}));
}

// The RowLoop of the shared maths: loops over one row, which the compiler vectorises.
struct SimdLoop {
  template <class Function>
  static HOST_DEVICE_INLINE void for_each(int64_t count, Function function) {
#pragma omp simd
    for (int64_t k = 0; k < count; ++k) function(k);
  }

  template <class Function>
  static HOST_DEVICE_INLINE auto reduce_sum(int64_t count, Function function) {
    decltype(function(0)) sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t k = 0; k < count; ++k) sum += function(k);
    return sum;
  }

  template <class Function>
  static HOST_DEVICE_INLINE float reduce_max(int64_t count, Function function) {
    float result = -INFINITY;
#pragma omp simd reduction(max : result)
    for (int64_t k = 0; k < count; ++k) result = maximum(result, function(k));
    return result;
  }
};

// Returns a[kOffset], b[kOffset], a[kOffset + 1], b[kOffset + 1], ...
template <int kOffset, int... kLane>
inline FloatVector interleave(FloatVector a, FloatVector b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kOffset + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, IntVector{(kOffset + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Lane i of the result is the horizontal sum of vectors[i]. Overwrites `vectors`.
HOST_DEVICE_INLINE FloatVector transpose_and_sum(FloatVector (&vectors)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2)
    for (int i = 0; i < half; ++i)
      vectors[i] = interleave<0>(vectors[i], vectors[i + half], lanes) +
                   interleave<kLanes / 2>(vectors[i], vectors[i + half], lanes);
  return vectors[0];
}

// `row_count` and `column_count` describe the source, and are multiples of kLanes.
inline void transpose(const float* source, int64_t source_stride, float* destination, int64_t destination_stride,
                      int64_t row_count, int64_t column_count) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  for (int64_t row = 0; row < row_count; row += kLanes)
    for (int64_t column = 0; column < column_count; column += kLanes) {
      FloatVector vectors[kLanes], next[kLanes];
      for (int i = 0; i < kLanes; ++i) vectors[i] = load(source + (row + i) * source_stride + column);
#pragma GCC unroll 4
      for (int pass = 1; pass < kLanes; pass *= 2) {
        for (int i = 0; i < kLanes / 2; ++i) {
          next[2 * i] = interleave<0>(vectors[i], vectors[i + kLanes / 2], lanes);
          next[2 * i + 1] = interleave<kLanes / 2>(vectors[i], vectors[i + kLanes / 2], lanes);
        }
        for (int i = 0; i < kLanes; ++i) vectors[i] = next[i];
      }
      for (int i = 0; i < kLanes; ++i) store(destination + (column + i) * destination_stride + row, vectors[i]);
    }
}

}  // namespace refimpl
