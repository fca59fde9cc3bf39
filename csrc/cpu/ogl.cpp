#include "cpu/ogl.h"

#include "ogl/rules.h"

namespace ogl::cpu {
namespace {

// Last of all, because threads that share a tensor each read its count.
void count_steps(const Layout& layout, const Call& call) {
  for (const Active active : call.active) {
    const Slot& slot = layout.slots[active.slot];
    for (int s = 0; s < slot.segments; ++s) *layout.segments[slot.first_segment + s].steps += 1;
  }
}

struct CpuExecutor final : Executor {
  void run(const Layout& layout, const Call& call) const override {
    if (is_skipped(call.context)) return;
    OGL_DISPATCH(run_ogl)(layout, call);
    if (counts_steps(call.context)) count_steps(layout, call);
  }
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Layout&, int, void*, const Allocate&) {
  return std::make_unique<CpuExecutor>();
}

}  // namespace ogl::cpu
