// The weight gradient. Each offset's list of pairs is cut into chunks, each chunk gives one product of
// features and gradients, and an offset's products are added in order.
#include <vector>

#include "cpu/conv_product.h"
#include "cpu/parallel.h"
#include "interface/conv.h"

namespace sparsepool {
namespace {

// The cuts decide the bits, so they cannot follow the thread count. There are enough to share out evenly,
// unless chunks would get so short that clearing and adding their products cost as much as computing them.
constexpr int kMaxCuts = 128, kMinChunkPairs = 2048;
// So many pairs are gathered at a time: a tile's depth, against which loading and storing its sums is little.
constexpr int kBatchPairs = 64;

struct Chunks {
  std::vector<int64_t> starts;  // [chunks + 1]: where each begins among the pairs
  std::vector<int64_t> first;   // [offsets + 1]: each offset's first chunk

  explicit Chunks(const Pairs& pairs) {
    const int64_t one_list[] = {0, pairs.rows};
    const int64_t* lists = pairs.inputs ? pairs.starts : one_list;
    const int64_t total = lists[pairs.offsets];
    const int64_t length = std::max<int64_t>(ceil_div(total, kMaxCuts), kMinChunkPairs);
    for (int offset = 0; offset < pairs.offsets; ++offset) {
      first.push_back(starts.size());
      for (int64_t start = lists[offset]; start < lists[offset + 1]; start += length) starts.push_back(start);
    }
    first.push_back(starts.size());
    starts.push_back(total);
  }

  int64_t count() const { return first.back(); }
};

// One side of the pairs: the features or the gradients.
template <typename T>
struct Side {
  const void* matrix;
  int64_t pitch;
  const int32_t* rows;

  const T* operator[](int64_t pair) const {
    return static_cast<const T*>(matrix) + (rows ? rows[pair] : pair) * pitch;
  }
};

// product[in_channels, pitch] = the sum of outer(features, grad) over the pairs from `begin` to `end`.
template <typename T>
void multiply_chunk(const ConvWeightGradArgs& args, int64_t begin, int64_t end, float* product,
                    int64_t pitch) {
  const Side<T> inputs{args.features, args.pitch, args.pairs.inputs};
  const Side<T> outputs{args.grad, args.grad_pitch, args.pairs.outputs};
  const Scratch features_room(Panels::size(kBatchPairs, args.in_channels));
  const Scratch grad_room(Panels::size(kBatchPairs, args.out_channels));
  const Panels features{features_room.data(), kBatchPairs, args.in_channels};
  const Panels grad{grad_room.data(), kBatchPairs, args.out_channels};

  // The left matrix is the features' transpose: its rows run down the panels.
  std::vector<const float*> left(args.in_channels);
  std::vector<float*> sums(args.in_channels);
  for (int c = 0; c < args.in_channels; ++c) {
    left[c] = features.at(0, c);
    sums[c] = product + c * pitch;
  }

  std::fill_n(product, args.in_channels * pitch, 0.f);
  for (int64_t start = begin; start < end; start += kBatchPairs) {
    const int count = std::min<int64_t>(kBatchPairs, end - start);
    for (int i = 0; i < count; ++i) {
      features.set_row(i, inputs[start + i]);
      grad.set_row(i, outputs[start + i]);
    }
    const int64_t next = start + count;
    const auto prefetch_pair = [&](int i) {
      prefetch(inputs[next + i], args.in_channels);
      prefetch(outputs[next + i], args.out_channels);
    };
    multiply<kTileColumns>(args.in_channels, left.data(), grad, count, sums.data(),
                           std::min<int64_t>(kBatchPairs, end - next), prefetch_pair);
  }
}

// Adds `count` products, and writes the transposed sum as one offset of the weight gradient.
template <typename Weight>
void write_offset(const ConvWeightGradArgs& args, int64_t offset, float* products, int64_t count,
                  int64_t pitch) {
  const int64_t size = args.in_channels * pitch;
  for (int64_t other = 1; other < count; ++other) {
    for (int64_t i = 0; i < size; ++i) products[i] += products[other * size + i];
  }
  for (int64_t out = 0; out < args.out_channels; ++out) {
    Weight* row =
        static_cast<Weight*>(args.weight_grad.data) + (out * args.pairs.offsets + offset) * args.in_channels;
    for (int in = 0; in < args.in_channels; ++in) row[in] = count > 0 ? products[in * pitch + out] : 0.f;
  }
}

}  // namespace

void conv_weight_grad(const ConvWeightGradArgs& args, const Launch& launch) {
  const Chunks chunks(args.pairs);
  const int64_t pitch = round_up(args.out_channels, kTileColumns), size = args.in_channels * pitch;
  const Scratch products(chunks.count() * size);

  parallel_for(chunks.count(), 1, launch, [&](int64_t chunk, int64_t) {
    with_type(args.dtype, [&](auto zero) {
      multiply_chunk<decltype(zero)>(args, chunks.starts[chunk], chunks.starts[chunk + 1],
                                     products.data() + chunk * size, pitch);
    });
  });
  parallel_for(args.pairs.offsets, 1, launch, [&](int64_t offset, int64_t) {
    const int64_t first = chunks.first[offset], count = chunks.first[offset + 1] - first;
    with_type(args.weight_grad.dtype, [&](auto zero) {
      write_offset<decltype(zero)>(args, offset, products.data() + first * size, count, pitch);
    });
  });
}

}  // namespace sparsepool
