// The launcher of FOND's loss on a GPU: two launches for the value, and a third for the gradients. Reference rows add
// two more, and their own gradient another.
//
// If the row blocks are too few to fill the GPU, the candidates are split among several blocks, as in flash-attention's
// split-KV. The splits are combined in a fixed order, so results are deterministic.
#include "backward_sm80.h"
#include "forward_sm80.h"
#include "splits.h"

namespace refimpl {
namespace {

// How many splits can be combined in the time that a block takes for one tile.
constexpr int kSplitsPerTileTime = 2;
constexpr int kReferenceSplitsPerTileTime = 32;  // there the splits are small states, or all SMs sum them

template <class Traits>
void run_xdom_sm80(const XdomParams& params, Runtime& runtime) {
  const bool has_reference = params.reference.row_count > 0;
  const bool has_reference_grad = has_reference && params.reference.grad;
  WorkspaceSm80 workspace(params);
  workspace.chunk_count = int(ceil_div(params.batch.z.width, Traits::kChunkWidth));
  workspace.packed_a_rows = has_reference_grad ? workspace.total_rows : workspace.batch_rows;
  const int chunk_count = workspace.chunk_count;
  const int batch_blocks = workspace.batch_rows / kBlockM;
  const int reference_blocks = workspace.total_rows / kBlockM - batch_blocks;
  const int64_t anchor_count = params.anchor_end - params.anchor_start;
  const int64_t anchor_blocks = ceil_div(anchor_count, kBlockM);
  const int candidate_end =
      int(has_reference ? workspace.batch_rows + params.reference.row_count : params.batch.row_count);

  const int sm_count = get_sm_count();
  const auto choose_backward_splits = [&](int64_t row_blocks, int64_t candidate_count, int splits_per_tile_time) {
    return choose_split_count(row_blocks * chunk_count, sm_count * Traits::kBackwardBlocksPerSm,
                              ceil_div(candidate_count, Traits::kBlockN), splits_per_tile_time);
  };
  const int forward_splits = choose_split_count(anchor_blocks, sm_count * Traits::kForwardBlocksPerSm,
                                                ceil_div(candidate_end, Traits::kBlockN),
                                                has_reference ? kReferenceSplitsPerTileTime : kSplitsPerTileTime);
  const int batch_splits = choose_backward_splits(batch_blocks, params.batch.row_count, kSplitsPerTileTime);
  const int from_reference_splits =
      choose_backward_splits(anchor_blocks, params.reference.row_count, kReferenceSplitsPerTileTime);
  const int reference_splits = choose_backward_splits(reference_blocks, anchor_count, kSplitsPerTileTime);

  BackwardPass batch_pass{BackwardPass::kBatch};
  BackwardPass from_reference_pass{BackwardPass::kBatchFromReference};
  BackwardPass reference_pass{BackwardPass::kReference};
  const int64_t padded_width = int64_t(chunk_count) * Traits::kChunkWidth;
  const int64_t packed_row_size = padded_width * Traits::kPlanes / 8;  // in uint4
  const int64_t block_partial_size = kBlockM * padded_width / 4;       // in float4
  const int64_t batch_partial_size = params.batch.grad ? batch_blocks * block_partial_size : 0;
  runtime.allocate_workspace([&](auto reserve) {
    workspace.reserve_arrays(reserve, forward_splits);
    reserve(workspace.packed_a, workspace.packed_a_rows * packed_row_size);
    reserve(workspace.packed_b, workspace.total_rows * packed_row_size);
    reserve(batch_pass.grad_partials, batch_splits * batch_partial_size);
    reserve(from_reference_pass.grad_partials, has_reference ? from_reference_splits * batch_partial_size : 0);
    reserve(reference_pass.grad_partials,
            has_reference_grad ? reference_splits * reference_blocks * block_partial_size : 0);
  });

  const int smem_bytes = get_stage_count() * Traits::kStageSize * sizeof(uint4);
  launch_kernel(normalize_and_pack_kernel<Traits>, get_block_count(workspace.total_rows), kNThreads, 0, runtime, params,
                workspace);
  launch_kernel(forward_lse_kernel<Traits>, dim3(batch_blocks, forward_splits), kNThreads, smem_bytes, runtime, params,
                workspace, candidate_end);
  if (!params.batch.grad) return;

  const auto launch_backward = [&](const BackwardPass& pass, int row_blocks, int split_count) {
    launch_kernel(backward_kernel<Traits>, dim3(row_blocks, split_count, chunk_count), kNThreads, smem_bytes, runtime,
                  params, workspace, pass);
  };
  if (has_reference) {
    launch_backward(from_reference_pass, batch_blocks, from_reference_splits);
    launch_kernel(sum_splits_kernel, unsigned(batch_partial_size / kNThreads), kNThreads, 0, runtime,
                  from_reference_pass.grad_partials, from_reference_splits, batch_partial_size);
    batch_pass.reference_partial = from_reference_pass.grad_partials;
  }
  launch_backward(batch_pass, batch_blocks, batch_splits);
  if (has_reference_grad) launch_backward(reference_pass, reference_blocks, reference_splits);
}

template <int kPlanes>
void dispatch_width(const XdomParams& params, Runtime& runtime) {
  if (params.batch.z.width <= 64) return run_xdom_sm80<KernelTraits<kPlanes, 4>>(params, runtime);
  if (params.batch.z.width <= 128) return run_xdom_sm80<KernelTraits<kPlanes, 8>>(params, runtime);
  run_xdom_sm80<KernelTraits<kPlanes, 16>>(params, runtime);
}

}  // namespace

void run_xdom(const XdomParams& params, Runtime& runtime) {
#ifdef REFIMPL_SM90
  if (try_run_xdom_sm90(params, runtime)) return;
#endif
  if (params.requires_full_precision()) return dispatch_width<2>(params, runtime);
  dispatch_width<1>(params, runtime);
}

}  // namespace refimpl
