// Large float32 matrix products, with factors of any strides. A block of b is packed to fit the
// second-level cache, and a few rows of a at a time pass over it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "vector.h"

namespace {

constexpr int kRows = 6, kVectors = kLanes == 16 ? 4 : 2, kWidth = kVectors * kLanes;
constexpr int64_t kDepth = 384, kBlock = 384 * 256, kStrip = 8 * kRows;

struct Matrix {
  float* data;
  int64_t batch_stride, row_stride, column_stride;

  float* at(int64_t i, int64_t j) const { return data + i * row_stride + j * column_stride; }
};

struct Job {
  int64_t batches, rows, inner, columns, adds;
  Matrix a, b, out;
  float* bias;
};

int64_t steps(int64_t count, int64_t size) { return (count + size - 1) / size; }

__attribute__((noinline)) void transpose(float* from, int64_t stride, float* to, int64_t to_stride = kWidth) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  Vector rows[kLanes], next[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = at(from + i * stride);
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleaved<0>(rows[i], rows[i + kLanes / 2], lanes);
      next[2 * i + 1] = interleaved<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) at(to + i * to_stride) = rows[i];
}

// Into panels of (depth, kWidth), with zeros after the last column.
void pack(const Matrix b, int64_t depth, int64_t width, float* panels) {
  const int64_t whole = b.column_stride == 1 ? width / kWidth * kWidth : 0;
  for (int64_t k = 0; k < depth && whole; ++k)
    for (int64_t j = 0; j < whole; j += kWidth)
      std::memcpy(panels + j * depth + k * kWidth, b.at(k, j), sizeof(float) * kWidth);
  for (int64_t j = whole; j < width; j += kLanes) {
    float* to = panels + j / kWidth * kWidth * depth + j % kWidth;
    const int64_t lanes = std::min<int64_t>(kLanes, width - j);
    int64_t k = 0;
    for (; lanes == kLanes && b.column_stride == 1 && k < depth; ++k) at(to + k * kWidth) = at(b.at(k, j));
    for (; lanes == kLanes && b.row_stride == 1 && k + kLanes <= depth; k += kLanes)
      transpose(b.at(k, j), b.column_stride, to + k * kWidth);
    for (; k < depth; ++k)
      for (int lane = 0; lane < kLanes; ++lane)
        to[k * kWidth + lane] = lane < lanes ? *b.at(k, j + lane) : 0;
  }
}

// out = start + a panel, for one tile. A function of its own, so that the sums get all the registers.
template <int Vectors>
__attribute__((noinline)) void tile(const Matrix a, int64_t rows, float* panel, int64_t depth,
                                    float* start, int64_t start_stride, float* out, int64_t stride) {
  const float* factors[kRows];
  Vector sums[kRows][Vectors] = {};
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    factors[r] = a.at(std::min<int64_t>(r, rows - 1), 0);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) __builtin_prefetch(out + r * stride + v * kLanes, 1);
  }
#pragma GCC unroll 2
  for (int64_t k = depth, offset = 0; k; --k, offset += a.column_stride, panel += kWidth) {
    Vector values[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) values[v] = at(panel + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] += factors[r][offset] * values[v];
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v)
      if (r < rows)
        at(out + r * stride + v * kLanes) =
            start ? sums[r][v] + at(start + r * start_stride + v * kLanes) : sums[r][v];
}

void any_tile(const Matrix a, int64_t rows, float* panel, int64_t depth, int64_t width, float* start,
              int64_t start_stride, float* out, int64_t stride) {
  static constexpr decltype(&tile<1>) tiles[] = {tile<1>, tile<2>, tile<std::min(3, kVectors)>,
                                                 tile<kVectors>};
  const auto run = tiles[(width - 1) / kLanes];
  if (width % kLanes == 0) return run(a, rows, panel, depth, start, start_stride, out, stride);
  float spare[kRows][kWidth];
  run(a, rows, panel, depth, nullptr, 0, spare[0], kWidth);
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t j = 0; j < width; ++j)
      out[r * stride + j] = start ? spare[r][j] + start[r * start_stride + j] : spare[r][j];
}

// One thread's rectangle of one product.
void multiply(const Job& job, int64_t batch, int64_t top, int64_t bottom, int64_t left, int64_t right) {
  alignas(64) static thread_local float panels[kBlock], strip[kDepth * kStrip];
  Matrix a = job.a, b = job.b, out = job.out;
  for (Matrix* each : {&a, &b, &out}) each->data += batch * each->batch_stride;
  const int64_t deepest = std::min(kDepth, steps(steps(job.inner, steps(job.inner, kDepth)), 16) * 16);
  const int64_t widest = kBlock / deepest / kWidth * kWidth;
  for (int64_t j = left; j < right; j += widest)
    for (int64_t k = 0; k < job.inner; k += deepest) {
      const int64_t width = std::min(widest, right - j), depth = std::min(deepest, job.inner - k);
      pack({b.at(k, j), 0, b.row_stride, b.column_stride}, depth, width, panels);
      for (int64_t i = top; i < bottom; i += kStrip) {
        const int64_t height = std::min(kStrip, bottom - i);
        Matrix rows{a.at(i, k), 0, a.row_stride, a.column_stride};
        if (a.row_stride == 1 && a.column_stride > kStrip) {  // its lines would evict one another
          for (int64_t d = 0; d < depth; ++d)
            if (height == kStrip) std::memcpy(strip + d * kStrip, rows.at(0, d), sizeof(float) * kStrip);
            else std::memcpy(strip + d * kStrip, rows.at(0, d), sizeof(float) * height);
          rows = {strip, 0, 1, kStrip};
        }
        for (int64_t r = 0; r < height; r += kRows)
          for (int64_t c = 0; c < width; c += kWidth) {
            float* to = out.at(i + r, j + c);
            const bool goes_on = k || job.adds;
            any_tile({rows.at(r, 0), 0, rows.row_stride, rows.column_stride},
                     std::min<int64_t>(kRows, height - r), panels + c * depth, depth,
                     std::min<int64_t>(kWidth, width - c),
                     goes_on ? to : job.bias ? job.bias + j + c : nullptr,
                     goes_on ? out.row_stride : 0, to, out.row_stride);
          }
      }
    }
}

}  // namespace
