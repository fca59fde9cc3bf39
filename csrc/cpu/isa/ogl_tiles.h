// Moves a tile of a slot's columns between its tensors and two small buffers, applying the rule.
#pragma once

#include <algorithm>

#include "ogl/executor.h"
#include "ogl/rules.h"

namespace ogl::cpu::OGL_ISA {

constexpr int kTileColumns = 1024;

constexpr int64_t whole_panels(int64_t columns) { return (columns + kPanel - 1) / kPanel * kPanel; }

// Buffers for the update and the gradient of some columns, zero-padded to whole panels.
struct Lanes {
  float* update;
  float* gradient;
};

// One active slot of a call.
struct Job {
  const Context& context;
  const Slot& slot;
  int index;
  const Segment* segments;
  float* const* gradients;
  const Settings* groups;
  Lanes kept{};  // of the whole slot, if they were computed once for all its passes

  Job(const Layout& layout, const Call& call, Active active)
      : context(call.context),
        slot(layout.slots[active.slot]),
        index(active.slot),
        segments(layout.segments.data() + slot.first_segment),
        gradients(call.gradients.data() + active.first_gradient),
        groups(call.groups.data()) {}
};

// Calls visit(k, offset) for the `count` elements from logical index `first`, with k from 0.
template <typename Visit>
inline void for_elements(const Segment& segment, int64_t first, int64_t count, Visit visit) {
  if (segment.pixels == 1) {
    OGL_SIMD()
    for (int64_t k = 0; k < count; ++k) visit(k, first + k);
    return;
  }
  const int64_t channels = segment.channels, pixels = segment.pixels;
  int64_t pixel = first % pixels, channel = first / pixels % channels;
  int64_t offset = memory_offset(segment, first);
  for (int64_t k = 0; k < count; ++k) {
    visit(k, offset);
    offset += channels;
    if (++pixel < pixels) continue;
    pixel = 0;
    offset += 1 - channels * pixels;
    if (++channel < channels) continue;
    channel = 0;
    offset += channels * (pixels - 1);
  }
}

// Calls visit(s, first, count, at) for each segment s that has columns in [begin, end): `count`
// of them, from its logical index `first`, and `at` columns after `begin`.
template <typename Visit>
inline void for_segments(const Job& job, int64_t begin, int64_t end, Visit visit) {
  for (int s = segment_of(job.segments, job.slot.segments, begin);
       s < job.slot.segments && job.segments[s].start < end; ++s) {
    const Segment& segment = job.segments[s];
    const int64_t from = std::max(begin, segment.start);
    const int64_t count = std::min(end, segment.start + segment.size) - from;
    if (count > 0) visit(s, from - segment.start, count, from - begin);
  }
}

// Calls use(k, offset, gradient, update) per element. kCommit also stores the new momentum.
template <bool kCommit, typename Use>
inline void for_sgd_updates(const Job& job, int s, int64_t first, int64_t count, Use use) {
  const Segment& segment = job.segments[s];
  const float* gradients = job.gradients[s];
  const float* weights = segment.weight;
  float* momenta = segment.momentum;
  const float factor = gradient_factor(job.context);
  // The two flags become constants, so that each variant of the loop is vectorised.
  const auto run = [&](auto has_momentum, auto nesterov) {
    Settings settings = resolved(job.groups[segment.group]);
    settings.nesterov = nesterov;
    for_elements(segment, first, count, [=](int64_t k, int64_t offset) {
      const float gradient = gradients[offset] * factor;
      float velocity = has_momentum ? momenta[offset] : 0;
      const float update = sgd_update(settings, gradient, weights[offset], velocity);
      if (kCommit && has_momentum) momenta[offset] = velocity;
      use(k, offset, gradient, update);
    });
  };
  const Settings& settings = job.groups[segment.group];
  if (settings.momentum == 0) {
    run(std::false_type{}, std::false_type{});
  } else if (settings.nesterov) {
    run(std::true_type{}, std::true_type{});
  } else {
    run(std::true_type{}, std::false_type{});
  }
}

// The same for AdamW. The count of steps advances only once the whole call is done.
template <bool kCommit, typename Use>
inline void for_adamw_updates(const Job& job, int s, int64_t first, int64_t count, Use use) {
  const Segment& segment = job.segments[s];
  const float* gradients = job.gradients[s];
  const float* weights = segment.weight;
  float *means = segment.momentum, *squares = segment.second_moment;
  const float factor = gradient_factor(job.context);
  const Settings settings = resolved(job.groups[segment.group]);
  const Corrections corrections = corrections_of(settings, *segment.steps);
  for_elements(segment, first, count, [=](int64_t k, int64_t offset) {
    const float gradient = gradients[offset] * factor;
    float mean = means[offset], square = squares[offset];
    const float update =
        adamw_update(settings, corrections, gradient, weights[offset], mean, square);
    if (kCommit) {
      means[offset] = mean;
      squares[offset] = square;
    }
    use(k, offset, gradient, update);
  });
}

template <bool kCommit, typename Use>
inline void for_updates(const Job& job, int s, int64_t first, int64_t count, Use use) {
  if (job.context.rule == Rule::kAdamW) {
    for_adamw_updates<kCommit>(job, s, first, count, use);
  } else {
    for_sgd_updates<kCommit>(job, s, first, count, use);
  }
}

inline void plain_step(const Job& job, int64_t begin, int64_t end) {
  float* weights = job.segments[0].weight;
  for_updates<true>(job, 0, begin, end - begin, [=](int64_t, int64_t offset, float, float update) {
    weights[offset] -= update;
  });
}

template <bool kCommit>
inline void fill_lanes(const Job& job, int64_t begin, int64_t end, Lanes lanes) {
  for_segments(job, begin, end, [&](int s, int64_t first, int64_t length, int64_t at) {
    float *updates = lanes.update + at, *gradients = lanes.gradient + at;
    for_updates<kCommit>(job, s, first, length,
                         [=](int64_t k, int64_t, float gradient, float update) {
                           gradients[k] = gradient;
                           updates[k] = update;
                         });
  });
  const int64_t count = end - begin;
  for (float* lane : {lanes.update, lanes.gradient})
    std::fill(lane + count, lane + whole_panels(count), 0.0f);
}

// The lanes of up to kTileColumns columns.
class Tile {
 public:
  float* update;
  const float* gradient;

