#include "common/local_response_norm.h"

#include <vector>

#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace sparsepool {
namespace {

constexpr int64_t kGrain = 1 << 15;  // values that a thread takes at once
constexpr int64_t kMaxWidth = 128;   // positions in a tile

// All channels of `width` neighbouring positions as floats, [channels, width]. A window's members are then a
// fixed distance apart in both layouts, and each step below is one long loop of whole vectors.
template <typename T>
class Tile {
 public:
  explicit Tile(const LocalResponseNormArgs& args) : args_(args) {}

  void normalize(int64_t outer, int64_t position, int64_t width) {
    const ResponseWindow window = args_.window;
    at_ = outer * args_.layout.channels * args_.layout.inner + position;
    width_ = width;
    const int64_t size = args_.layout.channels * width, room = round_up(size, kLanes);
    const int64_t margin = window.above * width;
    buffer_.resize(4 * room + 4 * margin);
    float *x = buffer_.data(), *results = x + room;
    float *squares = results + room + margin, *pulls = squares + room + 2 * margin;
    const auto clear_around = [&](float* terms) {
      std::fill(terms - margin, terms, 0);
      std::fill(terms + size, terms + room + margin, 0);
    };
    const auto window_sum = [width](const float* terms, int below, int above) {
      Vector sum{};
      for (int step = -below; step <= above; ++step) sum += load(terms + step * width);
      return sum;
    };

    read_tile(args_.features, x);
    for (int64_t i = 0; i < size; i += kLanes) store(squares + i, load(x + i) * load(x + i));
    clear_around(squares);
    const bool backward = args_.grad;
    if (backward) read_tile(args_.grad, results);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Response response(window, window_sum(squares + i, window.below, window.above));
      if (backward) store(pulls + i, response.pull(load(x + i), load(results + i)));
      store(results + i, load((backward ? results : x) + i) * response.gain);
    }
    if (backward) {
      clear_around(pulls);
      for (int64_t i = 0; i < size; i += kLanes) {
        const Vector sum = window_sum(pulls + i, window.above, window.below);
        store(results + i, response_grad(window, load(x + i), load(results + i), sum));
      }
    }
    write_tile(results);
  }

 private:
  // Calls move(place in the tensor, place in the tile, lanes) on each vector.
  template <typename Move>
  void move_vectors(Move&& move) const {
    const int64_t channels = args_.layout.channels, inner = args_.layout.inner;
    const bool contiguous = width_ == inner && channels * width_ <= INT32_MAX - kLanes;
    for (int64_t c = 0; c < (contiguous ? 1 : channels); ++c) {
      const int64_t at = at_ + c * inner, place = c * width_;
      for_each_vector(contiguous ? channels * width_ : width_,
                      [&](int i, int lanes) { move(at + i, place + i, lanes); });
    }
  }

  void read_tile(const void* tensor, float* to) const {
    const T* from = static_cast<const T*>(tensor);
    move_vectors([=](int64_t at, int64_t i, int lanes) { store(to + i, load(from + at, lanes), lanes); });
  }

  void write_tile(const float* from) const {
    T* to = static_cast<T*>(args_.out);
    move_vectors([=](int64_t at, int64_t i, int lanes) { store(to + at, load(from + i, lanes), lanes); });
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
    using T = decltype(zero);
    prefer_huge_pages(static_cast<T*>(args.out), args.layout.outer * args.layout.channels * inner);
    parallel_for(args.layout.outer * across, grain, launch, [&](int64_t begin, int64_t end) {
      Tile<T> tile(args);
      for (int64_t i = begin; i < end; ++i) {
        const int64_t position = i % across * width;
        tile.normalize(i / across, position, std::min(width, inner - position));
      }
    });
  });
}

}  // namespace sparsepool
