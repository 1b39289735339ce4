// Convolution on Hopper: the consumers of producer.cuh, on wgmma. A warpgroup owns one group of 64 slots.
#include "cuda/conv/cluster.cuh"
#include "cuda/conv/forward.cuh"
#include "cuda/conv/mma.cuh"
#include "cuda/conv/producer.cuh"
#include "cuda/conv/weight_map.cuh"
#include "cuda/conv/wgmma.cuh"

namespace sparsepool {
namespace {

// Each of these adds a stage's products. `first_row` is the group's place in each slab.
template <typename M, typename L>
__device__ __forceinline__ void multiply_16_bit(uint32_t stage, uint32_t slab_bytes, int first_row,
                                                Sums<L::N>& sums) {
  const uint64_t weights = describe_slab<L::kRowBytes>(stage);
  const uint64_t features = describe_slab<L::kRowBytes>(stage + first_row * L::kRowBytes);
  show_copies_to_wgmma();
  begin_products();
#pragma unroll
  for (int i = 0; i < L::kKBytes / 16; i += 2) {
    const uint32_t chunks = i / L::kChunks * (slab_bytes / 16) + i % L::kChunks;
    wgmma<typename M::T>(sums.values, features + chunks, weights + chunks);
  }
  await_products(sums.values);
}

// The features pass through registers to be rounded or split, a few at a time so that the sums stay there
// too.
template <typename M, typename L>
__device__ __forceinline__ void multiply_tf32(uint32_t stage, int first_row, Sums<L::N>& sums) {
  const uint64_t weights = describe_slab<L::kRowBytes>(stage);
  show_copies_to_wgmma();
  constexpr int kAtOnce = 2;
  const int row = first_row + warp_index() % 4 * 16 + lane_index() % 16;
  const uint32_t features = stage + swizzled<L::kRowBytes>(row, lane_index() / 16);
#pragma unroll
  for (int chunk = 0; chunk < L::kChunks; chunk += 2 * kAtOnce) {
    Fragment a[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      load_matrices(a[i].bits, features ^ 16 * (chunk + 2 * i));
      a[i].template convert<M>();
      keep_before_products(a[i].bits);
      if constexpr (M::kUnit == Unit::split_tf32) keep_before_products(a[i].small);
    }
    begin_products();
    if constexpr (M::kUnit == Unit::split_tf32) {
      // As in mma.cuh, the tensor cores start from 0, with the small products.
      const uint64_t small_weights = weights + L::N * L::kRowBytes / 16;
      float product[L::N / 2];  // The first wgmma overwrites it.
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        wgmma_tf32(product, a[i].small, weights + chunk + 2 * i, i > 0);
        wgmma_tf32(product, a[i].bits, small_weights + chunk + 2 * i, true);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) wgmma_tf32(product, a[i].bits, weights + chunk + 2 * i, true);
      await_products(product);
#pragma unroll
      for (int i = 0; i < L::N / 2; ++i) sums.values[i] += product[i];
    } else {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) wgmma_tf32(sums.values, a[i].bits, weights + chunk + 2 * i, true);
      await_products(sums.values);
    }
  }
}

// The output rows of a warp's 16 slots, one for each of its first lanes. They wait in shared memory, since
// the sums leave them no register.
template <typename L>
struct OutputRows {
  int32_t* of_slots;

  __device__ static uint32_t place() { return (warp_index() - kWarpgroup / 32) * kPieceSlots + lane_index(); }

  __device__ void fetch(const Table& table, uint32_t first_slot) const {
    const uint32_t slot = first_slot + place();
    const bool is_listed = table.rows && slot < uint32_t(table.slots);
    if (lane_index() < kPieceSlots && is_listed)
      copy_word(shared_address(of_slots + place()), table.rows + slot);
    if (lane_index() < kPieceSlots && !is_listed) of_slots[place()] = own_row(table, slot);
    commit_copies();
  }

  __device__ void read(int (&rows)[2]) const {
    await_copies<0>();
    const int own = lane_index() < kPieceSlots ? of_slots[place()] : 0;
    for (int i = 0; i < 2; ++i) rows[i] = __shfl_sync(kAllLanes, own, L::slot_of(lane_index() / 4 + 8 * i));
  }
};

