// FOND's loss on a CPU.
//
// The batch's similarity matrix is visited tile by tile, once for the online softmax and once for the gradient. It is
// symmetric, so tile (I, J) serves both of its blocks and only I <= J is computed: 4 N^2 d operations, where autograd
// needs 6, and 3 where the tiles are cached between the passes.
//
// In general a tile holds logits, and each anchor subtracts its row_max. At ordinary temperatures nothing can overflow
// without that, and a tile holds exp2(logit) instead: one exponential per pair in place of four.
#include <array>
#include <numeric>
#include <optional>

#include "../task_math.h"
#include "../xdom_math.h"
#include "gemm.h"
#include "parallel.h"
#include "reference.h"
#include "rows.h"

namespace refimpl {
namespace {

constexpr int64_t kTileCacheBytes =
    28 << 20;  // from 32 MiB on, malloc maps new pages, which costs more than recomputing
constexpr int64_t kMaxTileSize = 256;

int64_t choose_tile_size(int64_t row_count) {
  if (row_count <= 128) return 32;
  if (row_count <= 768) return 64;
  return row_count <= 6144 ? 128 : kMaxTileSize;
}

template <class Format>
class XdomKernel {
  static constexpr int kValuesPerWord = Format::kValuesPerWord;
  using SoftmaxState = OnlineSoftmaxState<FloatVector>;

 public:
  XdomKernel(const XdomParams& params, Runtime& runtime) : params(params), runtime(runtime) {
    const bool has_grad = batch.grad != nullptr;
    runtime.allocate_workspace([&](auto reserve) {
      reserve(row_panels, padded_rows * word_count);
      reserve(column_panels, has_grad ? padded_rows * word_count : 0);
      reserve(grad_accumulator, has_grad ? padded_rows * padded_width : 0);
      reserve(thread_scratch, thread_count * scratch_size);
      reserve(softmax_states, padded_rows / kLanes);
      reserve(anchor_stats, padded_rows / kLanes);
      reserve(row_stats, padded_rows);
      reserve(radial_sums, block_count);
      reserve(row_scales, padded_rows);
      reserve(logit_scales, padded_rows);
      reserve(labels, padded_rows);
      reserve(domains, padded_rows);
      reserve(cross_entropy, padded_rows);
    });
    tile_cache = runtime.allocate_array<float>(cached_tile_count * tile_size * tile_size);
  }

  void run() {
    map_ids_to_int32();
    parallel_for_with_scratch(padded_rows / kPanel,
                              [&](int64_t panel, float* scratch) { normalize_and_pack(panel * kPanel, scratch); });
    for_each_tile(
        [&](RowBlock i, RowBlock j, float* tile, bool, float* scratch) { forward_tile(i, j, tile, scratch); });
    if (params.reference.row_count > 0)
      reference_kernel.emplace(params, runtime, id_map, labels, domains).run_forward();
    const LossGradScales grad_scales = finalize_loss(params, finalize_rows());
    if (!batch.grad) return;
    for_each_tile([&](RowBlock i, RowBlock j, float* tile, bool is_cached, float* scratch) {
      backward_tile(i, j, tile, is_cached, scratch);
    });
    parallel_for_with_scratch(block_count, [&](int64_t index, float* scratch) {
      radial_sums[index] = normalize_backward(get_block(index), grad_scales, scratch);
    });
    if (params.grad_temperature) {
      const double radial_sum = std::accumulate(radial_sums, radial_sums + block_count, 0.);
      *params.grad_temperature = compute_temperature_grad(params, grad_scales.anchor, radial_sum);
    }
    if (reference_kernel && params.reference.grad) reference_kernel->run_backward(row_stats, grad_scales.anchor);
  }

 private:
  const XdomParams params;
  Runtime& runtime;
  const RowSet batch = params.batch;
  const float sqrt_softmax_scale = get_sqrt_softmax_scale(params);
  const int64_t padded_rows = round_up(batch.row_count, kPanel);
  const int64_t padded_width = round_up(batch.z.width, kPanel);
  const int64_t word_count = padded_width / kValuesPerWord;
  const int64_t tile_size = choose_tile_size(batch.row_count);
  const int64_t block_count = ceil_div(padded_rows, tile_size);
  const int64_t cached_tile_count =
      batch.grad ? minimum(block_count * (block_count + 1) / 2, kTileCacheBytes / (4 * tile_size * tile_size)) : 0;

