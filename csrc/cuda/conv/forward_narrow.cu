// Convolution of at most eight 16-bit channels: a network's stem.
//
// A row is one 16-byte load, so four offsets fill one pair of products, and the operands go straight from
// global memory into the tensor cores' registers. Skipping offsets would not repay sorting the table.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/forward.cuh"
#include "cuda/conv/mma.cuh"
#include "cuda/conv/schedule.cuh"

namespace sparsepool {
namespace {

constexpr int kThreads = 128, N = 32;

// A warp has 32 slots. Each four lanes share four of them, and take an offset each.
template <typename T>
__global__ void __launch_bounds__(kThreads, 7) convolve(const __grid_constant__ ConvArgs args) {
  __shared__ Affine<N> affine;
  const Table& table = args.table;
  const int first_channel = blockIdx.y * N, lane = lane_index();
  const uint32_t slot = thread_index() / 4 * 4;
  const auto* features = static_cast<const uint4*>(args.features);
  const auto* weights = static_cast<const uint4*>(args.weight.data);
  await_predecessor();
  affine.fill(args, first_channel, threadIdx.x, kThreads);

  Sums<N> sums[2] = {};
  int4 next{own_row(table, slot), own_row(table, slot + 1), own_row(table, slot + 2),
            own_row(table, slot + 3)};
  const auto look_ahead = [&](int offset) {
    if (table.neighbors && offset < table.offsets)
      next = __ldcs(reinterpret_cast<const int4*>(neighbors_at(table, offset, slot)));
  };
  look_ahead(lane % 4);
  for (int first = 0; first < table.offsets; first += 4) {
    const int offset = first + lane % 4, rows[4] = {next.x, next.y, next.z, next.w};
    uint4 a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = rows[i] >= 0 && offset < table.offsets ? features[rows[i]] : uint4{};
    look_ahead(offset + 4);
#pragma unroll
    for (int column = 0; column < N; column += 8) {
      const int64_t channel = first_channel + channel_of_column(column + lane / 4);
      const bool exists = channel < args.out_channels && offset < table.offsets;
      const uint4 b = exists ? weights[channel * table.offsets + offset] : uint4{};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 &upper = a[2 * i], &lower = a[2 * i + 1];
        mma<T>(sums[i].values + column / 2, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
        mma<T>(sums[i].values + column / 2, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int rows[2] = {output_row(table, slot + 2 * i), output_row(table, slot + 2 * i + 1)};
    sums[i].template store<T>(args, rows, first_channel, affine);
  }
}

}  // namespace

void conv_narrow(const ConvArgs& args, const Launch& launch) {
  const Grid grid{dim3(ceil_div(args.table.slots, kThreads), ceil_div(args.out_channels, N)), kThreads, 0,
                  true};
  start(args.dtype == DType::float16 ? convolve<half> : convolve<bfloat16>, grid, launch, args);
}

}  // namespace sparsepool
