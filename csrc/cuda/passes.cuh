// One block's two passes over a span of a slot's columns. Every sum has a fixed order.
#pragma once

#include "cuda/launch.h"
#include "ogl/columns.h"
#include "ogl/rules.h"

namespace ogl::cuda {

struct Block {
  template <typename Body>
  OGL_SHARED void each(int count, Body body) const {
    for (int i = threadIdx.x; i < count; i += kThreads) body(i);
    __syncthreads();
  }

  template <typename Body>
  OGL_SHARED void each_row(int count, Body body) const {
    const int lane = threadIdx.x % kWarpSize;
    for (int i = threadIdx.x / kWarpSize; i < count; i += kWarps) body(i, lane, kWarpSize);
    __syncthreads();
  }

  template <typename Body>
  OGL_SHARED void once(Body body) const {
    __syncthreads();
    if (threadIdx.x == 0) body();
    __syncthreads();
  }
};

struct alignas(16) Pack {
  float values[kQuad];

  static OGL_SHARED Pack load(const float* from) {
    const float4 quad = *reinterpret_cast<const float4*>(from);
    return {{quad.x, quad.y, quad.z, quad.w}};
  }

  OGL_SHARED void store(float* to) const {
    *reinterpret_cast<float4*>(to) = make_float4(values[0], values[1], values[2], values[3]);
  }

  OGL_SHARED void scale(float factor) {
    for (float& value : values) value *= factor;
  }

  OGL_SHARED void subtract(float factor, const Pack& other) {
    for (int k = 0; k < kQuad; ++k) values[k] = fused(-factor, other.values[k], values[k]);
  }

  template <typename Sum>
  OGL_SHARED void add_products(const Pack& other, Sum& sum) const {
    for (int k = 0; k < kQuad; ++k) sum += static_cast<Sum>(values[k]) * other.values[k];
  }
};

union SharedBuffer {
  Pack lanes[2][kThreads];
  double scratch[kSharedDoubles];
};

// The active slot, and the span of it, that this block works on.
struct Job {
  const Launch& launch;
  Entry entry;
  Slot slot;
  int span;
  int64_t begin, end;

  OGL_SHARED const Placement& placement() const { return launch.placements[entry.slot]; }
};

OGL_SHARED Job job_of_entry(const Launch& launch, int index, int span) {
  const Entry entry = launch.entries[index];
  const Slot slot = launch.slots[entry.slot];
  const int64_t width = launch.placements[entry.slot].span_columns;
  return {launch, entry, slot, span, span * width, smaller(slot.size, (span + 1) * width)};
}

OGL_SHARED Job job_of_block(const Launch& launch) {
  const int block = blockIdx.x;
  int low = 0, high = launch.entry_count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (static_cast<int>(launch.entries[middle].first_block) <= block) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return job_of_entry(launch, low, block - launch.entries[low].first_block);
}

// One column: its two lanes, and what is needed to write it back. All zero past the span's end.
struct Element {
  float update, gradient, weight, velocity, square;
  float* target;
  float* momentum;
  float* second_moment;
};

OGL_SHARED Element read_element(const Job& job, int64_t column, float gradient_factor) {
  Element element{};
  if (column >= job.end) return element;
  const Launch& launch = job.launch;
  if (launch.context.mode != Mode::kStep) {
    float* value = launch.gradients[job.entry.first_gradient] + column;
    element.update = element.gradient = *value;
    if (launch.context.mode == Mode::kProject) element.target = value;
    return element;
  }
  const Segment* segments = launch.segments + job.slot.first_segment;
  const int s = segment_of(segments, job.slot.segments, column);
  const Segment& segment = segments[s];
  const int64_t offset = memory_offset(segment, column - segment.start);
  const Settings settings = resolved(launch.groups[launch.group_of[job.entry.first_gradient + s]]);
  element.gradient = launch.gradients[job.entry.first_gradient + s][offset] * gradient_factor;
  element.target = segment.weight + offset;
  element.weight = *element.target;
  if (launch.context.rule == Rule::kAdamW) {
    element.momentum = segment.momentum + offset;
    element.second_moment = segment.second_moment + offset;
    element.velocity = *element.momentum;
    element.square = *element.second_moment;
    element.update =
        adamw_update(settings, corrections_of(settings, *segment.steps), element.gradient,
                     element.weight, element.velocity, element.square);
    return element;
  }
  if (settings.momentum != 0) {
    element.momentum = segment.momentum + offset;
    element.velocity = *element.momentum;
  }
  element.update = sgd_update(settings, element.gradient, element.weight, element.velocity);
  return element;
}

OGL_SHARED void write_element(Mode mode, const Element& element, float update) {
  if (element.momentum != nullptr) *element.momentum = element.velocity;
  if (element.second_moment != nullptr) *element.second_moment = element.square;
  if (element.target != nullptr) {
    *element.target = mode == Mode::kStep ? element.weight - update : update;
  }
}

// A thread's columns, `step` apart. All are read before any is written, so the loads overlap.
struct Quad {
  Element elements[kQuad];
  Pack update, gradient;