  // Strides in scratch memory. A power of two would map every row to the same cache sets.
  const int64_t row_stride = padded_width + kLanes;
  const int64_t tile_stride = tile_size + kLanes;
  const int64_t scratch_size = maximum(3 * tile_size * tile_stride, kValuesPerWord * kPanel * row_stride);
  const int thread_count = padded_rows * padded_rows * (batch.z.width + 32) < (1 << 23) ? 1 : runtime.thread_count;

  // A small batch would gain no time, and logits are slightly more accurate where one candidate has probability 1.
  const bool tiles_hold_exp =
      batch.row_count > 128 && params.get_inverse_temperature() / kLn2 + std::fabs(params.log2_beta) < 40;

  float* row_panels = nullptr;        // the rows times their pow2_scale: [padded_rows / kPanel, word_count, kPanel]
  float* column_panels = nullptr;     // the same values, in the layout of get_column_panel_offset
  float* grad_accumulator = nullptr;  // the sum of logit gradients times candidates, in that layout too
  float* tile_cache = nullptr;
  float* thread_scratch = nullptr;
  SoftmaxState* softmax_states = nullptr;
  AnchorStats<FloatVector>* anchor_stats = nullptr;
  AnchorStats<float>* row_stats = nullptr;  // as finalize_anchor returns them
  double* radial_sums = nullptr;            // of each block, for compute_temperature_grad
  RowScale* row_scales = nullptr;
  float* logit_scales = nullptr;  // residual_scale * sqrt_softmax_scale
  int32_t* labels = nullptr;
  int32_t* domains = nullptr;
  RowCrossEntropy* cross_entropy = nullptr;
  IdMap id_map;
  std::optional<ReferenceKernel> reference_kernel;

  RowBlock get_block(int64_t index) const {
    return {index * tile_size, minimum(tile_size, padded_rows - index * tile_size)};
  }

  // The block's size without its padding rows, rounded up to kMicroRows.
  int64_t get_unpadded_size(RowBlock block) const {
    return minimum(block.size, round_up(batch.row_count - block.start, kMicroRows));
  }

  bool has_anchors(RowBlock block) const {
    return block.start < params.anchor_end && params.anchor_start < block.start + block.size;
  }

  // A block is stored as [padded_width / kPanel, block.size, kPanel], so that the microkernel reads it sequentially.
  int64_t get_column_panel_offset(RowBlock block, int64_t row, int64_t column) const {
    return block.start * padded_width + column * block.size + row * kPanel;
  }

  template <class Function>
  void parallel_for_with_scratch(int64_t item_count, Function function) {
    parallel_for(runtime, thread_count, item_count,
                 [&](int64_t item, int thread) { function(item, thread_scratch + thread * scratch_size); });
  }

  // Calls function(I, J, tile, is_cached, scratch for two tiles) for each tile that has an anchor.
  template <class Function>
  void for_each_tile(Function function) {
    parallel_for_pairs(runtime, thread_count, block_count, [&](int64_t i, int64_t j, int64_t pair_index, int thread) {
      if (!has_anchors(get_block(i)) && !has_anchors(get_block(j))) return;
      float* scratch = thread_scratch + thread * scratch_size;
      const bool is_cached = pair_index < cached_tile_count;
      float* tile = is_cached ? tile_cache + pair_index * tile_size * tile_size : scratch;
      function(get_block(i), get_block(j), tile, is_cached, scratch + tile_size * tile_stride);
    });
  }

  void map_ids_to_int32() {
    for (int64_t row = 0; row < padded_rows; ++row) {
      labels[row] = batch.is_deleted(row) ? kDeletedId : id_map.insert(batch.labels[row]);
      domains[row] = batch.is_deleted(row) ? 0 : id_map.insert(batch.domains[row]);
    }
  }

