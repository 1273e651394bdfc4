// What the fused GEMM uses of CUDA and CUTLASS, on the CPU with a fiber for each thread of a pair of blocks.
// Layouts and barriers follow the PTX manual. It tests the kernel's indexing and order of events, not the hardware's.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __cluster_dims__(...)
#define __launch_bounds__(...)
#define CUTLASS_PRAGMA_UNROLL
#define CUTLASS_PRAGMA_NO_UNROLL

using std::min;
struct int2 { int x, y; };
struct float2 { float x, y; };
template <class T> T __ldg(const T* at) { return *at; }

struct BrainFloat {
  uint16_t bits;
  BrainFloat(float value = 0) { uint32_t wide; memcpy(&wide, &value, 4); bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16; }
  operator float() const { uint32_t wide = bits << 16; float value; memcpy(&value, &wide, 4); return value; }
};
struct __nv_bfloat162 { BrainFloat x, y; };
struct __half2 { _Float16 x, y; };
__nv_bfloat162 __float22bfloat162_rn(float2 pair) { return {pair.x, pair.y}; }
__half2 __float22half2_rn(float2 pair) { return {_Float16(pair.x), _Float16(pair.y)}; }

// Threads

constexpr int kThreads = 384, kSharedBytes = 1 << 18;
static struct { unsigned x; } threadIdx, blockIdx, gridDim;
alignas(1024) static char shared_memory[2][kSharedBytes];
static struct Fiber {
  ucontext_t context;
  char stack[1 << 16], *row;
  bool finished;
  long meetings[2];
  std::deque<std::function<void()>> stores;
} fibers[2][kThreads];
static ucontext_t scheduler;
static std::function<void()> body;
static long events;
static const char* failure;

static char* own_memory() { return shared_memory[blockIdx.x % 2]; }
static Fiber& fiber() { return fibers[blockIdx.x % 2][threadIdx.x]; }
template <class Ready> void wait_until(Ready ready) { while (!ready()) swapcontext(&fiber().context, &scheduler); ++events; }
template <class T> T* in_block(T* at, int block) { return (T*)(shared_memory[block] + ((char*)at - own_memory())); }
static void meet(int kind, Fiber* first, int count) {
  const long mine = ++fiber().meetings[kind];
  ++events;
  wait_until([&] { return std::all_of(first, first + count, [&](Fiber& other) { return other.meetings[kind] >= mine; }); });
}
static void __syncwarp() { meet(0, &fiber() - threadIdx.x % 32, 32); }

static void run_grid(int blocks, std::function<void()> kernel) {
  body = kernel, gridDim.x = blocks, failure = nullptr;
  for (int first = 0; first < blocks && !failure; first += 2) {
    memset(shared_memory, 0xff, sizeof shared_memory);
    for (auto& block : fibers) for (Fiber& each : block) {
      getcontext(&each.context);
      each.context.uc_stack = {each.stack, 0, sizeof each.stack}, each.context.uc_link = &scheduler;
      each.finished = each.meetings[0] = each.meetings[1] = 0;
      makecontext(&each.context, [] { body(), fiber().finished = true, ++events; }, 0);
    }
    for (bool running = true; std::exchange(running, false) && !failure;) {
      const long before = events;
      for (blockIdx.x = first; blockIdx.x < first + 2; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x)
          if (!fiber().finished) running = true, swapcontext(&scheduler, &fiber().context);
      if (running && events == before) failure = "deadlock";
    }
  }
}

// Barriers

struct alignas(8) Barrier {
  int16_t expected, pending;
  int32_t bytes : 31;
  uint32_t phase : 1;
  void start(int count) { expected = pending = count, bytes = 0, phase = 0; }
  void change(int arrivals, int more_bytes) {
    pending -= arrivals, bytes += more_bytes, ++events;
    if (!pending && !bytes) pending = expected, phase ^= 1;
  }
  void wait(uint32_t parity) { wait_until([&] { return phase != parity; }); }
};

