#include "common/focal_loss.h"

#include <vector>

#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace sparsepool {
namespace {

constexpr int kGrain = 1 << 14;  // logits that a thread takes at once

// Calls piece(begin, end) on all items, and adds up the tallies that it returns.
template <typename Piece>
void add_losses(int64_t items, int64_t grain, const Losses& losses, const Launch& launch, Piece&& piece) {
  std::vector<Tally<double>> partials(ceil_div(items, grain));
  parallel_for(items, grain, launch,
               [&](int64_t begin, int64_t end) { partials[begin / grain] = piece(begin, end); });
  Tally<double> total{};
  for (const Tally<double>& partial : partials) total += partial;
  write_total(losses, total);
}

// Each lane takes a row, so that no sum runs across lanes. `columns` has a vector for each class.
template <typename T>
Tally<float> softmax_rows(const SoftmaxFocalLossArgs& args, int64_t first, int rows, float* columns) {
  const int64_t classes = args.classes;
  int labels[kLanes];
  Vector label_logits{}, weights{};
  Tally<float> tally{};
  for (int lane = 0; lane < rows; ++lane) {
    const T* logits = static_cast<const T*>(args.logits) + (first + lane) * classes;
    // Whole vectors may run on into the next row. `columns` has room for what they bring.
    const int64_t readable = (args.rows - first - lane) * classes;
    for (int64_t j = 0; j < classes; j += kLanes) {
      const Vector values = j + kLanes <= readable ? load(logits + j) : load(logits + j, readable - j);
      for (int i = 0; i < kLanes; ++i) columns[(j + i) * kLanes + lane] = values[i];
    }
    const Label label(args, args.labels[first + lane]);
    const int64_t index = std::max(label.index, 0);
    labels[lane] = label.index;
    weights[lane] = label.past_last ? NAN : args.weight ? read(args.weight, index) : 1;
    label_logits[lane] = logits[index];
    columns[index * kLanes + lane] = -INFINITY;
    tally += Tally<float>{0, label.index >= 0 ? 1.f : 0.f, label.past_last ? 1.f : 0.f};
  }
  Vector shift = Vector{} - FLT_MAX, sum{};
  for (int64_t j = 0; j < classes; ++j) {
    const Vector logits = load(columns + j * kLanes);
    shift = logits > shift ? logits : shift;
  }
  for (int64_t j = 0; j < classes; ++j) sum += fast_exp(load(columns + j * kLanes) - shift);
  const Focal focal = softmax_focal(label_logits, shift, sum, args.gamma, args.alpha * weights);
  const Vector scale = scale_of_others(focal, sum);
  for (int lane = 0; lane < rows; ++lane) {
    const float loss = labels[lane] < 0 ? 0 : focal.loss[lane];
    tally.loss += loss;
    if (args.losses.reduction == Reduction::none) args.losses.out[first + lane] = loss;
    if (args.saved) args.saved[first + lane] = {labels[lane], -focal.slope[lane], shift[lane], scale[lane]};
  }
  return tally;
}

template <typename T>
void softmax_grad_rows(const SoftmaxFocalLossGradArgs& args, int64_t begin, int64_t end) {
  const int64_t classes = args.classes;
  for (int64_t row = begin; row < end; ++row) {
    const T* logits = static_cast<const T*>(args.logits) + row * classes;
    T* out = static_cast<T*>(args.logits_grad) + row * classes;
    const FocalRow saved = args.saved[row];
    if (saved.label < 0) {
      std::fill_n(out, classes, T(0.f));
      continue;
    }
    const float grad = grad_of_item(args.from, row);
    // Whole vectors may run on into this thread's next rows, which are written afterwards.
    const int64_t owned = (end - row) * classes;
    const auto write = [&](int64_t j, int lanes) {
      store(out + j, grad * saved.scale * fast_exp(load(logits + j, lanes) - saved.shift), lanes);
    };
    for (int64_t j = 0; j < classes; j += kLanes)
      j + kLanes <= owned ? write(j, kLanes) : write(j, owned - j);
    out[saved.label] = grad * saved.label_grad;
  }
}

// Calls use(item, lanes, focal) on each vector of items.
template <typename T, typename Args, typename Use>
void sigmoid_items(const Args& args, int64_t begin, int64_t end, Use&& use) {
  with_type(args.targets.dtype, [&](auto zero) {
    const T* logits = static_cast<const T*>(args.logits) + begin;
    const auto* targets = static_cast<const decltype(zero)*>(args.targets.data) + begin;
    const float gamma = args.gamma, alpha = args.alpha;
    for_each_vector(end - begin, [&](int i, int lanes) {
      use(begin + i, lanes, sigmoid_focal(load(logits + i, lanes), load(targets + i, lanes), gamma, alpha));
    });
  });
}

}  // namespace

void softmax_focal_loss(const SoftmaxFocalLossArgs& args, const Launch& launch) {
  const int64_t classes = args.classes, grain = round_up(ceil_div(kGrain, classes), kLanes);
  with_type(args.dtype, [&](auto zero) {
    add_losses(args.rows, grain, args.losses, launch, [&](int64_t begin, int64_t end) {
      std::vector<float> columns(round_up(classes, kLanes) * kLanes);
      Tally<double> tally{};
      for (int64_t row = begin; row < end; row += kLanes) {
        tally +=
            softmax_rows<decltype(zero)>(args, row, std::min<int64_t>(kLanes, end - row), columns.data());
      }
      return tally;
    });
  });
}

void softmax_focal_loss_grad(const SoftmaxFocalLossGradArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    prefer_huge_pages(static_cast<T*>(args.logits_grad), args.rows * args.classes);
    parallel_for(args.rows, ceil_div(int64_t{kGrain}, args.classes), launch,
                 [&](int64_t begin, int64_t end) { softmax_grad_rows<T>(args, begin, end); });
  });
}

void sigmoid_focal_loss(const SigmoidFocalLossArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    add_losses(args.items, kGrain, args.losses, launch, [&](int64_t begin, int64_t end) {
      Vector sums{};
      sigmoid_items<decltype(zero)>(args, begin, end, [&](int64_t item, int lanes, const Focal& focal) {
        if (args.losses.reduction == Reduction::none) store(args.losses.out + item, focal.loss, lanes);
        sums += keep(from_bits((1 << lanes) - 1), focal.loss);
      });
      Tally<double> tally{0, static_cast<double>(end - begin), 0};
      for (int lane = 0; lane < kLanes; ++lane) tally.loss += sums[lane];
      return tally;
    });
  });
}

void sigmoid_focal_loss_grad(const SigmoidFocalLossGradArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    T* out = static_cast<T*>(args.logits_grad);
    const LossGrad from = args.from;
    prefer_huge_pages(out, args.items);
    parallel_for(args.items, kGrain, launch, [&](int64_t begin, int64_t end) {
      sigmoid_items<T>(args, begin, end, [&](int64_t item, int lanes, const Focal& focal) {
        const bool each = from.reduction == Reduction::none;
        store(out + item,
              each ? focal.slope * load(from.grad + item, lanes) : focal.slope * grad_of_item(from, 0),
              lanes);
      });
    });
  });
}

}  // namespace sparsepool
