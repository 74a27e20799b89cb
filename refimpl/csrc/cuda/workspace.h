// The per-row scratch memory of the contrastive kernels, which does not depend on the mainloop.
//
// Rows have a packed index: first the batch, padded to a multiple of kBlockM, then the reference rows, padded likewise.
// Padding rows are deleted rows.
#pragma once

#include "../task_math.h"
#include "../xdom_math.h"
#include "reduce.h"

namespace refimpl {

constexpr int kBlockM = 128;  // rows per thread block

struct alignas(16) RowMetadata {
  int32_t label;
  int32_t domain;
  float logit_scale;  // residual_scale * sqrt_softmax_scale
  float logit_bias;   // kMaskValue for a deleted row, otherwise 0
};

struct alignas(16) BackwardStats {
  AnchorStats<float> anchor;
  float grad_factor;  // residual_scale * grad_scale: multiplies the logit gradients of which this row is the candidate
};

struct RowWorkspace {
  int batch_rows;    // padded, and at least kBlockM
  int total_rows;    // batch_rows plus the padded reference rows
  float grad_scale;  // lifts logit gradients, at most 2 max(alpha, 1), above float16's subnormal range

  RowMetadata* metadata;                        // [total_rows]
  BackwardStats* backward_stats;                // [total_rows]
  RowScale* row_scales;                         // [total_rows]
  RowCrossEntropy* cross_entropy;               // [batch_rows]
  OnlineSoftmaxState<float>* softmax_partials;  // [forward splits, batch_rows]
  LossSums* loss_partials;                      // [batch_rows / 32]
  LossGradScales* loss_grad_scales;             // [1]
  double* radial_partials;                      // [batch_rows / 16]
  unsigned* counters;                           // for is_last_block: see the accessors below

  explicit RowWorkspace(const XdomParams& params)
      : batch_rows(int(round_up(maximum<int64_t>(params.batch.row_count, 1), kBlockM))),
        total_rows(batch_rows + int(round_up(params.reference.row_count, kBlockM))),
        grad_scale(8192.f / maximum(params.alpha, 1.f)) {}

  // For Runtime::allocate_workspace.
  template <class Reserve>
  void reserve_arrays(Reserve reserve, int forward_split_count) {
    reserve(metadata, total_rows);
    reserve(backward_stats, total_rows);
    reserve(row_scales, total_rows);
    reserve(cross_entropy, batch_rows);
    reserve(softmax_partials, int64_t(forward_split_count) * batch_rows);
    reserve(loss_partials, batch_rows / 32);
    reserve(loss_grad_scales, 1);
    reserve(radial_partials, batch_rows / 16);
    reserve(counters, get_counter_count());
  }

  HOST_DEVICE_INLINE int get_counter_count() const { return 2 + 2 * (total_rows / kBlockM); }
  HOST_DEVICE_INLINE unsigned* get_loss_counter() const { return counters; }
  HOST_DEVICE_INLINE unsigned* get_temperature_counter() const { return counters + 1; }
  HOST_DEVICE_INLINE unsigned* get_forward_counter(int m_block) const { return counters + 2 + 2 * m_block; }
  HOST_DEVICE_INLINE unsigned* get_backward_counter(int m_block) const { return counters + 3 + 2 * m_block; }
};

// A row of the inputs.
struct InputRow {
  RowSet rows;
  int64_t index;  // in `rows`; at least rows.row_count for a padding row
};

__device__ __forceinline__ InputRow get_input_row(const XdomParams& params, const RowWorkspace& workspace,
                                                  int64_t packed_row) {
  if (packed_row < workspace.batch_rows) return {params.batch, packed_row};
  return {params.reference, packed_row - workspace.batch_rows};
}

}  // namespace refimpl
