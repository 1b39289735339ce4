// Batch norm. Memory sets the pace, so each kernel is a single pass over the rows.
#include "cpu/batch_norm.h"

#include <utility>

#include "cpu/parallel.h"

namespace sparsepool {
namespace {

// Enough values that a piece outweighs handing it to a thread, and few enough pieces to add quickly.
int64_t rows_per_piece(int64_t rows, int channels) {
  constexpr int kMinValues = 1 << 15, kMostPieces = 512;
  return std::max<int64_t>(ceil_div(rows, kMostPieces), kMinValues / (channels + 1) + 1);
}

// Calls body(row, c, lanes) on every vector of a matrix.
template <typename Body>
void sweep(int64_t rows, int channels, const Launch& launch, Body&& body) {
  parallel_for(rows, rows_per_piece(rows, channels), launch, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for_each_vector(channels, [&](int c, int lanes) { body(row, c, lanes); });
    }
  });
}

// The same arguments for the real rows alone.
template <typename Args>
Args without_padding(Args args) {
  args.rows = real_rows(args.rows, std::exchange(args.count, nullptr));
  return args;
}

template <typename T, typename Args>
void clear_padding(void* matrix, const Args& args) {
  if (T* const values = static_cast<T*>(matrix)) {
    std::fill(values + real_rows(args.rows, args.count) * args.channels, values + args.rows * args.channels,
              T(0.f));
  }
}

struct Factors {
  Vector a, b;
};

// For each channel. They are doubles, so that neither many rows nor an outlier cost digits.
struct Sums {
  std::vector<double> of_a, of_ab;

  explicit Sums(int channels) : of_a(round_up(channels, kLanes)), of_ab(of_a) {}
};

void add_factors(const Factors& factors, double* __restrict of_a, double* __restrict of_ab) {
  float a[kLanes], b[kLanes];
  store(a, factors.a);
  store(b, factors.b);
#pragma GCC unroll 1
  for (int lane = 0; lane < kLanes; ++lane) {
    of_a[lane] += a[lane];
    of_ab[lane] += double{a[lane]} * b[lane];
  }
}

// Sums factors(row, c, lanes) over the rows: within each piece, and then the pieces in order.
template <typename GetFactors>
Sums sum_rows(int64_t rows, int channels, const Launch& launch, GetFactors&& factors) {
  const int64_t grain = rows_per_piece(rows, channels);
  std::vector<Sums> pieces(ceil_div(rows, grain), Sums(0));
  parallel_for(rows, grain, launch, [&](int64_t begin, int64_t end) {
    Sums sums(channels);  // Made by its own thread, it shares no cache line with another's.
    for (int64_t row = begin; row < end; ++row) {
      for_each_vector(channels, [&](int c, int lanes) {
        add_factors(factors(row, c, lanes), &sums.of_a[c], &sums.of_ab[c]);
      });
    }
    pieces[begin / grain] = std::move(sums);
  });
  Sums total(channels);
  for (const Sums& piece : pieces) {
    for (int c = 0; c < channels; ++c) {
      total.of_a[c] += piece.of_a[c];
      total.of_ab[c] += piece.of_ab[c];
    }
  }
  return total;
}

// A vector's bits in a row of `passed` are two bytes, one, or half of one.
void store_bits(uint8_t* row, unsigned c, int lanes, unsigned bits) {
  uint8_t* const bytes = row + c / 8;
  bytes[0] = kLanes < 8 && c % 8 ? bytes[0] | bits << 4 : bits;
  if (lanes > 8) bytes[1] = bits >> 8;
}

unsigned load_bits(const uint8_t* row, unsigned c, int lanes) {
  const uint8_t* const bytes = row + c / 8;
  return bytes[0] >> c % 8 | (lanes > 8 ? bytes[1] << 8 : 0);
}

// The interface's g and n.
template <typename T>
__attribute__((always_inline)) inline Factors load_backward(const NormBackward& from, const Normalizer& norm,
                                                            int64_t row, int c, int lanes) {
  Vector g = load(static_cast<const T*>(from.grad) + row * from.grad_pitch + c, lanes);
  if (from.passed)
    g = keep(from_bits(load_bits(from.passed + row * ceil_div(from.channels, 8), c, lanes)), g);
  const Vector x = load(static_cast<const T*>(from.features) + row * from.channels + c, lanes);
  return {g, norm.standardize(x, c)};
}

template <typename T>
void find_moments(const BatchMomentsArgs& args, const Launch& launch) {
  const int channels = args.channels;
  const T* features = static_cast<const T*>(args.features);
  // Measured from the first row, the squares do not drown the spread.
  const Sums sums = sum_rows(args.rows, channels, launch, [=](int64_t row, int c, int lanes) {
    const Vector distance = load(features + row * channels + c, lanes) - load(features + c, lanes);
    return Factors{distance, distance};
  });
  for (int c = 0; c < channels; ++c) {
    const double distance = sums.of_a[c] / args.rows;
    args.moments[c] = args.rows;
    args.moments[channels + c] = features[c] + distance;
    args.moments[2 * channels + c] = std::max(sums.of_ab[c] / args.rows - distance * distance, 0.0);
  }
}

