// The pairs of an anchor and a reference row, on a CPU.
//
// As in flash-attention, one pass over the reference rows computes both the online softmax and the softmax-weighted sum
// of the rows, which is the anchor's gradient up to a factor. That is 4 N M d operations, with memory independent of M.
// The positives' terms are linear in the reference rows, so they come from the sums of each class's rows.
#pragma once

#include <vector>

#include "gemm.h"
#include "parallel.h"
#include "rows.h"

namespace refimpl {

class ReferenceKernel {
 public:
  // `labels` and `domains` are the batch's 32-bit ids, from `id_map`.
  ReferenceKernel(const XdomParams& params, Runtime& runtime, const IdMap& id_map, const int32_t* labels,
                  const int32_t* domains)
      : params(params), runtime(runtime), id_map(id_map) {
    const int64_t sum_size = params.batch.grad ? split_count * padded_anchors * padded_width : 0;
    runtime.allocate_workspace([&](auto reserve) {
      reserve(anchor_panels, padded_anchors * padded_width);
      reserve(anchor_labels, padded_anchors);
      reserve(anchor_domains, padded_anchors);
      reserve(states, split_count * padded_anchors / kLanes);
      reserve(softmax_sums, sum_size);
      reserve(positive_sums, padded_anchors * padded_width);
      reserve(thread_scratch, thread_count * scratch_size);
    });
    for (int64_t anchor = 0; anchor < padded_anchors; ++anchor) {
      const int64_t row = params.anchor_start + anchor;
      const bool is_active = anchor < anchor_count && labels[row] != kDeletedId;
      anchor_labels[anchor] = is_active ? labels[row] : kUnmatchedId;
      anchor_domains[anchor] = is_active ? domains[row] : 0;
      if (is_active) anchor_blocks[anchor / kAnchorBlock].insert(labels[row], domains[row]);
    }
  }

  void run_forward() {
    parallel_for(runtime, thread_count, padded_anchors / kPanel,
                 [&](int64_t panel, int thread) { pack_anchors(panel * kPanel, get_scratch(thread)); });
    parallel_for(runtime, thread_count, anchor_block_count * split_count, [&](int64_t item, int thread) {
      forward_split(item / split_count, item % split_count, get_scratch(thread));
    });
    parallel_for(runtime, thread_count, anchor_block_count,
                 [&](int64_t block, int thread) { combine_splits(block, get_scratch(thread)); });
  }

  bool has_non_finite_row() const { return found_non_finite_row; }

  // Returns the state of the batch row `row`, an anchor, over all reference rows.
  OnlineSoftmaxState<float> get_state(int64_t row) const {
    const int64_t anchor = row - params.anchor_start;
    return get_lane(states[anchor / kLanes], anchor % kLanes);
  }

  // Writes the sum over reference rows of compute_logit_grad * (the unit row), [padded_width], for the anchor `row`.
  void compute_anchor_grad(int64_t row, AnchorStats<float> stats, float* grad) const {
    const int64_t anchor = row - params.anchor_start;
    const float softmax_scale = stats.mean_alpha * fast_exp2(get_state(row).row_max - stats.lse);
    const float* softmax_sum = softmax_sums + (anchor - anchor % kPanel) * padded_width + anchor % kPanel;
    const float* positive_sum = positive_sums + anchor * padded_width;
    SimdLoop::for_each(padded_width, [=](int64_t k) {
      grad[k] = softmax_scale * softmax_sum[k * kPanel] - stats.inverse_positive_count * positive_sum[k];
    });
  }

