// Brings the features and the weight into the form that the convolution kernels read, and picks one of them.
#include "cuda/conv/forward.cuh"

#include "cuda/conv/padding.cuh"

namespace sparsepool {
namespace {

constexpr int kSide = 32, kPackRows = 8;

// A block moves a square of one offset's matrix. It reads along the source's rows and writes along the
// target's.
template <typename M>
__global__ void pack_weight(const __grid_constant__ ConvArgs args, typename M::T* packed) {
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
    auto* to = packed + (out * offsets + offset) * M::kWeightParts * args.pitch + in;
    if constexpr (M::kUnit == Unit::split_tf32) {
      const Tf32Parts parts = split_into_tf32(__float_as_uint(value));
      to[0] = __uint_as_float(parts.big), to[args.pitch] = __uint_as_float(round_to_tf32(parts.small));
    } else if constexpr (M::kUnit == Unit::tensor_cores && sizeof *to == 4) {
      *to = __uint_as_float(round_to_tf32(__float_as_uint(value)));
    } else {
      *to = value;
    }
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
  pad_features(args, launch);
  const Target target = Target::of(args, launch);
  const bool as_tf32 = args.dtype == DType::float32 && target.unit != Unit::fma;
  if (as_tf32 || !is_packed(args)) {
    const dim3 squares(ceil_div(args.pitch, kSide), args.table.offsets, ceil_div(args.out_channels, kSide));
    with_math(args.dtype, target.unit, [&](auto math) {
      using M = decltype(math);
      auto* packed = launch.scratch<typename M::T>(int64_t{args.out_channels} * args.table.offsets *
                                                   M::kWeightParts * args.pitch);
      start(pack_weight<M>, {squares, dim3(kSide, kPackRows), 0, true}, launch, args, packed);
      args.weight = {packed, args.dtype};
    });
  }
  if (takes_narrow_kernel(args, target)) return conv_narrow(args, target, launch);
#if SPARSEPOOL_WGMMA
  if (forward_takes_wgmma(args, target)) return conv_with_wgmma(args, target, launch);
#endif
  conv_with_mma(args, target, launch);
}

}  // namespace sparsepool
