// A block builds a tile of the result in shared memory, in the order that suits the reads, and then writes it
// 16 bytes at a time. Maps are mostly of odd size, so each plane's stretch has an alignment of its own.
#include "common/psa_mask.h"
#include "cuda/launch.cuh"
#include "cuda/packs.cuh"

namespace sparsepool {
namespace {

constexpr int kPositions = 256;  // of a tile, and the threads of its block
constexpr int kInFlight = 16;

template <typename T>
constexpr int kPack = 16 / sizeof(T);
template <typename T>
constexpr int kPlanes = 128 / sizeof(T);  // of a tile

// Neighbouring values of the source lie along a diagonal of the tile: the next position, `slant` planes on.
// In the gradient of `distribute`, which is 0 here, they lie across the planes.
HOST_DEVICE int slant_of(const PsaMaskArgs& args) { return !args.backward ? 1 : args.distribute ? 0 : -1; }

// Like the planes' size modulo a pack, so that a value is as aligned in the tile as in the result.
template <typename T>
int pitch_of(const PsaMaskArgs& args) {
  const int pitch = kPositions + args.height * args.width % kPack<T>, slant = slant_of(args);
  const int lane_step = slant == 0 ? pitch : slant * pitch + 1;
  return lane_step % (2 * kPack<T>) == 0 ? pitch + kPack<T> : pitch;  // or a warp would hit very few banks
}

template <typename T>
struct Tile {
  T* values;  // [planes, pitch]
  int pitch, planes, positions;

  // place(i) is the plane and position of a thread's i-th value. Sources count planes from the tile's first.
  template <typename Place, typename SourceAt>
  __device__ void gather(const PsaMaskArgs& args, Place place, SourceAt source_at) const {
    const int64_t step = psa_step(args);
#pragma unroll 1
    for (int first = 0; first < kPlanes<T>; first += kInFlight) {
      T loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int2 at = place(first + i);
        const PsaSource source = source_at(at.y);
        const bool exists = at.x >= source.begin && at.x < source.end;
        loaded[i] = exists ? static_cast<const T*>(args.from)[source.origin + at.x * step] : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int2 at = place(first + i);
        if (loaded[i] != 0) values[at.x * pitch + at.y] = loaded[i];
      }
    }
  }

  // A warp for each plane.
  __device__ void write(T* out, int64_t plane_size) const {
    for (int plane = warp_index(); plane < planes; plane += kPositions / 32) {
      write_stretch<kPositions>(values + plane * pitch, positions, out + plane * plane_size);
    }
  }
};

// Tiles that share sectors, in the source or the result, have near block numbers and so meet in the cache.
template <typename T>
__global__ void __launch_bounds__(kPositions) move_masks(PsaMaskArgs args, int pitch) {
  // The pitch is under two packs over kPositions, and the first value up to a pack from the start.
  constexpr int kStoragePacks = kPlanes<T> * (kPositions / kPack<T> + 2);
  __shared__ uint4 storage[kStoragePacks];
  __shared__ PsaSource sources[kPositions];

  const int plane_size = args.height * args.width, columns = plane_columns(args);
  const unsigned along = ceil_div(plane_size, kPositions), across = ceil_div(columns, kPlanes<T>);
  const unsigned slab = blockIdx.x / along / across;
  const int first_position = blockIdx.x % along * kPositions,
            first_plane = blockIdx.x / along % across * kPlanes<T>;
  T* out = static_cast<T*>(args.out) + (int64_t{slab} * columns + first_plane) * plane_size + first_position;
  const Tile<T> tile{reinterpret_cast<T*>(storage) + reinterpret_cast<uintptr_t>(out) % 16 / sizeof(T), pitch,
                     min(columns - first_plane, kPlanes<T>), min(plane_size - first_position, kPositions)};

  const int own = threadIdx.x, h = (first_position + own) / args.width,
            w = (first_position + own) % args.width;
  PsaSource source{};
  if (own < tile.positions) source = psa_source(args, slab / plane_rows(args), slab % plane_rows(args), h, w);
  source = {source.origin + first_plane * psa_step(args), max(source.begin - first_plane, 0),
            min(source.end - first_plane, tile.planes)};
  sources[own] = source;
  for (int i = own; i < kStoragePacks; i += kPositions) storage[i] = uint4{};

  if (__syncthreads_or(source.begin < source.end)) {
    const int slant = slant_of(args);
    if (slant == 0) {
      const auto place = [&](int i) { return int2{own % kPlanes<T>, own / kPlanes<T> * kPlanes<T> + i}; };
      tile.gather(args, place, [&](int position) { return sources[position]; });
    } else {
      const auto place = [&](int i) { return int2{(i + slant * w) & (kPlanes<T> - 1), own}; };
      tile.gather(args, place, [&](int) { return source; });
    }
    __syncthreads();
  }
  tile.write(out, plane_size);
}

}  // namespace

void psa_mask(const PsaMaskArgs& args, const Launch& launch) {
  with_bits(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t tiles = args.batch * plane_rows(args) * ceil_div(plane_columns(args), kPlanes<T>) *
                          ceil_div(args.height * args.width, kPositions);
    start(move_masks<T>, grid_for(tiles * kPositions, kPositions), launch, args, pitch_of<T>(args));
  });
}

}  // namespace sparsepool
