// Brings the weight into the form that the convolution kernels read, and picks one of them.
#include "cuda/conv/forward.cuh"

#include "cuda/launch.cuh"
#include "cuda/numeric.cuh"

namespace sparsepool {
namespace {

constexpr int kSide = 32, kPackRows = 8;

// A block moves a square of one offset's matrix. It reads along the source's rows and writes along the
// target's.
template <typename T>
__global__ void pack_weight(const __grid_constant__ ConvArgs args, T* packed) {
  __shared__ float square[kSide][kSide + 1];
  const int offsets = args.table.offsets, offset = blockIdx.y;
  const int first_in = blockIdx.x * kSide, first_out = blockIdx.z * kSide;
  const int source_offset = args.flip ? offsets - 1 - offset : offset;
  const WeightStrides& strides = args.strides;
  const bool transpose = strides.out < strides.in;
  await_predecessor();
#pragma unroll
  for (int i = threadIdx.y, j = 0; j < kSide / kPackRows; i += kPackRows, ++j) {
    const int64_t out = first_out + (transpose ? threadIdx.x : i),
                  in = first_in + (transpose ? i : threadIdx.x);
    const int64_t source = out * strides.out + source_offset * strides.offset + in * strides.in;
    square[i][threadIdx.x] = out < args.out_channels && in < args.in_channels ? read(args.weight, source) : 0;
  }
  __syncthreads();
  for (int i = threadIdx.y; i < kSide; i += kPackRows) {
    const int64_t out = first_out + i, in = first_in + threadIdx.x;
    if (out >= args.out_channels || in >= args.pitch) continue;
    const float value = transpose ? square[threadIdx.x][i] : square[i][threadIdx.x];
    packed[(out * offsets + offset) * args.pitch + in] = value;
  }
}

bool is_packed(const ConvArgs& args) {
  const WeightStrides& strides = args.strides;
  return strides.in == 1 && strides.offset == args.pitch && args.pitch == args.in_channels &&
         strides.out == int64_t{args.table.offsets} * args.pitch && !args.flip &&
         args.weight.dtype == args.dtype && aligned_to_16(args.weight.data);
}

}  // namespace

void conv(const ConvArgs& given, const Launch& launch) {
  ConvArgs args = given;
  if (!is_packed(args)) {
    const dim3 squares(ceil_div(args.pitch, kSide), args.table.offsets, ceil_div(args.out_channels, kSide));
    with_type(args.dtype, [&](auto value) {
      using T = decltype(value);
      T* packed = launch.scratch<T>(int64_t{args.out_channels} * args.table.offsets * args.pitch);
      start(pack_weight<T>, {squares, dim3(kSide, kPackRows), 0, true}, launch, given, packed);
      args.weight = {packed, args.dtype};
    });
  }
  if (args.dtype == DType::float32) return conv_with_mma(args, launch);
  if (args.pitch == 8) return conv_narrow(args, launch);
#if SPARSEPOOL_WGMMA
  if (args.instructions.wgmma && on_hopper(launch)) return conv_with_wgmma(args, launch);
#endif
  conv_with_mma(args, launch);
}

}  // namespace sparsepool
