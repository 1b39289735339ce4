// Each window is summed afresh, in registers if it is narrow. Every layout has a kernel that reads it in
// order.
#include "common/local_response_norm.h"
#include "cuda/copy.cuh"
#include "cuda/launch.cuh"
#include "cuda/packs.cuh"

namespace sparsepool {
namespace {

using Args = LocalResponseNormArgs;

constexpr int kThreads = 128;

// A thread's kOwn neighbouring channels in registers, with room for kReach more on either side.
template <int kOwn, int kReach>
struct Line {
  float values[kOwn + 2 * kReach];

  __device__ float& operator[](int i) { return values[kReach + i]; }

  __device__ float window_sum(int i, int below, int above) {
    float sum = (*this)[i];
#pragma unroll
    for (int step = 1; step <= kReach; ++step) {
      if (step <= below) sum += (*this)[i - step];
      if (step <= above) sum += (*this)[i + step];
    }
    return sum;
  }

  // Fills the sides from the neighbouring lanes, or with 0 where the row ends.
  __device__ void exchange(bool starts_row, bool ends_row) {
#pragma unroll
    for (int i = 0; i < kReach; ++i) {
      const float before = __shfl_up_sync(kAllLanes, (*this)[kOwn - kReach + i], 1);
      const float after = __shfl_down_sync(kAllLanes, (*this)[i], 1);
      (*this)[i - kReach] = starts_row ? 0 : before;
      (*this)[kOwn + i] = ends_row ? 0 : after;
    }
  }

  // Moves on by kOwn channels. The last kOwn values are then to be filled in.
  __device__ void advance() {
#pragma unroll
    for (int i = 0; i < 2 * kReach; ++i) values[i] = values[kOwn + i];
  }
};

// Channels last: a warp takes 32 consecutive packs. Those at its ends only serve their neighbours.
template <typename T, int kReach, bool kGrad>
struct RowTiling {
  static constexpr int kPack = 16 / sizeof(T);
  static constexpr int kApron = ceil_div(kGrad ? 2 * kReach : kReach, kPack);
  static constexpr int kStep = 32 - 2 * kApron;
  static constexpr int kRounds = 2;  // whose loads are in flight together
};

template <typename T, int kReach, bool kGrad>
__global__ void __launch_bounds__(kThreads) normalize_rows(Args args) {
  using Tiling = RowTiling<T, kReach, kGrad>;
  constexpr int N = Tiling::kPack;
  const ResponseWindow window = args.window;
  const int channels = args.layout.channels, lane = threadIdx.x % 32;
  const unsigned packs = ceil_div(channels, N);
  const bool whole = channels % N == 0 && aligned_to_16(args.features, args.grad, args.out);
  const int64_t first = thread_index() / 32 * (Tiling::kRounds * Tiling::kStep), first_row = first / packs;

  struct {
    int64_t at;
    int channel, count;  // no channels outside the tensor
    Pack<T, N> x, grad;
  } rounds[Tiling::kRounds];
#pragma unroll
  for (int i = 0; i < Tiling::kRounds; ++i) {
    auto& round = rounds[i];
    // Counted from a few rows earlier, so that the apron is not negative.
    const unsigned pack =
        (first - first_row * packs) + i * Tiling::kStep + lane + Tiling::kApron * (packs - 1);
    const int64_t row = first_row - Tiling::kApron + pack / packs;
    const bool exists = row >= 0 && row < args.layout.outer;
    round.channel = pack % packs * N;
    round.count = exists ? channels - round.channel : 0;
    round.at = exists ? row * channels + round.channel : 0;
    round.x = Pack<T, N>::load(static_cast<const T*>(args.features) + round.at, whole, round.count);
    if (kGrad) round.grad = Pack<T, N>::load(static_cast<const T*>(args.grad) + round.at, whole, round.count);
  }

#pragma unroll
  for (const auto& round : rounds) {
    Line<N, kReach> squares, pulls;
    float results[N];
#pragma unroll
    for (int i = 0; i < N; ++i) squares[i] = round.x[i] * round.x[i];
    squares.exchange(round.channel == 0, round.count <= N);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Response response(window, squares.window_sum(i, window.below, window.above));
      results[i] = (kGrad ? round.grad[i] : round.x[i]) * response.gain;
      if (kGrad) pulls[i] = i < round.count ? response.pull(round.x[i], round.grad[i]) : 0;
    }
    if (kGrad) {
      pulls.exchange(round.channel == 0, round.count <= N);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        results[i] =
            response_grad(window, round.x[i], results[i], pulls.window_sum(i, window.above, window.below));
      }
    }
    if (round.count > 0 && lane >= Tiling::kApron && lane < 32 - Tiling::kApron) {
      Pack<T, N>::of(results).store(static_cast<T*>(args.out) + round.at, whole, round.count);
    }
  }
}

