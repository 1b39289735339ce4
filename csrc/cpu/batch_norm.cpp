// Batch norm. Memory sets the pace, so each row is widened to floats once and passes through a few plain
// loops in the first-level cache, which the compiler vectorises.
#include "interface/batch_norm.h"

#include <vector>

#include "cpu/parallel.h"
#include "cpu/row_norm.h"
#include "cpu/vector.h"

namespace sparsepool {
namespace {

// Enough values that a piece outweighs handing it to a thread, and no more pieces than there are partials.
int64_t rows_per_piece(int64_t rows, int channels) {
  constexpr int kMinValues = 1 << 15;
  return std::max<int64_t>(ceil_div(rows, kMaxPartials), kMinValues / (channels + 1) + 1);
}

// Room for one row, padded to the eight values that share a byte of `passed`.
std::vector<float> row_buffer(int channels) { return std::vector<float>(round_up(channels, 8)); }

void read_row(const void* matrix, DType dtype, int64_t start, int channels, float* row) {
  with_type(dtype,
            [&](auto zero) { convert(static_cast<const decltype(zero)*>(matrix) + start, channels, row); });
}

void write_row(void* matrix, DType dtype, int64_t start, int channels, const float* row) {
  with_type(dtype, [&](auto zero) { convert(row, channels, static_cast<decltype(zero)*>(matrix) + start); });
}

// Two sums for each channel. They are doubles, so that neither many rows nor an outlier cost digits.
struct Sums {
  std::vector<double> first, second;

