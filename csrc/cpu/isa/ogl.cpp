// Shares a call's slots among threads. How a slot is cut up depends on its size alone, so results
// do not depend on the number of threads.
#include "cpu/ogl.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "cpu/isa/ogl_filter.h"
#include "cpu/isa/ogl_passes.h"

namespace ogl::cpu::OGL_ISA {
namespace {

constexpr int64_t kSpanColumns = 16 * kTileColumns;
constexpr int64_t kLargestWholeSlot = 4 * kSpanColumns;
constexpr int64_t kFloatsPerThread = 1 << 15;  // less work does not pay for waking a thread

struct OneThread {
  template <typename Body>
  OGL_SHARED void each(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <typename Body>
  OGL_SHARED void each_row(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(i, 0, 1);
  }

  template <typename Body>
  OGL_SHARED void once(Body body) const {
    body();
  }
};

// A whole slot with a basis or a filter, or a span of a plain one.
struct Task {
  Active active;
  int64_t begin, end;
  int64_t floats;
};

// The unit of the lanes' memory, so that no vector straddles two cache lines.
struct alignas(64) Panel {
  float values[kPanel];
};

int64_t workspace_doubles(int capacity) {
  return Sums::count(capacity) + scratch_doubles(capacity);
}

// Takes one slot through its passes, which the caller supplies for all of its columns.
template <typename Measure, typename Finish>
void run_slot(const Job& job, double* workspace, Measure measure_all, Finish finish_all) {
  const OneThread team;
  const Sums sums{workspace, job.slot.capacity};
  double* scratch = workspace + Sums::count(job.slot.capacity);
  Recipe recipe;
  begin(team, job.context, job.slot, job.index, recipe);
  measure_all(recipe, sums);
  plan_refinement(team, job.context, job.slot, sums, recipe, scratch);
  if (recipe.refines()) measure_all(recipe, sums);
  plan_finish(team, job.context, job.slot, job.index, sums, recipe, scratch);
  finish_all(recipe);
}

// The slot is small enough for its lanes to stay in the cache, so the rule runs only once.
void run_whole(Job job, double* workspace, float* lanes) {
  if (job.context.mode == Mode::kStep) {
    job.kept = {lanes, lanes + whole_panels(job.slot.size)};
    fill_lanes<true>(job, 0, job.slot.size, job.kept);
  }
  run_slot(
      job, workspace,
      [&](const Recipe& recipe, const Sums& sums) { measure(job, recipe, 0, job.slot.size, sums); },
      [&](const Recipe& recipe) { finish(job, recipe, 0, job.slot.size); });
}

void run_spread(const Job& job, double* workspace, [[maybe_unused]] int threads) {
  const int64_t size = job.slot.size, spans = (size + kSpanColumns - 1) / kSpanColumns;
  const int count = Sums::count(job.slot.capacity);
  std::vector<double> partial(spans * count);
  const auto measure_all = [&](const Recipe& recipe, const Sums& sums) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t s = 0; s < spans; ++s) {
      measure(job, recipe, s * kSpanColumns, std::min(size, (s + 1) * kSpanColumns),
              {&partial[s * count], sums.capacity});
    }
    std::fill_n(sums.values, count, 0.0);
    for (int64_t s = 0; s < spans; ++s) {
      for (int i = 0; i < count; ++i) sums.values[i] += partial[s * count + i];
    }
  };
  run_slot(job, workspace, measure_all, [&](const Recipe& recipe) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t s = 0; s < spans; ++s) {
      finish(job, recipe, s * kSpanColumns, std::min(size, (s + 1) * kSpanColumns));
    }
  });
}

}  // namespace

void run_ogl(const Layout& layout, const Call& call) {
  std::vector<Task> tasks;
  std::vector<Active> large;
  int64_t floats = 0;
  int capacity = 0;
  int64_t lane_floats = 0;  // per thread
  for (const Active active : call.active) {
    const Slot& slot = layout.slots[active.slot];
    capacity = std::max(capacity, slot.capacity);
    if (slot.capacity > 0 && slot.size > kLargestWholeSlot) {
      large.push_back(active);
      continue;
    }
    const bool filtered = slot.filter.groups > 0;
    const int lanes = filtered                                                ? kFilterArrays
                      : slot.capacity > 0 && call.context.mode == Mode::kStep ? 2
                                                                              : 0;
    lane_floats = std::max(lane_floats, lanes * whole_panels(slot.size));
    const int64_t width = slot.capacity > 0 || filtered ? slot.size : kSpanColumns;
    for (int64_t begin = 0; begin < slot.size; begin += width) {
      const int64_t end = std::min(slot.size, begin + width);
      tasks.push_back(
          {active, begin, end, (end - begin) * (slot.capacity + slot.filter.fan_in + 3)});
      floats += tasks.back().floats;
    }
  }
  // Longest first, so that the threads end together.
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const Task& a, const Task& b) { return a.floats > b.floats; });

  // All threads or one: changing the size of OpenMP's pool is slow.
  const int threads = tasks.size() > 1 && floats > 2 * kFloatsPerThread ? call.threads : 1;
  const int64_t doubles = workspace_doubles(capacity) + 8;  // a cache line apart
  const std::unique_ptr<double[]> workspaces(new double[threads * doubles]);
  const std::unique_ptr<Panel[]> all_lanes(new Panel[threads * lane_floats / kPanel]);
  std::atomic<int> next_thread{0};
  std::atomic<size_t> next_task{0};
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    const int thread = next_thread++;
    float* lanes = reinterpret_cast<float*>(all_lanes.get()) + thread * lane_floats;
    for (size_t t = next_task++; t < tasks.size(); t = next_task++) {
      const Job job(layout, call, tasks[t].active);
      if (job.slot.capacity > 0) {
        run_whole(job, workspaces.get() + thread * doubles, lanes);
      } else if (job.slot.filter.groups > 0) {
        filter_layer(job, lanes);
      } else {
        plain_step(job, tasks[t].begin, tasks[t].end);
      }
    }
  }
  for (const Active active : large) {
    run_spread(Job(layout, call, active), workspaces.get(), call.threads);
  }
}

}  // namespace ogl::cpu::OGL_ISA