  // Writes params.reference.grad. `batch_stats` has an entry for each batch row.
  void run_backward(const AnchorStats<float>* batch_stats, double anchor_scale) {
    AnchorStats<FloatVector>* stats = runtime.allocate_array<AnchorStats<FloatVector>>(padded_anchors / kLanes);
    for (int64_t anchor = 0; anchor < padded_anchors; ++anchor)
      set_lane(stats[anchor / kLanes], anchor % kLanes,
               anchor < anchor_count ? batch_stats[params.anchor_start + anchor] : make_inactive_stats());
    float* column_panels = runtime.allocate_array<float>(padded_anchors * padded_width);
    for (int64_t anchor = 0; anchor < padded_anchors; anchor += kPanel)
      for (int64_t column = 0; column < padded_width; column += kPanel)
        transpose(anchor_panels + anchor * padded_width + column * kPanel, kPanel,
                  column_panels + column * padded_anchors + anchor * kPanel, kPanel, kPanel, kPanel);
    parallel_for(runtime, thread_count, tile_count, [&](int64_t tile, int thread) {
      backward_tile(tile * kTileRows, stats, column_panels, anchor_scale, get_scratch(thread));
    });
  }

 private:
  static constexpr int64_t kTileRows = 128;     // reference rows that are normalised at a time
  static constexpr int64_t kAnchorBlock = 256;  // anchors that share one pass over the reference rows
  static constexpr int64_t kMinWorkItems = 16;  // fixed, so that results do not depend on the thread count
  using SoftmaxState = OnlineSoftmaxState<FloatVector>;

  // The sums of the reference rows, for each class and each (class, domain) among a block's anchors.
  struct ClassSums {
    std::unordered_map<int64_t, int64_t> slots;
    std::vector<std::vector<float>> sums;  // [split_count][slots, padded_width]
    std::vector<std::vector<float>> counts;  // [split_count][slots]

    static int64_t make_key(int32_t label, int32_t domain = kUnmatchedId) {
      return int64_t(uint64_t(uint32_t(label)) << 32 | uint32_t(domain));
    }

    void insert(int32_t label, int32_t domain) {
      slots.try_emplace(make_key(label), slots.size());
      slots.try_emplace(make_key(label, domain), slots.size());
    }
  };

  // kTileRows unit reference rows, with their ids and scales.
  struct ReferenceTile {
    float* rows;  // [kTileRows, row_stride]
    int64_t row_count;  // padded to a multiple of kMicroRows
    int32_t labels[kTileRows];
    int32_t domains[kTileRows];
    RowScale scales[kTileRows];
  };

  const XdomParams params;
  Runtime& runtime;
  const IdMap& id_map;
  const float softmax_scale = params.get_inverse_temperature() / kLn2;
  const int64_t width = params.batch.z.width;
  const int64_t padded_width = round_up(width, kPanel);
  const int64_t row_stride = padded_width + kLanes;  // a power of two would map every row to the same cache sets
  const int64_t anchor_count = params.anchor_end - params.anchor_start;
  const int64_t padded_anchors = round_up(maximum<int64_t>(anchor_count, 1), kPanel);
  const int64_t anchor_block_count = ceil_div(padded_anchors, kAnchorBlock);
  const int64_t tile_count = ceil_div(params.reference.row_count, kTileRows);
  const int64_t split_count = minimum(ceil_div(kMinWorkItems, anchor_block_count), ceil_div(tile_count, 8));
  const int64_t scratch_size = kTileRows * (2 * row_stride + kAnchorBlock + kLanes);
  const int thread_count =
      tile_count * kTileRows * padded_anchors * (width + 32) < (1 << 22) ? 1 : runtime.thread_count;

  float* anchor_panels = nullptr;  // the unit anchors: [padded_anchors / kPanel, padded_width, kPanel]
  int32_t* anchor_labels = nullptr;
  int32_t* anchor_domains = nullptr;
  SoftmaxState* states = nullptr;  // [split_count, padded_anchors / kLanes]; combine_splits merges them into split 0
  float* softmax_sums = nullptr;   // of exp2(logit - row_max) * row: [split_count] times the layout of anchor_panels
  float* positive_sums = nullptr;  // of alpha * row: [padded_anchors, padded_width]
  float* thread_scratch = nullptr;
  std::vector<ClassSums> anchor_blocks{size_t(anchor_block_count),
                                       ClassSums{{}, std::vector<std::vector<float>>(split_count),
                                                 std::vector<std::vector<float>>(split_count)}};
  std::atomic<bool> found_non_finite_row{false};

  float* get_scratch(int thread) const { return thread_scratch + thread * scratch_size; }

