// The torch ops, through the stable ABI. This file is compiled once for each library and device type.
// refimpl/ops/inputs.py has the schemas. Bit i of `output_mask` requests output i + 1, which is otherwise None.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <tuple>
#include <vector>

#include "params.h"

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr int64_t kMaxRowCount = 1 << 30;  // the CUDA kernels index rows with 32 bits

// One kernel call on the device of `main_input`: it checks inputs, and allocates outputs and scratch memory.
class TorchRuntime : public refimpl::Runtime {
 public:
  explicit TorchRuntime(const Tensor& main_input) : device(main_input.device()) {
#ifdef USE_CUDA
    STD_TORCH_CHECK(device.is_cuda(), "refimpl: expected all tensors on one device");
    device_guard.emplace(device.index());
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &stream));
#else
    thread_count = torch::stable::get_num_threads();
#endif
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(main_input.get(), &device_type));
  }

  // Returns an uninitialised, contiguous float32 tensor with up to two dimensions, and points `data` at it.
  Tensor allocate_output(std::initializer_list<int64_t> shape, float*& data) {
    Tensor tensor = allocate_tensor(shape, aoti_torch_dtype_float32());
    data = static_cast<float*>(tensor.data_ptr());
    return tensor;
  }

  OptionalTensor allocate_output_if(bool is_requested, std::initializer_list<int64_t> shape, float*& data) {
    return is_requested ? OptionalTensor(allocate_output(shape, data)) : std::nullopt;
  }

  refimpl::Matrix get_matrix(const char* name, const Tensor& tensor) {
    using refimpl::Matrix;
    STD_TORCH_CHECK(tensor.dim() == 2 && tensor.size(0) < kMaxRowCount && tensor.size(1) > 0, "refimpl: ", name,
                    " must have shape [N, D] with N < 2^30 and D > 0");
    const ScalarType dtype = tensor.scalar_type();
    if (dtype == ScalarType::BFloat16) return {get_data(name, tensor, dtype), Matrix::kBfloat16, tensor.size(1)};
    if (dtype == ScalarType::Half) return {get_data(name, tensor, dtype), Matrix::kFloat16, tensor.size(1)};
    return {get_data(name, tensor, ScalarType::Float), Matrix::kFloat32, tensor.size(1)};
  }

  const float* get_floats(const char* name, const Tensor& tensor, int64_t count) {
    check_element_count(name, tensor, count);
    return static_cast<const float*>(get_data(name, tensor, ScalarType::Float));
  }

  const int64_t* get_ids(const char* name, const Tensor& tensor, int64_t count) {
    check_element_count(name, tensor, count);
    return static_cast<const int64_t*>(get_data(name, tensor, ScalarType::Long));
  }

  void* allocate(size_t byte_count) override {
    return temporaries.emplace_back(allocate_tensor({int64_t(byte_count)}, aoti_torch_dtype_uint8())).data_ptr();
  }

  void run_on_threads(int count, void (*function)(void*), void* context) override {
    torch::stable::parallel_for(0, count, 1, [&](int64_t, int64_t) { function(context); });
  }

 private:
  // Several times faster than torch::stable::new_empty, which makes a boxed call through the dispatcher.
  Tensor allocate_tensor(std::initializer_list<int64_t> shape, int32_t dtype) const {
    const int64_t strides[2] = {shape.size() == 2 ? shape.begin()[1] : 1, 1};
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_empty_strided(shape.size(), shape.begin(), strides, dtype, device_type, device.index(), &handle));
    return Tensor(handle);
  }

  static void check_element_count(const char* name, const Tensor& tensor, int64_t count) {
    STD_TORCH_CHECK(tensor.numel() == count, "refimpl: ", name, " must have ", count, " elements, got ",
                    tensor.numel());
  }

  const void* get_data(const char* name, const Tensor& tensor, ScalarType dtype) {
    STD_TORCH_CHECK(tensor.scalar_type() == dtype, "refimpl: ", name, " must have dtype ", dtype, ", got ",
                    tensor.scalar_type());
    STD_TORCH_CHECK(tensor.device() == device, "refimpl: ", name, " must be on the device of the other inputs");
    return (tensor.is_contiguous() ? tensor : temporaries.emplace_back(torch::stable::contiguous(tensor))).data_ptr();
  }

  const torch::stable::Device device;
  int32_t device_type;
