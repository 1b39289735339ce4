// Convolution of at most eight channels: a network's stem.
//
// A row is one or two 16-byte loads, so four offsets fill whole products, and the operands go straight from
// global memory into the tensor cores' registers. Skipping offsets would not repay sorting the table.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/forward.cuh"
#include "cuda/conv/mma.cuh"
#include "cuda/conv/schedule.cuh"

namespace sparsepool {
namespace {

constexpr int kThreads = 128, N = 32;

// A warp has 32 slots. Each four lanes share four of them, and take an offset each.
template <typename M>
__device__ void convolve_slots(const ConvArgs& args) {
  using T = typename M::T;
  constexpr int kChunks = sizeof(T) / 2;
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
    uint4 x[kChunks][4];
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      const int row = rows[i / kChunks], chunk = i % kChunks;
      x[chunk][i / kChunks] =
          row >= 0 && offset < table.offsets ? features[int64_t{row} * kChunks + chunk] : uint4{};
    }
    look_ahead(offset + 4);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Fragment a[2][2];  // for each 16 slots, the chunk's halves
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 &upper = x[chunk][2 * i], &lower = x[chunk][2 * i + 1];
        a[i][0] = {{upper.x, lower.x, upper.y, lower.y}}, a[i][1] = {{upper.z, lower.z, upper.w, lower.w}};
        a[i][0].convert<M>(), a[i][1].convert<M>();
      }
#pragma unroll
      for (int column = 0; column < N; column += 8) {
        const int64_t channel = first_channel + channel_of_column(column + lane / 4);
        const bool exists = channel < args.out_channels && offset < table.offsets;
        const uint4* from = weights + (channel * table.offsets + offset) * M::kWeightParts * kChunks + chunk;
        const uint4 big = exists ? *from : uint4{},
                    small = exists && M::kWeightParts == 2 ? from[kChunks] : uint4{};
        const Fragment b{{big.x, big.y, big.z, big.w}, {small.x, small.y, small.z, small.w}};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          multiply_add<M>(sums[i / 2].values + column / 2, a[i / 2][i % 2], b, i % 2);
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

template <typename M>
__global__ void __launch_bounds__(kThreads, sizeof(typename M::T) == 2 ? 7 : 3)
    convolve(const __grid_constant__ ConvArgs args) {
  if constexpr (M::kCompiled && M::kUnit != Unit::fma) convolve_slots<M>(args);
}

}  // namespace

void conv_narrow(const ConvArgs& args, const Target& target, const Launch& launch) {
  const Grid grid{dim3(ceil_div(args.table.slots, kThreads), ceil_div(args.out_channels, N)), kThreads, 0,
                  true};
  with_math(args.dtype, target.unit, [&](auto math) { start(convolve<decltype(math)>, grid, launch, args); });
}

}  // namespace sparsepool