  RowBlock get_anchor_block(int64_t index) const {
    return {index * kAnchorBlock, minimum(kAnchorBlock, padded_anchors - index * kAnchorBlock)};
  }

  void pack_anchors(int64_t start, float* rows) {
    for (int64_t row = 0; row < kPanel; ++row)
      load_unit_row(params.batch, params.anchor_start + start + row, padded_width, rows + row * row_stride);
    transpose(rows, row_stride, anchor_panels + start * padded_width, kPanel, kPanel, padded_width);
  }

  void load_tile(int64_t start, ReferenceTile& tile) {
    const RowSet reference = params.reference;
    tile.row_count = round_up(minimum(kTileRows, reference.row_count - start), kMicroRows);
    for (int64_t row = 0; row < tile.row_count; ++row) {
      const bool is_deleted = reference.is_deleted(start + row);
      tile.labels[row] = is_deleted ? kDeletedId : id_map.find(reference.labels[start + row]);
      tile.domains[row] = is_deleted ? 0 : id_map.find(reference.domains[start + row]);
      tile.scales[row] = load_unit_row(reference, start + row, padded_width, tile.rows + row * row_stride);
      if (std::isnan(tile.scales[row].residual_scale)) found_non_finite_row = true;
    }
  }

  // similarities[tile.row_count, kPanel] = (the tile's rows) (the kPanel anchors from `anchor` on)^T
  HOST_DEVICE_INLINE void compute_similarities(const ReferenceTile& tile, int64_t anchor, float* similarities,
                                               int64_t stride) const {
    for (int64_t k = 0; k < width; k += 2 * kBlockK)
      for (int64_t row = 0; row < tile.row_count; row += kMicroRows)
        gemm_microkernel<Float32Format>(tile.rows + row * row_stride + k, row_stride, 1,
                                        anchor_panels + anchor * padded_width + k * kPanel,
                                        minimum(2 * kBlockK, width - k), similarities + row * stride, stride, k > 0);
  }

  // The logits of one reference row and the kLanes anchors from `anchor` on.
  HOST_DEVICE_INLINE WeightedLogit<FloatVector> compute_logits(FloatVector cosine, const ReferenceTile& tile,
                                                               int64_t row, int64_t anchor) const {
    const IntVector same_class = load<IntVector>(anchor_labels + anchor) == tile.labels[row];
    const IntVector same_domain = load<IntVector>(anchor_domains + anchor) == tile.domains[row];
    const IntVector is_candidate = IntVector{} + tile.labels[row] != kDeletedId;
    return mask_and_weight_logit(cosine * softmax_scale, same_class, same_domain, is_candidate, params);
  }

  void forward_split(int64_t block_index, int64_t split, float* scratch) {
    const RowBlock block = get_anchor_block(block_index);
    SoftmaxState* split_states = states + split * padded_anchors / kLanes;
    std::fill_n(split_states + block.start / kLanes, block.size / kLanes, SoftmaxState::make_empty());
    float* split_sums = params.batch.grad ? softmax_sums + split * padded_anchors * padded_width : nullptr;
    if (split_sums) std::fill_n(split_sums + block.start * padded_width, block.size * padded_width, 0.f);
    ClassSums& class_sums = anchor_blocks[block_index];
    class_sums.sums[split].resize(class_sums.slots.size() * padded_width);
    class_sums.counts[split].resize(class_sums.slots.size());

    ReferenceTile tile{scratch};
    float* probabilities = scratch + kTileRows * row_stride;  // [kTileRows, kPanel], not normalised
    for (int64_t index = tile_count * split / split_count; index < tile_count * (split + 1) / split_count; ++index) {
      load_tile(index * kTileRows, tile);
      add_to_class_sums(tile, class_sums, split);
      for (int64_t anchor = block.start; anchor < block.start + block.size; anchor += kPanel) {
        float* sums = split_sums ? split_sums + anchor * padded_width : nullptr;
        compute_similarities(tile, anchor, probabilities, kPanel);
        for (int lane = 0; lane < kPanel; lane += kLanes)
          update_online_softmax(tile, anchor + lane, split_states[(anchor + lane) / kLanes], probabilities + lane,
                                sums ? sums + lane : nullptr);
        for (int64_t k = 0; sums && k < width; k += kMicroRows)
          gemm_microkernel<Float32Format>(tile.rows + k, 1, row_stride, probabilities, tile.row_count,
                                          sums + k * kPanel, kPanel, true);
      }
    }
  }

