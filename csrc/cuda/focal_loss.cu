#include "common/focal_loss.h"
#include "cuda/launch.cuh"
#include "cuda/packs.cuh"

namespace sparsepool {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // packs that a thread loads before it uses one

// The block's total, in thread 0.
template <typename Number>
__device__ Tally<Number> block_total(Tally<Number> own) {
  __shared__ Tally<Number> warps[kThreads / 32];
  for (int step = 16; step > 0; step /= 2) {
    own += Tally<Number>{__shfl_xor_sync(kAllLanes, own.loss, step),
                         __shfl_xor_sync(kAllLanes, own.counted, step),
                         __shfl_xor_sync(kAllLanes, own.past_last, step)};
  }
  if (lane_index() == 0) warps[warp_index()] = own;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / 32; ++warp) own += warps[warp];
  }
  return own;
}

__device__ void write_partial(const Losses& losses, const Tally<float>& own) {
  const Tally<float> total = block_total(own);
  if (threadIdx.x == 0) partials_of(losses)[blockIdx.x] = total;
}

__global__ void __launch_bounds__(kThreads) add_loss_partials(Losses losses, int partials) {
  Tally<double> own{};
#pragma unroll 8
  for (int i = threadIdx.x; i < partials; i += kThreads) own += partials_of(losses)[i];
  const Tally<double> total = block_total(own);
  if (threadIdx.x == 0) write_total(losses, total);
}

// Starts a kernel whose blocks take turns at `tiles`, and adds up what they leave.
template <typename Args, typename... Extra>
void start_loss(void (*kernel)(Args, Extra...), int64_t tiles, const Launch& launch, const Args& args,
                Extra... extra) {
  const int blocks = static_cast<int>(std::min<int64_t>(tiles, kMaxLossPartials));
  start(kernel, {dim3(blocks), dim3(kThreads)}, launch, args, extra...);
  start(add_loss_partials, {dim3(1), dim3(kThreads)}, launch, args.losses, blocks);
}

// The sum of exp(x - shift) over the logits seen so far, where shift is their greatest.
struct ExpSum {
  float shift = -FLT_MAX;
  float sum = 0;

  __device__ void raise_shift(float to) {
    sum *= fast_exp(shift - to);
    shift = to;
  }

  template <int kCount>
  __device__ void add(const float (&logits)[kCount]) {
    float greatest = shift;
#pragma unroll
    for (float logit : logits) greatest = fmaxf(greatest, logit);
    raise_shift(greatest);
#pragma unroll
    for (float logit : logits) sum += fast_exp(logit - shift);
  }

  __device__ void join_lanes(int lanes) {
    float greatest = shift;
    for (int step = 1; step < lanes; step *= 2)
      greatest = fmaxf(greatest, __shfl_xor_sync(kAllLanes, greatest, step));
    raise_shift(greatest);
    for (int step = 1; step < lanes; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  }
};

// 2^lane_bits neighbouring lanes share a row.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads) softmax_focal_forward(SoftmaxFocalLossArgs args, int lane_bits) {
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1), tile_rows = kThreads >> lane_bits;
  const int packs = args.classes / N;
  Tally<float> tally{};
  for (int64_t tile = int64_t{blockIdx.x} * tile_rows; tile < args.rows; tile += gridDim.x * tile_rows) {
    // Lanes past the end repeat the last row, since the whole warp must shuffle.
    const int64_t wanted = tile + (threadIdx.x >> lane_bits),
                  row = wanted < args.rows ? wanted : args.rows - 1;
    const T* logits = static_cast<const T*>(args.logits) + row * args.classes;
    const Label label(args, args.labels[row]);
    ExpSum others;
    for (int first = lane; first < packs; first += kInFlight * lanes) {
      Pack<T, N> loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] = Pack<T, N>::load(logits + min(first + i * lanes, packs - 1) * N);
      float values[kInFlight * N];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int pack = first + i * lanes, label_at = label.index - pack * N;
#pragma unroll
        for (int j = 0; j < N; ++j)
          values[i * N + j] = pack < packs && j != label_at ? loaded[i][j] : -INFINITY;
      }
      others.add(values);
    }
    others.join_lanes(lanes);
    if (lane != 0 || wanted != row) continue;
    Focal focal{};
    if (label.index >= 0) {
      const float weight = label.past_last ? NAN : args.weight ? read(args.weight, label.index) : 1;
      focal = softmax_focal(logits[label.index], others.shift, others.sum, args.gamma, args.alpha * weight);
      tally += Tally<float>{focal.loss, 1, label.past_last ? 1.f : 0.f};
    }
    if (args.losses.reduction == Reduction::none) args.losses.out[row] = focal.loss;
    if (args.saved)
      args.saved[row] = {label.index, -focal.slope, others.shift, scale_of_others(focal, others.sum)};
  }
  write_partial(args.losses, tally);
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) softmax_focal_backward(SoftmaxFocalLossGradArgs args) {
  const unsigned packs = args.classes / N;
  const int64_t first = int64_t{blockIdx.x} * (kInFlight * kThreads) + threadIdx.x, end = args.rows * packs;
  Pack<T, N> loaded[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t pack = first + i * kThreads;
    if (pack < end) loaded[i] = Pack<T, N>::load(static_cast<const T*>(args.logits) + pack * N);
  }
  const int64_t first_row = first / packs;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t pack = first + i * kThreads;
    if (pack >= end) break;
    const auto ahead = static_cast<unsigned>(pack - first_row * packs);
    const int64_t row = first_row + ahead / packs;
    const FocalRow saved = args.saved[row];
    const float grad = grad_of_item(args.from, row), scale = grad * saved.scale,
                label_grad = grad * saved.label_grad;
    const int label_at = saved.label - static_cast<int>(ahead % packs * N);
    float grads[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float other_grad = scale * fast_exp(loaded[i][j] - saved.shift);
      // An ignored row gets 0 even if its logits are not finite.
      grads[j] = saved.label < 0 ? 0 : j == label_at ? label_grad : other_grad;
    }
    Pack<T, N>::of(grads).store(static_cast<T*>(args.logits_grad) + pack * N);
  }
}

