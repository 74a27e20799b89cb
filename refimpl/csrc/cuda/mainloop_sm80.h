// The mma.sync mainloop: a warp's 16 rows against one tile of candidates after another.
//
// The block copies the next tile to shared memory with cp.async while the tensor cores multiply the current one.
// Similarities exist in registers only.
#pragma once

#include "kernel_traits.h"

namespace refimpl {

// acc += a[0] b[0] + a[1] b[1]
template <int kPlanes>
__device__ __forceinline__ void gemm(AccumulatorFragment& acc, const OperandFragment<kPlanes> (&a)[2],
                                     const OperandFragment<kPlanes> (&b)[2]) {
  const auto multiply_planes = [&](AccumulatorFragment& result, int a_plane, int b_plane) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 b_words = b[i].planes[b_plane];
      mma_m16n8k16(result[0], a[i].planes[a_plane], b_words.x, b_words.y);
      mma_m16n8k16(result[1], a[i].planes[a_plane], b_words.z, b_words.w);
    }
  };
  if constexpr (kPlanes == 1) {
    multiply_planes(acc, 0, 0);
  } else {
    AccumulatorFragment partial = {};  // tensor cores round toward zero, so long sums are accumulated outside them
    multiply_planes(partial, 1, 0);
    multiply_planes(partial, 0, 1);
    multiply_planes(partial, 0, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) acc[i / 4][i % 4] += partial[i / 4][i % 4];
  }
}

// Converts an accumulator to an A operand. Its two halves side by side already have that register layout.
template <int kPlanes>
__device__ __forceinline__ OperandFragment<kPlanes> convert_to_operand(const AccumulatorFragment& acc) {
  unsigned words[4][kPlanes];
#pragma unroll
  for (int i = 0; i < 4; ++i) split_into_planes({acc[i / 2][i % 2 * 2], acc[i / 2][i % 2 * 2 + 1]}, words[i]);
  OperandFragment<kPlanes> operand;
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) operand.planes[p] = {words[0][p], words[1][p], words[2][p], words[3][p]};
  return operand;
}

__device__ __forceinline__ bool has_anchors(const XdomParams& params, int m_block) {
  return m_block * kBlockM < params.anchor_end && params.anchor_start < (m_block + 1) * kBlockM;
}

// blockIdx.y is the split of the candidates, and blockIdx.z the chunk of the width whose gradient the block computes.
// A lane holds two rows of each accumulator, mi = 0 and mi = 1.
template <class Traits>
struct MainloopSm80 {
  static constexpr int kPlanes = Traits::kPlanes;
  static constexpr int kKTiles = Traits::kKTiles;
  static constexpr int kBlockN = Traits::kBlockN;
  static constexpr int kNFragments = Traits::kNFragments;
  using Operand = OperandFragment<kPlanes>;

  const XdomParams& params;
  const WorkspaceSm80& workspace;
  const int m_fragment;  // the warp's packed rows start at 16 * m_fragment
  RowMetadata row_metadata[2];
  AccumulatorFragment acc_s[kNFragments] = {};  // the similarities of the current tile
  const uint4* smem_stage;

  __device__ __forceinline__ MainloopSm80(const XdomParams& params, const WorkspaceSm80& workspace, int m_block)
      : params(params), workspace(workspace), m_fragment(m_block * kNWarps + threadIdx.x / 32) {
#pragma unroll
    for (int mi = 0; mi < 2; ++mi) {
      row_metadata[mi] = workspace.metadata[get_row_index(mi)];
      if (row_metadata[mi].label == kDeletedId) row_metadata[mi].label = kUnmatchedId;
    }
  }

  __device__ __forceinline__ int get_row_index(int mi) const { return m_fragment * 16 + get_lane_index() / 4 + 8 * mi; }