  void add_to_class_sums(const ReferenceTile& tile, ClassSums& class_sums, int64_t split) const {
    for (int64_t row = 0; row < tile.row_count; ++row)
      for (const int64_t key :
           {ClassSums::make_key(tile.labels[row]), ClassSums::make_key(tile.labels[row], tile.domains[row])}) {
        const auto entry = class_sums.slots.find(key);
        if (entry == class_sums.slots.end()) break;
        float* sum = class_sums.sums[split].data() + entry->second * padded_width;
        const float* values = tile.rows + row * row_stride;
        SimdLoop::for_each(padded_width, [=](int64_t k) { sum[k] += values[k]; });
        class_sums.counts[split][entry->second] += 1;
      }
  }

  // Converts kLanes columns of `values` from similarities to exp2(logit - row_max), and rescales `sums` to match.
  HOST_DEVICE_INLINE void update_online_softmax(const ReferenceTile& tile, int64_t anchor, SoftmaxState& state,
                                                float* values, float* sums) const {
    FloatVector row_max = state.row_max;
    for (int64_t row = 0; row < tile.row_count; ++row) {
      const FloatVector logit = compute_logits(load(values + row * kPanel), tile, row, anchor).logit;
      store(values + row * kPanel, logit);
      row_max = maximum(row_max, logit);
    }
    FloatVector row_sum{};
    for (int64_t row = 0; row < tile.row_count; ++row) {
      const FloatVector exponential = fast_exp2(load(values + row * kPanel) - row_max);
      store(values + row * kPanel, exponential);
      row_sum += exponential;
    }
    const FloatVector correction = fast_exp2(state.row_max - row_max);
    state.row_sum = state.row_sum * correction + row_sum;
    state.row_max = row_max;
    if (!sums || horizontal_sum(correction) == kLanes) return;
    for (int64_t k = 0; k < width; ++k) store(sums + k * kPanel, load(sums + k * kPanel) * correction);
  }

  // Merges the splits of one anchor block into split 0, and adds the positives.
  void combine_splits(int64_t block_index, float* unit_anchor) {
    const RowBlock block = get_anchor_block(block_index);
    ClassSums& class_sums = anchor_blocks[block_index];
    std::vector<float>& sums = class_sums.sums[0];
    std::vector<float>& counts = class_sums.counts[0];
    for (int64_t split = 1; split < split_count; ++split) {
      for (size_t index = 0; index < sums.size(); ++index) sums[index] += class_sums.sums[split][index];
      for (size_t index = 0; index < counts.size(); ++index) counts[index] += class_sums.counts[split][index];
      for (int64_t anchor = block.start; anchor < block.start + block.size; anchor += kLanes)
        merge_split(anchor, split);
    }
    const float alpha = params.alpha;
    for (int64_t anchor = block.start; anchor < block.start + block.size; ++anchor) {
      float* positive_sum = positive_sums + anchor * padded_width;
      if (anchor_labels[anchor] == kUnmatchedId) {
        std::fill_n(positive_sum, padded_width, 0.f);
        continue;
      }
      const int64_t class_slot = class_sums.slots.at(ClassSums::make_key(anchor_labels[anchor]));
      const int64_t domain_slot =
          class_sums.slots.at(ClassSums::make_key(anchor_labels[anchor], anchor_domains[anchor]));
      const float* class_sum = sums.data() + class_slot * padded_width;
      const float* domain_sum = sums.data() + domain_slot * padded_width;
      SimdLoop::for_each(padded_width,
                         [=](int64_t k) { positive_sum[k] = domain_sum[k] + alpha * (class_sum[k] - domain_sum[k]); });
      load_unit_row(params.batch, params.anchor_start + anchor, padded_width, unit_anchor);
      const float dot = SimdLoop::reduce_sum(padded_width, [=](int64_t k) { return unit_anchor[k] * positive_sum[k]; });
      SoftmaxState& state = states[anchor / kLanes];
      state.positive_logit_sum[anchor % kLanes] = dot * softmax_scale;
      state.alpha_sum[anchor % kLanes] = counts[domain_slot] + alpha * (counts[class_slot] - counts[domain_slot]);
      state.positive_count[anchor % kLanes] = counts[class_slot];
    }
  }

