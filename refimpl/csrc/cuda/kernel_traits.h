// Tile sizes and packed operand layouts of the mma.sync kernels, for sm_75 and later.
//
// The tensor cores multiply float16. A row times its pow2_scale is exact in float16 for 16-bit input, and has TF32's
// precision for float32 input. For full float32 accuracy a value is split into two float16 planes, high and low, whose
// three leading products keep 22 bits.
#pragma once

#include "workspace.h"

namespace refimpl {

// A fragment is a 16 x 16 matrix held by a warp. A k-tile is 16 columns of the width, and a chunk is kKTiles k-tiles.
template <int kPlanes_, int kKTiles_>
struct KernelTraits {
  static constexpr int kPlanes = kPlanes_;
  static constexpr int kKTiles = kKTiles_;
  static constexpr int kChunkWidth = 16 * kKTiles;
  static constexpr int kBlockN = 64 / kPlanes;  // candidates per tile
  static constexpr int kNFragments = kBlockN / 16;

  // In units of uint4. A pipeline stage holds one chunk of a tile, then its RowMetadata, then its BackwardStats.
  static constexpr int kChunkSize = kNFragments * kKTiles * kPlanes * 32;
  static constexpr int kStageSize = kChunkSize + 2 * kBlockN;

  // Resident blocks per SM, which set the register budget.
  static constexpr int kForwardBlocksPerSm = 2;
  static constexpr int kBackwardBlocksPerSm = 1;

  static_assert(kBlockM == 16 * kNWarps, "a warp owns 16 rows");
};

struct WorkspaceSm80 : RowWorkspace {
  using RowWorkspace::RowWorkspace;

  int chunk_count;
  int packed_a_rows;  // the rows that are an A operand: the batch, and the reference rows if they require a gradient
  uint4* packed_a;    // [packed_a_rows / 16, k-tiles of the width, planes, 32 lanes], in mma's register layout
  uint4* packed_b;    // [tiles, chunks, kNFragments, kKTiles, planes, 4 matrices, 8 rows], for ldmatrix_x4
};

// A lane's part of a fragment. Columns 8 h to 8 h + 7 of an accumulator are in [h].
template <int kPlanes>
struct OperandFragment {
  uint4 planes[kPlanes];
};
using AccumulatorFragment = float[2][4];

// Converts two floats to one word of each plane.
template <int kPlanes>
__device__ __forceinline__ void split_into_planes(float2 values, unsigned (&words)[kPlanes]) {
  words[0] = pack_half2(values);
  if constexpr (kPlanes == 2) {
    const float2 high = unpack_half2(words[0]);
    words[1] = pack_half2({values.x - high.x, values.y - high.y});
  }
}

}  // namespace refimpl
