// The processor's widest vector of floats, at any alignment.
#pragma once

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Vector& at(float* address) { return *reinterpret_cast<Vector*>(address); }
