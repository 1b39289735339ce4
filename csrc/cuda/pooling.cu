// Pooling over windows, and its gradient.
#include "cuda/neighbors.cuh"
#include "interface/pooling.h"

namespace sparsepool {
namespace {

template <typename T, int N>
struct WindowSum : ChannelPack<T, N, PoolingArgs> {
  using ChannelPack<T, N, PoolingArgs>::ChannelPack;
  using Loaded = Bits<T, N>;
  int count = 0;

  __device__ Loaded load(int row) const { return this->features(row); }

  __device__ void add(const Loaded& pack, int) {
    ++count;
    for (int i = 0; i < N; ++i) this->values[i] += pack[i];
  }

  __device__ void finish(int row) {
    if (this->args.mode == WindowMode::mean) {
      if (this->args.counts && this->channel == 0) this->args.counts[row] = count;
      for (int i = 0; i < N; ++i) this->values[i] /= max(count, 1);
    }
    this->store(row);
  }
};

// NaN beats every number, and a tie stays with the earlier offset.
__device__ bool beats(float value, float best) { return !(value <= best) & (best == best); }

template <typename T, int N>
struct WindowMax : ChannelPack<T, N, PoolingArgs> {
  using ChannelPack<T, N, PoolingArgs>::ChannelPack;
  using Loaded = Bits<T, N>;
  Pack<int16_t, N> winners{};
  bool empty = true;

  __device__ Loaded load(int row) const { return this->features(row); }

  __device__ void add(const Loaded& pack, int offset) {
    for (int i = 0; i < N; ++i) {
      if (empty | beats(pack[i], this->values[i])) this->values[i] = pack[i], winners.values[i] = offset;
    }
    empty = false;
  }

  __device__ void finish(int row) const {
    if (this->args.winners) this->template column<int16_t>(this->args.winners).store(row, winners);
    this->store(row);
  }
};

template <typename T, int N>
struct MeanShares : ChannelPack<T, N, PoolingArgs> {
  using ChannelPack<T, N, PoolingArgs>::ChannelPack;
  struct Loaded {
    Bits<T, N> grad;
    int count;
  };

  __device__ Loaded load(int row) const { return {this->features(row), this->args.counts[row]}; }

  __device__ void add(const Loaded& window, int) {
    const float share = 1.f / max(window.count, 1);
    for (int i = 0; i < N; ++i) this->values[i] += window.grad[i] * share;
  }

  __device__ void finish(int row) const { this->store(row); }
};

template <typename T, int N>
struct MaxShares : ChannelPack<T, N, PoolingArgs> {
  using ChannelPack<T, N, PoolingArgs>::ChannelPack;
  struct Loaded {
    Bits<T, N> grad;
    Bits<int16_t, N> winners;
  };

  __device__ Loaded load(int row) const {
    return {this->features(row), this->template column<int16_t>(this->args.winners)[row]};
  }

  __device__ void add(const Loaded& window, int offset) {
    for (int i = 0; i < N; ++i) this->values[i] += window.winners.at(i) == offset ? window.grad[i] : 0.f;
  }

  __device__ void finish(int row) const { this->store(row); }
};

}  // namespace

void pooling(const PoolingArgs& args, const Launch& launch) {
  if (args.mode == WindowMode::max) return reduce_neighbors<WindowMax>(args, launch);
  reduce_neighbors<WindowSum>(args, launch);
}

void pooling_grad(const PoolingArgs& args, const Launch& launch) {
  if (args.mode == WindowMode::max) return reduce_neighbors<MaxShares>(args, launch);
  if (args.mode == WindowMode::mean) return reduce_neighbors<MeanShares>(args, launch);
  reduce_neighbors<WindowSum>(args, launch);
}

}  // namespace sparsepool