  // The per-row work for the kPanel rows from `start` on.
  void normalize_and_pack(int64_t start, float* rows) {
    for (int64_t row = start; row < start + kPanel; ++row) {
      row_scales[row] = compute_row_scale<SimdLoop>(batch.z, row, labels[row] == kDeletedId);
      logit_scales[row] = row_scales[row].residual_scale * sqrt_softmax_scale;
      load_scaled_row(batch.z, row, row_scales[row], 1, padded_width, rows + (row - start) * row_stride);
      cross_entropy[row] = cross_entropy_forward<SimdLoop>(params, row);
    }
    const float* row_pairs = Format::pack_matrix(rows, row_stride, kPanel, padded_width, rows + kPanel * row_stride);
    transpose(rows, row_stride, row_panels + start * word_count, kPanel, kPanel, word_count);
    std::fill_n(softmax_states + start / kLanes, kPanel / kLanes, SoftmaxState::make_empty());
    if (!batch.grad) return;
    for (int64_t column = 0; column < padded_width; column += kPanel) {
      const int64_t offset = get_column_panel_offset(get_block(start / tile_size), start % tile_size, column);
      for (int row = 0; row < kPanel / kValuesPerWord; ++row)
        std::memcpy(column_panels + offset / kValuesPerWord + row * kPanel, row_pairs + row * row_stride + column,
                    kPanel * sizeof(float));
      std::fill_n(grad_accumulator + offset, kPanel * kPanel, 0.f);
    }
  }

  void forward_tile(RowBlock i, RowBlock j, float* tile, float* scratch) {
    compute_similarities(i, j, tile, scratch);
    convert_to_logits<true>(i, j, tile);
    if (tiles_hold_exp) return convert_to_exp<true>(i, j, tile);
    update_online_softmax(i, j, tile, tile_size);
    if (i.start == j.start) return;
    transpose(tile, tile_size, scratch, tile_stride, i.size, j.size);
    update_online_softmax(j, i, scratch, tile_stride);
  }

  void backward_tile(RowBlock i, RowBlock j, float* tile, bool is_cached, float* grad_tile) {
    if (!is_cached) {
      compute_similarities(i, j, tile, grad_tile);
      convert_to_logits<false>(i, j, tile);
      if (tiles_hold_exp) convert_to_exp<false>(i, j, tile);
    }
    if (tiles_hold_exp) compute_grad_tile<true>(i, j, tile, grad_tile);
    else compute_grad_tile<false>(i, j, tile, grad_tile);
    const float* row_pairs =
        Format::pack_matrix(grad_tile, tile_stride, i.size, j.size, grad_tile + tile_size * tile_stride);
    accumulate_grad(i, j, grad_tile, tile_stride, 1);
    if (i.start != j.start) accumulate_grad(j, i, row_pairs, 1, tile_stride);
  }

  // tile = (block i) (block j)^T
  void compute_similarities(RowBlock i, RowBlock j, float* tile, float* scratch) const {
    if (i.start == j.start || get_unpadded_size(j) == j.size) return multiply_blocks(i, j, tile);
    multiply_blocks(j, i, scratch);  // padding can be skipped in the rows of a product, but not in its columns
    transpose(scratch, tile_size, tile, tile_size, j.size, i.size);
  }

  // Skips the padding rows of block i, and mirrors the panels below the diagonal if i == j.
  void multiply_blocks(RowBlock i, RowBlock j, float* tile) const {
    const bool is_diagonal = i.start == j.start;
    const int64_t row_count = get_unpadded_size(i);
    const int64_t depth = kValuesPerWord == 1 ? batch.z.width : word_count;
    for (int64_t k = 0; k < depth; k += kBlockK) {
      const auto get_panel = [&](int64_t row) {
        return row_panels + (row - row % kPanel) * word_count + k * kPanel + row % kPanel;
      };
      for (int64_t column = 0; column < j.size; column += kPanel) {
        const int64_t row_end = is_diagonal ? minimum(row_count, column + kPanel) : row_count;
        for (int64_t row = 0; row < row_end; row += kMicroRows)
          gemm_microkernel<Format>(get_panel(i.start + row), 1, kPanel, get_panel(j.start + column),
                                   minimum(kBlockK, depth - k), tile + row * tile_size + column, tile_size, k > 0);
      }
    }
    std::fill(tile + row_count * tile_size, tile + i.size * tile_size, 0.f);
    for (int64_t column = kPanel; is_diagonal && column < j.size; column += kPanel)
      transpose(tile + column, tile_size, tile + column * tile_size, tile_size, column, kPanel);
  }

