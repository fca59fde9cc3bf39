#include "cpu/isa/layers/packing.h"

namespace ogl::cpu::OGL_ISA {
namespace {

constexpr int64_t kFloatsPerThread = 1 << 13;

// `to[j * to_pitch + i] = from[i * pitch + j]`
void transpose(const float* from, int64_t pitch, int64_t rows, int64_t columns, float* to,
               int64_t to_pitch) {
  const int64_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  const auto block = [=](int64_t i, int64_t j) {
    Quad in[4];
    for (int k = 0; k < 4; ++k) std::memcpy(&in[k], from + (i + k) * pitch + j, sizeof(Quad));
    OGL_UNROLL
    for (int k = 0; k < 4; ++k) {
      const Quad out{in[0][k], in[1][k], in[2][k], in[3][k]};
      std::memcpy(to + (j + k) * to_pitch + i, &out, sizeof out);
    }
  };
  // In strips of a cache line, so that each line is fetched once on both sides.
  for (int64_t strip = 0; strip < whole_rows; strip += 16) {
    for (int64_t j = 0; j < whole_columns; j += 4) {
      for (int64_t i = strip; i < std::min(strip + 16, whole_rows); i += 4) block(i, j);
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to[j * to_pitch + i] = from[i * pitch + j];
    }
  }
}

// Calls `visit(first column, columns, width)` for each panel, on several threads if that pays.
template <typename Visit>
void share_panels(int64_t rows, int columns, int threads, Visit visit) {
  const int parts = rows * columns > kFloatsPerThread * threads ? threads : 1;
  for_parts(parts, parts, [&](int part, int64_t, int64_t) {
    int index = 0;
    for_panels(columns, [&](int first, int vectors) {
      const int width = vectors * kLanes;
      if (index++ % parts == part) visit(first, std::min(width, columns - first), width);
    });
  });
}

}  // namespace

void pack(const float* from, int64_t pitch, int64_t rows, int columns, float* packed, int threads) {
  share_panels(rows, columns, threads, [=](int first, int count, int width) {
    for (int64_t row = 0; row < rows; ++row) {
      for_channels(count, [&](int column, auto lanes) {
        store(packed + rows * first + row * width + column,
              lanes.read(from + row * pitch + first + column));
      });
    }
  });
}

void pack_transposed(const float* from, int64_t rows, int columns, float* packed, int threads) {
  share_panels(rows, columns, threads, [=](int first, int count, int width) {
    if (count < width) std::fill_n(packed + rows * first, rows * width, 0.f);
    transpose(from + rows * first, rows, count, rows, packed + rows * first, width);
  });
}

void unpack_sum(float* packed, int count, int64_t step, int64_t rows, int columns, float* to,
                int threads) {
  share_panels(rows, columns, threads, [=](int first, int used, int width) {
    float* panel = packed + rows * first;
    for (int other = 1; other < count; ++other) {
      for (float* sum = panel; sum < panel + rows * width; sum += kLanes) {
        store(sum, load(sum) + load(sum + other * step));
      }
    }
    transpose(panel, width, rows, used, to + rows * first, rows);
  });
}

}  // namespace ogl::cpu::OGL_ISA
