// Convolution on Hopper.
//
// One warpgroup only gathers: step by step it fills a ring of stages with input rows and that offset's
// weights, running ahead into the next tile. Each of the others owns 64 of the tile's slots, multiplies the
// stages that it needs and lets the rest pass. So a large tile shares the weights, yet skips offsets as a
// small one would.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/forward.cuh"
#include "cuda/conv/ring.cuh"
#include "cuda/conv/schedule.cuh"
#include "cuda/conv/wgmma.cuh"

namespace sparsepool {
namespace {

constexpr int kMaxGroups = 4;
constexpr int kStepsAhead = 4;  // how far the neighbours are read before their rows

// What lets four groups fit a multiprocessor, or for narrow columns two blocks of three.
constexpr int registers(int n) { return n > 64 ? 96 : 64; }

// A stage holds kWidth input channels in one or three slabs. A slab has a row for each of N output channels,
// then one for each slot.
template <int kWidth>
struct Slabs {
  static constexpr int kRowBytes = kWidth == 64 ? 128 : 64, kCount = 2 * kWidth / kRowBytes;
  static constexpr int kChunks = kRowBytes / 16, kRowsAtOnce = kWarpgroup / kChunks,
                       kPasses = kTileSlots / kRowsAtOnce;

  // A gathering thread's rows lie far apart, but its slots side by side: one load reads their neighbours.
  __device__ static int slot_of(int row) { return row % kRowsAtOnce * kPasses + row / kRowsAtOnce; }
};

struct Pipeline {
  int stages;
  int slab_bytes, stage_bytes;

  HOST_DEVICE int bytes() const { return stages * stage_bytes; }
};

// What lies in shared memory after the stages.
template <int N>
struct Control {
  Affine<N> affine;
  int32_t neighbors[kStepsAhead][kMaxGroups][kTileSlots];
  Ring::Barriers barriers;
};

template <int N, int kWidth>
__device__ void gather(const ConvArgs& args, const Tiling& tiling, const Pipeline& pipeline, Ring ring,
                       Control<N>& control) {
  using S = Slabs<kWidth>;
  struct alignas(4 * S::kPasses) Rows {
    int of[S::kPasses];
  };
  const Table& table = args.table;
  const int row = threadIdx.x / S::kChunks, chunk = threadIdx.x % S::kChunks;
  const int pitch_bytes = 2 * args.pitch, first_channel = tiling.column() * N + channel_of_column(row);
  const char* weights =
      static_cast<const char*>(args.weight.data) + int64_t{first_channel} * table.offsets * pitch_bytes;

  Schedule schedule(table, tiling);
  // The neighbours pass through shared memory, where several steps' can be under way. A warp copies its own.
  const auto look_ahead = [&](int place) {
    const Step step = schedule.next();
    const int group = threadIdx.x % 32 / 4, slot = threadIdx.x / 32 * 16 + threadIdx.x % 4 * 4;
    if (table.neighbors && step.groups >> group & 1) {
      copy_or_zero(shared_address(&control.neighbors[place][group][slot]),
                   neighbors_at(table, step.offset, tiling.first_slot(step.tile) + group * kTileSlots + slot),
                   true);
    }
    commit_copies();
    return step;
  };
  Step steps[kStepsAhead];
#pragma unroll
  for (int i = 0; i < kStepsAhead; ++i) steps[i] = look_ahead(i);

  for (int place = 0; steps[0].tile >= 0; place = (place + 1) % kStepsAhead) {
    const Step step = steps[0];
    await_copies<kStepsAhead - 1>();
    __syncwarp();
    Rows rows[kMaxGroups];
#pragma unroll
    for (int group = 0; group < kMaxGroups; ++group) {
      rows[group] = *reinterpret_cast<const Rows*>(&control.neighbors[place][group][S::slot_of(row)]);
    }
    if (!table.neighbors) {
#pragma unroll
      for (int i = 0; i < kMaxGroups * S::kPasses; ++i) {
        const int group = i / S::kPasses, pass = i % S::kPasses;
        rows[group].of[pass] =
            own_row(table, tiling.first_slot(step.tile) + group * kTileSlots + S::slot_of(row) + pass);
      }
    }
#pragma unroll 1
    for (int done = 0; done < pitch_bytes; done += 2 * kWidth) {
      const int byte = done + 16 * chunk;
      const uint32_t to = ring.stage() + swizzled<S::kRowBytes>(row, chunk);
      const auto copy = [&](int rows_down, const char* from, bool exists) {
#pragma unroll
        for (int slab = 0; slab < S::kCount; ++slab) {
          copy_or_zero(to + rows_down * S::kRowBytes + slab * pipeline.slab_bytes, from + slab * S::kRowBytes,
                       exists && (S::kCount > 1 || byte < pitch_bytes));
        }
      };
      ring.await_empty();
#pragma unroll
      for (int group = 0; group < kMaxGroups; ++group) {
        if (!(step.groups >> group & 1)) continue;
#pragma unroll
        for (int pass = 0; pass < S::kPasses; ++pass) {
          const int input = rows[group].of[pass];
          copy(N + group * kTileSlots + pass * S::kRowsAtOnce,
               row_address(static_cast<const char*>(args.features) + byte, input, pitch_bytes), input >= 0);
        }
      }
#pragma unroll
      for (int column = 0; column < N; column += S::kRowsAtOnce) {
        const int ahead = channel_of_column(column);
        copy(column, row_address(weights + byte, ahead * table.offsets + step.offset, pitch_bytes),
             first_channel + ahead < args.out_channels);
      }
      ring.pass_filled();
    }
#pragma unroll
    for (int i = 1; i < kStepsAhead; ++i) steps[i - 1] = steps[i];
    __syncwarp();
    steps[kStepsAhead - 1] = look_ahead(place);
  }
  await_copies<0>();
}

template <typename T, int N, int kWidth>
__device__ void multiply(const ConvArgs& args, const Tiling& tiling, const Pipeline& pipeline, Ring ring,
                         Affine<N>& affine, int group) {
  using S = Slabs<kWidth>;
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4,
            first_channel = tiling.column() * N;
  Schedule schedule(args.table, tiling);
  affine.fill(args, first_channel, threadIdx.x - kWarpgroup, blockDim.x - kWarpgroup);
  asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x - kWarpgroup) : "memory");