constexpr int kWalkStep = 8;

// One position's way up the channels. Its results lag kLag channels behind the values that it is given.
template <int kReach, bool kGrad>
struct Walk {
  static constexpr int kLag = kGrad ? 2 * kReach : kReach;

  // Index i of the first two is the i-th channel whose window is complete. The others lag kReach behind.
  Line<kWalkStep, kReach> x{}, squares{}, direct{}, pulls{};

  // `next` starts at channel `first` + kReach, and `grads` at `first`.
  __device__ void step(const Args& args, int first, const float (&next)[kWalkStep],
                       const float (&grads)[kWalkStep], float (&results)[kWalkStep]) {
    const ResponseWindow& window = args.window;
    x.advance(), squares.advance(), direct.advance(), pulls.advance();
#pragma unroll
    for (int i = 0; i < kWalkStep; ++i) {
      x[kReach + i] = next[i];
      squares[kReach + i] = next[i] * next[i];
      const Response response(window, squares.window_sum(i, window.below, window.above));
      if (kGrad) {
        const bool exists = static_cast<unsigned>(first + i) < args.layout.channels;
        direct[kReach + i] = grads[i] * response.gain;
        pulls[kReach + i] = exists ? response.pull(x[i], grads[i]) : 0;
        results[i] =
            response_grad(window, x[i - kReach], direct[i], pulls.window_sum(i, window.above, window.below));
      } else {
        results[i] = x[i] * response.gain;
      }
    }
  }
};

// The channels that a block writes. The grid's y runs over spans.
struct Span {
  int begin, end;

  __device__ Span(const Args& args, int length)
      : begin(blockIdx.y * length), end(min(begin + length, args.layout.channels)) {}

  __device__ bool has(int channel) const { return channel >= begin && channel < end; }
};

// Channels first, in small or unaligned planes: a thread walks one position straight through global memory.
template <typename T, int kReach, bool kGrad>
__global__ void __launch_bounds__(kThreads) normalize_positions(Args args, int length) {
  constexpr int kLag = Walk<kReach, kGrad>::kLag;
  const int channels = args.layout.channels;
  const int64_t inner = args.layout.inner, outer = thread_index() / inner;
  if (outer >= args.layout.outer) return;
  const Span span(args, length);

  Walk<kReach, kGrad> walk;
  for (int channel = max(span.begin - kLag, 0); channel - kLag < span.end; channel += kWalkStep) {
    const int64_t at = thread_index() + (outer * (channels - 1) + channel) * inner;
    const auto load = [&](const void* from, int ahead) {
      const bool exists = static_cast<unsigned>(channel + ahead) < channels;
      return exists ? static_cast<const T*>(from)[at + ahead * inner] : T(0.f);
    };
    float next[kWalkStep], grads[kWalkStep] = {}, results[kWalkStep];
#pragma unroll
    for (int i = 0; i < kWalkStep; ++i) {
      next[i] = load(args.features, i);
      if (kGrad) grads[i] = load(args.grad, i - kReach);
    }
    walk.step(args, channel - kReach, next, grads, results);
#pragma unroll
    for (int i = 0; i < kWalkStep; ++i) {
      if (span.has(channel + i - kLag)) static_cast<T*>(args.out)[at + (i - kLag) * inner] = results[i];
    }
  }
}

// Larger planes pass through shared memory, so that they move 16 bytes at a time whatever their size. A stage
// holds one step of the walk, and a warp moves each of its planes.
constexpr int kTileThreads = 32 * kWalkStep;
constexpr int kTilePositions = kTileThreads - 8;  // which leaves room to start before an unaligned plane
constexpr int kInputStages = 3;

