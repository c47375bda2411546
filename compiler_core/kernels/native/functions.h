// Elementary functions of vectors, good to a few units in the last place. NaN stays NaN.
#pragma once

#include <cstdint>

#include "vector.h"

namespace {

using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
constexpr float kInfinity = __builtin_inff();

inline Vector filled(float value) { return value - Vector{}; }

// The first `count` floats at an address, and zeros after them. It reads no further.
inline Vector load(float* address, int64_t count) {
  if (count >= kLanes) return at(address);
#ifdef __AVX512F__
  return __builtin_ia32_loadups512_mask(address, Vector{}, (1 << count) - 1);
#else
  Vector values = {};
  __builtin_memcpy(&values, address, sizeof(float) * count);
  return values;
#endif
}

inline void store(float* address, int64_t count, Vector values) {
  if (count >= kLanes) at(address) = values;
#ifdef __AVX512F__
  else __builtin_ia32_storeups512_mask(address, values, (1 << count) - 1);
#else
  else __builtin_memcpy(address, &values, sizeof(float) * count);
#endif
}

// exp(x) = power (1 + excess), with a power of two, for x from -87 to 88.
inline void split_exponential(Vector x, Vector& power, Vector& excess) {
  constexpr float kRounder = 3 * (1 << 22) + 127;  // leaves a biased exponent in the lowest bits
  const Vector shifted = x * 1.44269504f + kRounder, whole = shifted - kRounder;
  const Vector r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  power = Vector(Bits(shifted) << 23);
  excess = r * (1 + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
}

// For x up to 88. What would be denormal is zero.
inline Vector exponential(Vector x) {
  Vector power, excess;
  split_exponential(x, power, excess);
  return x < -87.f ? Vector{} : power * excess + power;
}

inline Vector magnitude(Vector x) { return Vector(Bits(x) & 0x7FFFFFFF); }

inline Vector sigmoid(Vector x) {
  const Vector small = exponential(-magnitude(x));
  return (x < 0.f ? small : filled(1)) / (1 + small);
}

inline Vector hyperbolic_tangent(Vector x) {
  Vector power, excess;
  split_exponential(magnitude(x) > 10.f ? filled(20) : 2 * magnitude(x), power, excess);
  const Vector less_one = power * excess + (power - 1);  // which keeps its digits near zero
  return Vector(Bits(less_one / (less_one + 2)) | (Bits(x) & 0x80000000));
}

}  // namespace
