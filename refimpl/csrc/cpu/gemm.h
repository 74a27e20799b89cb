// The GEMM microkernel of the CPU kernels, in float32 or bfloat16. In both formats an operand consists of 32-bit words.
#pragma once

#include "simd.h"

namespace refimpl {

constexpr int kPanel = 2 * kLanes;  // columns of a register tile (BLIS's NR)
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kMicroRows = 8;  // rows of a register tile (BLIS's MR), for 32 vector registers
#else
constexpr int kMicroRows = 4;  // for 16 vector registers
#endif
constexpr int64_t kBlockK = 128;  // words of the reduction per call, so that two panels stay in the L1 cache

struct Float32Format {
  static constexpr int kValuesPerWord = 1;

  static HOST_DEVICE_INLINE FloatVector multiply_add(FloatVector sum, FloatVector a, FloatVector b) {
    return sum + a * b;
  }
  static const float* pack_matrix(float* matrix, int64_t, int64_t, int64_t, float*) { return matrix; }
};

#ifdef __AVX512F__
// A word holds the two values that are kLanes apart along the reduction, so packing needs no shuffle.
struct Bfloat16Format {
  static constexpr int kValuesPerWord = 2;

  // Intel's cores have the instruction too, but are reported to run it slower than float32.
  static bool is_faster() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

  // In assembly, so that the rest of the library does not require AVX512-BF16.
  static HOST_DEVICE_INLINE FloatVector multiply_add(FloatVector sum, FloatVector a, FloatVector b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  // Rounds a float32 matrix for both of its uses: pairs of columns in place, and pairs of rows into `row_pairs`,
  // which is returned. `row_count` and `column_count` are multiples of kPanel.
  static const float* pack_matrix(float* matrix, int64_t stride, int64_t row_count, int64_t column_count,
                                  float* row_pairs) {
    const auto load_rounded = [](const float* source) { return load<UintVector>(source) + 0x8000; };
    const auto pack_words = [](UintVector low, UintVector high) {
      return FloatVector(low >> 16 | (high & 0xffff0000));
    };
    for (int64_t pair = 0; pair < row_count / 2; ++pair) {
      float* upper = matrix + (pair + pair / kLanes * kLanes) * stride;
      float* lower = upper + kLanes * stride;
      for (int64_t k = 0; k < column_count; k += kPanel) {
        const UintVector upper_left = load_rounded(upper + k);
        const UintVector upper_right = load_rounded(upper + k + kLanes);
        const UintVector lower_left = load_rounded(lower + k);
        const UintVector lower_right = load_rounded(lower + k + kLanes);
        store(upper + k / 2, pack_words(upper_left, upper_right));
        store(lower + k / 2, pack_words(lower_left, lower_right));
        store(row_pairs + pair * stride + k, pack_words(upper_left, lower_left));
        store(row_pairs + pair * stride + k + kLanes, pack_words(upper_right, lower_right));
      }
    }
    return row_pairs;
  }
};
#endif

// c[kMicroRows, kPanel] = a[kMicroRows, depth] b[depth, kPanel], or += if `accumulate`. `b` is contiguous.
template <class Format>
HOST_DEVICE_INLINE void gemm_microkernel(const float* a, int64_t a_row_stride, int64_t a_column_stride, const float* b,
                                         int64_t depth, float* c, int64_t c_row_stride, bool accumulate) {
  FloatVector sums[kMicroRows][2] = {};
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kMicroRows; ++i) __builtin_prefetch(c + i / 2 * c_row_stride + i % 2 * kLanes, 1);
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, a += a_column_stride, b += kPanel) {
    const FloatVector b_left = load(b);
    const FloatVector b_right = load(b + kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < kMicroRows; ++row) {
      const FloatVector a_value = broadcast(a[row * a_row_stride]);
      sums[row][0] = Format::multiply_add(sums[row][0], a_value, b_left);
      sums[row][1] = Format::multiply_add(sums[row][1], a_value, b_right);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kMicroRows; ++i) {
    float* destination = c + i / 2 * c_row_stride + i % 2 * kLanes;
    store(destination, accumulate ? load(destination) + sums[i / 2][i % 2] : sums[i / 2][i % 2]);
  }
}

}  // namespace refimpl
