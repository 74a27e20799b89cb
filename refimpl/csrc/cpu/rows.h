// Row-level helpers that the batch and the reference rows share.
#pragma once

#include <unordered_map>

#include "../xdom_math.h"
#include "simd.h"

namespace refimpl {

struct RowBlock {
  int64_t start;
  int64_t size;
};

// Maps int64 ids to the 32-bit ids that pairs compare.
class IdMap {
 public:
  int32_t insert(int64_t id) {
    return fits_int32_id(id) ? id : large_ids.try_emplace(id, -2 - int32_t(large_ids.size())).first->second;
  }

  int32_t find(int64_t id) const {
    if (fits_int32_id(id)) return int32_t(id);
    const auto entry = large_ids.find(id);
    return entry == large_ids.end() ? kNotInBatchId : entry->second;
  }

 private:
  std::unordered_map<int64_t, int32_t> large_ids;
};

// Writes a row of `z` times its pow2_scale and `factor`, padded with zeros to `padded_width`.
HOST_DEVICE_INLINE void load_scaled_row(Matrix z, int64_t row, RowScale scale, float factor, int64_t padded_width,
                                        float* destination) {
  const float first_factor = scale.pow2_scale * 0x1p32;  // pow2_scale itself can underflow a float
  const float second_factor = factor * 0x1p-32f;
  const int64_t width = first_factor ? z.width : 0;
  SimdLoop::for_each(width, [=](int64_t k) { destination[k] = z(row, k) * first_factor * second_factor; });
  std::fill(destination + width, destination + padded_width, 0.f);
}

// Writes a row of `z` with unit norm, or zeros if it is deleted, zero or not finite, and returns its scale.
HOST_DEVICE_INLINE RowScale load_unit_row(const RowSet& rows, int64_t row, int64_t padded_width, float* destination) {
  const RowScale scale = compute_row_scale<SimdLoop>(rows.z, row, rows.is_deleted(row));
  load_scaled_row(rows.z, row, scale, scale.residual_scale, padded_width, destination);
  return scale;
}

HOST_DEVICE_INLINE OnlineSoftmaxState<float> get_lane(const OnlineSoftmaxState<FloatVector>& states, int lane) {
  return {states.row_max[lane], states.row_sum[lane], states.positive_logit_sum[lane], states.alpha_sum[lane],
          states.positive_count[lane]};
}

HOST_DEVICE_INLINE void set_lane(AnchorStats<FloatVector>& vectors, int lane, AnchorStats<float> stats) {
  vectors.lse[lane] = stats.lse;
  vectors.mean_alpha[lane] = stats.mean_alpha;
  vectors.inverse_positive_count[lane] = stats.inverse_positive_count;
}

}  // namespace refimpl