  template <bool kCommit>
  void read(const Job& job, int64_t begin, int64_t end) {
    const int64_t count = end - begin, padding = -count & (kPanel - 1);
    if (job.context.mode != Mode::kStep) {
      // Both lanes are the caller's vector, which is used where it lies unless it needs padding.
      gradient = update = job.gradients[0] + begin;
      if (padding == 0) return;
      std::fill_n(std::copy_n(update, count, updates_), padding, 0.0f);
      gradient = update = updates_;
      return;
    }
    if (job.kept.update != nullptr) {
      update = job.kept.update + begin;
      gradient = job.kept.gradient + begin;
      return;
    }
    fill_lanes<kCommit>(job, begin, end, {updates_, gradients_});
    update = updates_;
    gradient = gradients_;
  }

  // Delivers the projected update.
  void write(const Job& job, int64_t begin, int64_t end) const {
    if (job.context.mode == Mode::kProject && update == updates_) {
      std::copy_n(updates_, end - begin, job.gradients[0] + begin);
    }
    if (job.context.mode != Mode::kStep) return;
    for_segments(job, begin, end, [&](int s, int64_t first, int64_t count, int64_t at) {
      float* weights = job.segments[s].weight;
      const float* updates = update + at;
      for_elements(job.segments[s], first, count,
                   [=](int64_t k, int64_t offset) { weights[offset] -= updates[k]; });
    });
  }

 private:
  alignas(64) float updates_[kTileColumns];
  alignas(64) float gradients_[kTileColumns];
};

}  // namespace ogl::cpu::OGL_ISA
