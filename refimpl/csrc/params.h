// The parameters and entry points of the kernels. All arrays are contiguous and on the kernel's device.
#pragma once

#include "common.h"

namespace refimpl {

constexpr int64_t kIgnoreIndex = -100;  // a row with this label is treated as deleted

// A row-major input matrix in its original dtype: a cast beforehand would cost a GPU one more launch.
struct Matrix {
  enum Dtype { kFloat32, kBfloat16, kFloat16 };
  const void* data = nullptr;
  Dtype dtype = kFloat32;
  int64_t width = 0;

  HOST_DEVICE_INLINE float operator()(int64_t row, int64_t column) const {
    if (dtype == kFloat32) return static_cast<const float*>(data)[row * width + column];
    const uint32_t bits = static_cast<const uint16_t*>(data)[row * width + column];
    return dtype == kBfloat16 ? bit_cast<float>(bits << 16) : convert_half_to_float(bits);
  }

  // Branch-free, so that CPU loops over a row vectorise.
  static HOST_DEVICE_INLINE float convert_half_to_float(uint32_t bits) {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t normal = (magnitude << 13) + ((magnitude < 0x7c00 ? 112 : 224) << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(int(magnitude) * 0x1p-24f);
    const uint32_t subnormal_mask = -uint32_t(magnitude < 0x400);
    return bit_cast<float>((subnormal & subnormal_mask) | (normal & ~subnormal_mask) | (bits >> 15 << 31));
  }
};

// ---- FOND's loss

// Projections with their ids: the batch, or the reference rows.
struct RowSet {
  Matrix z;                          // [row_count, width], not normalised
  const int64_t* labels = nullptr;   // [row_count]
  const int64_t* domains = nullptr;  // [row_count]
  int64_t row_count = 0;
  float* grad = nullptr;  // output, [row_count, width]; null if the gradient is not required

  HOST_DEVICE_INLINE bool is_deleted(int64_t row) const { return row >= row_count || labels[row] == kIgnoreIndex; }
};

// The task and fairness terms. With the defaults, the loss is the contrastive term alone.
struct TaskParams {
  Matrix logits;  // [batch.row_count, class_count]; the width is 0 if there are no logits
  const int64_t* linked_classes = nullptr;
  int64_t linked_class_count = 0;
  const float* log_prior = nullptr;  // [domain_count, class_count], or null
  int64_t domain_count = 0;
  const float* class_weights = nullptr;  // [class_count], or null
  float label_smoothing = 0;
  float lambda_xdom = 1;
  float lambda_fair = 0;
  float* grad_logits = nullptr;  // output, shaped like `logits`; also scratch memory, so it is always required
};

struct XdomParams {
  RowSet batch;      // every row is a candidate; the mean is over the rows that are not deleted
  RowSet reference;  // further candidates, never anchors, of the batch's width; its grad requires batch.grad
  int64_t anchor_start = 0;  // the anchors are the batch rows in [anchor_start, anchor_end)
  int64_t anchor_end = 0;
  float inverse_temperature = 1;       // used if `temperature` is null
  const float* temperature = nullptr;  // a scalar in device memory, or null
  float alpha = 1;
  float log2_beta = 0;
  bool allow_tf32 = false;  // CUDA only: float32 operands may be rounded to TF32's 11 significant bits
  TaskParams task;

  float* loss = nullptr;              // output, a scalar
  float* terms = nullptr;             // output, [3]: the unweighted task, xdom and fair terms; or null
  float* grad_temperature = nullptr;  // output, a scalar, or null; requires batch.grad

  // Returns NaN unless the temperature is finite and positive. It may read device memory: call it in kernels only.
  HOST_DEVICE_INLINE float get_inverse_temperature() const {
    if (!temperature) return inverse_temperature;
    return 0 < *temperature && *temperature < INFINITY ? 1 / *temperature : NAN;
  }

  // Whether the matrix products must keep float32 accuracy.
  bool requires_full_precision() const {
    const bool has_float32_reference = reference.row_count > 0 && reference.z.dtype == Matrix::kFloat32;
    return !allow_tf32 && (batch.z.dtype == Matrix::kFloat32 || has_float32_reference);
  }
};

void run_xdom(const XdomParams& params, Runtime& runtime);

// The entry point for a Hopper mainloop, of which there is none yet. run_xdom calls it if REFIMPL_SM90 is defined.
// Returns false, having launched nothing, if it does not support `params` or the current device.
bool try_run_xdom_sm90(const XdomParams& params, Runtime& runtime);

// ---- The taxonomist's loss

struct TaxonomistParams {
  const float* points = nullptr;     // [row_count, width]
  const int64_t* domains = nullptr;  // [row_count]
  const int64_t* groups = nullptr;   // [row_count], or null
  const float* distances = nullptr;  // [domain_count, domain_count]
  int64_t row_count = 0;
  int64_t width = 0;
  int64_t domain_count = 0;
  bool relative = false;

  float* loss = nullptr;  // output, a scalar; NaN if a domain is outside [0, domain_count)
  float* grad = nullptr;  // output, [row_count, width], or null
};

void run_taxonomist(const TaxonomistParams& params, Runtime& runtime);

}  // namespace refimpl
