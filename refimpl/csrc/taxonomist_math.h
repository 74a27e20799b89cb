// The maths of the taxonomist's loss for one pair, shared by the CPU and CUDA kernels.
// T is a float on a GPU and a SIMD vector of floats on a CPU.
#pragma once

#include "params.h"

namespace refimpl {

constexpr float kDistanceEpsilon = 1e-10f;  // added to a squared distance, so that coincident points have gradient 0

// The target distance of the ordered pair (i, j). Row i's gradient also includes the pair (j, i).
template <class T>
struct PairTarget {
  T distance;
  T weight;                 // of the squared error; 0 for a pair that is not counted
  T weight_sum;             // over (i, j) and (j, i)
  T weighted_distance_sum;  // over (i, j) and (j, i)
};

template <class T, class Mask>
HOST_DEVICE_INLINE PairTarget<T> make_pair_target(T distance_ij, T distance_ji, Mask is_counted, bool relative) {
  const T zero{};
  const T one = zero + 1.f;
  T weight_ij = one;
  T weight_ji = one;
  if (relative) {
    weight_ij = distance_ij > 0.f ? one / (distance_ij * distance_ij) : one;
    weight_ji = distance_ji > 0.f ? one / (distance_ji * distance_ji) : one;
  }
  return {is_counted ? distance_ij : zero, is_counted ? weight_ij : zero, is_counted ? weight_ij + weight_ji : zero,
          is_counted ? weight_ij * distance_ij + weight_ji * distance_ji : zero};
}

// Adds the squared error of (i, j) to `loss_sum`. Returns c, where the pair adds 2 c (p_i - p_j) to d loss_sum / d p_i.
template <class T>
HOST_DEVICE_INLINE T accumulate_pair_loss(const PairTarget<T>& target, T squared_distance, T& loss_sum) {
  const T distance = elementwise_sqrt(squared_distance + kDistanceEpsilon);
  const T error = distance - target.distance;
  loss_sum += target.weight * error * error;
  return target.weight_sum - target.weighted_distance_sum / distance;
}

}  // namespace refimpl
