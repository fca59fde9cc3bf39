// The host side of the CUDA back end: it places slots on blocks and packs the launches.
#include <cuda_runtime.h>

#include <algorithm>
#include <set>
#include <stdexcept>
#include <string>

#include "cuda/kernels.cuh"

namespace ogl::cuda {
namespace {

constexpr int64_t kLargestWholeSlot = 16 * kTileColumns;
constexpr int64_t kSpanTiles = 4;

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, unless it is fatal
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

bool is_spread(const Slot& slot) { return slot.capacity > 0 && slot.size > kLargestWholeSlot; }

Placement place(const Slot& slot, int64_t& workspace_doubles) {
  const auto reserve = [&](int64_t doubles) { return (workspace_doubles += doubles) - doubles; };
  Placement placement{slot.size, -1, -1, -1, 1};
  if (slot.filter.groups > 0) {
    placement.scratch_at = reserve(divide_up(kFilterArrays * slot.size, 2));
  } else if (slot.capacity == 0 || is_spread(slot)) {
    const int64_t tiles = std::max(kSpanTiles, divide_up(slot.size, kTileColumns * kMaxSpans));
    placement.span_columns = tiles * kTileColumns;
    placement.spans = static_cast<int32_t>(divide_up(slot.size, placement.span_columns));
  }
  if (scratch_doubles(slot.capacity) > kSharedDoubles) {
    placement.scratch_at = reserve(scratch_doubles(slot.capacity));
  }
  if (is_spread(slot)) {
    placement.recipe_at = reserve(divide_up(sizeof(Recipe), sizeof(double)));
    placement.partial_at = reserve(int64_t{placement.spans} * Sums::count(slot.capacity));
  }
  return placement;
}

// Fills the arguments of one launch.
class Packer {
 public:
  Launch launch;
  int blocks = 0;

  explicit Packer(const Launch& fixed) : launch(fixed) {}

  // Returns false, leaving the packed slots as they were, if this one does not fit.
  bool add(const Layout& layout, const Call& call, Active active, int spans) {
    const Slot& slot = layout.slots[active.slot];
    if (launch.entry_count == Launch::kMaxEntries || gradients_ + slot.segments > kMaxSegments) {
      return false;
    }
    for (int s = 0; s < slot.segments; ++s) {
      launch.gradients[gradients_ + s] = call.gradients[active.first_gradient + s];
      if (call.context.mode != Mode::kStep) continue;
      const int group = layout.segments[slot.first_segment + s].group;
      const auto local = std::find(groups_, groups_ + group_count_, group) - groups_;
      if (local == kMaxGroups) return false;
      if (local == group_count_) {
        groups_[group_count_++] = group;
        launch.groups[local] = call.groups[group];
      }
      launch.group_of[gradients_ + s] = static_cast<uint8_t>(local);
    }
    launch.entries[launch.entry_count++] = {active.slot, static_cast<uint32_t>(gradients_),
                                            static_cast<uint32_t>(blocks)};
    gradients_ += slot.segments;
    blocks += spans;
    return true;
  }

  void clear() { launch.entry_count = blocks = gradients_ = group_count_ = 0; }

 private:
  int32_t gradients_ = 0;
  int group_count_ = 0;
  int groups_[kMaxGroups];
};

class CudaExecutor final : public Executor {
 public:
  CudaExecutor(const Layout& layout, int device, cudaStream_t stream, const Allocate& allocate)
      : device_(device) {
    select_device();
    int64_t workspace_doubles = 0;
    for (const Slot& slot : layout.slots) placements_.push_back(place(slot, workspace_doubles));
    const auto upload = [&](auto& items) {
      const size_t bytes = items.size() * sizeof(items[0]);
      void* memory = allocate(bytes);
      if (bytes > 0) {
        check(cudaMemcpyAsync(memory, items.data(), bytes, cudaMemcpyHostToDevice, stream));
      }
      return static_cast<decltype(items.data())>(memory);
    };
    fixed_.slots = upload(layout.slots);
    fixed_.segments = upload(layout.segments);
    fixed_.placements = upload(placements_);
    std::vector<unsigned> zeros(layout.slots.size());
    fixed_.finished_spans = upload(zeros);
    fixed_.workspace = static_cast<double*>(allocate(workspace_doubles * sizeof(double)));
    check(cudaStreamSynchronize(stream));  // later steps may come on other streams
  }

  bool accepts(const Layout& layout, const Slot& slot) const override {
    std::set<int> groups;
    for (int s = 0; s < slot.segments; ++s) {
      groups.insert(layout.segments[slot.first_segment + s].group);
    }
    return slot.segments <= kMaxSegments && groups.size() <= kMaxGroups;
  }

  void run(const Layout& layout, const Call& call) const override {
    select_device();
    const auto stream = static_cast<cudaStream_t>(call.stream);
    Packer packer(fixed_);
    Launch& launch = packer.launch;
    launch.context = call.context;
    const auto start = [&](auto* kernel, int blocks) {
      void* arguments[] = {&launch};
      check(cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), arguments, 0, stream));
    };
    pack(layout, call, false, packer, [&] { start(step_kernel, packer.blocks); });
    pack(layout, call, true, packer, [&] {
      for (const bool refining : {false, true}) {
        launch.refining = refining;
        start(measure_kernel, packer.blocks);
        start(plan_kernel, launch.entry_count);
      }
      start(finish_kernel, packer.blocks);
    });
  }

 private:
  // Python's device guard has usually done this already, and it restores the caller's device.
  void select_device() const {
    int current = 0;
    check(cudaGetDevice(&current));
    if (current != device_) check(cudaSetDevice(device_));
  }

  // Packs the spread slots, or all the others, calling `flush` for each full or final launch.
  template <typename Flush>
  void pack(const Layout& layout, const Call& call, bool spread, Packer& packer,
            Flush flush) const {
    packer.clear();
    for (const Active active : call.active) {
      if (is_spread(layout.slots[active.slot]) != spread) continue;
      while (!packer.add(layout, call, active, placements_[active.slot].spans)) {
        if (packer.blocks == 0) throw std::logic_error("a slot does not fit in one launch");
        flush();
        packer.clear();
      }
    }
    if (packer.blocks > 0) flush();
  }

  int device_;
  std::vector<Placement> placements_;
  Launch fixed_{};
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Layout& layout, int device, void* stream,
                                        const Allocate& allocate) {
  return std::make_unique<CudaExecutor>(layout, device, static_cast<cudaStream_t>(stream),
                                        allocate);
}

}  // namespace ogl::cuda
