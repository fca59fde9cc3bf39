// The algebra that lets an inverted residual block do without its first wide map, y = Wx.
//
// Batch norm needs y's statistics before any of y is used. They follow from those of the narrow x:
// the mean is Wμ, and the variances are the diagonal of WΣWᵀ. Its backward pass adds a term that is
// linear in y, so that also comes down to Σ and to one small product with x.
#pragma once

#include "layers/graph.h"

namespace ogl::layers {

bool is_worth_recomputing(const Map& narrow, const Map& wide);

// Fills in the statistics of the shifted y, and what that shift took from each channel. Gives
// nothing if float32 sums cannot resolve a variance; y must then be stored and measured.
std::optional<Unstored> measure_expansion(const Value& narrow, const float* matrix,
                                          Statistics& statistics, std::vector<double>& offset,
                                          int threads);

// The slope and offset of WindowGradients.
struct NormTerms {
  std::vector<float> slope, offset;
};

// Adds W's gradient to `to`. `products` are those of WindowGradients.
void add_expansion_gradient(const Value& wide, const std::vector<double>& products,
                            const NormTerms& terms, float* to);
// Adds to the gradient of x what reaches it through the batch's statistics.
void add_through_statistics(const Expansion& expansion, const Value& wide, const NormTerms& terms,
                            const Map& target, int threads);

}  // namespace ogl::layers
