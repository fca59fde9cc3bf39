#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>

namespace ogl::cpu {
namespace {

bool processor_has_avx2() {
#ifdef OGL_HAS_AVX2
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

std::atomic<bool> avx2_chosen{processor_has_avx2()};

}  // namespace

bool use_avx2() { return avx2_chosen.load(std::memory_order_relaxed); }

std::vector<std::string> supported_isas() {
  if (processor_has_avx2()) return {"baseline", "avx2"};
  return {"baseline"};
}

std::string current_isa() { return use_avx2() ? "avx2" : "baseline"; }

void set_isa(const std::string& name) {
  if (name != "baseline" && !(name == "avx2" && processor_has_avx2())) {
    throw std::invalid_argument("instruction set '" + name + "' is not available here");
  }
  avx2_chosen = name == "avx2";
}

}  // namespace ogl::cpu
