// The backward pass of FOND's loss. It recomputes the similarities from the packed rows.
#pragma once

#include "epilogue.h"
#include "mainloop_sm80.h"

namespace refimpl {

// The pairs that one launch of backward_kernel covers.
struct BackwardPass {
  enum Kind {
    kBatchFromReference,  // batch rows against reference candidates; only writes grad_partials
    kBatch,               // batch rows against batch candidates; writes every gradient but the reference's
    kReference,           // reference rows against the anchors; writes the reference's gradient
  };
  Kind kind;
  float4* grad_partials;  // [splits, the grid's rows / 16, k-tiles of the width, 2 halves, 32 lanes], in mma's layout
  const float4* reference_partial;  // for kBatch: the sum over splits of kBatchFromReference, or null
};

// Returns this lane's offset in grad_partials for candidate split `split`, at the start of the width.
template <class Traits>
__device__ __forceinline__ int64_t get_partial_offset(const WorkspaceSm80& workspace, int64_t split) {
  const int64_t m_fragment = (split * gridDim.x + blockIdx.x) * kNWarps + threadIdx.x / 32;
  return m_fragment * workspace.chunk_count * Traits::kKTiles * 64 + get_lane_index();
}

__device__ __forceinline__ float4 add_float4(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Adds the two rows' dot products of `a` and `b`, which are 8-column halves of a fragment in mma's layout.
__device__ __forceinline__ void accumulate_dots(float4 a, float4 b, float (&dots)[2]) {
  dots[0] += a.x * b.x + a.y * b.y;
  dots[1] += a.z * b.z + a.w * b.w;
}

// Loads columns 8 half to 8 half + 7 of the warp's own packed rows, in the accumulator's layout.
template <class Traits>
__device__ __forceinline__ float4 load_packed_rows(const MainloopSm80<Traits>& mainloop, int half) {
  float4 sum{};
#pragma unroll
  for (int p = 0; p < Traits::kPlanes; ++p) {
    const uint4 words = __ldg(mainloop.get_a_pointer(half / 2) + p * 32);
    const float2 upper = unpack_half2(half % 2 ? words.z : words.x);
    const float2 lower = unpack_half2(half % 2 ? words.w : words.y);
    sum = add_float4(sum, {upper.x, upper.y, lower.x, lower.y});
  }
  return sum;
}

// Sums the splits' accumulators, applies the backward pass of the normalisation, and writes the warp's gradient rows.
template <class Traits>
__device__ __forceinline__ void normalize_backward(const MainloopSm80<Traits>& mainloop, const BackwardPass& pass) {
  const XdomParams& params = mainloop.params;
  const WorkspaceSm80& workspace = mainloop.workspace;
  const int64_t first_split_offset = get_partial_offset<Traits>(workspace, 0);
  float4* total = pass.grad_partials + first_split_offset;

  float dots[2] = {};
  float reference_dots[2] = {};
  constexpr int kUnroll = 8;  // fragment halves per iteration, so that their loads overlap
  for (int start = 0; start < 2 * workspace.chunk_count * Traits::kKTiles; start += kUnroll) {
    float4 sums[kUnroll] = {};
    if (pass.reference_partial) {
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        sums[i] = pass.reference_partial[first_split_offset + (start + i) * 32];
        accumulate_dots(sums[i], load_packed_rows(mainloop, start + i), reference_dots);
      }
    }
    for (int split = 0; split < gridDim.y; ++split) {
      const float4* partial = pass.grad_partials + get_partial_offset<Traits>(workspace, split) + start * 32;
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) sums[i] = add_float4(sums[i], partial[i * 32]);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      accumulate_dots(sums[i], load_packed_rows(mainloop, start + i), dots);
      total[(start + i) * 32] = sums[i];
    }
  }

  const NormalizeBackward backward[2] = {{params, workspace, mainloop.get_row_index(0), quad_reduce_sum(dots[0])},
                                         {params, workspace, mainloop.get_row_index(1), quad_reduce_sum(dots[1])}};
  const InputRow output = get_input_row(params, workspace, mainloop.get_row_index(0));
  const int64_t width = params.batch.z.width;
  const auto store_grad = [&](int mi, int column, float accumulator, float x) {
    const int64_t row = output.index + 8 * mi;
    if (row < output.rows.row_count && column < width)
      output.rows.grad[row * width + column] = backward[mi].compute_grad(accumulator, x);
  };
#pragma unroll 4
  for (int half = 0; half * 8 < width; ++half) {
    const float4 sum = total[half * 32];
    const float4 x = load_packed_rows(mainloop, half);
    const int column = half * 8 + get_lane_index() % 4 * 2;
    store_grad(0, column, sum.x, x.x);
    store_grad(0, column + 1, sum.y, x.y);
    store_grad(1, column, sum.z, x.z);
    store_grad(1, column + 1, sum.w, x.w);
  }