template <typename M, typename L>
__device__ void consume(const ConvArgs& args, const TileScheduler& scheduler, const ForwardPlan& plan,
                        Ring ring, Control<L::N>& control, int group) {
  using T = typename M::T;
  const int first_channel = scheduler.column() * L::N;
  const OutputRows<L> outputs{control.outputs};
  OffsetIterator offsets(args.table, scheduler);
  prepare_epilogue(args, scheduler, control.affine);

  TileOffset step = offsets.next();
  for (int tile = scheduler.first_tile(); tile >= 0; tile = scheduler.tile_after(tile)) {
    outputs.fetch(args.table, scheduler.first_slot(tile));
    int rows[2];
    Sums<L::N> sums{};
    for (bool lacks_residual = args.epilogue.residual; step.tile == tile; step = offsets.next()) {
      if (lacks_residual && offsets.ends_soon()) {
        outputs.read(rows);
        sums.template prefetch_residual<T>(args, rows, first_channel);
        lacks_residual = false;
      }
#pragma unroll 1
      for (int done = 0; done < args.pitch; done += L::kKBytes / int{sizeof(T)}) {
        ring.await_full();
        if (step.groups >> group & 1) {
          const int first_row = L::kWeightRows + group * kTileSlots;
          if constexpr (sizeof(T) == 2) {
            multiply_16_bit<M, L>(ring.stage(), plan.stage_bytes / L::kSlabs, first_row, sums);
          } else {
            multiply_tf32<M, L>(ring.stage(), first_row, sums);
          }
        }
        ring.pass_emptied();
      }
    }
    const bool is_ours = !scheduler.is_split() || join_splits(sums, scheduler, ring.memory());
    outputs.read(rows);
    if (!is_ours) rows[0] = rows[1] = -1;
    sums.template store<T>(args, rows, first_channel, control.affine);
  }
  if (scheduler.is_split()) leave_cluster();
}

template <typename M, int N>
constexpr Residency kResidency = residency(Engine::of<M>(true), N);

template <typename M, int N, int kKBytes>
__global__ void __launch_bounds__((1 + kResidency<M, N>.groups) * kWarpgroup, kResidency<M, N>.blocks)
    convolve(const __grid_constant__ ConvArgs args, const __grid_constant__ TileScheduler scheduler,
             const __grid_constant__ ForwardPlan plan, const __grid_constant__ WeightMap weights) {
  using L = StageLayout<M, N, kKBytes>;
  extern __shared__ __align__(1024) char stages[];
  auto& control = *reinterpret_cast<Control<N>*>(stages + plan.stages * plan.stage_bytes);
  const Ring ring(stages, plan.stages, plan.stage_bytes, control.barriers,
                  {/*stores=*/false, /*loads=*/sizeof(typename M::T) == 4, /*engine=*/weights.exists});
  await_predecessor();
  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    produce<L, kResidency<M, N>.groups, false>(args, scheduler, plan, ring, control,
                                               args.pitch * sizeof(typename M::T), weights);
  } else {
    consume<M, L>(args, scheduler, plan, ring, control, warpgroup - 1);
  }
}

}  // namespace

void conv_with_wgmma(const ConvArgs& args, const Target& target, const Launch& launch) {
  const ForwardPlan plan = plan_forward(args, target);
  with_math(args.dtype, target.unit, [&](auto math) {
    with_constant<32, 64, 96, 128>(plan.n, [&](auto n) {
      with_constant<64, 128, 192>(plan.k_bytes, [&](auto k_bytes) {
        using M = decltype(math);
        constexpr int N = decltype(n)::value, kKBytes = decltype(k_bytes)::value;
        if constexpr (M::kUnit != Unit::fma && has_tile(Engine::of<M>(true), N, kKBytes)) {
          const auto weights = WeightMap::of<StageLayout<M, N, kKBytes>>(args, target);
          start_forward(convolve<M, N, kKBytes>, kWarpgroup, args, plan, launch, weights);
        }
      });
    });
  });
}

}  // namespace sparsepool
