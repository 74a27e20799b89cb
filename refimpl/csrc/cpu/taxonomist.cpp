// The taxonomist's loss on a CPU: value and gradient in one pass. Distances come from differences, because a matrix
// product would lose precision to cancellation. Rows are sorted by group and domain, so that most pairs across groups
// are skipped.
#include <numeric>
#include <vector>

#include "../taxonomist_math.h"
#include "gemm.h"
#include "parallel.h"

namespace refimpl {
namespace {

constexpr int kUnroll = 8;  // rows j per iteration of the narrow kernel, so that their sums over the width overlap
constexpr int kMinTiledWidth = 16;  // from here on, a target lookup per pair costs less than visiting each pair twice

struct SortedRow {
  int64_t group;
  int64_t domain;
  int64_t index;  // in the input
};

struct PartialSums {
  double loss = 0;
  double pair_count = 0;
};

// The narrow kernel: the kLanes rows i from `start` on, one per lane, against all rows j of their groups. The targets
// are looked up once per run of rows j from one domain. `points_i` and `grad_i` are scratch for [width] vectors.
// kWidth is the width if it is known at compile time, and otherwise 0.
template <int kWidth>
PartialSums process_narrow_rows(const TaxonomistParams& params, const std::vector<SortedRow>& rows, int64_t start,
                                FloatVector* points_i, FloatVector* grad_i) {
  const int64_t width = kWidth ? kWidth : params.width;
  const int64_t lane_count = minimum<int64_t>(kLanes, params.row_count - start);
  const SortedRow* rows_i = &rows[start];
  for (int64_t k = 0; k < width; ++k) {
    grad_i[k] = FloatVector{};
    for (int lane = 0; lane < kLanes; ++lane)
      points_i[k][lane] = params.points[rows_i[lane % lane_count].index * width + k];
  }
  const auto compare_groups = [](const SortedRow& a, const SortedRow& b) { return a.group < b.group; };
  const SortedRow* rows_end = rows.data() + rows.size();
  const SortedRow* rows_j = std::lower_bound(rows.data(), rows_end, rows_i[0], compare_groups);
  const SortedRow* rows_j_end = std::upper_bound(rows.data(), rows_end, rows_i[lane_count - 1], compare_groups);

  PartialSums sums;
  FloatVector loss{};
  PairTarget<FloatVector> target{};
  const SortedRow* target_row = nullptr;  // the row j for which `target` was looked up
  int pairs_per_row = 0;
  for (int64_t iteration = 1; rows_j < rows_j_end; rows_j += kUnroll, ++iteration) {
    const int count = int(minimum<int64_t>(kUnroll, rows_j_end - rows_j));
    const float* points_j[kUnroll];
    FloatVector values[kUnroll] = {};  // squared distances, and then gradient coefficients
    for (int j = 0; j < kUnroll; ++j) points_j[j] = params.points + rows_j[j < count ? j : 0].index * width;
    for (int64_t k = 0; k < width; ++k)
      for (int j = 0; j < kUnroll; ++j) values[j] += (points_i[k] - points_j[j][k]) * (points_i[k] - points_j[j][k]);
    for (int j = 0; j < kUnroll; ++j) {
      if (j >= count) {
        values[j] = FloatVector{};
        continue;
      }
      if (!target_row || rows_j[j].domain != target_row->domain || rows_j[j].group != target_row->group) {
        target_row = rows_j + j;
        float distances_ij[kLanes] = {};
        float distances_ji[kLanes] = {};
        int32_t is_counted[kLanes] = {};
        for (int lane = 0; lane < lane_count; ++lane) {
          distances_ij[lane] = params.distances[rows_i[lane].domain * params.domain_count + target_row->domain];
          distances_ji[lane] = params.distances[target_row->domain * params.domain_count + rows_i[lane].domain];
          is_counted[lane] = rows_i[lane].group == target_row->group && rows_i[lane].domain != target_row->domain;
        }
        pairs_per_row = std::accumulate(is_counted, is_counted + kLanes, 0);
        target =
            make_pair_target(load(distances_ij), load(distances_ji), load<IntVector>(is_counted) != 0, params.relative);
      }
      values[j] = accumulate_pair_loss(target, values[j], loss);
      sums.pair_count += pairs_per_row;
    }
    if (params.grad)
      for (int64_t k = 0; k < width; ++k) {
        FloatVector sum{};
        for (int j = 0; j < kUnroll; ++j) sum += values[j] * (points_i[k] - points_j[j][k]);
        grad_i[k] += sum;
      }
    if (iteration % 32 == 0)
      sums.loss += horizontal_sum(std::exchange(loss, FloatVector{}));  // bounds the rounding error
  }
  sums.loss += horizontal_sum(loss);
  if (params.grad)
    for (int lane = 0; lane < lane_count; ++lane)
      for (int64_t k = 0; k < width; ++k) params.grad[rows_i[lane].index * width + k] = grad_i[k][lane];
  return sums;
}

std::vector<PartialSums> run_narrow_kernel(const TaxonomistParams& params, const std::vector<SortedRow>& rows,
                                           Runtime& runtime, int thread_count) {
  const int64_t scratch_size = 2 * params.width + 16;  // the padding prevents false sharing
  FloatVector* scratch = runtime.allocate_array<FloatVector>(thread_count * scratch_size);
  std::vector<PartialSums> partials(ceil_div(params.row_count, kLanes));
  const auto process_rows = params.width == 2 ? process_narrow_rows<2> : process_narrow_rows<0>;
  parallel_for(runtime, thread_count, partials.size(), [&](int64_t index, int thread) {
    FloatVector* points_i = scratch + thread * scratch_size;
    partials[index] = process_rows(params, rows, index * kLanes, points_i, points_i + params.width);
  });
  return partials;
}

// The kernel for wide rows: tiles of kPanel x kPanel pairs, where one difference serves both rows of a pair.
class TiledKernel {
 public:
  TiledKernel(const TaxonomistParams& params, const std::vector<SortedRow>& rows, Runtime& runtime)
      : params(params), rows(rows), runtime(runtime) {
    const int64_t size = block_count * kPanel * padded_width;
    runtime.allocate_workspace([&](auto reserve) {
      reserve(column_panels, size);
      reserve(row_panels, size);
      reserve(grad_accumulator, params.grad ? size : 0);
    });
  }