  // Returns this lane's pointer to the warp's own rows, starting at k-tile `k_tile` of the width.
  __device__ __forceinline__ const uint4* get_a_pointer(int k_tile) const {
    const int64_t fragment = int64_t(m_fragment) * workspace.chunk_count * kKTiles + k_tile;
    return workspace.packed_a + fragment * kPlanes * 32 + get_lane_index();
  }

  // Loads a fragment of the current tile, to be reduced over the width or, if kTransposed, over the candidates.
  template <bool kTransposed>
  __device__ __forceinline__ Operand load_b(int n_fragment, int k_tile) const {
    const int lane = get_lane_index();
    const int offset = kTransposed ? (lane & 7) | (lane & 8) << 1 | (lane & 16) >> 1 : lane;
    Operand operand;
#pragma unroll
    for (int p = 0; p < kPlanes; ++p)
      operand.planes[p] =
          ldmatrix_x4<kTransposed>(smem_stage + offset + ((n_fragment * kKTiles + k_tile) * kPlanes + p) * 32);
    return operand;
  }

  template <bool kIsBackward>
  __device__ __forceinline__ void copy_tile_async(int n_block, int chunk, uint4* stage) const {
    const uint4* source = workspace.packed_b + (int64_t(n_block) * workspace.chunk_count + chunk) * Traits::kChunkSize;
    source += threadIdx.x;
    stage += threadIdx.x;
#pragma unroll
    for (int offset = 0; offset < Traits::kChunkSize; offset += kNThreads) cp_async(stage + offset, source + offset);
    if (threadIdx.x >= kBlockN) return;
    const int candidate = n_block * kBlockN + threadIdx.x;
    cp_async(stage + Traits::kChunkSize, reinterpret_cast<const uint4*>(workspace.metadata + candidate));
    if (kIsBackward)
      cp_async(stage + Traits::kChunkSize + kBlockN,
               reinterpret_cast<const uint4*>(workspace.backward_stats + candidate));
  }

  // Whether a chunk holds only zero padding from `k_tile` on. Two planes test this every 64 columns, mainly for the
  // branch: in straight-line code the compiler postpones the additions in `gemm` until registers spill.
  __device__ __forceinline__ bool is_padding(int chunk, int k_tile) const {
    return kPlanes == 2 && k_tile % 4 == 0 && k_tile > 0 &&
           k_tile * 16 >= int(params.batch.z.width) - chunk * Traits::kChunkWidth;
  }

  // acc_s += (the warp's rows) (the tile's candidates)^T, over one chunk of the width.
  __device__ __forceinline__ void accumulate_similarities(int chunk) {
    const uint4* a_pointer = get_a_pointer(chunk * kKTiles);
#pragma unroll
    for (int k = 0; k < kKTiles; k += 2) {
      if (is_padding(chunk, k)) break;
      Operand a[2];
#pragma unroll
      for (int i = 0; i < 2 * kPlanes; ++i)
        a[i / kPlanes].planes[i % kPlanes] = __ldg(a_pointer + (k * kPlanes + i) * 32);
#pragma unroll
      for (int n = 0; n < kNFragments; ++n) gemm(acc_s[n], a, {load_b<false>(n, k), load_b<false>(n, k + 1)});
    }
  }

  // acc_grad += acc_s (the tile's candidates), over chunk blockIdx.z of the width.
  __device__ __forceinline__ void accumulate_grad(AccumulatorFragment (&acc_grad)[kKTiles]) const {
#pragma unroll
    for (int n = 0; n < kNFragments; n += 2) {
      const Operand a[2] = {convert_to_operand<kPlanes>(acc_s[n]), convert_to_operand<kPlanes>(acc_s[n + 1])};
#pragma unroll
      for (int k = 0; k < kKTiles; ++k) {
        if (is_padding(blockIdx.z, k)) break;
        gemm(acc_grad[k], a, {load_b<true>(n, k), load_b<true>(n + 1, k)});
      }
    }
  }

