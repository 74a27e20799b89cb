// The taxonomist's loss on a GPU. Distances come from differences, because a matrix product would cancel.
//
// Points in the plane take one pass, with the gradient in registers. Wider points take two passes per superblock, both
// tiled through shared memory: one writes each pair's gradient coefficient, and the other sums coefficient x difference.
#include "../taxonomist_math.h"
#include "reduce.h"
#include "superblock.h"

namespace refimpl {
namespace {

struct PairSums {
  double loss;
  double pair_count;
};

// Every thread of the block calls it, once per kernel, and receives the block's sums.
__device__ __forceinline__ PairSums block_reduce_sum(const PairSums& sums) {
  __shared__ PairSums warp_sums[kNWarps];
  const PairSums warp_sum{warp_reduce_sum(sums.loss), warp_reduce_sum(sums.pair_count)};
  if (get_lane_index() == 0) warp_sums[threadIdx.x / 32] = warp_sum;
  __syncthreads();  // every warp has written its sums
  PairSums total{};
  for (const PairSums& partial : warp_sums) total = {total.loss + partial.loss, total.pair_count + partial.pair_count};
  return total;
}

struct PointIds {
  int domain;     // 0 if it is out of range, so that it can index the distances
  float poison;   // NaN if the domain is out of range, otherwise 0: it is added to the loss
  int64_t group;  // 0 without groups
};

__device__ __forceinline__ PointIds load_ids(const TaxonomistParams& params, int64_t row) {
  if (row >= params.row_count) return {};
  const int64_t domain = params.domains[row];
  if (domain < 0 || domain >= params.domain_count) return {0, NAN, 0};
  return {int(domain), 0, params.groups ? params.groups[row] : 0};
}

// ---- Width 1 or 2

constexpr int kMaxCachedDomains = 64;

struct alignas(16) PlanarPoint {
  float x;
  float y;
  int domain;
};

__device__ __forceinline__ PlanarPoint load_planar_point(const TaxonomistParams& params, int64_t row, int domain) {
  if (row >= params.row_count) return {};
  const float* point = params.points + row * params.width;
  return {point[0], params.width == 2 ? point[1] : 0.f, domain};
}

// A block has 32 rows, one per lane, and its warps split the candidates.
// kIsDefault: there are no groups, the errors are absolute, and the distances fit in shared memory.
template <bool kIsDefault>
__global__ void __launch_bounds__(kNThreads) planar_kernel(TaxonomistParams params, PairSums* partials) {
  __shared__ float cached_distances[kIsDefault ? kMaxCachedDomains : 1][kMaxCachedDomains + 1];
  __shared__ PlanarPoint candidates[kNWarps][32];
  __shared__ int64_t candidate_groups[kNWarps][32];
  __shared__ float2 warp_grads[kNWarps][32];
  const int warp = threadIdx.x / 32;
  const int lane = get_lane_index();
  const int domain_count = int(params.domain_count);
  if constexpr (kIsDefault) {
    for (int i = threadIdx.x; i < domain_count * domain_count; i += kNThreads)
      cached_distances[i / domain_count][i % domain_count] = params.distances[i];
    __syncthreads();  // the distances are cached
  }
  const auto get_distance = [&](int a, int b) {
    return kIsDefault ? cached_distances[a][b] : params.distances[int64_t(a) * domain_count + b];
  };

  const int64_t row = int64_t(blockIdx.x) * 32 + lane;
  const PointIds ids = load_ids(params, row);
  const PlanarPoint point = load_planar_point(params, row, ids.domain);
  PairSums sums{ids.poison + 0.f * point.x + 0.f * point.y};  // propagates NaN and inf without a pair
  float2 grad{};
  for (int64_t start = 32 * warp; start < params.row_count; start += kNThreads) {
    const PointIds candidate_ids = load_ids(params, start + lane);
    const PlanarPoint loaded = load_planar_point(params, start + lane, candidate_ids.domain);
    __syncwarp();  // no lane still reads the previous candidates
    candidates[warp][lane] = loaded;
    candidate_groups[warp][lane] = candidate_ids.group;
    __syncwarp();
    float loss = 0;
    float pair_count = 0;
    const int candidate_count = int(minimum<int64_t>(32, params.row_count - start));
#pragma unroll 8
    for (int j = 0; j < candidate_count; ++j) {
      const PlanarPoint other = candidates[warp][j];
      const bool is_counted = other.domain != point.domain && (kIsDefault || candidate_groups[warp][j] == ids.group);
      const PairTarget<float> target = make_pair_target(get_distance(point.domain, other.domain),
                                                        get_distance(other.domain, point.domain), true,
                                                        !kIsDefault && params.relative);
      const float dx = point.x - other.x;
      const float dy = point.y - other.y;
      float pair_loss = 0;
      const float coefficient = accumulate_pair_loss(target, dx * dx + dy * dy, pair_loss);
      const float mask = is_counted;
      loss += mask * pair_loss;
      pair_count += mask;
      grad.x += mask * coefficient * dx;
      grad.y += mask * coefficient * dy;
    }
    sums.loss += loss;
    sums.pair_count += pair_count;
  }

  warp_grads[warp][lane] = grad;
  sums = block_reduce_sum(row < params.row_count ? sums : PairSums{});  // its barrier also covers warp_grads
  if (threadIdx.x == 0) partials[blockIdx.x] = sums;
  if (!params.grad || warp >= params.width || row >= params.row_count) return;
  float total = 0;
  for (const auto& partial : warp_grads) total += warp == 0 ? partial[lane].x : partial[lane].y;
  params.grad[row * params.width + warp] = total;
}

// ---- Any width. A block has a 64 x 64 tile of outputs, and each thread 4 x 4 of them.

constexpr int kTileSize = 64;
constexpr int kChunkSize = 32;          // terms of the tile's sums that are in shared memory at once
constexpr int kMaxSuperblockSize = 64;  // in tiles: 64 MiB of coefficients

struct alignas(16) Chunk {
  float values[kChunkSize][kTileSize + 4];