  std::vector<PartialSums> run(int thread_count) {
    std::vector<PartialSums> partials(block_count);
    parallel_for(runtime, thread_count, block_count, [&](int64_t block, int) { pack_block(block); });
    parallel_for_pairs(runtime, thread_count, block_count, [&](int64_t i, int64_t j, int64_t, int) {
      if (i != j && get_row(i, kPanel - 1).group != get_row(j, 0).group) return;
      float tile[kPanel * kPanel];
      compute_squared_distances(i, j, tile);
      accumulate_tile_loss(i, j, tile, partials[i]);
      if (!params.grad) return;
      for (int64_t column = 0; column < padded_width; column += kPanel) accumulate_grad(i, j, column, tile);
    });
    if (params.grad) parallel_for(runtime, thread_count, block_count, [&](int64_t block, int) { unpack_grad(block); });
    return partials;
  }

 private:
  struct SquaredDifferenceFormat {
    static HOST_DEVICE_INLINE FloatVector multiply_add(FloatVector sum, FloatVector a, FloatVector b) {
      return sum + (a - b) * (a - b);
    }
  };

  const TaxonomistParams& params;
  const std::vector<SortedRow>& rows;
  Runtime& runtime;
  const int64_t block_count = ceil_div(params.row_count, kPanel);
  const int64_t padded_width = round_up(params.width, kPanel);
  float* row_panels = nullptr;        // [block_count, padded_width, kPanel rows]
  float* column_panels = nullptr;     // [block_count, padded_width / kPanel, kPanel rows, kPanel columns]
  float* grad_accumulator = nullptr;  // in the layout of column_panels

