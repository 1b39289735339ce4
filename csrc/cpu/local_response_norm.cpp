#include "common/local_response_norm.h"

#include <vector>

#include "cpu/numeric.h"
#include "cpu/parallel.h"

namespace sparsepool {
namespace {

constexpr int64_t kGrain = 1 << 15;  // values that a thread takes at once
constexpr int64_t kMaxWidth = 128;   // positions in a tile

// All channels of `width` neighbouring positions as floats, [channels, width]. A window's members are then a
// fixed distance apart in both layouts, and each step below is one long vector loop.
template <typename T>
class Tile {
 public:
  explicit Tile(const LocalResponseNormArgs& args) : args_(args) {}

  void normalise(int64_t outer, int64_t position, int64_t width) {
    const ResponseWindow window = args_.window;
    at_ = outer * args_.layout.channels * args_.layout.inner + position;
    width_ = width;
    const int64_t size = args_.layout.channels * width, margin = window.above * width;
    buffer_.resize(4 * size + 2 * margin);
    float *x = buffer_.data(), *results = x + size, *sums = results + size, *terms = sums + size + margin;
    std::fill_n(terms - margin, margin, 0);
    std::fill_n(terms + size, margin, 0);

    load(args_.features, x);
    for (int64_t i = 0; i < size; ++i) terms[i] = x[i] * x[i];
    sum_windows(terms, window.below, window.above, sums);
    if (!args_.grad) {
      for (int64_t i = 0; i < size; ++i) results[i] = x[i] * Response(window, sums[i]).gain;
      return store(results);
    }
    load(args_.grad, results);
    for (int64_t i = 0; i < size; ++i) {
      const Response response(window, sums[i]);
      terms[i] = response.pull(x[i], results[i]);
      results[i] *= response.gain;
    }
    sum_windows(terms, window.above, window.below, sums);
    for (int64_t i = 0; i < size; ++i) results[i] = response_grad(window, x[i], results[i], sums[i]);
    store(results);
  }

 private:
  void sum_windows(const float* terms, int below, int above, float* __restrict sums) const {
    const int64_t size = args_.layout.channels * width_;
    std::copy_n(terms - below * width_, size, sums);
    for (int step = 1 - below; step <= above; ++step) {
      for (int64_t i = 0; i < size; ++i) sums[i] += terms[i + step * width_];
    }
  }

  // Calls copy(place in the tensor, place in the tile, count) on each contiguous stretch.
  template <typename Copy>
  void for_each_stretch(Copy&& copy) const {
    const auto [outer, channels, inner] = args_.layout;
    if (width_ == inner) return copy(at_, 0, channels * width_);
    for (int c = 0; c < channels; ++c) copy(at_ + c * inner, c * width_, width_);
  }

  void load(const void* from, float* to) const {
    for_each_stretch([&](int64_t at, int64_t i, int64_t count) {
      std::copy_n(static_cast<const T*>(from) + at, count, to + i);
    });
  }

  void store(const float* from) const {
    for_each_stretch([&](int64_t at, int64_t i, int64_t count) {
      std::copy_n(from + i, count, static_cast<T*>(args_.out) + at);
    });
  }

  const LocalResponseNormArgs& args_;
  std::vector<float> buffer_;
  int64_t at_ = 0, width_ = 0;
};

}  // namespace

void local_response_norm(const LocalResponseNormArgs& args, const Launch& launch) {
  const int64_t inner = args.layout.inner, width = std::min(inner, kMaxWidth),
                across = ceil_div(inner, width);
  const int64_t grain = ceil_div(kGrain, args.layout.channels * width);
  with_type(args.dtype, [&](auto zero) {
    parallel_for(args.layout.outer * across, grain, launch, [&](int64_t begin, int64_t end) {
      Tile<decltype(zero)> tile(args);
      for (int64_t i = begin; i < end; ++i) {
        const int64_t position = i % across * width;
        tile.normalise(i / across, position, std::min(width, inner - position));
      }
    });
  });
}

}  // namespace sparsepool
