// Small products within one thread, whose right factor is packed once and used many times.
#pragma once

#include <cstdlib>

#include "gemm.h"

namespace {

int64_t rounded_up(int64_t count, int64_t size) { return steps(count, size) * size; }

Matrix from(const Matrix& a, int64_t i, int64_t j = 0) {
  return {a.at(i, j), 0, a.row_stride, a.column_stride};
}

// out = a b, or with `adds`, out += a b. `pack` has made panels of b, which has `packed` rows.
__attribute__((noinline)) void multiply_packed(const Matrix& a, int64_t rows, int64_t depth, float* panels,
                                               int64_t packed, int64_t width, float* out, int64_t stride,
                                               bool adds) {
  for (int64_t j = 0; j < width; j += kWidth)
    for (int64_t i = 0; i < rows; i += kRows) {
      float* to = out + i * stride + j;
      any_tile(from(a, i), std::min<int64_t>(kRows, rows - i), panels + j * packed, depth,
               std::min<int64_t>(kWidth, width - j), adds ? to : nullptr, stride, to, stride);
    }
}

// Memory that is handed out in pieces. `data` is null if there is none to be had.
struct Scratch {
  float *const data, *next;

  explicit Scratch(int64_t count)
      : data(static_cast<float*>(std::aligned_alloc(64, rounded_up(4 * count, 64)))), next(data) {}
  ~Scratch() { std::free(data); }

  float* take(int64_t count) { return std::exchange(next, next + count); }
};

}  // namespace