  // Calls make_row_function(row) for each row of a tile, and its result for each vector of kLanes columns. If kReduce,
  // the kCount values that this returns are summed along both axes, and passed to add_sums(state, sums) for each block.
  template <bool kReduce, int kCount, class MakeRowFunction, class AddSums>
  HOST_DEVICE_INLINE void transform_and_reduce(RowBlock i, RowBlock j, MakeRowFunction make_row_function,
                                               AddSums add_sums) {
    FloatVector column_sums[kMaxTileSize / kLanes][kCount];
    FloatVector row_sums[kCount][kLanes];
    std::memset(column_sums, 0, j.size / kLanes * sizeof column_sums[0]);
    for (int64_t row = 0; row < i.size; ++row) {
      const auto row_function = make_row_function(row);
      FloatVector sums[kCount] = {};
      for (int64_t vector = 0; vector < j.size / kLanes; ++vector) {
        const std::array<FloatVector, kCount> values = row_function(vector * kLanes);
        for (int k = 0; kReduce && k < kCount; ++k) {
          sums[k] += values[k];
          column_sums[vector][k] += values[k];
        }
      }
      if (!kReduce || i.start == j.start) continue;
      for (int k = 0; k < kCount; ++k) row_sums[k][row % kLanes] = sums[k];
      if (row % kLanes < kLanes - 1) continue;
      for (int k = 0; k < kCount; ++k) sums[k] = transpose_and_sum(row_sums[k]);
      add_sums(softmax_states[(i.start + row) / kLanes], sums);
    }
    for (int64_t vector = 0; kReduce && vector < j.size / kLanes; ++vector)
      add_sums(softmax_states[j.start / kLanes + vector], column_sums[vector]);
  }

  // Converts similarities to logits in place. If kReduce, adds the positives to both blocks' states.
  template <bool kReduce>
  void convert_to_logits(RowBlock i, RowBlock j, float* tile) {
    const XdomParams params = this->params;  // a local copy stays in registers
    const IntVector lane_indices = make_lane_indices();
    const auto make_row_function = [&](int64_t tile_row) {
      const int64_t row = i.start + tile_row;
      const bool is_deleted = labels[row] == kDeletedId;
      const int32_t label = is_deleted ? kUnmatchedId : labels[row];
      const int32_t domain = domains[row];
      const float scale = logit_scales[row];
      const float bias = is_deleted ? kMaskValue : 0;
      float* values = tile + tile_row * tile_size;
      return [&, row, label, domain, scale, bias, values](int64_t column) {
        const int64_t candidate = j.start + column;
        const IntVector candidate_labels = load<IntVector>(labels + candidate);
        const FloatVector similarity = load(values + column) * (scale * load(logit_scales + candidate)) + bias;
        const IntVector is_candidate = (lane_indices != int32_t(row - candidate)) & (candidate_labels != kDeletedId);
        const auto pair = mask_and_weight_logit(similarity, candidate_labels == label,
                                                load<IntVector>(domains + candidate) == domain, is_candidate, params);
        store(values + column, pair.logit);
        return std::array{pair.get_positive_logit(), pair.alpha, pair.get_positive_count()};
      };
    };
    transform_and_reduce<kReduce, 3>(i, j, make_row_function, [](SoftmaxState& state, const FloatVector* sums) {
      state.add_positives(sums[0], sums[1], sums[2]);
    });
  }