  explicit Sums(int channels) : first(channels), second(channels) {}
};

// Calls add(begin, end, sums) on each piece of the rows, and adds the pieces in order.
template <typename Add>
Sums sum_rows(int64_t rows, int channels, const Launch& launch, Add&& add) {
  const int64_t grain = rows_per_piece(rows, channels);
  std::vector<Sums> pieces(ceil_div(rows, grain), Sums(0));
  parallel_for(rows, grain, launch, [&](int64_t begin, int64_t end) {
    Sums sums(channels);
    add(begin, end, sums);
    pieces[begin / grain] = std::move(sums);
  });
  Sums total(channels);
  for (const Sums& piece : pieces) {
    for (int c = 0; c < channels; ++c) {
      total.first[c] += piece.first[c];
      total.second[c] += piece.second[c];
    }
  }
  return total;
}

void note_passed(const std::vector<float>& row, uint8_t* __restrict passed) {
  for (size_t byte = 0; byte < row.size() / 8; ++byte) {
    unsigned bits = 0;
    for (int bit = 0; bit < 8; ++bit) bits |= passes_relu(row[byte * 8 + bit]) << bit;
    passed[byte] = bits;
  }
}

void keep_passed(const uint8_t* __restrict passed, std::vector<float>& row) {
  for (size_t byte = 0; byte < row.size() / 8; ++byte) {
    for (int bit = 0; bit < 8; ++bit) row[byte * 8 + bit] = passed[byte] & 1 << bit ? row[byte * 8 + bit] : 0;
  }
}

void update_running_statistics(const BatchNormArgs& args) {
  const Norm& norm = args.norm;
  const int channels = args.channels;
  if (!args.batches_tracked || !norm.moments || channels == 0 || norm.moments[0] <= 1) return;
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

// One row's g and n, as the interface names them.
struct BackwardRow {
  std::vector<float> g, n;

  explicit BackwardRow(int channels) : g(row_buffer(channels)), n(channels) {}

  void read(const NormBackward& from, const RowNorm& norm, int64_t row) {
    const int channels = from.channels;
    read_row(from.grad, from.dtype, row * from.grad_pitch, channels, g.data());
    if (from.passed) keep_passed(from.passed + row * ceil_div(channels, 8), g);
    read_row(from.features, from.dtype, row * channels, channels, n.data());
    for (int c = 0; c < channels; ++c) n[c] = (n[c] - norm.mean[c]) * norm.inverse_deviation[c];
  }
};

}  // namespace

void batch_moments(const BatchMomentsArgs& args, const Launch& launch) {
  const int channels = args.channels;
  // Measured from the first row, the squares do not drown the spread.
  std::vector<float> origin(channels);
  if (args.rows > 0) read_row(args.features, args.dtype, 0, channels, origin.data());
  const Sums total = sum_rows(args.rows, channels, launch, [&](int64_t begin, int64_t end, Sums& sums) {
    std::vector<float> values(channels);
    for (int64_t row = begin; row < end; ++row) {
      read_row(args.features, args.dtype, row * channels, channels, values.data());
      for (int c = 0; c < channels; ++c) {
        const double distance = double{values[c]} - origin[c];
        sums.first[c] += distance;
        sums.second[c] += distance * distance;
      }
    }
  });
  const double count = std::max<int64_t>(args.rows, 1);
  for (int c = 0; c < channels; ++c) {
    const double mean = total.first[c] / count;
    args.moments[c] = args.rows;
    args.moments[channels + c] = origin[c] + mean;
    args.moments[2 * channels + c] = std::max(total.second[c] / count - mean * mean, 0.0);
  }
}

void batch_norm(const BatchNormArgs& args, const Launch& launch) {
  const int channels = args.channels;
  const RowNorm norm(args.norm, channels);
  parallel_for(args.rows, rows_per_piece(args.rows, channels), launch, [&](int64_t begin, int64_t end) {
    std::vector<float> values = row_buffer(channels), residual(channels);
    for (int64_t row = begin; row < end; ++row) {
      read_row(args.features, args.dtype, row * channels, channels, values.data());
      norm.apply(values.data());
      if (args.residual) {
        read_row(args.residual, args.dtype, row * channels, channels, residual.data());
        add_row(residual.data(), channels, values.data());
      }
      if (args.passed) note_passed(values, args.passed + row * ceil_div(channels, 8));
      if (args.relu) apply_relu(values.data(), channels);
      write_row(args.out, args.dtype, row * channels, channels, values.data());
    }
  });
  update_running_statistics(args);
}

void batch_norm_sums(const BatchNormSumsArgs& args, const Launch& launch) {
  const NormBackward& from = args.from;
  const int channels = from.channels;
  const RowNorm norm(from.norm, channels);
  const Sums total = sum_rows(from.rows, channels, launch, [&](int64_t begin, int64_t end, Sums& sums) {
    BackwardRow values(channels);
    for (int64_t row = begin; row < end; ++row) {
      values.read(from, norm, row);
      for (int c = 0; c < channels; ++c) {
        sums.first[c] += values.g[c];
        sums.second[c] += values.g[c] * values.n[c];
      }
    }
  });
  for (int c = 0; c < channels; ++c) {
    args.sums[c] = total.first[c];
    args.sums[channels + c] = total.second[c];
    if (args.bias_grad) write(args.bias_grad, c, total.first[c]);
    if (args.weight_grad) write(args.weight_grad, c, total.second[c]);
  }
}

void batch_norm_grad(const BatchNormGradArgs& args, const Launch& launch) {
  const NormBackward& from = args.from;
  const int channels = from.channels;
  const RowNorm norm(from.norm, channels);
  const float* moments = from.norm.moments;
  std::vector<float> means(moments ? 2 * channels : 0);  // of g, and of g * n
  for (size_t i = 0; i < means.size(); ++i) means[i] = args.sums[i] / std::max(moments[0], 1.f);

  parallel_for(from.rows, rows_per_piece(from.rows, channels), launch, [&](int64_t begin, int64_t end) {
    BackwardRow values(channels);
    float* const g = values.g.data();
    for (int64_t row = begin; row < end; ++row) {
      values.read(from, norm, row);
      if (args.residual_grad) write_row(args.residual_grad, from.dtype, row * channels, channels, g);
      if (moments) {
        for (int c = 0; c < channels; ++c) g[c] -= means[c] + values.n[c] * means[channels + c];
      }
      for (int c = 0; c < channels; ++c) g[c] *= norm.scale[c];
      write_row(args.features_grad, from.dtype, row * channels, channels, g);
    }
  });
}

}  // namespace sparsepool
