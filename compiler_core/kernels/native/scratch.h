// One thread's working memory, which is handed out in pieces.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <utility>

struct Scratch {
  float *const data, *next;  // `data` is null if there is no memory to be had

  explicit Scratch(int64_t count)
      : data(static_cast<float*>(std::aligned_alloc(64, (count / 16 + 1) * 64))), next(data) {}
  ~Scratch() { std::free(data); }

  float* take(int64_t count) { return std::exchange(next, next + count); }
};
