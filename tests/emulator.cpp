// A C interface to the emulated CUDA kernels. `output` receives the loss and then the gradients.
// A kernel's entry point returns false if the emulator detected an error.
#include "emulator.h"

#include <cstdio>

#include "cuda/taxonomist.cu"
#include "cuda/xdom.cu"

namespace {

template <class Function>
bool try_launches(Function function) {
  emulator::launched_block_counts.clear();
  try {
    function();
  } catch (const std::runtime_error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return false;
  }
  return true;
}

refimpl::Matrix copy_matrix(emulator::GuardedRuntime& runtime, const char* data, int dtype, int row_count, int width) {
  const int element_size = dtype == refimpl::Matrix::kFloat32 ? 4 : 2;
  return {runtime.copy_array(data, row_count * width * element_size), refimpl::Matrix::Dtype(dtype), width};
}

}  // namespace

extern "C" void configure_emulator(int seed, int stage_count, int sm_count, const char* removed_barrier) {
  emulator::generator.seed(seed);
  emulator::stage_count = stage_count;
  emulator::sm_count = sm_count;
  emulator::removed_barrier = removed_barrier;
}

extern "C" int get_launch_count() { return int(emulator::launched_block_counts.size()); }
extern "C" int get_launched_block_count(int launch) { return emulator::launched_block_counts[launch]; }

// `output` is the loss, the three terms, and the gradients of z, logits, temperature and reference_z.
extern "C" int run_fond(float* output, const char* z, const char* logits, const float* temperature,
                        const char* reference_z, const int64_t* labels, const int64_t* domains,
                        const int64_t* reference_labels, const int64_t* reference_domains,
                        const int64_t* linked_classes, const float* log_prior, const float* class_weights, int dtype,
                        int reference_dtype, int row_count, int reference_count, int width, int class_count,
                        int linked_class_count, int domain_count, int anchor_start, int anchor_end,
                        float inverse_temperature, float alpha, float beta, float lambda_xdom, float lambda_fair,
                        float label_smoothing, int allow_tf32, int with_grad, int with_reference_grad) {
  emulator::GuardedRuntime runtime;
  float* grad_z = runtime.allocate_array<float>(row_count * width);
  float* grad_logits = runtime.allocate_array<float>(row_count * class_count);
  float* grad_temperature = runtime.allocate_array<float>(1);
  float* grad_reference = runtime.allocate_array<float>(reference_count * width);
  refimpl::XdomParams params;
  params.batch = {copy_matrix(runtime, z, dtype, row_count, width), runtime.copy_array(labels, row_count),
                  runtime.copy_array(domains, row_count), row_count, with_grad ? grad_z : nullptr};
  params.reference = {copy_matrix(runtime, reference_z, reference_dtype, reference_count, width),
                      runtime.copy_array(reference_labels, reference_count),
                      runtime.copy_array(reference_domains, reference_count), reference_count,
                      with_reference_grad ? grad_reference : nullptr};
  params.anchor_start = anchor_start;
  params.anchor_end = anchor_end;
  params.inverse_temperature = inverse_temperature;
  params.temperature = runtime.copy_array(temperature, 1);
  params.alpha = alpha;
  params.log2_beta = log2f(beta);
  params.allow_tf32 = allow_tf32;
  params.task = {copy_matrix(runtime, logits, dtype, row_count, class_count),
                 runtime.copy_array(linked_classes, linked_class_count),
                 linked_class_count,
                 runtime.copy_array(log_prior, domain_count * class_count),
                 domain_count,
                 runtime.copy_array(class_weights, class_count),
                 label_smoothing,
                 lambda_xdom,
                 lambda_fair,
                 grad_logits};
  params.loss = output;
  params.terms = output + 1;
  params.grad_temperature = temperature && with_grad ? grad_temperature : nullptr;
  const bool succeeded = try_launches([&] { refimpl::run_xdom(params, runtime); });
  float* next = std::copy_n(grad_z, row_count * width, output + 4);
  next = std::copy_n(grad_logits, row_count * class_count, next);
  next = std::copy_n(grad_temperature, 1, next);
  std::copy_n(grad_reference, reference_count * width, next);
  return succeeded;
}

extern "C" int run_taxonomist(float* output, const float* points, const int64_t* domains, const float* distances,
                              const int64_t* groups, int row_count, int width, int domain_count, int relative) {
  emulator::GuardedRuntime runtime;
  const refimpl::TaxonomistParams params{runtime.copy_array(points, row_count * width),
                                         runtime.copy_array(domains, row_count),
                                         runtime.copy_array(groups, row_count),
                                         runtime.copy_array(distances, domain_count * domain_count),
                                         row_count,
                                         width,
                                         domain_count,
                                         bool(relative),
                                         output,
                                         runtime.allocate_array<float>(row_count * width)};
  const bool succeeded = try_launches([&] { refimpl::run_taxonomist(params, runtime); });
  std::copy_n(params.grad, row_count * width, output + 1);
  return succeeded;
}
