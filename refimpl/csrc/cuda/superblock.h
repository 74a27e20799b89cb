// Divides the upper triangle of a symmetric matrix of tiles into superblocks, each of which fits in scratch memory.
#pragma once

#include "../common.h"

namespace refimpl {

struct TileRange {
  int start;
  int count;
};

// If the two ranges are equal, it holds only the tiles on or above the diagonal.
struct Superblock {
  TileRange rows;
  TileRange columns;

  HOST_DEVICE_INLINE bool is_diagonal() const { return rows.start == columns.start; }
  HOST_DEVICE_INLINE int get_tile_count() const {
    return is_diagonal() ? rows.count * (rows.count + 1) / 2 : rows.count * columns.count;
  }

  // The gradient of a row tile sums over the superblock's columns, and that of a column tile over its rows.
  HOST_DEVICE_INLINE int get_output_count() const { return is_diagonal() ? rows.count : rows.count + columns.count; }
  HOST_DEVICE_INLINE int get_output_tile(int output) const {
    return output < rows.count ? rows.start + output : columns.start + output - rows.count;
  }
  HOST_DEVICE_INLINE TileRange get_candidates(int output) const { return output < rows.count ? columns : rows; }
};

// Returns the size, at most `max_size`, that divides `tile_count` tiles most evenly.
inline int choose_superblock_size(int tile_count, int max_size) {
  return int(ceil_div(tile_count, ceil_div(tile_count, max_size)));
}

// The first superblock that has a given tile as an output is a diagonal one.
template <class Function>
void for_each_superblock(int tile_count, int size, Function function) {
  const auto get_range = [&](int start) { return TileRange{start, minimum(size, tile_count - start)}; };
  for (int column_start = 0; column_start < tile_count; column_start += size)
    for (int row_start = column_start; row_start >= 0; row_start -= size)
      function(Superblock{get_range(row_start), get_range(column_start)});
}

}  // namespace refimpl