  // Merges one split of the kLanes anchors from `anchor` on into split 0.
  void merge_split(int64_t anchor, int64_t split) {
    SoftmaxState& state = states[anchor / kLanes];
    const SoftmaxState& split_state = states[(split * padded_anchors + anchor) / kLanes];
    const FloatVector previous_max = state.row_max;
    state.merge(split_state);
    if (!params.batch.grad) return;
    const FloatVector correction = fast_exp2(previous_max - state.row_max);
    const FloatVector split_correction = fast_exp2(split_state.row_max - state.row_max);
    float* sums = softmax_sums + (anchor - anchor % kPanel) * padded_width + anchor % kPanel;
    const float* split_sums = sums + split * padded_anchors * padded_width;
    for (int64_t k = 0; k < width; ++k)
      store(sums + k * kPanel, load(sums + k * kPanel) * correction + load(split_sums + k * kPanel) * split_correction);
  }

  // Writes the gradient of the reference rows from `start` on. `column_panels` holds the unit anchors as
  // [padded_width / kPanel, padded_anchors, kPanel].
  void backward_tile(int64_t start, const AnchorStats<FloatVector>* stats, const float* column_panels,
                     double anchor_scale, float* scratch) {
    constexpr int64_t kGradTileStride = kAnchorBlock + kLanes;
    ReferenceTile tile{scratch};
    float* accumulator = scratch + kTileRows * row_stride;
    float* grad_tile = accumulator + kTileRows * row_stride;
    load_tile(start, tile);
    for (int64_t block_index = 0; block_index < anchor_block_count; ++block_index) {
      const RowBlock block = get_anchor_block(block_index);
      for (int64_t column = 0; column < block.size; column += kPanel)
        compute_similarities(tile, block.start + column, grad_tile + column, kGradTileStride);
      for (int64_t row = 0; row < tile.row_count; ++row)
        for (int64_t column = 0; column < block.size; column += kLanes) {
          float* values = grad_tile + row * kGradTileStride + column;
          const auto pair = compute_logits(load(values), tile, row, block.start + column);
          const AnchorStats<FloatVector>& anchor = stats[(block.start + column) / kLanes];
          const FloatVector probability = fast_exp2(pair.logit - anchor.lse);
          store(values, anchor.mean_alpha * probability - pair.alpha * anchor.inverse_positive_count);
        }
      for (int64_t column = 0; column < padded_width; column += kPanel)
        for (int64_t row = 0; row < tile.row_count; row += kMicroRows)
          gemm_microkernel<Float32Format>(grad_tile + row * kGradTileStride, kGradTileStride, 1,
                                          column_panels + column * padded_anchors + block.start * kPanel, block.size,
                                          accumulator + row * row_stride + column, row_stride, block_index > 0);
    }
    for (int64_t row = 0; row < minimum(kTileRows, params.reference.row_count - start); ++row) {
      const float* unit_row = tile.rows + row * row_stride;
      const float* sum = accumulator + row * row_stride;
      const float radial = SimdLoop::reduce_sum(width, [=](int64_t k) { return unit_row[k] * sum[k]; });
      const float output_scale = anchor_scale * tile.scales[row].get_inverse_norm() * params.get_inverse_temperature();
      float* grad = params.reference.grad + (start + row) * width;
      SimdLoop::for_each(width, [=](int64_t k) { grad[k] = (sum[k] - radial * unit_row[k]) * output_scale; });
    }
  }
};

}  // namespace refimpl