namespace cutlass {
using bfloat16_t = BrainFloat;
using half_t = _Float16;
int canonical_warp_idx_sync() { return threadIdx.x / 32; }
namespace arch {
template <int> void warpgroup_reg_alloc() {}
template <int> void warpgroup_reg_dealloc() {}
}

template <int kStages> struct PipelineTmaAsync {
  struct PipelineState {
    int count = 0;
    int index() const { return count % kStages; }
    int phase() const { return count / kStages % 2; }
    void operator++() { ++count; }
    void advance(int steps) { count += steps; }
  };
  struct SharedStorage { Barrier full[kStages], empty[kStages]; };
  enum class ThreadCategory { Producer, Consumer };
  struct Params { ThreadCategory role; int is_leader, num_consumers, transaction_bytes; };
  static constexpr int Stages = kStages;
  SharedStorage& storage;
  Params params;

  PipelineTmaAsync(SharedStorage& storage, Params params, auto) : storage(storage), params(params) {
    for (int stage = 0; stage < kStages && !threadIdx.x; ++stage)
      storage.full[stage].start(1), storage.empty[stage].start(2 * params.num_consumers / 128);
  }
  void producer_acquire(PipelineState state) {
    storage.empty[state.index()].wait(state.phase());
    if (params.is_leader) storage.full[state.index()].change(1, params.transaction_bytes);
  }
  uint64_t* producer_get_barrier(PipelineState state) { return (uint64_t*)&storage.full[state.index()]; }
  void producer_tail(PipelineState state) {
    for (int stage = 0; stage < kStages; ++stage, ++state) storage.empty[state.index()].wait(state.phase());
  }
  void consumer_wait(PipelineState state) { storage.full[state.index()].wait(state.phase()); }
  void consumer_release(PipelineState state) {
    if (threadIdx.x % 128 < 2) in_block(&storage.empty[state.index()], threadIdx.x % 128)->change(1, 0);
  }
};
template <class Pipeline> typename Pipeline::PipelineState make_producer_start_state() { return {Pipeline::Stages}; }

template <int, int> struct OrderedSequenceBarrier {
  struct SharedStorage { Barrier turns[2]; };
  struct Params { uint32_t group, threads; };
  SharedStorage& storage;
  uint32_t group, phase;

  OrderedSequenceBarrier(SharedStorage& storage, Params params) : storage(storage), group(params.group), phase(!group) {
    if (!threadIdx.x) for (Barrier& turn : storage.turns) turn.start(params.threads);
  }
  void wait() { storage.turns[group].wait(phase); }
  void arrive() { storage.turns[1 - group].change(1, 0), phase ^= 1; }
};
}  // namespace cutlass

// The driver and the runtime

using cuuint64_t = uint64_t;
using cuuint32_t = uint32_t;
using cudaStream_t = void*;
using cudaError_t = int;
enum {
  CUDA_SUCCESS, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, cudaEnableDefault, cudaFuncAttributeMaxDynamicSharedMemorySize,
  CU_TENSOR_MAP_SWIZZLE_64B = 64, CU_TENSOR_MAP_SWIZZLE_128B = 128, CUDART_VERSION = 13000,
};
struct CUtensorMap { char* values; int64_t columns, rows, row_bytes; int box_columns, box_rows, swizzle, size[2], first[2], last[2], every[2]; };