#ifdef USE_CUDA
  std::optional<torch::stable::accelerator::DeviceGuard> device_guard;
#endif
  std::vector<Tensor> temporaries;
};

#if defined(REFIMPL_LIBRARY_XDOM)

// The part that the ops `xdom` and `fond` share: the parameters and outputs of the contrastive term.
struct XdomCall {
  TorchRuntime runtime;
  refimpl::XdomParams params;
  Tensor loss = runtime.allocate_output({}, params.loss);
  OptionalTensor grad_projections;
  OptionalTensor grad_temperature;
  OptionalTensor grad_reference;

  // Bits 0 to 2 of `grad_mask` request the gradients of the first three inputs. `needs_backward` says whether any
  // gradient of the op is requested: the kernel then computes that of the projections too.
  XdomCall(const Tensor& projections, const OptionalTensor& temperature_tensor,
           const OptionalTensor& reference_projections, const Tensor& labels, const Tensor& domains,
           const OptionalTensor& reference_labels, const OptionalTensor& reference_domains, double temperature,
           double alpha, double beta, int64_t anchor_start, int64_t anchor_end, bool allow_tf32, int64_t grad_mask,
           bool needs_backward)
      : runtime(projections) {
    params.batch = get_row_set("projections", projections, labels, domains);
    const int64_t row_count = params.batch.row_count;
    const int64_t width = params.batch.z.width;
    grad_projections = runtime.allocate_output_if(grad_mask & 1, {row_count, width}, params.batch.grad);
    if (needs_backward && !params.batch.grad)  // an empty tensor has no data pointer either
      params.batch.grad = runtime.allocate_array<float>(row_count * width + 1);

    if (temperature_tensor) {
      params.temperature = runtime.get_floats("temperature_tensor", *temperature_tensor, 1);
      grad_temperature = runtime.allocate_output_if(grad_mask & 2, {}, params.grad_temperature);
    }
    if (reference_projections) {
      STD_TORCH_CHECK(reference_labels && reference_domains, "refimpl: reference rows need labels and domains");
      params.reference =
          get_row_set("reference_projections", *reference_projections, *reference_labels, *reference_domains);
      STD_TORCH_CHECK(params.reference.z.width == width, "refimpl: reference_projections must have width ", width,
                      ", got ", params.reference.z.width);
      grad_reference =
          runtime.allocate_output_if(grad_mask & 4, {params.reference.row_count, width}, params.reference.grad);
    }
    STD_TORCH_CHECK(0 <= anchor_start && anchor_start <= anchor_end && anchor_end <= row_count,
                    "refimpl: the anchors [", anchor_start, ", ", anchor_end, ") must be within the ", row_count,
                    " rows of projections");
    params.anchor_start = anchor_start;
    params.anchor_end = anchor_end;
    params.inverse_temperature = float(1 / temperature);
    params.alpha = float(alpha);
    params.log2_beta = float(std::log2(beta));
    params.allow_tf32 = allow_tf32;
  }

  refimpl::RowSet get_row_set(const char* name, const Tensor& projections, const Tensor& labels,
                              const Tensor& domains) {
    const refimpl::Matrix z = runtime.get_matrix(name, projections);
    const int64_t row_count = projections.size(0);
    return {z, runtime.get_ids("labels", labels, row_count), runtime.get_ids("domains", domains, row_count), row_count};
  }
};

std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor> xdom(
    Tensor projections, OptionalTensor temperature_tensor, OptionalTensor reference_projections, Tensor labels,
    Tensor domains, OptionalTensor reference_labels, OptionalTensor reference_domains, double temperature, double alpha,
    double beta, int64_t anchor_start, int64_t anchor_end, bool allow_tf32, int64_t output_mask) {
  XdomCall call(projections, temperature_tensor, reference_projections, labels, domains, reference_labels,
                reference_domains, temperature, alpha, beta, anchor_start, anchor_end, allow_tf32, output_mask,
                output_mask != 0);
  refimpl::run_xdom(call.params, call.runtime);
  return {call.loss, call.grad_projections, call.grad_temperature, call.grad_reference};
}

