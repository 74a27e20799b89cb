// The choice of how many blocks share the candidates of one row block.
#pragma once

#include "../common.h"

namespace refimpl {

// Returns the number of splits of `tile_count` tiles that minimises the estimated time of `block_count` blocks.
// `wave_size` blocks run at once, and `splits_per_tile_time` splits are combined in the time that one tile takes.
inline int choose_split_count(int64_t block_count, int64_t wave_size, int64_t tile_count, int splits_per_tile_time) {
  block_count = maximum<int64_t>(block_count, 1);
  const auto estimate_time = [&](int split_count) {
    const int64_t wave_count = ceil_div(block_count * split_count, wave_size);
    return splits_per_tile_time * wave_count * ceil_div(tile_count, split_count) + split_count;
  };
  const int64_t max_split_count = minimum(ceil_div(2 * wave_size, block_count), tile_count);  // bounds the memory
  int best = 1;
  for (int split_count = 2; split_count <= max_split_count; ++split_count)
    if (estimate_time(split_count) < estimate_time(best)) best = split_count;
  return best;
}

}  // namespace refimpl
