// Computes rows of an expansion's wide map where they are needed, so that it is never stored.
#pragma once

#include <memory>

#include "cpu/isa/layers/matrix.h"
#include "cpu/thread_memory.h"

namespace ogl::cpu::OGL_ISA {

// One thread's latest `kept` rows of the wide map.
class WideRows {
 public:
  // `gradients` is null in a forward pass.
  WideRows(const layers::WindowPass& pass, const layers::WindowGradients* gradients, int kept);

  Row compute(int64_t image, int row, Lookahead& ahead) const;
  Row values(int row) const { return {wide_ + row % kept_ * wide_size_, wide_lanes_}; }
  // Where a row's gradient is put for `send_back`.
  Row gradient() const { return {gradient_, wide_lanes_}; }
  void send_back(int64_t image, int row, Lookahead& ahead) const;
  // Adds this thread's share to the `products` of the gradients.
  void add_products() const;

 private:
  const layers::Term input_;
  const layers::WindowGradients* gradients_;
  const int width_, kept_, narrow_channels_, wide_channels_, narrow_lanes_, wide_lanes_;
  const int64_t narrow_size_, wide_size_, matrix_size_;
  const std::vector<int32_t> narrow_offsets_, wide_offsets_;
  const ThreadMemory memory_;
  float *narrow_, *wide_, *matrix_, *gradient_, *narrow_gradient_, *back_matrix_, *products_;
};

// One for each thread, which is null if the pass reads a stored map.
std::vector<std::unique_ptr<WideRows>> wide_rows(const layers::WindowPass& pass,
                                                 const layers::WindowGradients* gradients, int kept,
                                                 int parts);

}  // namespace ogl::cpu::OGL_ISA