int encode_map(CUtensorMap* map, int, int, void* values, const uint64_t* sides, const uint64_t* row_bytes,
               const uint32_t* box, const uint32_t*, int, int swizzle, int, int) {
  *map = {(char*)values, int64_t(sides[0]), int64_t(sides[1]), int64_t(*row_bytes), int(box[0]), int(box[1]), swizzle};
  return !values || uintptr_t(values) % 16 || *row_bytes % 16 || box[1] > 256 || 2 * box[0] != swizzle;
}
using PFN_cuTensorMapEncodeTiled_v12000 = decltype(&encode_map);
int encode_im2col(CUtensorMap* map, int, int, void* values, const uint64_t* sides, const uint64_t* bytes, const int* first,
                  const int* last, int channels, int pixels, const uint32_t* every, int, int swizzle, int, int) {
  *map = {(char*)values, int64_t(sides[0]), int64_t(sides[1] * sides[2] * sides[3]), int64_t(*bytes), channels, pixels, swizzle};
  for (int dim : {0, 1})
    map->size[dim] = sides[1 + dim], map->first[dim] = first[dim], map->last[dim] = last[dim], map->every[dim] = every[1 + dim];
  return uintptr_t(values) % 16 || bytes[1] != *bytes * sides[1] || bytes[2] != bytes[1] * sides[2];
}
using PFN_cuTensorMapEncodeIm2col_v12000 = decltype(&encode_im2col);
void cudaGetDriverEntryPointByVersion(const char* name, void** found, ...) {
  *found = strstr(name, "Im2col") ? (void*)encode_im2col : (void*)encode_map;
}
void cudaDriverGetVersion(int* version) { *version = CUDART_VERSION; }
int cudaSetDevice(int) { return 0; }
void cudaFuncSetAttribute(auto...) {}
int cudaGetLastError() { return failure != nullptr; }
const char* cudaGetErrorString(int) { return failure; }

// Copies and products