  Step step = schedule.next();
  for (int tile = tiling.first_tile(); tile >= 0; tile = tiling.tile_after(tile)) {
    const uint32_t slot = tiling.first_slot(tile) + group * kTileSlots;
    const int rows[2] = {output_row(args.table, slot + S::slot_of(row)),
                         output_row(args.table, slot + S::slot_of(row + 8))};
    Sums<N> sums{};
    sums.template expect_residual<T>(args, rows, first_channel);
    for (; step.tile == tile; step = schedule.next()) {
#pragma unroll 1
      for (int done = 0; done < args.pitch; done += kWidth) {
        ring.await_full();
        if (step.groups >> group & 1) {
          const uint64_t weights = describe_slab<S::kRowBytes>(ring.stage());
          const uint64_t features =
              describe_slab<S::kRowBytes>(ring.stage() + (N + group * kTileSlots) * S::kRowBytes);
          show_copies_to_wgmma();
          begin_products();
#pragma unroll
          for (int i = 0; i < kWidth / 8; i += 2) {
            const uint32_t chunks = i / S::kChunks * (uint32_t(pipeline.slab_bytes) / 16) + i % S::kChunks;
            wgmma<T>(sums.values, features + chunks, weights + chunks);
          }
          await_products(sums.values);
        }
        ring.pass_emptied();
      }
    }
    sums.template store<T>(args, rows, first_channel, affine);
  }
}

