// Loads the next chunk's memory a few lines at a time while this chunk's arithmetic runs.
// Left to the hardware, the two take turns, and each takes about half of the time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "layers/kernels.h"

namespace ogl::cpu::OGL_ISA {

class Lookahead {
 public:
  // Starts a new chunk. The last one's number of ticks sets the pace.
  void restart() {
    expected_ticks_ = ticks_ > 0 ? ticks_ : expected_ticks_;
    ticks_ = lines_ = next_ = count_ = 0;
  }

  // Adds rows [first, end) of an image, if the map and the image exist.
  void add(const layers::Map& map, int64_t image, int first, int end) {
    if (map.data == nullptr || image >= map.batch || first >= end) return;
    const int64_t pixels = int64_t{end - first} * map.width, bytes = map.channels * 4;
    const auto start = reinterpret_cast<uintptr_t>(map.at(image, int64_t{first} * map.width));
    if (map.pitch == map.channels) {
      add_run({start, kLine, (pixels * bytes + kLine - 1) / kLine});
    } else {
      for (uintptr_t line = start & -kLine; line < start + bytes; line += kLine) {
        add_run({line, map.pitch * 4, pixels});
      }
    }
    quota_ = lines_ / expected_ticks_ + 1;
  }

  // Call it about every hundred cycles of arithmetic.
  [[gnu::always_inline]] void tick() {
    ++ticks_;
    if (next_ == count_) return;
    Run& run = runs_[next_];
    const int64_t lines = std::min(quota_, run.lines), step = run.step;
    uintptr_t address = run.address;
    for (int64_t line = 0; line < lines; ++line, address += step) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
    run.address = address;
    run.lines -= lines;
    next_ += run.lines == 0;
  }

 private:
  struct Run {
    uintptr_t address;
    int64_t step, lines;
  };
  static constexpr int64_t kLine = 64, kMostRuns = 64;
  static constexpr int64_t kMostLines = 4096;  // more would push this chunk out of the cache

  void add_run(const Run& run) {
    if (count_ == kMostRuns || lines_ + run.lines > kMostLines) return;
    runs_[count_++] = run;
    lines_ += run.lines;
  }

  int64_t next_ = 0, count_ = 0, lines_ = 0, quota_ = 0, ticks_ = 0, expected_ticks_ = 16;
  Run runs_[kMostRuns];
};

}  // namespace ogl::cpu::OGL_ISA