namespace cute {
using std::min;
using uint128_t = __int128;
template <class...> struct Shape {};
struct _1;
struct _2;
namespace TMA { enum class CacheHintSm90 { EVICT_NORMAL }; }
int ceil_div(int value, int by) { return (value + by - 1) / by; }
uint32_t cast_smem_ptr_to_uint(const void* at) { return (char*)at - own_memory(); }
uint32_t swizzled(uint32_t address, int bytes) { return address ^ (address >> 7 & (bytes / 16 - 1)) << 4; }
void cluster_sync() { meet(1, fibers[0], 2 * kThreads); }
void prefetch_tma_descriptor(const void*) {}

void copy_box(const CUtensorMap& map, char* memory, uint32_t address, int left, int top, bool stores) {
  for (int row = top; row < top + map.box_rows; ++row)
    for (int column = left; column < left + map.box_columns; ++column, address += 2) {
      auto near = (uint16_t*)(memory + swizzled(address, map.swizzle)), far = (uint16_t*)(map.values + row * map.row_bytes) + column;
      const bool inside = row < map.rows && column < map.columns;
      if (!stores) *near = inside ? *far : 0;
      else if (inside) *far = *near;
    }
}
struct SM90_TMA_LOAD_MULTICAST_2D {
  static void copy(const CUtensorMap* map, uint64_t* filled, int blocks, uint64_t, void* to, int left, int top) {
    for (int block : {0, 1}) if (blocks >> block & 1) {
      copy_box(*map, shared_memory[block], cast_smem_ptr_to_uint(to), left, top, false);
      in_block((Barrier*)filled, block)->change(0, -2 * map->box_rows * map->box_columns);
    }
  }
};
struct SM90_TMA_LOAD_2D {
  static void copy(const CUtensorMap* map, uint64_t* filled, auto... rest) {
    SM90_TMA_LOAD_MULTICAST_2D::copy(map, filled, 1 << blockIdx.x % 2, rest...);
  }
};
struct SM90_TMA_LOAD_IM2COL_4D {
  static void copy(const CUtensorMap* map, uint64_t* filled, void* to, int channel, int left, int up, int image, int across, int down) {
    CUtensorMap pixel = *map;
    pixel.box_rows = 1;
    for (int row = 0; row < map->box_rows; ++row) {
      const int x = left + across, y = up + down;
      const bool inside = 0 <= x && x < map->size[0] && 0 <= y && y < map->size[1];
      const int index = inside ? (image * map->size[1] + y) * map->size[0] + x : map->rows;
      copy_box(pixel, own_memory(), cast_smem_ptr_to_uint(to) + row * 2 * map->box_columns, channel, index, false);
      if ((left += map->every[0]) < map->size[0] + map->last[0]) continue;
      left = map->first[0];
      if ((up += map->every[1]) >= map->size[1] + map->last[1]) up = map->first[1], ++image;
    }
    ((Barrier*)filled)->change(0, -2 * map->box_rows * map->box_columns);
  }
};
// A store happens as late as it may, so that a box that is reused too soon shows.
struct SM90_TMA_STORE_2D {
  static void copy(const CUtensorMap* map, void* from, int left, int top) {
    fiber().stores.push_back([=] { copy_box(*map, own_memory(), cast_smem_ptr_to_uint(from), left, top, true); });
  }
};
template <int kPending> void tma_store_wait() {
  for (auto& stores = fiber().stores; stores.size() > kPending; stores.pop_front()) stores.front()();
}
void tma_store_fence() {}
void tma_store_arrive() {}

struct SM90_U32x4_STSM_N {
  static void copy(uint32_t first, uint32_t second, uint32_t third, uint32_t fourth, uint128_t& row) {
    const uint32_t lane = threadIdx.x % 32, values[] = {first, second, third, fourth};
    fiber().row = (char*)&row;
    __syncwarp();
    for (int matrix = 0; matrix < 4; ++matrix) ((uint32_t*)(&fiber() - lane)[8 * matrix + lane / 4].row)[lane % 4] = values[matrix];
    __syncwarp();
  }
};

union GmmaDescriptor {
  uint64_t bits = 0;
  struct { uint64_t start_address_ : 16, leading_byte_offset_ : 16, stride_byte_offset_ : 30, layout_type_ : 2; } bitfield;
  operator uint64_t() const { return bits; }
};
void warpgroup_fence_operand(float&) {}
void warpgroup_arrive() {}
void warpgroup_commit_batch() {}
template <int> void warpgroup_wait() { meet(0, &fiber() - threadIdx.x % 128, 128); }

namespace SM90::GMMA {
enum class Major { K };
enum class LayoutType { B128 = 1 };
enum ScaleOut { Zero, One };

template <class Element> [[gnu::noinline]] void multiply(uint64_t a, uint64_t b, float* sums, int count, bool adds) {
  const auto read = [](uint64_t bits, int row, float* values) {
    const auto fields = GmmaDescriptor{bits}.bitfield;
    const uint32_t address = 16 * (fields.start_address_ + row / 8 * fields.stride_byte_offset_) + row % 8 * 128;
    for (int part : {0, 1}) std::copy_n((Element*)(own_memory() + swizzled(address + 16 * part, 128)), 8, values + 8 * part);
  };
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  float rows[2][16], columns[2][16];
  for (int index : {0, 1}) read(a, 16 * warp + lane / 4 + 8 * index, rows[index]);
  for (int index = 0; index < count; ++index) {
    if (index % 4 < 2) read(b, index / 4 * 8 + lane % 4 * 2 + index % 2, columns[index % 2]);
    float sum = adds ? sums[index] : 0;
    for (int depth = 0; depth < 16; ++depth) sum += rows[index / 2 % 2][depth] * columns[index % 2][depth];
    sums[index] = sum;
  }
}
template <class Element> struct Instruction {
  template <class... Rest> static void fma(uint64_t a, uint64_t b, float& first, Rest&&... rest) {
    multiply<Element>(a, b, &first, sizeof...(rest), (rest, ...));
  }
};
#define INSTRUCTIONS(n)                                                                     \
  template <Major, Major> using MMA_64x##n##x16_F32BF16BF16_SS = Instruction<BrainFloat>; \
  template <Major, Major> using MMA_64x##n##x16_F32F16F16_SS = Instruction<_Float16>;
INSTRUCTIONS(128) INSTRUCTIONS(160) INSTRUCTIONS(192)
}  // namespace SM90::GMMA
}  // namespace cute