template <typename T, int N, int kWidth>
__global__ void __maxnreg__(registers(N))
    convolve(const __grid_constant__ ConvArgs args, const __grid_constant__ Tiling tiling,
             const __grid_constant__ Pipeline pipeline) {
  extern __shared__ __align__(1024) char stages[];
  auto& control = *reinterpret_cast<Control<N>*>(stages + pipeline.bytes());
  const Ring ring(stages, pipeline.stages, pipeline.stage_bytes, control.barriers);
  await_predecessor();
  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    gather<N, kWidth>(args, tiling, pipeline, ring, control);
  } else {
    multiply<T, N, kWidth>(args, tiling, pipeline, ring, control.affine, warpgroup - 1);
  }
}

struct Shape {
  int n;  // output channels in a tile
  int groups;
  int width;        // input channels in a stage
  int resident;     // blocks on a multiprocessor
  bool persistent;  // whether a block takes many tiles
};

// A large tile shares its weights among more rows, but may leave multiprocessors idle. The costs are a fit to
// an H100's times for a U-Net's layers, from a thousand rows to a million.
Shape choose_shape(const ConvArgs& args, const Gpu& gpu) {
  Shape best{};
  float least = INFINITY;
  for (const int n : {128, 96, 64, 32}) {
    for (int groups = n > 64 ? 4 : 3; groups > 0; --groups) {
      const float rounds = std::max(float(Tiling::of(args, groups, n).blocks()) / gpu.multiprocessors, 1.f);
      const float tail = 0.3f * std::min(rounds - 1, 1.f), step = groups * (16 + 0.4f * n) + 0.6f * n + 40;
      if ((rounds + tail) * step >= least) continue;
      least = (rounds + tail) * step;
      best.n = n, best.groups = groups, best.resident = n <= 64 && rounds > 1 ? 2 : 1;
      // Such a block gathers during the tile before. But if tiles are long and few, the GPU deals them
      // better.
      best.persistent = args.table.offsets <= 8 || n <= 64 || rounds > 3.4f;
    }
  }
  best.width = args.pitch % 96 == 0 ? 96 : round_up(args.pitch, 64) == round_up(args.pitch, 32) ? 64 : 32;
  return best;
}

template <typename T, int N, int kWidth>
void run(const ConvArgs& args, const Shape& shape, const Launch& launch) {
  const Gpu gpu = gpu_of(launch);
  const Tiling tiling =
      Tiling::of(args, shape.groups, N, shape.persistent ? gpu.multiprocessors * shape.resident : INT_MAX);
  const int rows = N + shape.groups * kTileSlots, stage_bytes = rows * 2 * kWidth;
  const int room = gpu.shared_per_multiprocessor / shape.resident - 1024 - sizeof(Control<N>);
  const Pipeline pipeline{std::min(Ring::kMaxStages, room / stage_bytes), rows * Slabs<kWidth>::kRowBytes,
                          stage_bytes};
  const Grid grid{dim3(tiling.blocks()), dim3((1 + shape.groups) * kWarpgroup),
                  pipeline.bytes() + int{sizeof(Control<N>)}, true};
  start(convolve<T, N, kWidth>, grid, launch, args, tiling, pipeline);
}

template <typename T, int N>
void run(const ConvArgs& args, const Shape& shape, const Launch& launch) {
  if (shape.width == 32) return run<T, N, 32>(args, shape, launch);
  if (shape.width == 64) return run<T, N, 64>(args, shape, launch);
  return run<T, N, 96>(args, shape, launch);
}

template <typename T>
void run(const ConvArgs& args, const Shape& shape, const Launch& launch) {
  if (shape.n == 32) return run<T, 32>(args, shape, launch);
  if (shape.n == 64) return run<T, 64>(args, shape, launch);
  if (shape.n == 96) return run<T, 96>(args, shape, launch);
  return run<T, 128>(args, shape, launch);
}

}  // namespace

void conv_with_wgmma(const ConvArgs& args, const Launch& launch) {
  const Shape shape = choose_shape(args, gpu_of(launch));
  args.dtype == DType::float16 ? run<half>(args, shape, launch) : run<bfloat16>(args, shape, launch);
}

}  // namespace sparsepool
