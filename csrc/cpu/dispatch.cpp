#include "cpu/dispatch.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace ogl::cpu {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};  // in the order of Isa

Isa widest_isa() {
#ifdef OGL_HAS_AVX
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return wide ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

std::atomic<Isa> chosen{widest_isa()};

}  // namespace

Isa chosen_isa() { return chosen.load(std::memory_order_relaxed); }

std::vector<std::string> supported_isas() {
  return {kNames, kNames + static_cast<int>(widest_isa()) + 1};
}

std::string current_isa() { return kNames[static_cast<int>(chosen_isa())]; }

void set_isa(const std::string& name) {
  const std::vector<std::string> names = supported_isas();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    throw std::invalid_argument("instruction set '" + name + "' is not available here");
  }
  chosen = static_cast<Isa>(found - names.begin());
}

}  // namespace ogl::cpu
