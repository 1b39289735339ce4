#include "cuda/conv/padding.cuh"
#include "cuda/numeric.cuh"

namespace sparsepool {
namespace {

constexpr int kRowMultiple = 8;

template <typename T>
__global__ void pad_rows(const T* rows, int pitch, int64_t packs, T* padded) {
  await_predecessor();
  const int64_t pack = thread_index();
  if (pack >= packs) return;
  const int per_row = ceil_div(pitch, kRowMultiple), first = pack % per_row * kRowMultiple;
  Pack<T, kRowMultiple>::load(rows + pack / per_row * pitch + first, false, pitch - first)
      .store(padded + pack * kRowMultiple);
}

}  // namespace

void pad(const void*& matrix, int& pitch, int64_t rows, DType dtype, const Launch& launch) {
  if (pitch % kRowMultiple == 0 && aligned_to_16(matrix)) return;
  const int64_t packs = rows * ceil_div(pitch, kRowMultiple);
  with_type(dtype, [&](auto value) {
    using T = decltype(value);
    T* padded = launch.scratch<T>(packs * kRowMultiple);
    Grid grid = grid_for(packs);
    grid.early = true;
    start(pad_rows<T>, grid, launch, static_cast<const T*>(matrix), pitch, packs, padded);
    matrix = padded;
  });
  pitch = round_up(pitch, kRowMultiple);
}

}  // namespace sparsepool