  // Copies from a row-major matrix, with zeros beyond its `row_count` and `column_count`. The loads are coalesced.
  template <bool kTransposed>
  __device__ __forceinline__ void load(const float* source, int64_t stride, int64_t row_count, int64_t column_count) {
    constexpr int kColumns = kTransposed ? kChunkSize : kTileSize;
    const int column = threadIdx.x % kColumns;
#pragma unroll
    for (int first_row = 0; first_row < kChunkSize * kTileSize / kColumns; first_row += kNThreads / kColumns) {
      const int row = first_row + threadIdx.x / kColumns;
      const float value = row < row_count && column < column_count ? __ldg(source + row * stride + column) : 0.f;
      (kTransposed ? values[column][row] : values[row][column]) = value;
    }
  }
};

__device__ __forceinline__ int get_first_row() { return threadIdx.x / 16 * 4; }
__device__ __forceinline__ int get_first_column() { return threadIdx.x % 16 * 4; }

// Calls load(start, a, b) to fill each pair of chunks of the terms in [start, end), and then, for each term and each of
// the thread's outputs (i, j), accumulate(i, j, a's value at row i, b's value at column j).
template <class Load, class Accumulate>
__device__ __forceinline__ void run_mainloop(int64_t start, int64_t end, Load load, Accumulate accumulate) {
  __shared__ Chunk a, b;
  for (; start < end; start += kChunkSize) {
    __syncthreads();  // no thread still reads the previous chunks
    load(start, a, b);
    __syncthreads();  // the chunks are loaded
#pragma unroll 8
    for (int k = 0; k < kChunkSize; ++k) {
      const float4 a4 = *reinterpret_cast<const float4*>(&a.values[k][get_first_row()]);
      const float4 b4 = *reinterpret_cast<const float4*>(&b.values[k][get_first_column()]);
      const float a_values[] = {a4.x, a4.y, a4.z, a4.w};
      const float b_values[] = {b4.x, b4.y, b4.z, b4.w};
#pragma unroll
      for (int n = 0; n < 16; ++n) accumulate(n / 4, n % 4, a_values[n / 4], b_values[n % 4]);
    }
  }
}

// The gradient coefficients of one superblock.
struct Coefficients {
  float* values;  // [stride, stride], or null if the gradient is not required
  int stride;