  if (pass.kind != BackwardPass::kBatch || !params.grad_temperature) return;
  const double radial = warp_reduce_sum(double(backward[0].compute_radial(dots[0] + reference_dots[0])) +
                                        backward[1].compute_radial(dots[1] + reference_dots[1]));
  if (get_lane_index() == 0) workspace.radial_partials[mainloop.m_fragment] = radial;
  finalize_temperature_grad(params, workspace);
}

// grad = (logit gradients) (candidates). The grid is (row blocks, splits of the candidates, chunks of the width).
template <class Traits>
__global__ void __launch_bounds__(kNThreads, Traits::kBackwardBlocksPerSm)
    backward_kernel(XdomParams params, WorkspaceSm80 workspace, BackwardPass pass) {
  const int m_block = blockIdx.x + (pass.kind == BackwardPass::kReference ? workspace.batch_rows / kBlockM : 0);
  MainloopSm80<Traits> mainloop(params, workspace, m_block);

  // A pair has a gradient only if one of its rows is an anchor.
  int n_start = int(params.anchor_start);
  int n_end = int(params.anchor_end);
  if (pass.kind == BackwardPass::kBatchFromReference) {
    n_start = workspace.batch_rows;
    n_end = has_anchors(params, m_block) ? n_start + int(params.reference.row_count) : n_start;
  } else if (has_anchors(params, m_block)) {
    n_start = 0;
    n_end = int(params.batch.row_count);
  }

  AccumulatorFragment acc_grad[Traits::kKTiles] = {};
  mainloop.template for_each_tile<true>(n_start, n_end, [&](int n_block) {
    // Reloaded for each tile, because no registers are free to keep them.
    const BackwardStats row_stats[2] = {workspace.backward_stats[mainloop.get_row_index(0)],
                                        workspace.backward_stats[mainloop.get_row_index(1)]};
    mainloop.transform_logits(n_block, [&](int mi, WeightedLogit<float> pair, BackwardStats candidate) {
      return compute_logit_grad(pair, row_stats[mi].anchor, candidate.anchor) * candidate.grad_factor;
    });
    mainloop.accumulate_grad(acc_grad);
  });

  float4* partial =
      pass.grad_partials + get_partial_offset<Traits>(workspace, blockIdx.y) + blockIdx.z * Traits::kKTiles * 64;
#pragma unroll
  for (int half = 0; half < 2 * Traits::kKTiles; ++half) {
    const float(&values)[4] = acc_grad[half / 2][half % 2];
    partial[half * 32] = {values[0], values[1], values[2], values[3]};
  }
  if (pass.kind == BackwardPass::kBatchFromReference) return;

  // The blocks of one row block divide its rows of grad_logits among them.
  const int block_count = gridDim.y * gridDim.z;
  const int64_t row_end = minimum<int64_t>((mainloop.m_fragment + 1) * 16, params.batch.row_count);
  for (int64_t row = mainloop.m_fragment * 16 + blockIdx.z * gridDim.y + blockIdx.y; row < row_end; row += block_count)
    cross_entropy_backward<WarpLoop>(params, row, workspace.cross_entropy[row], *workspace.loss_grad_scales);
  if (is_last_block(workspace.get_backward_counter(m_block), block_count)) normalize_backward(mainloop, pass);
}

// Adds all splits of `partials`, [split_count, split_size], into the first. One thread per element.
static __global__ void __launch_bounds__(kNThreads)
    sum_splits_kernel(float4* partials, int split_count, int64_t split_size) {
  float4* element = partials + int64_t(blockIdx.x) * kNThreads + threadIdx.x;
  float4 sum = *element;
#pragma unroll 8
  for (int split = 1; split < split_count; ++split) sum = add_float4(sum, element[split * split_size]);
  *element = sum;
}

}  // namespace refimpl
