#include "common/focal_loss.h"

#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/numeric.h"
#include "cpu/parallel.h"

namespace sparsepool {
namespace {

constexpr int kGrain = 1 << 14;  // logits that a thread takes at once
constexpr int kBatch = 64;       // losses that are worked out in one vector loop

// Joins the values in several lanes at once, which a compiler may not do unasked with floats.
template <typename Join>
float fold(const float* values, int count, float start, Join join) {
  constexpr int kLanes = 8;
  float lanes[kLanes];
  std::fill_n(lanes, kLanes, start);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = join(lanes[lane], values[i + lane]);
  }
  return std::accumulate(values + i, values + count, std::accumulate(lanes, lanes + kLanes, start, join),
                         join);
}

// Calls batch(begin, count) on all items, and adds up the tallies that it returns.
template <typename Batch>
void add_losses(int64_t items, int width, const Losses& losses, const Launch& launch, Batch&& batch) {
  const int64_t grain = round_up(ceil_div(kGrain, width), kBatch);
  std::vector<Tally<double>> partials(ceil_div(items, grain));
  parallel_for(items, grain, launch, [&](int64_t begin, int64_t end) {
    Tally<double> tally{};
    for (int64_t first = begin; first < end; first += kBatch)
      tally += batch(first, std::min<int64_t>(kBatch, end - first));
    partials[begin / grain] = tally;
  });
  Tally<double> total{};
  for (const Tally<double>& partial : partials) total += partial;
  write_total(losses, total);
}

template <typename T>
Tally<float> softmax_batch(const SoftmaxFocalLossArgs& args, int64_t first, int rows) {
  const int classes = args.classes;
  const T* logits = static_cast<const T*>(args.logits) + first * classes;
  std::vector<float> others(logits, logits + int64_t{rows} * classes);
  int labels[kBatch];
  float label_logits[kBatch], weights[kBatch], shifts[kBatch], sums[kBatch], losses[kBatch], slopes[kBatch];
  Tally<float> tally{};
  for (int i = 0; i < rows; ++i) {
    const Label label(args, args.labels[first + i]);
    const int index = std::max(label.index, 0);
    labels[i] = label.index;
    weights[i] = args.alpha * (label.past_last ? NAN : args.weight ? read(args.weight, index) : 1);
    label_logits[i] = std::exchange(others[int64_t{i} * classes + index], -INFINITY);
    tally += Tally<float>{0, label.index >= 0 ? 1.f : 0.f, label.past_last ? 1.f : 0.f};
  }
  for (int i = 0; i < rows; ++i) {
    float* row = &others[int64_t{i} * classes];
    const float shift = shifts[i] =
        fold(row, classes, -FLT_MAX, [](float a, float b) { return b > a ? b : a; });
    for (int j = 0; j < classes; ++j) row[j] -= shift;
  }
  for (float& value : others) value = fast_exp(value);
  for (int i = 0; i < rows; ++i) sums[i] = fold(&others[int64_t{i} * classes], classes, 0, std::plus<>());
  for (int i = 0; i < rows; ++i) {
    const Focal focal = softmax_focal(label_logits[i], shifts[i], sums[i], args.gamma, weights[i]);
    losses[i] = labels[i] < 0 ? 0 : focal.loss;
    slopes[i] = focal.slope;
  }
  if (args.losses.reduction == Reduction::none) std::copy_n(losses, rows, args.losses.out + first);
  for (int i = 0; args.saved && i < rows; ++i)
    args.saved[first + i] = focal_row(labels[i], shifts[i], sums[i], slopes[i]);
  tally.loss = fold(losses, rows, 0, std::plus<>());
  return tally;
}

}  // namespace

void softmax_focal_loss(const SoftmaxFocalLossArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    add_losses(args.rows, args.classes, args.losses, launch,
               [&](int64_t first, int rows) { return softmax_batch<decltype(zero)>(args, first, rows); });
  });
}

void softmax_focal_loss_grad(const SoftmaxFocalLossGradArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int classes = args.classes;
    parallel_for(args.rows, ceil_div(kGrain, classes), launch, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* logits = static_cast<const T*>(args.logits) + row * classes;
        T* out = static_cast<T*>(args.logits_grad) + row * classes;
        const FocalRow saved = args.saved[row];
        const float grad = grad_of_item(args.from, row);
        for (int j = 0; j < classes; ++j) out[j] = softmax_focal_grad(saved, j, logits[j], grad);
      }
    });
  });
}

void sigmoid_focal_loss(const SigmoidFocalLossArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    const auto* logits = static_cast<const decltype(zero)*>(args.logits);
    add_losses(args.items, 1, args.losses, launch, [&](int64_t first, int count) {
      float losses[kBatch];
      for (int i = 0; i < count; ++i) {
        losses[i] = sigmoid_focal(logits[first + i], args.targets[first + i], args.gamma, args.alpha).loss;
      }
      if (args.losses.reduction == Reduction::none) std::copy_n(losses, count, args.losses.out + first);
      return Tally<float>{fold(losses, count, 0, std::plus<>()), static_cast<float>(count), 0};
    });
  });
}

void sigmoid_focal_loss_grad(const SigmoidFocalLossGradArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(args.items, kGrain, launch, [&](int64_t begin, int64_t end) {
      const T* logits = static_cast<const T*>(args.logits);
      T* out = static_cast<T*>(args.logits_grad);
      const float gamma = args.gamma, alpha = args.alpha;
      const LossGrad from = args.from;
      for (int64_t i = begin; i < end; ++i) {
        out[i] = grad_of_item(from, i) * sigmoid_focal(logits[i], args.targets[i], gamma, alpha).slope;
      }
    });
  });
}

}  // namespace sparsepool
