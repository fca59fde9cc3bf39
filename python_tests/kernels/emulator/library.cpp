// The CUDA back end as a library for the CPU, which __init__.py loads.
#include "cuda/ogl.cu"

#pragma GCC visibility push(default)
extern "C" {
ogl::MakeExecutor make_executor() { return ogl::cuda::make_executor; }
int launches() { return emulator::launches; }
void run_backwards(bool backwards) { emulator::backwards = backwards; }
}
#pragma GCC visibility pop
