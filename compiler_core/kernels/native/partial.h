// The first `count` lanes of a vector, at an address after which there may be no more memory.
#pragma once

#include <cstdint>

#include "vector.h"

inline Vector load_first(float* address, int64_t count) {
  if (count >= kLanes) return at(address);
  Vector value = {};
#ifdef __AVX512F__
  value = __builtin_ia32_loadups512_mask(address, value, (1 << count) - 1);
#else
  for (int lane = 0; lane < count; ++lane) value[lane] = address[lane];
#endif
  return value;
}

inline void store_first(float* address, Vector value, int64_t count) {
  if (count >= kLanes) return void(at(address) = value);
#ifdef __AVX512F__
  __builtin_ia32_storeups512_mask(address, value, (1 << count) - 1);
#else
  for (int lane = 0; lane < count; ++lane) address[lane] = value[lane];
#endif
}
