// FOND's task and fairness terms and the sum of Eq. 1, shared by the CPU and CUDA kernels.
// RowLoop runs the loops over a row's columns: SimdLoop on a CPU, WarpLoop on a GPU.
#pragma once

#include "params.h"

namespace refimpl {

enum class ClassGroup : int32_t { kShared, kLinked, kDeleted };

// One row's cross-entropy, with class weights and label smoothing as in torch.nn.CrossEntropyLoss.
struct RowCrossEntropy {
  float loss;
  float weight;         // the class weight of the row's label: its part of the mean's divisor
  float softmax_scale;  // the sum of the row's weighted targets, divided by the softmax's denominator
  ClassGroup group;
};

HOST_DEVICE_INLINE float get_class_weight(const TaskParams& task, int64_t class_index) {
  return task.class_weights ? task.class_weights[class_index] : 1.f;
}

// Leaves exp(logit - row_max) in the row of grad_logits, for cross_entropy_backward.
// The loss is NaN if a logit is not finite, or if the label or the domain is out of range.
template <class RowLoop>
HOST_DEVICE_INLINE RowCrossEntropy cross_entropy_forward(const XdomParams& params, int64_t row) {
  if (params.batch.is_deleted(row)) return {0, 0, 0, ClassGroup::kDeleted};
  const TaskParams task = params.task;
  const int64_t class_count = task.logits.width;
  if (class_count == 0) return {0, 1, 0, ClassGroup::kShared};
  const int64_t label = params.batch.labels[row];
  const int64_t domain = params.batch.domains[row];
  const bool is_domain_valid = !task.log_prior || (0 <= domain && domain < task.domain_count);
  if (label < 0 || label >= class_count || !is_domain_valid) return {NAN, 1, NAN, ClassGroup::kShared};

  float* values = task.grad_logits + row * class_count;
  const float* log_prior = task.log_prior ? task.log_prior + domain * class_count : nullptr;
  RowLoop::for_each(class_count, [=](int64_t k) { values[k] = task.logits(row, k); });
  if (log_prior) RowLoop::for_each(class_count, [=](int64_t k) { values[k] += log_prior[k]; });
  const float row_max = RowLoop::reduce_max(class_count, [=](int64_t k) { return values[k]; });

  // The cross-entropy is target_sum * log(row_sum) + the sum over classes of target * (row_max - logit).
  const float weight = get_class_weight(task, label);
  const float label_logit = task.logits(row, label) + (log_prior ? log_prior[label] : 0.f);
  float target_sum = (1 - task.label_smoothing) * weight;
  float margin_sum = target_sum * (row_max - label_logit);
  if (task.label_smoothing > 0) {
    const float uniform = task.label_smoothing / class_count;
    target_sum += uniform * RowLoop::reduce_sum(class_count, [=](int64_t k) { return get_class_weight(task, k); });
    margin_sum += uniform * RowLoop::reduce_sum(class_count, [=](int64_t k) {
      return get_class_weight(task, k) * (row_max - values[k]);
    });
  }
  const float row_sum = RowLoop::reduce_sum(class_count, [=](int64_t k) {
    return values[k] = fast_exp2((values[k] - row_max) * (1 / kLn2)) + 0.f * values[k];  // 0 * x propagates NaN and inf
  });
  const int is_linked =
      RowLoop::reduce_sum(task.linked_class_count, [=](int64_t k) { return int(task.linked_classes[k] == label); });
  return {target_sum * logf(row_sum) + margin_sum, weight, target_sum / row_sum,
          is_linked ? ClassGroup::kLinked : ClassGroup::kShared};
}

// The derivatives of Eq. 1 with respect to one anchor's contrastive loss, and one row's cross-entropy in each group.
struct LossGradScales {
  double anchor;
  float shared;
  float linked;
};

// The sums over rows from which the three terms follow.
struct LossSums {
  double xdom;
  double row_count;
  double shared_loss;
  double shared_weight;
  double linked_loss;
  double linked_weight;

  HOST_DEVICE_INLINE void add_row(const RowCrossEntropy& row) {
    if (row.group == ClassGroup::kShared) merge({0, 1, row.loss, row.weight, 0, 0});
    if (row.group == ClassGroup::kLinked) merge({0, 1, 0, 0, row.loss, row.weight});
  }

  HOST_DEVICE_INLINE void merge(const LossSums& other) {
    xdom += other.xdom;
    row_count += other.row_count;
    shared_loss += other.shared_loss;
    shared_weight += other.shared_weight;
    linked_loss += other.linked_loss;
    linked_weight += other.linked_weight;
  }
};

// Writes params.loss and params.terms.
HOST_DEVICE_INLINE LossGradScales finalize_loss(const XdomParams& params, const LossSums& sums) {
  const auto get_divisor = [](double sum) { return sum > 0 ? sum : 1.; };
  const double row_count = get_divisor(sums.row_count);
  const double total_weight = get_divisor(sums.shared_weight + sums.linked_weight);
  const double shared_weight = get_divisor(sums.shared_weight);
  const double linked_weight = get_divisor(sums.linked_weight);
  const bool has_both_groups = sums.shared_weight > 0 && sums.linked_weight > 0;

  const double task = (sums.shared_loss + sums.linked_loss) / total_weight;
  const double xdom = sums.xdom / row_count;
  const double gap =
      has_both_groups ? sums.linked_loss / linked_weight - sums.shared_loss / shared_weight : 0;  // Eq. 3
  const double lambda_xdom = params.task.lambda_xdom;
  const double lambda_fair = params.task.lambda_fair;
  *params.loss = float(task + lambda_xdom * xdom + lambda_fair * fabs(gap));  // Eq. 1
  if (params.terms) {
    params.terms[0] = float(task);
    params.terms[1] = float(xdom);
    params.terms[2] = float(fabs(gap));
  }
  const double grad_gap = gap > 0 ? lambda_fair : gap < 0 ? -lambda_fair : 0;
  return {lambda_xdom / row_count, float(1 / total_weight - grad_gap / shared_weight),
          float(1 / total_weight + grad_gap / linked_weight)};
}

// Writes one row of grad_logits.
template <class RowLoop>
HOST_DEVICE_INLINE void cross_entropy_backward(const XdomParams& params, int64_t row, RowCrossEntropy forward,
                                               LossGradScales scales) {
  const TaskParams task = params.task;
  const int64_t class_count = task.logits.width;
  float* grad = task.grad_logits + row * class_count;
  if (forward.group == ClassGroup::kDeleted) return RowLoop::for_each(class_count, [=](int64_t k) { grad[k] = 0; });

  const int32_t label = int32_t(params.batch.labels[row]);
  const float scale = forward.group == ClassGroup::kLinked ? scales.linked : scales.shared;
  const float label_target = (1 - task.label_smoothing) * forward.weight;
  RowLoop::for_each(class_count, [=](int64_t k) {
    grad[k] = scale * (grad[k] * forward.softmax_scale - (int32_t(k) == label ? label_target : 0.f));
  });
  if (task.label_smoothing > 0) {
    const float uniform = scale * task.label_smoothing / class_count;
    RowLoop::for_each(class_count, [=](int64_t k) { grad[k] -= uniform * get_class_weight(task, k); });
  }
}

}  // namespace refimpl