template <typename T>
void normalize(const BatchNormArgs& args, const Launch& launch) {
  const Normalizer norm(args.norm, args.channels);
  clear_padding<T>(args.out, args);
  sweep(real_rows(args.rows, args.count), args.channels, launch, [&](int64_t row, int c, int lanes) {
    const int64_t at = row * args.channels + c;
    Vector y = norm.apply(load(static_cast<const T*>(args.features) + at, lanes), c);
    if (args.residual) y += load(static_cast<const T*>(args.residual) + at, lanes);
    if (args.passed)
      store_bits(args.passed + row * ceil_div(args.channels, 8), c, lanes, to_bits(passes_relu(y)));
    store(static_cast<T*>(args.out) + at, args.relu ? relu(y) : y, lanes);
  });
}

template <typename T>
void find_sums(const BatchNormSumsArgs& args, const Launch& launch) {
  const NormBackward from = without_padding(args.from);
  const Normalizer norm(from.norm, from.channels);
  const Sums sums = sum_rows(from.rows, from.channels, launch, [&](int64_t row, int c, int lanes) {
    return load_backward<T>(from, norm, row, c, lanes);
  });
  for (int c = 0; c < from.channels; ++c) {
    args.sums[c] = sums.of_a[c];
    args.sums[from.channels + c] = sums.of_ab[c];
    if (args.bias_grad) write(args.bias_grad, c, sums.of_a[c]);
    if (args.weight_grad) write(args.weight_grad, c, sums.of_ab[c]);
  }
}

template <typename T>
void find_grad(const BatchNormGradArgs& args, const Launch& launch) {
  clear_padding<T>(args.features_grad, args.from), clear_padding<T>(args.residual_grad, args.from);
  const NormBackward from = without_padding(args.from);
  const int channels = from.channels;
  const Normalizer norm(from.norm, channels);
  const float* moments = from.norm.moments;
  std::vector<float> mean_g = per_channel(channels), mean_gn = per_channel(channels);
  for (int c = 0; moments && c < channels; ++c) {
    mean_g[c] = args.sums[c] / moments[c];
    mean_gn[c] = args.sums[channels + c] / moments[c];
  }
  sweep(from.rows, channels, launch, [&](int64_t row, int c, int lanes) {
    const int64_t at = row * channels + c;
    auto [g, n] = load_backward<T>(from, norm, row, c, lanes);
    if (args.residual_grad) store(static_cast<T*>(args.residual_grad) + at, g, lanes);
    if (moments) g -= load(&mean_g[c]) + n * load(&mean_gn[c]);
    store(static_cast<T*>(args.features_grad) + at, g * load(&norm.scale[c]), lanes);
  });
}

}  // namespace

void batch_moments(const BatchMomentsArgs& padded, const Launch& launch) {
  const BatchMomentsArgs args = without_padding(padded);
  if (args.rows == 0) {
    std::fill_n(args.moments, 3 * args.channels, 0.f);
    return;
  }
  with_type(args.dtype, [&](auto zero) { find_moments<decltype(zero)>(args, launch); });
}

void track_moments(const TrackMomentsArgs& args, const Launch&) {
  const Norm& norm = args.norm;
  const int channels = args.channels;
  if (channels == 0 || norm.moments[0] <= 1) return;
  const int64_t batches = ++*args.batches_tracked;
  const double share = args.momentum < 0 ? 1.0 / batches : args.momentum, count = norm.moments[0];
  const auto move = [&](const Floats& running, int c, double target) {
    write(running, c, (1 - share) * read(running, c) + share * target);
  };
  for (int c = 0; c < channels; ++c) {
    move(norm.running_mean, c, norm.moments[channels + c]);
    move(norm.running_var, c, norm.moments[2 * channels + c] * count / (count - 1));
  }
}

void batch_norm(const BatchNormArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) { normalize<decltype(zero)>(args, launch); });
  if (args.batches_tracked)
    track_moments({args.norm, args.channels, args.batches_tracked, args.momentum}, launch);
}

void batch_norm_sums(const BatchNormSumsArgs& args, const Launch& launch) {
  with_type(args.from.dtype, [&](auto zero) { find_sums<decltype(zero)>(args, launch); });
}

void batch_norm_grad(const BatchNormGradArgs& args, const Launch& launch) {
  with_type(args.from.dtype, [&](auto zero) { find_grad<decltype(zero)>(args, launch); });
}

void whole_batch_norm(const BatchNormArgs& args, const Launch& launch) {
  batch_moments({args.features, args.dtype, args.rows, args.count, args.channels, args.norm.moments}, launch);
  batch_norm(args, launch);
}

void whole_batch_norm_grad(const WholeBatchNormGradArgs& args, const Launch& launch) {
  float* sums = launch.scratch<float>(int64_t{2} * args.from.channels);
  batch_norm_sums({sums, args.from, args.bias_grad, args.weight_grad}, launch);
  batch_norm_grad({sums, args.from, args.features_grad, args.residual_grad}, launch);
}

}  // namespace sparsepool
