// What the dense convolutions share: packed filters, and room to work in.
#pragma once

#include <vector>

#include "gemm.h"
#include "partial.h"

namespace {

// Transposes a square of vectors, of which only a corner is read. Row i goes to `to(i)`, if that is not null.
template <class To>
inline void transpose_part(float* from, int64_t stride, int64_t rows, int64_t columns, To to, int64_t count = kLanes) {
  float square[kLanes][kLanes];
  const bool is_whole = rows >= kLanes && columns >= kLanes;
#pragma GCC unroll 1
  for (int i = 0; i < kLanes && !is_whole; ++i) at(square[i]) = i < rows ? load_first(from + i * stride, columns) : Vector{};
  transpose(is_whole ? from : square[0], is_whole ? stride : kLanes, square[0], kLanes);
#pragma GCC unroll 1
  for (int i = 0; i < kLanes; ++i)
    if (float* row = to(i)) store_first(row, at(square[i]), count);
}

// They are (O, channels, taps). A sum runs over the channels, or going backward, over O.
struct Filters {
  float* data;
  int64_t channels, taps;
  bool is_backward;

  // Into (taps, depth, width), with zeros after the last column up to a whole vector.
  void pack(int64_t first, int64_t depth, int64_t column, int64_t width, float* to) const {
    const int64_t length = steps(width, kLanes) * kLanes, stride = is_backward ? taps : channels * taps;
    const int64_t runs = is_backward ? depth : 1, rows = depth * taps / runs;
    for (int64_t run = 0; run < runs; ++run)
      for (int64_t j = 0; j < width; j += kLanes) {
        float* from = data + (column + j) * stride + (first + run) * (is_backward ? channels * taps : taps);
        int64_t k = 0, c = run, tap = 0;
        const auto next = [&](int) {
          float* row = k++ < rows ? to + (tap * depth + c) * length + j : nullptr;
          if (++tap == taps) tap = 0, ++c;
          return row;
        };
        if (stride == 1) at(next(0)) = load_first(from, width - j);
        while (k < rows) transpose_part(from + k, stride, width - j, rows - k, next);
      }
  }
};

// One thread's memory, in whole lines of the cache.
float* scratch(int64_t floats) {
  static thread_local std::vector<float> memory;
  memory.resize(std::max<size_t>(memory.size(), floats + 16));
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~uintptr_t{63});
}

}  // namespace