  // Converts logits to exp2(logit) in place. If kReduce, adds them to both blocks' states, with a row_max of 0.
  template <bool kReduce>
  void convert_to_exp(RowBlock i, RowBlock j, float* tile) {
    const auto make_row_function = [&](int64_t tile_row) {
      return [values = tile + tile_row * tile_size](int64_t column) {
        const FloatVector exponential = fast_exp2(load(values + column));
        store(values + column, exponential);
        return std::array{exponential};
      };
    };
    transform_and_reduce<kReduce, 1>(i, j, make_row_function, [](SoftmaxState& state, const FloatVector* sums) {
      state.row_max = FloatVector{};
      state.row_sum += sums[0];
    });
  }

  // Adds a tile of logits, [candidates, anchors], to the anchors' states.
  void update_online_softmax(RowBlock candidates, RowBlock anchors, const float* logits, int64_t stride) {
    if (!has_anchors(anchors)) return;
    for (int64_t column = 0; column < anchors.size; column += kLanes) {
      const auto load_row = [&](int64_t row) { return load(logits + row * stride + column); };
      SoftmaxState tile_state = SoftmaxState::make_empty();
      for (int64_t row = 0; row < candidates.size; row += 4) {
        const FloatVector row_max =
            maximum(maximum(load_row(row), load_row(row + 1)), maximum(load_row(row + 2), load_row(row + 3)));
        tile_state.row_max = maximum(tile_state.row_max, row_max);
      }
      for (int64_t row = 0; row < candidates.size; ++row) tile_state.add_logit(load_row(row));
      softmax_states[(anchors.start + column) / kLanes].merge(tile_state);
    }
  }

  bool is_anchor(int64_t row) const { return params.anchor_start <= row && row < params.anchor_end; }

  // Fills row_stats and anchor_stats, and returns the sums over all rows.
  LossSums finalize_rows() {
    LossSums sums{};
    if (reference_kernel && reference_kernel->has_non_finite_row()) sums.xdom = NAN;
    for (int64_t row = 0; row < padded_rows; ++row) {
      OnlineSoftmaxState<float> state = get_lane(softmax_states[row / kLanes], row % kLanes);
      if (reference_kernel && is_anchor(row)) state.merge(reference_kernel->get_state(row));
      AnchorStats<float> stats = is_anchor(row) ? finalize_anchor(state, sums.xdom) : make_inactive_stats();
      row_stats[row] = stats;
      if (tiles_hold_exp && stats.mean_alpha)  // so that exp2(logit) can replace the probability
        stats.mean_alpha /= state.row_sum * fast_exp2(state.row_max);
      set_lane(anchor_stats[row / kLanes], row % kLanes, stats);
      if (std::isnan(logit_scales[row])) sums.xdom = NAN;
      sums.add_row(cross_entropy[row]);
    }
    return sums;
  }

  // Writes the logit gradients times both rows' logit_scales, so that one tile serves both blocks.
  template <bool kTileHoldsExp>
  void compute_grad_tile(RowBlock i, RowBlock j, const float* tile, float* grad_tile) const {
    const XdomParams params = this->params;  // a local copy stays in registers
    for (int64_t row = i.start; row < i.start + i.size; ++row, tile += tile_size, grad_tile += tile_stride) {
      const AnchorStats<FloatVector>& stats = anchor_stats[row / kLanes];
      const int lane = row % kLanes;
      const AnchorStats<FloatVector> row_stats{broadcast(stats.lse[lane]), broadcast(stats.mean_alpha[lane]),
                                               broadcast(stats.inverse_positive_count[lane])};
      const AnchorStats<FloatVector>* column_stats = anchor_stats + j.start / kLanes;
      const float scale = logit_scales[row];
      for (int64_t column = 0; column < j.size; column += kLanes, ++column_stats) {
        __builtin_prefetch(tile + 8 * tile_size + column);  // a cached tile is no longer in the L2 cache
        const int64_t candidate = j.start + column;
        const FloatVector value = load(tile + column);
        const IntVector is_unmasked = value > (kTileHoldsExp ? 0 : kMaskValue);
        const IntVector is_positive = (load<IntVector>(labels + candidate) == labels[row]) & is_unmasked;
        const IntVector same_domain = load<IntVector>(domains + candidate) == domains[row];
        const FloatVector alpha = get_pair_alpha<FloatVector>(is_positive, same_domain, params);
        const FloatVector grad = kTileHoldsExp ? compute_logit_grad(alpha, row_stats, value, *column_stats, value)
                                               : compute_logit_grad({value, alpha}, row_stats, *column_stats);
        store(grad_tile + column, grad * (scale * load(logit_scales + candidate)));
      }
    }
  }