  int64_t get_offset(int64_t block, int64_t column) const { return (block * padded_width + column) * kPanel; }
  int get_row_count(int64_t block) const { return int(minimum<int64_t>(kPanel, params.row_count - block * kPanel)); }

  // The last block is padded with copies of its last row.
  const SortedRow& get_row(int64_t block, int row) const {
    return rows[block * kPanel + minimum(row, get_row_count(block) - 1)];
  }

  // Copies the columns from `column` on, up to kPanel of them.
  void copy_columns(const float* source, int64_t column, float* destination) const {
    if (column + kPanel <= params.width) std::memcpy(destination, source, kPanel * sizeof(float));  // inlined
    else std::copy_n(source, params.width - column, destination);
  }

  void pack_block(int64_t block) {
    for (int64_t column = 0; column < padded_width; column += kPanel) {
      float* panel = column_panels + get_offset(block, column);
      if (column + kPanel > params.width) std::fill_n(panel, kPanel * kPanel, 0.f);
      for (int row = 0; row < kPanel; ++row)
        copy_columns(params.points + get_row(block, row).index * params.width + column, column, panel + row * kPanel);
      transpose(panel, kPanel, row_panels + get_offset(block, column), kPanel, kPanel, kPanel);
      if (params.grad) std::fill_n(grad_accumulator + get_offset(block, column), kPanel * kPanel, 0.f);
    }
  }

  void unpack_grad(int64_t block) const {
    for (int row = 0; row < get_row_count(block); ++row)
      for (int64_t column = 0; column < padded_width; column += kPanel)
        copy_columns(grad_accumulator + get_offset(block, column) + row * kPanel, column,
                     params.grad + get_row(block, row).index * params.width + column);
  }

  void compute_squared_distances(int64_t i, int64_t j, float* tile) const {
    for (int64_t k = 0; k < params.width; k += kBlockK)
      for (int row = 0; row < kPanel; row += kMicroRows)
        gemm_microkernel<SquaredDifferenceFormat>(row_panels + get_offset(i, k) + row, 1, kPanel,
                                                  row_panels + get_offset(j, k), minimum(kBlockK, params.width - k),
                                                  tile + row * kPanel, kPanel, k > 0);
  }

  // Adds each pair to `sums` in both orders, and replaces its squared distance by its gradient coefficient.
  void accumulate_tile_loss(int64_t i, int64_t j, float* tile, PartialSums& sums) const {
    float distances_ij[kPanel];
    float distances_ji[kPanel];
    int32_t is_comparable[kPanel];
    const IntVector lane_indices = make_lane_indices();
    IntVector pair_counts{};
    FloatVector loss{};
    for (int row = 0; row < kPanel; ++row) {
      const SortedRow& row_i = get_row(i, row);
      if (row == 0 || row_i.domain != get_row(i, row - 1).domain || row_i.group != get_row(i, row - 1).group)
        for (int column = 0; column < kPanel; ++column) {
          const SortedRow& row_j = get_row(j, column);
          distances_ij[column] = params.distances[row_i.domain * params.domain_count + row_j.domain];
          distances_ji[column] = params.distances[row_j.domain * params.domain_count + row_i.domain];
          is_comparable[column] =
              column < get_row_count(j) && row_i.group == row_j.group && row_i.domain != row_j.domain;
        }
      for (int column = 0; column < kPanel; column += kLanes) {
        const IntVector is_above_diagonal = lane_indices + column > (i == j ? row : -1);
        const IntVector is_counted = (load<IntVector>(is_comparable + column) != 0) & is_above_diagonal;
        const FloatVector squared_distance = load(tile + row * kPanel + column);
        const FloatVector distance_ij = load(distances_ij + column);
        const FloatVector distance_ji = load(distances_ji + column);
        accumulate_pair_loss(make_pair_target(distance_ji, distance_ij, is_counted, params.relative), squared_distance,
                             loss);
        const auto target = make_pair_target(distance_ij, distance_ji, is_counted, params.relative);
        store(tile + row * kPanel + column, accumulate_pair_loss(target, squared_distance, loss));
        pair_counts -= is_counted;  // a true lane is -1
      }
    }
    sums.loss += horizontal_sum(loss);
    for (int lane = 0; lane < kLanes; ++lane) sums.pair_count += 2 * pair_counts[lane];
  }