  __device__ __forceinline__ float* get_pointer(const Superblock& block, int64_t row, int64_t column) const {
    return values + (row - block.rows.start * kTileSize) * stride + column - block.columns.start * kTileSize;
  }
};

// The grid is square, and as large as the largest superblock. Each block adds to its own entry of `partials`.
__global__ void __launch_bounds__(kNThreads)
pair_loss_kernel(TaxonomistParams params, Superblock block, Coefficients coefficients, PairSums* partials) {
  PairSums& partial = partials[blockIdx.y * gridDim.x + blockIdx.x];
  if (block.columns.start == 0 && threadIdx.x == 0) partial = {};
  const int64_t row_start = int64_t(block.rows.start + blockIdx.y) * kTileSize;
  const int64_t column_start = int64_t(block.columns.start + blockIdx.x) * kTileSize;
  if (row_start > column_start || int(blockIdx.x) >= block.columns.count) return;

  const int64_t width = params.width;
  float squared_distances[4][4] = {};
  run_mainloop(
      0, width,
      [&](int64_t k, Chunk& rows, Chunk& columns) {
        rows.load<true>(params.points + row_start * width + k, width, params.row_count - row_start, width - k);
        columns.load<true>(params.points + column_start * width + k, width, params.row_count - column_start, width - k);
      },
      [&](int i, int j, float a, float b) { squared_distances[i][j] += (a - b) * (a - b); });

  const bool is_above_diagonal = row_start < column_start;  // such a tile also counts the pairs (j, i)
  const int64_t first_column = column_start + get_first_column();
  PointIds column_ids[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) column_ids[j] = load_ids(params, first_column + j);
  float loss = 0;
  int pair_count = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t row = row_start + get_first_row() + i;
    const PointIds ids = load_ids(params, row);
    loss += ids.poison;
    float results[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const PointIds& other = column_ids[j];
      const bool is_counted =
          maximum(row, first_column + j) < params.row_count && ids.domain != other.domain && ids.group == other.group;
      const float distance_ij = params.distances[ids.domain * params.domain_count + other.domain];
      const float distance_ji = params.distances[other.domain * params.domain_count + ids.domain];
      const float squared = squared_distances[i][j];  // not finite if a point is not, which the zero weight propagates
      results[j] = accumulate_pair_loss(make_pair_target(distance_ij, distance_ji, is_counted, params.relative), squared, loss);
      if (is_above_diagonal)
        accumulate_pair_loss(make_pair_target(distance_ji, distance_ij, is_counted, params.relative), squared, loss);
      pair_count += is_counted;
    }
    if (coefficients.values) {
      *reinterpret_cast<float4*>(coefficients.get_pointer(block, row, first_column)) = {results[0], results[1],
                                                                                        results[2], results[3]};
    }
  }
  const PairSums sums = block_reduce_sum({loss, double(is_above_diagonal ? 2 * pair_count : pair_count)});
  if (threadIdx.x == 0) partial = {partial.loss + sums.loss, partial.pair_count + sums.pair_count};
}

// The grid is (width tiles, outputs of the superblock). A diagonal superblock initialises grad, and the others add to it.
__global__ void __launch_bounds__(kNThreads)
pair_grad_kernel(TaxonomistParams params, Superblock block, Coefficients coefficients) {
  const int64_t width = params.width;
  const int64_t row_start = int64_t(block.get_output_tile(blockIdx.y)) * kTileSize;
  const int64_t column_start = int64_t(blockIdx.x) * kTileSize;
  const auto for_each_output = [&](auto function) {
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      const int64_t row = row_start + get_first_row() + n / 4;
      const int64_t column = column_start + get_first_column() + n % 4;
      if (row < params.row_count && column < width) function(n / 4, n % 4, row * width + column);
    }
  };
  float points[4][4] = {};
  float grads[4][4] = {};
  for_each_output([&](int i, int j, int64_t offset) { points[i][j] = params.points[offset]; });

