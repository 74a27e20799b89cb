// The forward pass of FOND's loss: normalize_and_pack_kernel, then forward_lse_kernel.
#pragma once

#include "epilogue.h"
#include "mainloop_sm80.h"
#include "prologue.h"

namespace refimpl {

// One warp per packed row. Writes the row times its pow2_scale, as float16 planes, in both operand layouts.
template <class Traits>
__global__ void __launch_bounds__(kNThreads) normalize_and_pack_kernel(XdomParams params, WorkspaceSm80 workspace) {
  constexpr int kPlanes = Traits::kPlanes;
  constexpr int kKTiles = Traits::kKTiles;
  constexpr int kNFragments = Traits::kNFragments;
  const int64_t packed_row = get_global_warp_index();
  const RowScale scale = preprocess_row(params, workspace, packed_row);
  const InputRow input = get_input_row(params, workspace, packed_row);
  const auto load_scaled = [&](int column) {
    const bool is_zero = column >= input.rows.z.width || scale.pow2_scale == 0;
    return is_zero ? 0.f : float(input.rows.z(input.index, column) * scale.pow2_scale);
  };

  const int64_t m_fragment = packed_row / 16;
  const int row_half = packed_row / 8 % 2;
  for (int column = 2 * get_lane_index(); column < workspace.chunk_count * Traits::kChunkWidth; column += 64) {
    const int k_tile = column / 16;
    const int column_half = column / 8 % 2;
    const int owner_lane = packed_row % 8 * 4 + column % 8 / 2;
    const int64_t a_fragment = m_fragment * workspace.chunk_count * kKTiles + k_tile;
    const int64_t b_chunk = m_fragment / kNFragments * workspace.chunk_count + k_tile / kKTiles;
    const int64_t b_fragment = (b_chunk * kNFragments + m_fragment % kNFragments) * kKTiles + k_tile % kKTiles;
    unsigned words[kPlanes];
    split_into_planes({load_scaled(column), load_scaled(column + 1)}, words);
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) {
      unsigned* a_words = reinterpret_cast<unsigned*>(workspace.packed_a + (a_fragment * kPlanes + p) * 32);
      unsigned* b_words = reinterpret_cast<unsigned*>(workspace.packed_b + (b_fragment * kPlanes + p) * 32);
      if (packed_row < workspace.packed_a_rows) a_words[owner_lane * 4 + 2 * column_half + row_half] = words[p];
      b_words[(2 * row_half + column_half) * 32 + owner_lane] = words[p];
    }
  }
}

// An online softmax of each anchor over its candidates. The grid is (batch row blocks, splits of the candidates).
template <class Traits>
__global__ void __launch_bounds__(kNThreads, Traits::kForwardBlocksPerSm)
    forward_lse_kernel(XdomParams params, WorkspaceSm80 workspace, int candidate_end) {
  using State = OnlineSoftmaxState<float>;
  const int m_block = blockIdx.x;
  MainloopSm80<Traits> mainloop(params, workspace, m_block);

  State state[2] = {State::make_empty(), State::make_empty()};
  mainloop.template for_each_tile<false>(0, has_anchors(params, m_block) ? candidate_end : 0, [&](int n_block) {
    State tile_state[2] = {State::make_empty(), State::make_empty()};
    mainloop.transform_logits(n_block, [&](int mi, WeightedLogit<float> pair, BackwardStats) {
      tile_state[mi].row_max = fmaxf(tile_state[mi].row_max, pair.logit);
      tile_state[mi].add_positives(pair.get_positive_logit(), pair.alpha, pair.get_positive_count());
      return pair.logit;
    });
    mainloop.for_each_element([&](int mi, float logit) { tile_state[mi].add_logit(logit); });
    state[0].merge(tile_state[0]);
    state[1].merge(tile_state[1]);
  });

  State* split_states = workspace.softmax_partials + int64_t(blockIdx.y) * workspace.batch_rows;
#pragma unroll
  for (int mi = 0; mi < 2; ++mi) {
    quad_reduce_softmax(state[mi]);
    if (get_lane_index() % 4 == 0) split_states[mainloop.get_row_index(mi)] = state[mi];
  }
  finalize_forward(params, workspace);
}

}  // namespace refimpl
