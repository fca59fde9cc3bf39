// Treats several small images as one, where that changes only the speed.
#pragma once

#include "layers/kernels.h"

namespace ogl::layers {

// A 1×1 convolution can take several small images as one row, and so use its matrix for more pixels
// while that is in the cache.
class Joining {
 public:
  Joining(const Window& window, const Map& map, int threads) {
    constexpr int64_t kMostPixels = 100;
    for (int64_t images = 2; window.is_pointwise() && images * map.pixels() <= kMostPixels;
         ++images) {
      if (map.batch % (images * threads) == 0) images_ = images;
    }
  }

  bool joins() const { return images_ > 1; }

  Map operator()(Map map) const {
    if (!joins()) return map;
    return {
        map.data, map.batch / images_, 1, static_cast<int>(images_ * map.pixels()), map.channels,
        map.pitch};
  }

  Term operator()(Term term) const { return {(*this)(term.map), term.scale, term.shift}; }

 private:
  int64_t images_ = 1;
};

}  // namespace ogl::layers
