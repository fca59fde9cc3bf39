// What the host hands to a CUDA kernel.
#pragma once

#include "ogl/executor.h"
#include "ogl/recipe.h"

#ifndef OGL_GRID_CONSTANT
#define OGL_GRID_CONSTANT(Type) const __grid_constant__ Type
#endif

namespace ogl::cuda {

constexpr int kThreads = 512;
constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kQuad = 4;  // columns per thread: one 16-byte access
constexpr int kTileColumns = kThreads * kQuad;
constexpr int kSharedDoubles = 4096;  // a tile's two lanes, or the solver's scratch if it fits

// The tensors and parameter groups that fit in the arguments of one launch.
constexpr int kMaxSegments = 2400;
constexpr int kMaxGroups = 64;
constexpr int kMaxSpans = 1024;  // of one slot

// How a slot is spread over blocks, and where its part of the workspace is.
struct Placement {
  int64_t span_columns;
  int64_t scratch_at;  // or -1: in shared memory
  int64_t recipe_at;   // this and `partial_at` are for a basis that has several spans
  int64_t partial_at;
  int32_t spans;
};

// Packed, to leave room in the arguments for the groups' settings.
struct Entry {
  int32_t slot;
  uint32_t first_gradient : 12;
  uint32_t first_block : 20;
};

// Everything that changes between steps travels by value, so no step copies to the device.
struct Launch {
  static constexpr int kMaxEntries = 768;

  Context context;
  const Slot* slots;
  const Segment* segments;
  const Placement* placements;
  double* workspace;
  unsigned* finished_spans;  // per slot; zero between launches
  int32_t entry_count;
  bool refining;
  Settings groups[kMaxGroups];
  Entry entries[kMaxEntries];
  float* gradients[kMaxSegments];
  uint8_t group_of[kMaxSegments];
};

static_assert(kMaxSegments <= 1 << 12 && Launch::kMaxEntries * kMaxSpans <= 1 << 20,
              "Entry's bits");
static_assert(sizeof(Launch) <= 32764, "the limit on kernel arguments since CUDA 12.1");

}  // namespace ogl::cuda
