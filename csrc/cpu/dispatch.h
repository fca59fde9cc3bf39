// Run-time choice between the instruction sets that csrc/cpu/isa/ is compiled for.
//
// Files there define their functions in `namespace ogl::cpu::OGL_ISA`. They must have no
// namespace-scope objects with constructors, which would run on any processor at import.
#pragma once

#include <string>
#include <vector>

// Declares functions once per instruction set. Use it inside `namespace ogl::cpu`.
#define OGL_DECLARE_PER_ISA(...) \
  namespace baseline {           \
  __VA_ARGS__                    \
  }                              \
  namespace avx2 {               \
  __VA_ARGS__                    \
  }                              \
  namespace avx512 {             \
  __VA_ARGS__                    \
  }

// The version of a function to call: `OGL_DISPATCH(name)(arguments)`.
#ifdef OGL_HAS_AVX
#define OGL_DISPATCH(name)                                                         \
  (::ogl::cpu::chosen_isa() == ::ogl::cpu::Isa::kAvx512 ? ::ogl::cpu::avx512::name \
   : ::ogl::cpu::chosen_isa() == ::ogl::cpu::Isa::kAvx2 ? ::ogl::cpu::avx2::name   \
                                                        : ::ogl::cpu::baseline::name)
#else
#define OGL_DISPATCH(name) (::ogl::cpu::baseline::name)
#endif

namespace ogl::cpu {

enum class Isa { kBaseline, kAvx2, kAvx512 };

Isa chosen_isa();

// The instruction sets that this binary has and this processor runs, slowest first.
std::vector<std::string> supported_isas();
std::string current_isa();
void set_isa(const std::string& name);

}  // namespace ogl::cpu
