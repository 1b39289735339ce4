// Convolution on every card but Hopper, and there in float32: the consumers of producer.cuh, on mma.sync or
// in plain float32. A warp owns two pieces of 16 slots, and all of the tile's output channels.
#include "cuda/conv/forward.cuh"
#include "cuda/conv/mma.cuh"
#include "cuda/conv/producer.cuh"

namespace sparsepool {
namespace {

constexpr int kWarpSlots = 2 * kPieceSlots, kGroupThreads = kTileSlots / kWarpSlots * 32;

// Where a lane's first load of each operand lies in a slab.
struct LaneOffsets {
  uint32_t weights, features;

  template <typename M, typename L>
  __device__ static LaneOffsets of(int first_row) {
    const int lane = lane_index();
    const auto at = [](int row, int chunk) { return swizzled<L::kRowBytes>(row, chunk); };
    LaneOffsets offsets{at(lane / 16 * 8 + lane % 8, lane / 8 % 2), at(lane % 16, lane / 16)};
    if (M::kUnit == Unit::fma) offsets = {at(lane / 8 * 2, 0), at(lane % 8, 0)};
    offsets.features += (L::kWeightRows + first_row) * L::kRowBytes;
    return {kept(offsets.weights), kept(offsets.features)};
  }
};

// Adds a slab's products to the warp's pieces from kFirst to kLast. In a swizzled row, XOR moves along.
template <typename M, typename L, int kFirst, int kLast>
__device__ __forceinline__ void multiply_on_tensor_cores(uint32_t weights, uint32_t features,
                                                         Sums<L::N> (&sums)[2]) {
  // Unrolled, the widest tile would spill its sums.
  constexpr int kUnrolled = L::N == 128 && L::kSlabs == 1 ? 1 : 4;
#pragma unroll kUnrolled
  for (int byte = 0; byte < L::kRowBytes; byte += 32) {
    Fragment a[2], b;
#pragma unroll
    for (int i = kFirst; i <= kLast; ++i) {
      load_matrices(a[i].bits, (features ^ byte) + i * kPieceSlots * L::kRowBytes);
      a[i].template convert<M>();
    }
#pragma unroll
    for (int column = 0; column < L::N; column += 16) {
      load_matrices(b.bits, (weights ^ byte) + column * L::kRowBytes);
      if constexpr (L::kParts == 2) load_matrices(b.small, (weights ^ byte) + (L::N + column) * L::kRowBytes);
#pragma unroll
      for (int i = kFirst; i <= kLast; ++i) multiply_add<M>(sums[i].values + column / 2, a[i], b);
    }
  }
}

// The same sums without the tensor cores. Neighbouring lanes share a column here, not a row: the weights are
// most of the loads, and shared memory serves a load faster if neighbours ask for the same address.
template <typename T, typename L, int kFirst, int kLast>
__device__ __forceinline__ void multiply_with_fma(uint32_t weights, uint32_t features,
                                                  Sums<L::N> (&sums)[2]) {
#pragma unroll 1
  for (int byte = 0; byte < L::kRowBytes; byte += sizeof(Pack<T, 4>)) {
    Pack<T, 4> a[4];
#pragma unroll
    for (int i = 2 * kFirst; i < 2 * kLast + 2; ++i)
      a[i] = *shared_pointer<Pack<T, 4>>((features ^ byte) + 8 * i * L::kRowBytes);
#pragma unroll
    for (int j = 0; j < L::N / 4; ++j) {
      const uint32_t row = weights ^ byte ^ swizzled<L::kRowBytes>(j % 2, 0);
      const Pack<T, 4> b = *shared_pointer<Pack<T, 4>>(row + j / 2 * 8 * L::kRowBytes);
#pragma unroll
      for (int i = 2 * kFirst; i < 2 * kLast + 2; ++i) {
        float& sum = sums[i / 2].values[j / 2 * 4 + i % 2 * 2 + j % 2];
#pragma unroll
        for (int k = 0; k < 4; ++k) sum = fmaf(a[i][k], b[k], sum);
      }
    }
  }
}

template <typename M, typename L, int kFirst, int kLast>
__device__ __forceinline__ void multiply(uint32_t stage, int slab_bytes, LaneOffsets own,
                                         Sums<L::N> (&sums)[2]) {
#pragma unroll
  for (int slab = 0; slab < L::kSlabs; ++slab) {
    const uint32_t weights = stage + slab * slab_bytes + own.weights;
    const uint32_t features = stage + slab * slab_bytes + own.features;
    if constexpr (M::kUnit == Unit::fma) {
      multiply_with_fma<typename M::T, L, kFirst, kLast>(weights, features, sums);
    } else {
      multiply_on_tensor_cores<M, L, kFirst, kLast>(weights, features, sums);
    }
  }
}

template <typename M, typename L>
__device__ void consume(const ConvArgs& args, const TileScheduler& scheduler, const ForwardPlan& plan,
                        Ring ring, Control<L::N>& control) {
  using T = typename M::T;
  const int warp = __shfl_sync(kAllLanes, warp_index() - kWarpgroup / 32, 0), first_row = warp * kWarpSlots;
  const int first_channel = scheduler.column() * L::N, slab_bytes = plan.stage_bytes / L::kSlabs;
  const LaneOffsets own = LaneOffsets::of<M, L>(first_row);
  prepare_epilogue(args, scheduler, control.affine);

  for (int tile = scheduler.first_tile(); tile >= 0; tile = scheduler.tile_after(tile)) {
    // A lane holds the output row of one of the warp's rows.
    const int output =
        output_row(args.table, scheduler.first_slot(tile) + first_row + L::slot_of(lane_index()));
    const auto rows_of = [&](int piece, int (&rows)[2]) {
      for (int i = 0; i < 2; ++i)
        rows[i] = __shfl_sync(kAllLanes, output, piece * kPieceSlots + 8 * i + lane_index() / 4);
    };
    Sums<L::N> sums[2] = {};
    for (uint32_t cue = args.epilogue.residual ? StageHeader::kEndsSoon : 0;; ring.pass_emptied()) {
      ring.await_full();
      const int2 header = reinterpret_cast<const int2&>(control.headers[ring.index()]);
      if (header.x != tile) break;
      if (header.y & cue) {
        for (int piece = 0; piece < 2; ++piece) {
          int rows[2];
          rows_of(piece, rows);
          Sums<L::N>::template prefetch_residual<T>(args, rows, first_channel);
        }
        cue = 0;
      }
      const uint32_t pieces = header.y >> (warp % 2 * 16 + warp / 2) & 0x101;
      if (pieces == 0x101) {
        multiply<M, L, 0, 1>(ring.stage(), slab_bytes, own, sums);
      } else if (pieces == 0x001) {
        multiply<M, L, 0, 0>(ring.stage(), slab_bytes, own, sums);
      } else if (pieces == 0x100) {
        multiply<M, L, 1, 1>(ring.stage(), slab_bytes, own, sums);
      }
    }
    // Not unrolled, which halves the code: the second sums move into the place of the first.
#pragma unroll 1
    for (int piece = 0; piece < 2; ++piece) {
      if constexpr (M::kUnit == Unit::fma) {
#pragma unroll
        for (float& sum : sums[0].values)
          sum = __shfl_sync(kAllLanes, sum, lane_index() % 4 * 8 + lane_index() / 4);
      }
      int rows[2];
      rows_of(piece, rows);
      sums[0].template store<T>(args, rows, first_channel, control.affine);
      sums[0] = sums[1];
    }
  }
}

template <typename M, int N>
constexpr Residency kResidency = residency(Engine::of<M>(false), N);

template <typename M, int N, int kKBytes>
__global__ void __launch_bounds__(kWarpgroup + kResidency<M, N>.groups * kGroupThreads,
                                  kResidency<M, N>.blocks)
    convolve(const __grid_constant__ ConvArgs args, const __grid_constant__ TileScheduler scheduler,
             const __grid_constant__ ForwardPlan plan) {
  if constexpr (M::kCompiled && (kCopiesAreAsynchronous || kKBytes == 64)) {
    using L = StageLayout<M, N, kKBytes>;
    extern __shared__ __align__(1024) char stages[];
    auto& control = *reinterpret_cast<Control<N>*>(stages + plan.stages * plan.stage_bytes);
    const Ring ring(stages, plan.stages, plan.stage_bytes, control.barriers,
                    {/*stores=*/true, /*loads=*/true});
    await_predecessor();
    if (warpgroup_index() == 0) {
      produce<L, kResidency<M, N>.groups, true>(args, scheduler, plan, ring, control,
                                                args.pitch * sizeof(typename M::T));
    } else {
      consume<M, L>(args, scheduler, plan, ring, control);
    }
  }
}

}  // namespace

void conv_with_mma(const ConvArgs& args, Target target, const Launch& launch) {
  target.wgmma = false;
  const ForwardPlan plan = plan_forward(args, target);
  with_math(args.dtype, target.unit, [&](auto math) {
    with_constant<32, 64, 96, 128>(plan.n, [&](auto n) {
      with_constant<64, 128, 192>(plan.k_bytes, [&](auto k_bytes) {
        using M = decltype(math);
        constexpr int N = decltype(n)::value, kKBytes = decltype(k_bytes)::value;
        if constexpr (has_tile(Engine::of<M>(false), N, kKBytes))
          start_forward(convolve<M, N, kKBytes>, kGroupThreads, args, plan, launch);
      });
    });
  });
}

}  // namespace sparsepool