constexpr int kSigmoidPack = 4;

// The losses of the pack of items from `first`, which may be cut short or unaligned.
template <typename T, typename Target>
struct SigmoidPack {
  int count;
  bool whole;
  Focal focals[kSigmoidPack];

  template <typename Args>
  __device__ SigmoidPack(const Args& args, int64_t first) {
    count = args.items - first < kSigmoidPack ? static_cast<int>(args.items - first) : kSigmoidPack;
    whole = count == kSigmoidPack && aligned_to_16(args.logits, args.targets.data);
    const auto logits = Pack<T, kSigmoidPack>::load(static_cast<const T*>(args.logits) + first, whole, count);
    const auto targets =
        Pack<Target, kSigmoidPack>::load(static_cast<const Target*>(args.targets.data) + first, whole, count);
#pragma unroll
    for (int i = 0; i < kSigmoidPack; ++i)
      focals[i] = sigmoid_focal(logits[i], targets[i], args.gamma, args.alpha);
  }
};

template <typename T, typename Target>
__global__ void __launch_bounds__(kThreads) sigmoid_focal_forward(SigmoidFocalLossArgs args) {
  Tally<float> tally{};
  const int64_t step = gridDim.x * kThreads * kSigmoidPack;
  for (int64_t first = thread_index() * kSigmoidPack; first < args.items; first += step) {
    const SigmoidPack<T, Target> pack(args, first);
    float losses[kSigmoidPack];
#pragma unroll
    for (int i = 0; i < kSigmoidPack; ++i) {
      losses[i] = pack.focals[i].loss;
      if (i < pack.count) tally += Tally<float>{losses[i], 1, 0};
    }
    if (args.losses.reduction != Reduction::none) continue;
    Pack<float, kSigmoidPack>::of(losses).store(args.losses.out + first, pack.whole, pack.count);
  }
  write_partial(args.losses, tally);
}

template <typename T, typename Target>
__global__ void __launch_bounds__(kThreads) sigmoid_focal_backward(SigmoidFocalLossGradArgs args) {
  const int64_t first = thread_index() * kSigmoidPack;
  if (first >= args.items) return;
  const SigmoidPack<T, Target> pack(args, first);
  float grads[kSigmoidPack];
#pragma unroll
  for (int i = 0; i < kSigmoidPack; ++i) {
    grads[i] = i < pack.count ? pack.focals[i].slope * grad_of_item(args.from, first + i) : 0;
  }
  Pack<T, kSigmoidPack>::of(grads).store(static_cast<T*>(args.logits_grad) + first, pack.whole, pack.count);
}

}  // namespace

void softmax_focal_loss(const SoftmaxFocalLossArgs& args, const Launch& launch) {
  with_packs(args.dtype, args.classes, aligned_to_16(args.logits), [&](auto zero, auto width) {
    // As few lanes as hold a row in one round of loads, since all but one idle while its loss is worked out.
    int lane_bits = 0;
    while (lane_bits < 5 && (kInFlight * width << lane_bits) < args.classes) ++lane_bits;
    const int64_t tiles = ceil_div(args.rows, kThreads >> lane_bits);
    start_loss(softmax_focal_forward<decltype(zero), width>, tiles, launch, args, lane_bits);
  });
}

void softmax_focal_loss_grad(const SoftmaxFocalLossGradArgs& args, const Launch& launch) {
  const bool aligned = aligned_to_16(args.logits, args.logits_grad);
  with_packs(args.dtype, args.classes, aligned, [&](auto zero, auto width) {
    const Grid grid = grid_for(ceil_div(args.rows * args.classes / width, kInFlight), kThreads);
    start(softmax_focal_backward<decltype(zero), width>, grid, launch, args);
  });
}

void sigmoid_focal_loss(const SigmoidFocalLossArgs& args, const Launch& launch) {
  const int64_t tiles = ceil_div(args.items, kThreads * kSigmoidPack);
  with_type(args.dtype, [&](auto logit) {
    with_type(args.targets.dtype, [&](auto target) {
      start_loss(sigmoid_focal_forward<decltype(logit), decltype(target)>, tiles, launch, args);
    });
  });
}

void sigmoid_focal_loss_grad(const SigmoidFocalLossGradArgs& args, const Launch& launch) {
  const Grid grid = grid_for(ceil_div(args.items, kSigmoidPack), kThreads);
  with_type(args.dtype, [&](auto logit) {
    with_type(args.targets.dtype, [&](auto target) {
      start(sigmoid_focal_backward<decltype(logit), decltype(target)>, grid, launch, args);
    });
  });
}

}  // namespace sparsepool
