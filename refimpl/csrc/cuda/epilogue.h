// The per-row work that follows any mainloop: from softmax states to the loss, and from accumulators to gradients.
#pragma once

#include "workspace.h"

namespace refimpl {

__device__ __forceinline__ LossSums warp_reduce_sum(const LossSums& sums) {
  return {warp_reduce_sum(sums.xdom),        warp_reduce_sum(sums.row_count),
          warp_reduce_sum(sums.shared_loss), warp_reduce_sum(sums.shared_weight),
          warp_reduce_sum(sums.linked_loss), warp_reduce_sum(sums.linked_weight)};
}

// Merges the states of the four lanes that share a row of an MMA accumulator.
__device__ __forceinline__ void quad_reduce_softmax(OnlineSoftmaxState<float>& state) {
  for (int offset = 1; offset < 4; offset *= 2) {
    const auto shuffle = [&](float value) { return __shfl_xor_sync(kFullMask, value, offset); };
    state.merge({shuffle(state.row_max), shuffle(state.row_sum), shuffle(state.positive_logit_sum),
                 shuffle(state.alpha_sum), shuffle(state.positive_count)});
  }
}

// Every thread of a grid of (batch_rows / kBlockM, splits) blocks calls this after writing softmax_partials.
// The last split of a row block combines the splits into backward_stats, and the last row block writes the loss.
__device__ __forceinline__ void finalize_forward(const XdomParams& params, const RowWorkspace& workspace) {
  if (!is_last_block(workspace.get_forward_counter(blockIdx.x), gridDim.y)) return;
  if (threadIdx.x < kBlockM) {
    const int64_t row = blockIdx.x * kBlockM + threadIdx.x;
    OnlineSoftmaxState<float> state = workspace.softmax_partials[row];
#pragma unroll 4
    for (int64_t split = 1; split < gridDim.y; ++split)
      state.merge(workspace.softmax_partials[split * workspace.batch_rows + row]);

    LossSums sums{};
    sums.xdom = 0.f * workspace.metadata[row].logit_scale + 0.f * state.row_sum;  // propagates NaN without a positive
    if (params.anchor_start <= row && row < params.anchor_end)
      workspace.backward_stats[row].anchor = finalize_anchor(state, sums.xdom);
    sums.add_row(workspace.cross_entropy[row]);
    sums = warp_reduce_sum(sums);
    if (get_lane_index() == 0) workspace.loss_partials[row / 32] = sums;
  }

  if (!is_last_block(workspace.get_loss_counter(), gridDim.x) || threadIdx.x >= 32) return;
  LossSums sums{};
  WarpLoop::for_each(workspace.batch_rows / 32, [&](int64_t index) { sums.merge(workspace.loss_partials[index]); });
  sums = warp_reduce_sum(sums);
  if (get_lane_index() == 0) *workspace.loss_grad_scales = finalize_loss(params, sums);
}

// The backward pass of one row's normalisation. `x` is the row times its pow2_scale, and `accumulator` is the sum over
// candidates of compute_logit_grad * the candidate's grad_factor * the candidate's x.
class NormalizeBackward {
 public:
  // `dot` is accumulator . x over the whole width.
  __device__ __forceinline__ NormalizeBackward(const XdomParams& params, const RowWorkspace& workspace,
                                               int64_t packed_row, float dot) {
    const RowScale scale = workspace.row_scales[packed_row];
    is_deleted = workspace.metadata[packed_row].label == kDeletedId;
    radial_scale = scale.residual_scale / workspace.grad_scale;
    projection = dot * scale.residual_scale * scale.residual_scale;
    output_scale = float(workspace.loss_grad_scales->anchor * scale.get_inverse_norm() *
                         params.get_inverse_temperature() / workspace.grad_scale);
  }

  // Returns one element of the row's gradient.
  __device__ __forceinline__ float compute_grad(float accumulator, float x) const {
    return is_deleted ? 0.f : (accumulator - projection * x) * output_scale;
  }

  // Converts accumulator . x to the radial component of compute_temperature_grad.
  __device__ __forceinline__ float compute_radial(float dot) const { return is_deleted ? 0.f : dot * radial_scale; }

 private:
  bool is_deleted;
  float radial_scale;
  float projection;
  float output_scale;
};

// Every thread of one block per batch row block calls this after writing radial_partials.
__device__ __forceinline__ void finalize_temperature_grad(const XdomParams& params, const RowWorkspace& workspace) {
  if (!is_last_block(workspace.get_temperature_counter(), workspace.batch_rows / kBlockM) || threadIdx.x >= 32) return;
  const double radial_sum =
      WarpLoop::reduce_sum(workspace.batch_rows / 16, [&](int64_t index) { return workspace.radial_partials[index]; });
  if (get_lane_index() == 0)
    *params.grad_temperature = compute_temperature_grad(params, workspace.loss_grad_scales->anchor, radial_sum);
}

}  // namespace refimpl
