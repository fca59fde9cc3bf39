// The CPU step: update, projection and basis update for every active slot.
#pragma once

#include "cpu/dispatch.h"
#include "ogl/executor.h"

namespace ogl::cpu {

OGL_DECLARE_PER_ISA(void run_ogl(const Layout& layout, const Call& call);)

}  // namespace ogl::cpu