  // grad_accumulator[block i] += grad_tile (block j)
  HOST_DEVICE_INLINE void accumulate_grad(RowBlock i, RowBlock j, const float* grad_tile, int64_t grad_row_stride,
                                          int64_t grad_column_stride) {
    const int64_t row_count = get_unpadded_size(i);
    const int64_t depth = kValuesPerWord == 1 ? get_unpadded_size(j) : j.size / kValuesPerWord;
    for (int64_t column = 0; column < padded_width; column += kPanel)
      for (int64_t row = 0; row < row_count; row += kMicroRows)
        gemm_microkernel<Format>(grad_tile + row * grad_row_stride, grad_row_stride, grad_column_stride,
                                 column_panels + get_column_panel_offset(j, 0, column) / kValuesPerWord, depth,
                                 grad_accumulator + get_column_panel_offset(i, row, column), kPanel, true);
  }

  // Writes the block's rows of both gradients, and returns their radial sum for compute_temperature_grad.
  double normalize_backward(RowBlock block, LossGradScales grad_scales, float* scratch) const {
    float* x = scratch;
    float* accumulator = scratch + row_stride;
    float* reference_grad = scratch + 2 * row_stride;
    const float softmax_scale = sqrt_softmax_scale * sqrt_softmax_scale;
    double radial_sum = 0;
    for (int64_t row = block.start; row < minimum(block.start + block.size, batch.row_count); ++row) {
      const RowScale scale = row_scales[row];
      load_scaled_row(batch.z, row, scale, 1, padded_width, x);
      for (int64_t column = 0; column < padded_width; column += kPanel)
        std::memcpy(accumulator + column, grad_accumulator + get_column_panel_offset(block, row - block.start, column),
                    kPanel * sizeof(float));
      // The accumulator includes the factor residual_scale * softmax_scale, and softmax_scale * ln 2 = 1 / temperature.
      if (reference_kernel && is_anchor(row)) {
        reference_kernel->compute_anchor_grad(row, row_stats[row], reference_grad);
        const float factor = scale.residual_scale * softmax_scale;
        SimdLoop::for_each(padded_width, [=](int64_t k) { accumulator[k] += factor * reference_grad[k]; });
        radial_sum += scale.residual_scale *
                      SimdLoop::reduce_sum(padded_width, [=](int64_t k) { return x[k] * reference_grad[k]; });
      }
      const float dot = SimdLoop::reduce_sum(padded_width, [=](int64_t k) { return x[k] * accumulator[k]; });
      const float projection = dot * scale.residual_scale * scale.residual_scale;
      radial_sum += dot / softmax_scale;
      const float output_scale = grad_scales.anchor * scale.get_inverse_norm() * kLn2 / scale.residual_scale;
      float* grad = batch.grad + row * batch.z.width;
      SimdLoop::for_each(batch.z.width,
                         [=](int64_t k) { grad[k] = (accumulator[k] - projection * x[k]) * output_scale; });
      cross_entropy_backward<SimdLoop>(params, row, cross_entropy[row], grad_scales);
    }
    return radial_sum;
  }
};

}  // namespace

void run_xdom(const XdomParams& params, Runtime& runtime) {
#ifdef __AVX512F__
  if (params.batch.z.dtype == Matrix::kBfloat16 && Bfloat16Format::is_faster())
    return XdomKernel<Bfloat16Format>(params, runtime).run();
#endif
  XdomKernel<Float32Format>(params, runtime).run();
}

}  // namespace refimpl
