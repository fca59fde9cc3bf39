// Runs a plan of orthogonal gradient learning on its device.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "bindings/pinned.h"
#include "ogl/executor.h"

namespace ogl {

// Names a capsule that holds a MakeExecutor. The tests pass the CUDA source, built for the CPU.
constexpr const char* kExecutorCapsule = "ogl.make_executor";

inline MakeExecutor executor_for(int device, py::handle replacement) {
  if (!replacement.is_none()) {
    void* pointer = PyCapsule_GetPointer(replacement.ptr(), kExecutorCapsule);
    if (pointer == nullptr) throw py::error_already_set();
    return reinterpret_cast<MakeExecutor>(pointer);
  }
  if (device == kCpu) return cpu::make_executor;
#ifdef OGL_HAS_CUDA
  return cuda::make_executor;
#else
  throw py::value_error("the extension has no CUDA kernels");
#endif
}

// What both kinds of plan share: the bases, the back end, and the memory that it asked for.
class Runner {
 public:
  Layout layout;

  // Each set of bases is a tuple of rows, spectra and counts.
  Runner(const py::tuple& effective, const py::tuple& learning) {
    for (const py::tuple& bases : {effective, learning}) {
      for (int i = 0; i < 3; ++i) bases_.emplace_back(bases[i], "a tensor of the gradient space");
      if (effective.is(learning)) break;
    }
  }

  int device() const { return bases_[0].view.device; }

  // Call this once the layout is complete.
  void start(py::handle executor) {
    const auto state = [&](const Pinned* bases) {
      return layout.state_of(bases[0].view, bases[1].view, bases[2].view, device());
    };
    effective_ = state(&bases_[0]);
    learning_ = state(&bases_[bases_.size() - 3]);
    executor_ = executor_for(device(), executor)(layout, device(), stream(), [&](size_t bytes) {
      memory_.push_back(torch->module.attr("empty")(bytes,
                                                    py::arg("dtype") = torch->module.attr("uint8"),
                                                    py::arg("device") = device_name(device())));
      return view_of(memory_.back()).data;
    });
  }

  bool accepts(const Slot& slot) const { return executor_->accepts(layout, slot); }

  bool is_current() const {
    return std::all_of(bases_.begin(), bases_.end(),
                       [](const Pinned& p) { return p.is_current(); });
  }

  void run(Mode mode, Call& call) {
    if (call.active.empty()) return;
    call.context.mode = mode;
    call.context.effective = effective_;
    call.context.learning = learning_;
    call.threads = thread_count();
    call.stream = stream();
    const py::gil_scoped_release unlocked;
    const std::lock_guard one_at_a_time(mutex_);
    executor_->run(layout, call);
  }

 private:
  void* stream() const {
    if (device() == kCpu) return nullptr;
    const py::object current = torch->module.attr("cuda").attr("current_stream")(device());
    return reinterpret_cast<void*>(current.attr("cuda_stream").cast<uintptr_t>());
  }

  std::vector<Pinned> bases_;
  std::vector<py::object> memory_;
  State effective_{}, learning_{};
  std::unique_ptr<Executor> executor_;
  std::mutex mutex_;
};

}  // namespace ogl