template <typename T>
constexpr int kStageSize = kWalkStep * (kTileThreads + 16 / sizeof(T));

// One tensor's way through the stages. Each call of `fetch` or `write` moves on by a step.
template <typename T>
struct Stream {
  static constexpr int N = 16 / sizeof(T);

  int64_t at;  // in the tensor: the tile's first position in this warp's plane
  int64_t inner;
  int channel;  // of that plane
  // A value is as aligned in a stage as in the tensor. A step is whole packs, so these serve every step.
  int shift, pitch;

  __device__ Stream(int64_t origin, int64_t inner, int first_channel)
      : at(origin + (first_channel + warp_index()) * inner),
        inner(inner),
        channel(first_channel + warp_index()),
        shift((origin + first_channel * inner) & (N - 1)),
        pitch(kTileThreads + (inner & (N - 1))) {}

  __device__ int place(int plane) const { return shift + plane * pitch; }
  __device__ void advance() { at += kWalkStep * inner, channel += kWalkStep; }

  // Channels that do not exist are filled with 0.
  __device__ void fetch(const void* tensor, int64_t size, int channels, int positions, T* stage) {
    const int lead = place(warp_index()) & (N - 1);
    const int count = static_cast<unsigned>(channel) < channels ? lead + positions : 0;
#pragma unroll
    for (int round = 0; round < kTileThreads / N; round += 32) {
      const int i = (round + lane_index()) * N;
      const int64_t first = i < count ? at - lead + i : 0;
      const T* from = static_cast<const T*>(tensor) + first;
      T* to = stage + place(warp_index()) - lead + i;
      if (first + N <= size) {
        copy_or_zero(shared_address(to), from, i < count);
      } else {
        Pack<T, N>::load(from, false, size - first).store(to);  // The tensor ends within this pack.
      }
    }
    advance();
  }

  __device__ void write(const T* stage, const Span& span, int positions, void* tensor) {
    if (span.has(channel))
      write_stretch<kTileThreads>(stage + place(warp_index()), positions, static_cast<T*>(tensor) + at);
    advance();
  }
};

template <typename T, int kReach, bool kGrad>
__global__ void __launch_bounds__(kTileThreads) normalize_tiles(Args args, int length) {
  extern __shared__ uint4 stages[];  // two of the results, then those of x, then those of the gradient
  const auto stage = [](int index) { return reinterpret_cast<T*>(stages) + index * kStageSize<T>; };
  const auto x_stage = [&](unsigned step) { return stage(2 + step % kInputStages); };
  const auto grad_stage = [&](unsigned step) { return x_stage(step) + kInputStages * kStageSize<T>; };

  constexpr int kLag = Walk<kReach, kGrad>::kLag;
  const int channels = args.layout.channels;
  const int64_t inner = args.layout.inner, size = args.layout.outer * channels * inner;
  const unsigned across = ceil_div(inner, kTilePositions);
  const int64_t position = int64_t{blockIdx.x % across} * kTilePositions;
  const int64_t origin = int64_t{blockIdx.x / across} * channels * inner + position;
  const int positions = inner - position < kTilePositions ? inner - position : kTilePositions;
  const Span span(args, length);
  const int first = max(span.begin - kLag, 0), steps = ceil_div(span.end + kLag - first, kWalkStep);

  Stream<T> x(origin, inner, first), grad(origin, inner, first - kReach), out(origin, inner, first - kLag);
  const auto fetch = [&](int step) {
    if (step < steps) {
      x.fetch(args.features, size, channels, positions, x_stage(step));
      if (kGrad) grad.fetch(args.grad, size, channels, positions, grad_stage(step));
    }
    commit_copies();
  };
  for (int step = 0; step < kInputStages - 1; ++step) fetch(step);

  Walk<kReach, kGrad> walk;
  for (int step = 0;; ++step) {
    await_copies<kInputStages - 2>();
    __syncthreads();  // This step's values are in, and the last step is over.
    fetch(step + kInputStages - 1);
    if (step > 0) out.write(stage((step - 1) % 2), span, positions, args.out);
    if (step == steps) return;
    if (threadIdx.x >= positions) continue;
    float next[kWalkStep], grads[kWalkStep] = {}, results[kWalkStep];
#pragma unroll
    for (int i = 0; i < kWalkStep; ++i) {
      next[i] = x_stage(step)[x.place(i) + threadIdx.x];
      if (kGrad) grads[i] = grad_stage(step)[grad.place(i) + threadIdx.x];
    }
    walk.step(args, first + step * kWalkStep - kReach, next, grads, results);
#pragma unroll
    for (int i = 0; i < kWalkStep; ++i) stage(step % 2)[out.place(i) + threadIdx.x] = results[i];
  }
}

