// The per-row work that precedes any mainloop: norms, 32-bit ids and the cross-entropy.
#pragma once

#include "workspace.h"

namespace refimpl {

// Maps an id that does not fit 32 bits to -2 - (the first batch row that has it). The whole warp must call it.
__device__ __forceinline__ int32_t map_id_to_int32(int64_t id, const int64_t* batch_ids, int64_t batch_size) {
  if (fits_int32_id(id)) return int32_t(id);
  for (int64_t start = 0; start < batch_size; start += 32) {
    const unsigned matches =
        __ballot_sync(kFullMask, batch_ids[minimum(start + get_lane_index(), batch_size - 1)] == id);
    if (matches) return int32_t(-1 - start - __ffs(matches));
  }
  return kNotInBatchId;
}

// Fills the workspace's entries for `packed_row`, zeroes one counter, and returns the row's scale.
// One whole warp must call it for each row in [0, total_rows).
__device__ __forceinline__ RowScale preprocess_row(const XdomParams& params, const RowWorkspace& workspace,
                                                   int64_t packed_row) {
  const auto [rows, row] = get_input_row(params, workspace, packed_row);
  const bool is_deleted = rows.is_deleted(row);
  const RowScale scale = compute_row_scale<WarpLoop>(rows.z, row, is_deleted);
  RowMetadata metadata{kDeletedId, 0, 1, kMaskValue};
  if (!is_deleted) {
    metadata = {map_id_to_int32(rows.labels[row], params.batch.labels, params.batch.row_count),
                map_id_to_int32(rows.domains[row], params.batch.domains, params.batch.row_count),
                scale.residual_scale * get_sqrt_softmax_scale(params), 0};
  }
  if (packed_row < workspace.batch_rows) {
    const RowCrossEntropy cross_entropy = cross_entropy_forward<WarpLoop>(params, row);
    if (get_lane_index() == 0) workspace.cross_entropy[row] = cross_entropy;
  }
  if (get_lane_index() == 0) {
    workspace.metadata[packed_row] = metadata;
    workspace.row_scales[packed_row] = scale;
    workspace.backward_stats[packed_row] = {make_inactive_stats(), scale.residual_scale * workspace.grad_scale};
    if (packed_row < workspace.get_counter_count()) workspace.counters[packed_row] = 0;
  }
  return scale;
}

}  // namespace refimpl