  OGL_SHARED Quad(const Job& job, int64_t column, int step) {
    const float factor = gradient_factor(job.launch.context);
#pragma unroll
    for (int k = 0; k < kQuad; ++k) {
      elements[k] = read_element(job, column + k * step, factor);
      update.values[k] = elements[k].update;
      gradient.values[k] = elements[k].gradient;
    }
  }

  OGL_SHARED void write(Mode mode) const {
#pragma unroll
    for (int k = 0; k < kQuad; ++k) write_element(mode, elements[k], update.values[k]);
  }
};

OGL_SHARED void plain_step(const Job& job) {
  for (int64_t column = job.begin + threadIdx.x; column < job.end; column += kTileColumns) {
    Quad(job, column, kThreads).write(Mode::kStep);
  }
}

// Lane 0 of the warp gets the total.
template <typename T>
OGL_SHARED T warp_sum(T value) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_down_sync(0xffffffffu, value, distance);
  }
  return value;
}

// totals[i] = the sum of own[i] over the block's threads, none of which may be using `shared`.
template <int kCount>
OGL_SHARED void block_sums(const double (&own)[kCount], SharedBuffer& shared, double* totals) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const double total = warp_sum(own[i]);
    if (threadIdx.x % kWarpSize == 0) shared.scratch[i * kWarps + threadIdx.x / kWarpSize] = total;
  }
  __syncthreads();
  Block{}.each(kCount, [&](int i) {
    double total = 0;
    for (int w = 0; w < kWarps; ++w) total += shared.scratch[i * kWarps + w];
    totals[i] = total;
  });
}

// Adds a tile's dot products to `sums`. Each warp owns some rows, so no two add to the same sum.
OGL_SHARED void add_dots(const Job& job, const Recipe& recipe, int64_t tile,
                         const SharedBuffer& shared, const Sums& sums) {
  const Context& context = job.launch.context;
  const int quads = static_cast<int>(smaller<int64_t>(job.end - tile, kTileColumns) + 3) / kQuad;
  const int rows = larger(recipe.rows[kUpdate], recipe.rows[kGradient]);
  const int repaired = recipe.repaired_row, lane = threadIdx.x % kWarpSize;
  const int64_t first = basis_offset(job.slot, tile + lane * kQuad);
  const int step = kWarpSize * kQuad * job.slot.capacity;
  for (int r = threadIdx.x / kWarpSize; r < rows; r += kWarps) {
    const bool learns = r < recipe.rows[kGradient];
    const bool wanted[3] = {r < recipe.rows[kUpdate], learns, learns && repaired >= 0};
    float dots[3] = {};
    const float* learning = context.learning.rows + first + r * kPanel;
    const float* effective = context.effective.rows + first + r * kPanel;
    OGL_UNROLL
    for (int q = lane, at = 0; q < quads; q += kWarpSize, at += step) {
      Pack::load(effective + at).add_products(shared.lanes[kUpdate][q], dots[kUpdate]);
      Pack::load(learning + at).add_products(shared.lanes[kGradient][q], dots[kGradient]);
    }
#pragma unroll 1
    for (int q = lane, at = 0; wanted[kRepair] && q < quads; q += kWarpSize, at += step) {
      const Pack other = Pack::load(learning + at + (repaired - r) * kPanel);
      Pack::load(learning + at).add_products(other, dots[kRepair]);
    }
#pragma unroll
    for (int which = 0; which < 3; ++which) {
      if (!wanted[which]) continue;
      const float total = warp_sum(dots[which]);
      if (lane == 0) sums.dots(which)[r] += total;
    }
  }
}

// Overwrites `sums` with the measurement of the job's span.
OGL_SHARED void measure(const Job& job, const Recipe& recipe, SharedBuffer& shared,
                        const Sums& sums) {
  const Block block;
  block.each(Sums::count(sums.capacity), [&](int i) { sums.values[i] = 0; });
  double squares[2] = {};  // the squares of float32 values leave its range at both ends
  for (int64_t tile = job.begin; tile < job.end; tile += kTileColumns) {
    const int64_t column = tile + threadIdx.x * kQuad;
    if (column < job.end) {
      Quad quad(job, column, 1);
      refine_columns(job.launch.context, recipe, basis_offset(job.slot, column), quad.update,
                     quad.gradient);
      quad.update.add_products(quad.update, squares[kUpdate]);
      quad.gradient.add_products(quad.gradient, squares[kGradient]);
      shared.lanes[kUpdate][threadIdx.x] = quad.update;
      shared.lanes[kGradient][threadIdx.x] = quad.gradient;
    }
    __syncthreads();  // the tile is complete
    add_dots(job, recipe, tile, shared, sums);
    __syncthreads();  // the tile may be overwritten
  }
  block_sums(squares, shared, &sums.square(kUpdate));
}

OGL_SHARED void finish(const Job& job, const Recipe& recipe) {
  const Context& context = job.launch.context;
  for (int64_t column = job.begin + threadIdx.x * kQuad; column < job.end; column += kTileColumns) {
    Quad quad(job, column, 1);
    finish_columns(context, recipe, basis_offset(job.slot, column), quad.update, quad.gradient);
    quad.write(context.mode);
  }
}

}  // namespace ogl::cuda
