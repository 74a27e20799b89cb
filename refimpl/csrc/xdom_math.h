// The maths of FOND's contrastive term (Eq. 2) for one row and for one pair, shared by the CPU and CUDA kernels.
//
// T is a float on a GPU and a SIMD vector of floats on a CPU. Logits are in base 2, so that exp2 replaces exp.
#pragma once

#include "params.h"

namespace refimpl {

constexpr float kMaskValue = -1e30f;  // the logit of a masked pair; unlike -infinity, it never produces a NaN
constexpr double kMinNorm = 1e-12;    // a row with a smaller norm is treated as the zero vector

// Pairs compare 32-bit ids. An id in [0, INT32_MAX] is kept, and any other is mapped to a value below -1.
constexpr int32_t kDeletedId = -1;               // the label of an ignored or padding row
constexpr int32_t kUnmatchedId = INT32_MIN;      // replaces kDeletedId on one side of a comparison
constexpr int32_t kNotInBatchId = INT32_MIN + 1;  // a reference row's mapped id that no batch row has
HOST_DEVICE_INLINE bool fits_int32_id(int64_t id) { return 0 <= id && id <= INT32_MAX; }

// Returns sqrt(log2(e) / temperature). Each row of a pair contributes this factor to the logit, which makes the
// rounded logit the same whichever row is the anchor.
HOST_DEVICE_INLINE float get_sqrt_softmax_scale(const XdomParams& params) {
  return sqrtf(params.get_inverse_temperature() / kLn2);
}

// 1 / norm = pow2_scale * residual_scale. The matrix products take the rows times pow2_scale, which is exact in
// 16 bits for 16-bit input, and residual_scale is applied to the products.
struct RowScale {
  double pow2_scale;     // brings the norm into [1, 2); 0 for a deleted, zero or non-finite row
  float residual_scale;  // NaN for a non-finite row

  HOST_DEVICE_INLINE double get_inverse_norm() const {
    return pow2_scale ? pow2_scale * residual_scale : residual_scale;
  }
};

// RowLoop runs the loops over a row's columns: SimdLoop on a CPU, WarpLoop on a GPU.
template <class RowLoop>
HOST_DEVICE_INLINE RowScale compute_row_scale(Matrix z, int64_t row, bool is_deleted) {
  const auto square = [=](int64_t column) { return double(z(row, column)) * z(row, column); };
  const double norm = sqrt(RowLoop::reduce_sum(is_deleted ? 0 : z.width, square));
  if (!(norm < INFINITY)) return {0, NAN};
  if (norm < kMinNorm) return {0, 1};
  const double power_of_two = bit_cast<double>(bit_cast<uint64_t>(norm) >> 52 << 52);
  return {1 / power_of_two, float(power_of_two / norm)};
}

template <class T>
struct WeightedLogit {
  T logit;  // the scaled similarity, plus log2(beta) for a negative from the anchor's domain
  T alpha;  // the weight of a positive pair; 0 for any other pair

  HOST_DEVICE_INLINE T get_positive_logit() const { return alpha * logit; }
  HOST_DEVICE_INLINE T get_positive_count() const { return alpha > 0.f ? T{} + 1.f : T{}; }
};

template <class T, class Mask>
HOST_DEVICE_INLINE T get_pair_alpha(Mask is_positive, Mask same_domain, const XdomParams& params) {
  // Read outside the selects: with a conditional read, ptxas spills predicates, which adds a quarter to the mainloop.
  const T alpha = params.alpha - T{};
  return is_positive ? (same_domain ? T{} + 1.f : alpha) : T{};
}

template <class T, class Mask>
HOST_DEVICE_INLINE WeightedLogit<T> mask_and_weight_logit(T similarity, Mask same_class, Mask same_domain,
                                                          Mask is_candidate, const XdomParams& params) {
  const Mask is_positive = same_class & is_candidate;
  const T masked = is_candidate ? similarity : T{} + kMaskValue;
  const T logit = is_positive ? masked : (same_domain ? masked + params.log2_beta : masked);
  return {logit, get_pair_alpha<T, Mask>(is_positive, same_domain, params)};
}

// An anchor's running softmax and its sums over positives, for a subset of the candidates.
template <class T>
struct OnlineSoftmaxState {
  T row_max;
  T row_sum;             // of exp2(logit - row_max)
  T positive_logit_sum;  // of alpha * logit
  T alpha_sum;
  T positive_count;

