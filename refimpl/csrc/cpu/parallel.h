// Parallel loops whose results do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <atomic>

#include "../common.h"

namespace refimpl {

// Calls function(item, thread) for each item. `thread` is below thread_count, and unique among concurrent calls.
template <class Function>
void parallel_for(Runtime& runtime, int thread_count, int64_t item_count, Function function) {
  if (thread_count == 1 || item_count <= 1) {
    for (int64_t item = 0; item < item_count; ++item) function(item, 0);
    return;
  }
  std::atomic<int64_t> next_item{0};
  std::atomic<int> next_thread{0};
  auto process_items = [&] {
    const int thread = next_thread++;
    for (int64_t item = next_item++; item < item_count; item = next_item++) function(item, thread);
  };
  const auto call = [](void* context) { (*static_cast<decltype(process_items)*>(context))(); };
  runtime.run_on_threads(int(std::min<int64_t>(thread_count, item_count)), call, &process_items);
}

// Calls function(i, j, pair_index, thread) for each pair of blocks i <= j < block_count, in round-robin order. Pairs
// with equal (i + j) % block_count share no block, so they run in parallel without locks.
template <class Function>
void parallel_for_pairs(Runtime& runtime, int thread_count, int64_t block_count, Function function) {
  int64_t pair_offset = 0;
  for (int64_t round = 0; round < block_count; ++round) {
    const int64_t low_count = round / 2 + 1;                       // pairs with i + j == round
    const int64_t high_count = (round + block_count) / 2 - round;  // pairs with i + j == round + block_count
    parallel_for(runtime, thread_count, low_count + high_count, [&](int64_t item, int thread) {
      const int64_t i = item < low_count ? item : round + 1 + item - low_count;
      function(i, (round + block_count - i) % block_count, pair_offset + item, thread);
    });
    pair_offset += low_count + high_count;
  }
}

}  // namespace refimpl