template <typename T, int kReach, bool kGrad>
void normalize_in_registers(const Args& args, const Launch& launch) {
  const auto [outer, channels, inner] = args.layout;
  if (inner == 1) {
    using Tiling = RowTiling<T, kReach, kGrad>;
    const int64_t warps =
        ceil_div(outer * ceil_div(channels, Tiling::kPack), Tiling::kRounds * Tiling::kStep);
    return start(normalize_rows<T, kReach, kGrad>, grid_for(32 * warps, kThreads), launch, args);
  }
  const int shared_bytes = (2 + (kGrad ? 2 : 1) * kInputStages) * kStageSize<T> * sizeof(T);
  const bool tiled = inner >= kTileThreads / 2 && aligned_to_16(args.features, args.grad, args.out) &&
                     shared_bytes <= gpu_of(launch).shared_per_block;
  Grid grid = tiled ? Grid{dim3(outer * ceil_div(inner, kTilePositions)), dim3(kTileThreads), shared_bytes}
                    : grid_for(outer * inner, kThreads);
  // Each span reads its neighbours' ends again, so there are only as many as it takes to fill the GPU.
  const int64_t spans =
      std::min<int64_t>(ceil_div(2048 * gpu_of(launch).multiprocessors, outer * inner), 1024);
  const int length = std::max<int>(ceil_div(channels, spans), 3 * kWalkStep);
  grid.blocks.y = ceil_div(channels, length);
  start(tiled ? normalize_tiles<T, kReach, kGrad> : normalize_positions<T, kReach, kGrad>, grid, launch, args,
        length);
}

// Any window, with a thread for each value. The gradient takes two passes, the first of which leaves `pulls`.
enum class Pass { forward, pulls, grad };

template <typename T>
__global__ void normalize_widely(Args args, Pass pass) {
  const auto [outer, channels, inner] = args.layout;
  const ResponseWindow window = args.window;
  const int64_t at = thread_index();
  if (at >= outer * channels * inner) return;
  const int channel = at / inner % channels, after = channels - 1 - channel;
  const T* features = static_cast<const T*>(args.features) + at;
  float squares = 0, pulls = 0;
  for (int i = -min(window.below, channel); i <= min(window.above, after); ++i) {
    const float value = features[i * inner];
    squares += value * value;
  }
  const Response response(window, squares);
  const float x = *features;
  T& out = static_cast<T*>(args.out)[at];
  if (pass == Pass::forward) {
    out = x * response.gain;
    return;
  }
  const float grad = static_cast<const T*>(args.grad)[at];
  if (pass == Pass::pulls) {
    args.pulls[at] = response.pull(x, grad);
    return;
  }
  for (int i = -min(window.above, channel); i <= min(window.below, after); ++i)
    pulls += args.pulls[at + i * inner];
  out = response_grad(window, x, grad * response.gain, pulls);
}

template <typename T, bool kGrad>
void normalize(const Args& args, const Launch& launch) {
  if (args.window.above <= 2) return normalize_in_registers<T, 2, kGrad>(args, launch);
  if (args.window.above <= kMaxRegisterReach)
    return normalize_in_registers<T, kMaxRegisterReach, kGrad>(args, launch);
  const Grid grid = grid_for(args.layout.outer * args.layout.channels * args.layout.inner);
  if (kGrad) start(normalize_widely<T>, grid, launch, args, Pass::pulls);
  start(normalize_widely<T>, grid, launch, args, kGrad ? Pass::grad : Pass::forward);
}

}  // namespace

void local_response_norm(const Args& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    args.grad ? normalize<decltype(zero), true>(args, launch)
              : normalize<decltype(zero), false>(args, launch);
  });
}

}  // namespace sparsepool
