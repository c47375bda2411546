// `spelled_out` of hashing.py, in one pass over memory.
#include <algorithm>
#include <cstdint>

#include "hashing.h"

// `rows` may be null. A mask is floats: 1 where the bits are below `limit`, and else 0.
extern "C" int hash_positions(uint32_t* out, int64_t count, const int64_t* rows, int64_t row_count,
                              int64_t first, int64_t second, int64_t is_mask, int64_t limit) {
  constexpr uint32_t kOne = 0x3F800000;
  const int64_t width = rows ? count / row_count : 4096;
#pragma omp parallel for if (count >= 1 << 16)
  for (int64_t row = 0; row < (rows ? row_count : (count + width - 1) / width); ++row) {
    const uint32_t start = (rows ? rows[row] : row) * width, end = std::min(width, count - row * width);
    uint32_t* to = out + row * width;
    for (uint32_t column = 0; column < end; ++column) {
      const uint32_t bits = hashed(start + column, first, second);
      to[column] = !is_mask ? bits : int32_t(bits) < int32_t(limit) ? kOne : 0;
    }
  }
  return 0;
}

// Dropout of those `rows` of a longer matrix, with the mask that `hash_positions` gives.
extern "C" int drop(float* out, const float* values, const int64_t* rows, int64_t row_count, int64_t width,
                    int64_t first, int64_t second, int64_t limit, const float* factor) {
#pragma omp parallel for if (row_count * width >= 1 << 16)
  for (int64_t row = 0; row < row_count; ++row) {
    const uint32_t start = rows[row] * width;
    const float kept = *factor, *from = values + row * width;
    float* to = out + row * width;
#pragma omp simd
    for (int64_t column = 0; column < width; ++column) {
      const int32_t bits = hashed(start + uint32_t(column), first, second);
      to[column] = from[column] * (bits < int32_t(limit) ? kept : 0.f);
    }
  }
  return 0;
}
