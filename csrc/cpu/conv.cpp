// Convolution, a block of slots at a time. Under each offset, the slots that have a neighbour are listed and
// multiplied as one dense matrix, and the block's sums stay in the cache until the epilogue writes them out.
#include "interface/conv.h"

#include <type_traits>

#include "common/table.h"
#include "cpu/batch_norm.h"
#include "cpu/conv_product.h"
#include "cpu/parallel.h"

namespace sparsepool {
namespace {

// A block reads all the weights, so it should be large enough to use each some dozens of times, and small
// enough that its sums stay in the second-level cache. Few slots are cut finer, to give every thread some.
// That changes no bits, since a row's sum does not depend on its block.
constexpr int kMinBlockSlots = 32, kMaxBlockSlots = 256;

int64_t block_slots(int64_t slots, int threads) {
  const int64_t blocks = round_up(ceil_div(slots, kMaxBlockSlots), threads);
  return std::max<int64_t>(ceil_div(slots, blocks), kMinBlockSlots);
}

// The [in_channels, out_channels] matrix of each of the table's offsets, rounded to T.
template <typename T>
class PackedWeight {
 public:
  PackedWeight(const ConvArgs& args, const Launch& launch)
      : in_channels_(args.in_channels),
        out_channels_(args.out_channels),
        matrix_size_(Panels::size(in_channels_, out_channels_)),
        values_(args.table.offsets * matrix_size_) {
    constexpr int kValuesPerPiece = 1 << 15;
    const int offsets = args.table.offsets;
    parallel_for(offsets, kValuesPerPiece / (matrix_size_ + 1) + 1, launch, [&](int64_t begin, int64_t end) {
      with_type(args.weight.dtype, [&](auto zero) {
        const auto* weight = static_cast<const decltype(zero)*>(args.weight.data);
        for (int64_t k = begin; k < end; ++k) {
          const Panels to = (*this)[args.flip ? offsets - 1 - k : k];
          pack(weight + k * args.strides.offset, args.strides.in, args.strides.out, to);
        }
      });
    });
  }

  Panels operator[](int64_t offset) const {
    return {values_.data() + offset * matrix_size_, in_channels_, out_channels_};
  }

 private:
  template <typename Weight>
  static void pack(const Weight* from, int64_t row_step, int64_t column_step, const Panels& to) {
    for (int column = 0; column < to.columns; column += kTileColumns) {
      const int width = std::min(kTileColumns, to.columns - column);
      for (int64_t row = 0; row < to.rows; ++row) {
        const Weight* source = from + row * row_step + column * column_step;
        float* const target = to.at(row, column);
        std::fill_n(target, kTileColumns, 0.f);
        for (int c = 0; c < width; ++c) target[c] = T(static_cast<float>(source[c * column_step]));
      }
    }
  }

  int in_channels_, out_channels_;
  int64_t matrix_size_;
  Scratch values_;
};

// The sums of the slots from `begin` to `end`.
template <typename T>
class Block {
 public:
  Block(const ConvArgs& args, int64_t begin, int64_t end)
      : args_(args),
        begin_(begin),
        slots_(end - begin),
        pitch_(round_up(args.out_channels, kTileColumns)),
        sums_(slots_ * pitch_),
        widened_(std::is_same_v<T, float> ? 0 : int64_t{slots_} * args.in_channels) {
    std::fill_n(sums_.data(), slots_ * pitch_, 0.f);
  }

  void add_products(const PackedWeight<T>& weight) {
    LinkList lists[2];
    list_links(0, lists[0]);
    for (int offset = 0; offset < args_.table.offsets; ++offset) {
      LinkList &links = lists[offset % 2], &next = lists[1 - offset % 2];
      list_links(offset + 1, next);
      const float* left[kMaxBlockSlots];
      float* sums[kMaxBlockSlots];
      for (int i = 0; i < links.count; ++i) {
        left[i] = as_floats(features_of(links.inputs[i]), i);
        sums[i] = sums_of(links.slots[i]);
      }
      multiply<1>(links.count, left, weight[offset], args_.in_channels, sums, next.count,
                  [&](int i) { prefetch(features_of(next.inputs[i]), args_.in_channels); });
    }
  }

  void write_out(const Normalizer& norm) {
    const int channels = args_.out_channels;
    const T* residual = static_cast<const T*>(args_.epilogue.residual);
    for (int slot = 0; slot < slots_; ++slot) {
      const int64_t start = int64_t{row_of(args_.table, begin_ + slot)} * channels;
      for_each_vector(channels, [&](int c, int lanes) {
        Vector y = norm.apply(load(sums_of(slot) + c), c);
        if (residual) y += load(residual + start + c, lanes);
        store(static_cast<T*>(args_.out) + start + c, args_.epilogue.relu ? relu(y) : y, lanes);
      });
    }
  }

 private:
  // The slots that have a neighbour under one offset.
  struct LinkList {
    int32_t inputs[kMaxBlockSlots], slots[kMaxBlockSlots];
    int count;
  };

  // An offset past the last has none.
  void list_links(int offset, LinkList& links) const {
    const Table table = args_.table;
    int count = 0;
    for (int slot = 0, slots = offset < table.offsets ? slots_ : 0; slot < slots; ++slot) {
      const int32_t input = neighbor_of(table, offset, begin_ + slot);
      // No branch: it would be guessed wrong all the time.
      links.inputs[count] = input;
      links.slots[count] = slot;
      count += input >= 0;
    }
    links.count = count;
  }

  const T* features_of(int64_t row) const {
    return static_cast<const T*>(args_.features) + row * args_.pitch;
  }
  float* sums_of(int slot) const { return sums_.data() + slot * pitch_; }

  const float* as_floats(const T* row, int64_t link) const {
    if constexpr (std::is_same_v<T, float>) {
      return row;
    } else {
      float* const copy = widened_.data() + link * args_.in_channels;
      for_each_vector(args_.in_channels,
                      [&](int c, int lanes) { store(copy + c, load(row + c, lanes), lanes); });
      return copy;
    }
  }

  const ConvArgs& args_;
  int64_t begin_;
  int slots_;
  int64_t pitch_;
  Scratch sums_;     // [slots, pitch]
  Scratch widened_;  // [slots, in_channels]: one offset's input rows, unless they are floats already
};

Normalizer bias_and_norm(const Epilogue& epilogue, int channels) {
  Normalizer norm(epilogue.norm, channels);
  if (epilogue.bias) {
    for (int c = 0; c < channels; ++c) norm.mean[c] -= read(epilogue.bias, c);
  }
  return norm;
}

}  // namespace

void conv(const ConvArgs& args, const Launch& launch) {
  const Table& table = args.table;
  const Normalizer norm = bias_and_norm(args.epilogue, args.out_channels);
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    const PackedWeight<T> weight(args, launch);
    parallel_for(table.slots, block_slots(table.slots, launch.workers), launch,
                 [&](int64_t begin, int64_t end) {
                   Block<T> block(args, begin, end);
                   block.add_products(weight);
                   block.write_out(norm);
                 });
  });
}

}  // namespace sparsepool