  // Adds a tile's gradient to both blocks, for the kPanel columns from `column` on.
  void accumulate_grad(int64_t i, int64_t j, int64_t column, const float* coefficients) const {
    constexpr int kRegisterRows = kMicroRows / 2;
    const float* panel_j = column_panels + get_offset(j, column);
    float* grad_panel_j = grad_accumulator + get_offset(j, column);
    const int row_count_j = get_row_count(j);
    for (int start = 0; start < get_row_count(i); start += kRegisterRows) {
      const float* panel_i = column_panels + get_offset(i, column) + start * kPanel;
      float* grad_panel_i = grad_accumulator + get_offset(i, column) + start * kPanel;
      FloatVector points_i[2 * kRegisterRows];
      FloatVector grad_i[2 * kRegisterRows] = {};
#pragma GCC unroll 8
      for (int v = 0; v < 2 * kRegisterRows; ++v) points_i[v] = load(panel_i + v * kLanes);
      for (int row_j = i == j ? start + 1 : 0; row_j < row_count_j; ++row_j) {
        FloatVector grad_j_left = load(grad_panel_j + row_j * kPanel);
        FloatVector grad_j_right = load(grad_panel_j + row_j * kPanel + kLanes);
#pragma GCC unroll 4
        for (int row = 0; row < kRegisterRows; ++row) {
          const float coefficient = coefficients[(start + row) * kPanel + row_j];
          const FloatVector left = points_i[2 * row] - load(panel_j + row_j * kPanel);
          const FloatVector right = points_i[2 * row + 1] - load(panel_j + row_j * kPanel + kLanes);
          grad_i[2 * row] += coefficient * left;
          grad_i[2 * row + 1] += coefficient * right;
          grad_j_left -= coefficient * left;
          grad_j_right -= coefficient * right;
        }
        store(grad_panel_j + row_j * kPanel, grad_j_left);
        store(grad_panel_j + row_j * kPanel + kLanes, grad_j_right);
      }
#pragma GCC unroll 8
      for (int v = 0; v < 2 * kRegisterRows; ++v)
        store(grad_panel_i + v * kLanes, load(grad_panel_i + v * kLanes) + grad_i[v]);
    }
  }
};

}  // namespace

void run_taxonomist(const TaxonomistParams& params, Runtime& runtime) {
  const int64_t grad_size = params.grad ? params.row_count * params.width : 0;
  std::vector<SortedRow> rows(params.row_count);
  for (int64_t index = 0; index < params.row_count; ++index) {
    rows[index] = {params.groups ? params.groups[index] : 0, params.domains[index], index};
    if (rows[index].domain < 0 || rows[index].domain >= params.domain_count) {
      *params.loss = NAN;
      std::fill_n(params.grad, grad_size, NAN);
      return;
    }
  }
  std::stable_sort(rows.begin(), rows.end(), [](const SortedRow& a, const SortedRow& b) {
    return a.group != b.group ? a.group < b.group : a.domain < b.domain;
  });

  const bool is_small = params.row_count * params.row_count * (params.width + 8) < (1 << 20);
  const int thread_count = is_small ? 1 : runtime.thread_count;
  const auto partials = params.width < kMinTiledWidth ? run_narrow_kernel(params, rows, runtime, thread_count)
                                                      : TiledKernel(params, rows, runtime).run(thread_count);
  PartialSums sums;
  for (const PartialSums& partial : partials) {
    sums.loss += partial.loss;
    sums.pair_count += partial.pair_count;
  }
  const double divisor = maximum(sums.pair_count, 1.);
  *params.loss = sums.loss / divisor;
  for (int64_t index = 0; index < grad_size; ++index) params.grad[index] *= float(2 / divisor);
}

}  // namespace refimpl