  // Calls process_tile(n_block) for this split's tiles among the packed rows [n_start, n_end), with the products in
  // acc_s and chunk blockIdx.z in shared memory. Every thread of the block must call it.
  template <bool kIsBackward, class ProcessTile>
  __device__ __forceinline__ void for_each_tile(int n_start, int n_end, ProcessTile process_tile) {
    const int n_block_end = (n_end + kBlockN - 1) / kBlockN;
    const int last_chunk = blockIdx.z;
    const auto get_next_chunk = [&](int chunk) { return chunk + 1 == workspace.chunk_count ? 0 : chunk + 1; };
    int n_block = n_start / kBlockN + blockIdx.y;
    int chunk = get_next_chunk(last_chunk);
    int stage_offset = 0;
    if (n_block < n_block_end) copy_tile_async<kIsBackward>(n_block, chunk, get_dynamic_smem());
#pragma unroll 1
    while (n_block < n_block_end) {
      const int next_n_block = chunk == last_chunk ? n_block + gridDim.y : n_block;
      smem_stage = get_dynamic_smem() + stage_offset;
      if (get_stage_count() == 2) stage_offset = Traits::kStageSize - stage_offset;
      cp_async_wait_all();
      __syncthreads();  // this stage is complete, and no warp still reads the other stage
      if (get_stage_count() == 2 && next_n_block < n_block_end)
        copy_tile_async<kIsBackward>(next_n_block, get_next_chunk(chunk), get_dynamic_smem() + stage_offset);
      accumulate_similarities(chunk);
      if (chunk == last_chunk) {
        process_tile(n_block);
#pragma unroll
        for (int i = 0; i < 8 * kNFragments; ++i) acc_s[i / 8][i / 4 % 2][i % 4] = 0;
      }
      if (get_stage_count() == 1 && next_n_block < n_block_end) {
        __syncthreads();  // no warp still reads the only stage
        copy_tile_async<kIsBackward>(next_n_block, get_next_chunk(chunk), get_dynamic_smem());
      }
      n_block = next_n_block;
      chunk = get_next_chunk(chunk);
    }
  }

  // Replaces each of the lane's elements of acc_s by function(mi, its WeightedLogit, the candidate's BackwardStats).
  // The BackwardStats are defined only in the backward pass.
  template <class Function>
  __device__ __forceinline__ void transform_logits(int n_block, Function function) {
    const int lane_column = get_lane_index() % 4 * 2;
    const uint4* smem_metadata = smem_stage + Traits::kChunkSize + lane_column;
    const int diagonal_column = get_row_index(0) - n_block * kBlockN - lane_column;
#pragma unroll
    for (int ni = 0; ni < kBlockN / 4; ++ni) {
      const int column = ni / 2 * 8 + ni % 2;
      const RowMetadata candidate = *reinterpret_cast<const RowMetadata*>(smem_metadata + column);
      const BackwardStats candidate_stats = *reinterpret_cast<const BackwardStats*>(smem_metadata + kBlockN + column);
#pragma unroll
      for (int mi = 0; mi < 2; ++mi) {
        const RowMetadata& row = row_metadata[mi];
        float& element = acc_s[ni / 4][ni / 2 % 2][2 * mi + ni % 2];
        const float similarity = element * (row.logit_scale * candidate.logit_scale) + candidate.logit_bias;
        const auto pair =
            mask_and_weight_logit(similarity, candidate.label == row.label, candidate.domain == row.domain,
                                  diagonal_column != column - 8 * mi, params);
        element = function(mi, pair, candidate_stats);
      }
    }
  }

  // Calls function(mi, element) for each of the lane's elements of acc_s.
  template <class Function>
  __device__ __forceinline__ void for_each_element(Function function) const {
#pragma unroll
    for (int i = 0; i < 8 * kNFragments; ++i) function(i / 2 % 2, acc_s[i / 8][i / 4 % 2][i % 4]);
  }
};

}  // namespace refimpl
