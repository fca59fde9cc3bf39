#include "cpu/ogl.h"

namespace ogl::cpu {
namespace {

struct CpuExecutor final : Executor {
  void run(const Layout& layout, const Call& call) const override {
    if (!is_skipped(call.context)) OGL_DISPATCH(run_ogl)(layout, call);
  }
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Layout&, int, void*, const Allocate&) {
  return std::make_unique<CpuExecutor>();
}

}  // namespace ogl::cpu