  const TileRange range = block.get_candidates(blockIdx.y);
  run_mainloop(
      int64_t(range.start) * kTileSize, minimum(int64_t(range.start + range.count) * kTileSize, params.row_count),
      [&](int64_t k, Chunk& weights, Chunk& candidates) {
        if (k < row_start) {
          weights.load<false>(coefficients.get_pointer(block, k, row_start), coefficients.stride, kChunkSize, kTileSize);
        } else {
          weights.load<true>(coefficients.get_pointer(block, row_start, k), coefficients.stride, kTileSize, kChunkSize);
        }
        candidates.load<false>(params.points + k * width + column_start, width, params.row_count - k, width - column_start);
      },
      [&](int i, int j, float weight, float candidate) { grads[i][j] += weight * (points[i][j] - candidate); });

  for_each_output([&](int i, int j, int64_t offset) {
    params.grad[offset] = block.is_diagonal() ? grads[i][j] : params.grad[offset] + grads[i][j];
  });
}

// Divides the loss and the gradient by the number of pairs. Every block sums the partials, which saves a launch.
__global__ void __launch_bounds__(kNThreads)
average_kernel(TaxonomistParams params, const PairSums* partials, int partial_count) {
  PairSums sums{};
  for (int i = threadIdx.x; i < partial_count; i += kNThreads)
    sums = {sums.loss + partials[i].loss, sums.pair_count + partials[i].pair_count};
  sums = block_reduce_sum(sums);
  const double pair_count = maximum(sums.pair_count, 1.);
  const int64_t thread = int64_t(blockIdx.x) * kNThreads + threadIdx.x;
  if (thread == 0) *params.loss = float(sums.loss / pair_count);
  if (!params.grad) return;
  const float scale = float(2 / pair_count);
#pragma unroll 4
  for (int64_t i = thread; i < params.row_count * params.width; i += gridDim.x * kNThreads) params.grad[i] *= scale;
}

void launch_average(const TaxonomistParams& params, Runtime& runtime, const PairSums* partials, int partial_count) {
  const int64_t block_count = params.grad ? ceil_div(params.row_count * params.width + 1, 4 * kNThreads) : 1;
  launch_kernel(average_kernel, unsigned(minimum<int64_t>(block_count, 4 * get_sm_count())), kNThreads, 0, runtime, params,
                partials, partial_count);
}

void run_planar(const TaxonomistParams& params, Runtime& runtime) {
  const int block_count = int(maximum<int64_t>(ceil_div(params.row_count, 32), 1));
  PairSums* partials = runtime.allocate_array<PairSums>(block_count);
  const bool is_default = !params.groups && !params.relative && params.domain_count <= kMaxCachedDomains;
  launch_kernel(is_default ? planar_kernel<true> : planar_kernel<false>, block_count, kNThreads, 0, runtime, params, partials);
  launch_average(params, runtime, partials, block_count);
}

void run_tiled(const TaxonomistParams& params, Runtime& runtime) {
  const int tile_count = int(maximum<int64_t>(ceil_div(params.row_count, kTileSize), 1));
  // With one output tile per SM, pair_grad_kernel already fills the GPU.
  const int size = choose_superblock_size(tile_count, minimum(kMaxSuperblockSize, get_sm_count()));
  Coefficients coefficients{nullptr, size * kTileSize};
  PairSums* partials;
  runtime.allocate_workspace([&](auto reserve) {
    reserve(partials, size * size);
    if (params.grad) reserve(coefficients.values, coefficients.stride * coefficients.stride);
  });
  for_each_superblock(tile_count, size, [&](const Superblock& block) {
    launch_kernel(pair_loss_kernel, dim3(size, size), kNThreads, 0, runtime, params, block, coefficients, partials);
    if (!params.grad) return;
    const dim3 grid(unsigned(ceil_div(params.width, kTileSize)), block.get_output_count());
    launch_kernel(pair_grad_kernel, grid, kNThreads, 0, runtime, params, block, coefficients);
  });
  launch_average(params, runtime, partials, size * size);
}

}  // namespace

void run_taxonomist(const TaxonomistParams& params, Runtime& runtime) {
  if (params.width <= 2) return run_planar(params, runtime);
  run_tiled(params, runtime);
}

}  // namespace refimpl
