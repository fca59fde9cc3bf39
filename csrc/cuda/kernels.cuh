// The kernels. `step_kernel` does everything, unless a basis is too large for one block.
#pragma once

#include "cuda/filter.cuh"
#include "cuda/passes.cuh"

namespace ogl::cuda {

constexpr int kMaxSums = Sums::count(kMaxRank);

OGL_SHARED double* scratch_of(const Job& job, SharedBuffer& shared) {
  const int64_t at = job.placement().scratch_at;
  return at < 0 ? shared.scratch : job.launch.workspace + at;
}

OGL_SHARED Recipe& stored_recipe(const Job& job) {
  return *reinterpret_cast<Recipe*>(job.launch.workspace + job.placement().recipe_at);
}

OGL_SHARED void load_recipe(const Job& job, Recipe& recipe) {
  const auto* from = reinterpret_cast<const unsigned char*>(&stored_recipe(job));
  auto* to = reinterpret_cast<unsigned char*>(&recipe);
  Block{}.each(sizeof(Recipe), [&](int i) { to[i] = from[i]; });
}

OGL_SHARED double* partial_sums(const Job& job, int span) {
  return job.launch.workspace + job.placement().partial_at + span * Sums::count(job.slot.capacity);
}

// Every block of a slot reads its tensors' counts of steps, so the last to finish advances them.
OGL_SHARED void count_steps(const Job& job, bool& is_last) {
  if (!counts_steps(job.launch.context)) return;
  const Block block;
  block.once([&] {
    const unsigned last = job.placement().spans - 1;
    __threadfence();  // orders this block's reads before its arrival
    is_last = atomicInc(job.launch.finished_spans + job.entry.slot, last) == last;  // wraps to 0
    __threadfence();
  });
  if (!is_last) return;
  const Segment* segments = job.launch.segments + job.slot.first_segment;
  block.each(job.slot.segments, [&](int s) { *segments[s].steps += 1; });
}

// One block per slot that has a basis or a filter, and one per span of a plain tensor.
__global__ void __launch_bounds__(kThreads, 1) step_kernel(OGL_GRID_CONSTANT(Launch) launch) {
  __shared__ SharedBuffer shared;
  __shared__ Recipe recipe;
  __shared__ double values[kMaxSums];
  __shared__ bool is_last;
  const Context& context = launch.context;
  if (is_skipped(context)) return;
  const Job job = job_of_block(launch);
  if (job.slot.filter.groups > 0) return filter_layer(job, shared, values);
  if (job.slot.capacity == 0) {
    plain_step(job);
    return count_steps(job, is_last);
  }

  const Block block;
  const Sums sums{values, job.slot.capacity};
  begin(block, context, job.slot, job.entry.slot, recipe);
  measure(job, recipe, shared, sums);
  plan_refinement(block, context, job.slot, sums, recipe, scratch_of(job, shared));
  if (recipe.refines()) measure(job, recipe, shared, sums);
  plan_finish(block, context, job.slot, job.entry.slot, sums, recipe, scratch_of(job, shared));
  finish(job, recipe);
  count_steps(job, is_last);
}

// A large basis takes five launches: measure, plan, both again with `refining`, and finish.

// One block per span.
__global__ void __launch_bounds__(kThreads, 1) measure_kernel(OGL_GRID_CONSTANT(Launch) launch) {
  __shared__ SharedBuffer shared;
  __shared__ Recipe recipe;
  __shared__ double values[kMaxSums];
  if (is_skipped(launch.context)) return;
  const Job job = job_of_block(launch);
  const Block block;
  if (!launch.refining) {
    begin(block, launch.context, job.slot, job.entry.slot, recipe);
  } else {
    if (!stored_recipe(job).refines()) return;
    load_recipe(job, recipe);
  }
  measure(job, recipe, shared, {values, job.slot.capacity});
  double* partial = partial_sums(job, job.span);
  block.each(Sums::count(job.slot.capacity), [&](int i) { partial[i] = values[i]; });
}

// One block per slot.
__global__ void __launch_bounds__(kThreads, 1) plan_kernel(OGL_GRID_CONSTANT(Launch) launch) {
  __shared__ SharedBuffer shared;
  __shared__ double values[kMaxSums];
  const Context& context = launch.context;
  if (is_skipped(context)) return;
  const Job job = job_of_entry(launch, blockIdx.x, 0);
  const Block block;
  const int count = Sums::count(job.slot.capacity), spans = job.placement().spans;
  const double* partial = partial_sums(job, 0);
  for (int i = threadIdx.x / kWarpSize; i < count; i += kWarps) {
    double total = 0;
    for (int s = threadIdx.x % kWarpSize; s < spans; s += kWarpSize)
      total += partial[s * count + i];
    total = warp_sum(total);
    if (threadIdx.x % kWarpSize == 0) values[i] = total;
  }
  __syncthreads();

  const Sums sums{values, job.slot.capacity};
  Recipe& recipe = stored_recipe(job);
  if (launch.refining) {
    plan_finish(block, context, job.slot, job.entry.slot, sums, recipe, scratch_of(job, shared));
  } else {
    begin(block, context, job.slot, job.entry.slot, recipe);
    plan_refinement(block, context, job.slot, sums, recipe, scratch_of(job, shared));
  }
}

// One block per span.
__global__ void __launch_bounds__(kThreads, 1) finish_kernel(OGL_GRID_CONSTANT(Launch) launch) {
  __shared__ Recipe recipe;
  __shared__ bool is_last;
  if (is_skipped(launch.context)) return;
  const Job job = job_of_block(launch);
  load_recipe(job, recipe);
  finish(job, recipe);
  count_steps(job, is_last);
}

}  // namespace ogl::cuda