  static HOST_DEVICE_INLINE OnlineSoftmaxState make_empty() { return {T{} + kMaskValue, T{}, T{}, T{}, T{}}; }

  // Requires logit <= row_max.
  HOST_DEVICE_INLINE void add_logit(T logit) { row_sum += fast_exp2(logit - row_max); }

  HOST_DEVICE_INLINE void add_positives(T weighted_logits, T alphas, T count) {
    positive_logit_sum += weighted_logits;
    alpha_sum += alphas;
    positive_count += count;
  }

  HOST_DEVICE_INLINE void merge(const OnlineSoftmaxState& other) {
    const T new_max = maximum(row_max, other.row_max);
    row_sum = row_sum * fast_exp2(row_max - new_max) + other.row_sum * fast_exp2(other.row_max - new_max);
    row_max = new_max;
    add_positives(other.positive_logit_sum, other.alpha_sum, other.positive_count);
  }
};

// What the backward pass needs of an anchor.
template <class T>
struct AnchorStats {
  T lse;  // log-sum-exp of the logits, in base 2
  T mean_alpha;
  T inverse_positive_count;
};

// The statistics of a row that is not an anchor, or that has no positive. They give a gradient of 0.
HOST_DEVICE_INLINE AnchorStats<float> make_inactive_stats() { return {-kMaskValue, 0.f, 0.f}; }

// Adds the anchor's loss to `loss_sum`, and returns its statistics.
HOST_DEVICE_INLINE AnchorStats<float> finalize_anchor(const OnlineSoftmaxState<float>& state, double& loss_sum) {
  if (state.positive_count == 0.f) return make_inactive_stats();
  const AnchorStats<float> stats{state.row_max + log2f(state.row_sum), state.alpha_sum / state.positive_count,
                                 1.f / state.positive_count};
  loss_sum += (double(state.alpha_sum) * stats.lse - state.positive_logit_sum) * stats.inverse_positive_count * kLn2;
  return stats;
}

// Returns d loss_sum / d (u_a . u_b / temperature) for the unit rows a and b, summed over both choices of the anchor:
// the similarity, alpha and beta are symmetric. `probability_a` is the pair's softmax probability with anchor a.
template <class T>
HOST_DEVICE_INLINE T compute_logit_grad(T alpha, const AnchorStats<T>& a, T probability_a, const AnchorStats<T>& b,
                                        T probability_b) {
  return a.mean_alpha * probability_a + b.mean_alpha * probability_b -
         alpha * (a.inverse_positive_count + b.inverse_positive_count);
}

template <class T>
HOST_DEVICE_INLINE T compute_logit_grad(const WeightedLogit<T>& pair, const AnchorStats<T>& a,
                                        const AnchorStats<T>& b) {
  return compute_logit_grad(pair.alpha, a, fast_exp2(pair.logit - a.lse), b, fast_exp2(pair.logit - b.lse));
}

// Returns d loss / d temperature. `anchor_scale` is d loss / d loss_sum.
//
// Let g_i be the sum over candidates j of compute_logit_grad(i, j) * u_j. The backward pass of the normalisation
// already computes the radial component u_i . g_i. `radial_sum` is its sum over the batch rows i, with reference
// candidates counted twice, so that every pair occurs twice in it.
HOST_DEVICE_INLINE float compute_temperature_grad(const XdomParams& params, double anchor_scale, double radial_sum) {
  const double inverse_temperature = params.get_inverse_temperature();
  return float(-0.5 * anchor_scale * radial_sum * inverse_temperature * inverse_temperature);
}

}  // namespace refimpl
