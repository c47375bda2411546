// The processor's widest vector of floats, at any alignment.
#pragma once

#include <utility>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Vector& at(float* address) { return *reinterpret_cast<Vector*>(address); }

// Lanes of a and of b in turn, from `First` on.
template <int First, int... Lane>
inline Vector interleaved(Vector a, Vector b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  typedef int Order __attribute__((vector_size(4 * kLanes)));
  return __builtin_shuffle(a, b, Order{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}