std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor> fond(
    Tensor logits, Tensor projections, OptionalTensor temperature_tensor, OptionalTensor reference_projections,
    Tensor labels, Tensor domains, OptionalTensor reference_labels, OptionalTensor reference_domains,
    double temperature, double alpha, double beta, int64_t anchor_start, int64_t anchor_end, bool allow_tf32,
    Tensor linked_classes, OptionalTensor log_prior, OptionalTensor weight, double label_smoothing, double lambda_xdom,
    double lambda_fair, int64_t output_mask) {
  constexpr int64_t kGradLogitsBit = 1;
  constexpr int64_t kTermsBit = 1 << 4;
  XdomCall call(projections, temperature_tensor, reference_projections, labels, domains, reference_labels,
                reference_domains, temperature, alpha, beta, anchor_start, anchor_end, allow_tf32, output_mask >> 1,
                (output_mask & ~kTermsBit) != 0);
  TorchRuntime& runtime = call.runtime;
  refimpl::TaskParams& task = call.params.task;
  task.logits = runtime.get_matrix("logits", logits);
  const int64_t row_count = call.params.batch.row_count;
  const int64_t class_count = task.logits.width;
  STD_TORCH_CHECK(logits.size(0) == row_count, "refimpl: logits must have ", row_count, " rows, got ", logits.size(0));
  task.linked_class_count = linked_classes.numel();
  task.linked_classes = runtime.get_ids("linked_classes", linked_classes, task.linked_class_count);
  if (log_prior) {
    task.domain_count = log_prior->size(0);
    task.log_prior = runtime.get_floats("log_prior", *log_prior, task.domain_count * class_count);
  }
  if (weight) task.class_weights = runtime.get_floats("weight", *weight, class_count);
  task.label_smoothing = float(label_smoothing);
  task.lambda_xdom = float(lambda_xdom);
  task.lambda_fair = float(lambda_fair);

  const OptionalTensor grad_logits =
      runtime.allocate_output_if(output_mask & kGradLogitsBit, {row_count, class_count}, task.grad_logits);
  if (!grad_logits) task.grad_logits = runtime.allocate_array<float>(row_count * class_count);
  const OptionalTensor terms = runtime.allocate_output_if(output_mask & kTermsBit, {3}, call.params.terms);
  refimpl::run_xdom(call.params, runtime);
  return {call.loss, grad_logits, call.grad_projections, call.grad_temperature, call.grad_reference, terms};
}

template <class Library>
void register_kernels(Library& library) {
  library.impl("xdom", TORCH_BOX(&xdom));
  library.impl("fond", TORCH_BOX(&fond));
}

#elif defined(REFIMPL_LIBRARY_TAXONOMIST)

std::tuple<Tensor, OptionalTensor> taxonomist(Tensor points, Tensor domains, Tensor distances, OptionalTensor groups,
                                              bool relative, int64_t output_mask) {
  TorchRuntime runtime(points);
  const refimpl::Matrix matrix = runtime.get_matrix("points", points);
  STD_TORCH_CHECK(matrix.dtype == refimpl::Matrix::kFloat32, "refimpl: points must have dtype Float, got ",
                  points.scalar_type());
  refimpl::TaxonomistParams params;
  params.points = static_cast<const float*>(matrix.data);
  params.row_count = points.size(0);
  params.width = matrix.width;
  params.domain_count = distances.size(0);
  params.domains = runtime.get_ids("domains", domains, params.row_count);
  if (groups) params.groups = runtime.get_ids("groups", *groups, params.row_count);
  params.distances = runtime.get_floats("distances", distances, params.domain_count * params.domain_count);
  params.relative = relative;
  const Tensor loss = runtime.allocate_output({}, params.loss);
  const OptionalTensor grad =
      runtime.allocate_output_if(output_mask & 1, {params.row_count, params.width}, params.grad);
  refimpl::run_taxonomist(params, runtime);
  return {loss, grad};
}

template <class Library>
void register_kernels(Library& library) {
  library.impl("taxonomist", TORCH_BOX(&taxonomist));
}

#endif

}  // namespace

#ifdef USE_CUDA
STABLE_TORCH_LIBRARY_IMPL(refimpl, CUDA, library) { register_kernels(library); }
#else
STABLE_TORCH_LIBRARY_IMPL(refimpl, CPU, library) { register_kernels(library); }
#endif
