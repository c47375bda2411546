// GELU and its gradient, each in one pass with one exponential.
#include "functions.h"

namespace {

// The normal distribution's share below x, and its slope.
inline void normal(Vector x, Vector& share, Vector& slope) {
  const Vector bell = exponential(-0.5f * x * x), t = 1 / (1 + 0.3f * magnitude(x));
  // Of the tail to the bell: a fit, within 5e-8 of its size up to x = 4. Its parts are independent.
  const Vector square = t * t;
  const Vector low = 0.119614368f + 0.120989678f * t + square * (0.0984040667f + 0.133652288f * t);
  const Vector high = -0.0634846195f + 0.217171285f * t + square * (-0.16356839f + 0.0372213463f * t);
  const Vector ratio = low + square * square * high;
  const Vector tail = bell * t * ratio;
  share = x < 0.f ? tail : 1 - tail, slope = 0.39894228f * bell;
}

// The same for the approximation, in which (1 + tanh(u)) / 2 is sigmoid(2 u).
inline void logistic(Vector x, Vector& share, Vector& slope) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  share = sigmoid(x * (kLinear + kCubic * x * x));
  slope = share * (1 - share) * (kLinear + 3 * kCubic * x * x);
}

}  // namespace

// `gradient` is null in the forward pass. Returns whether a result is not finite.
extern "C" int gelu(float* out, float* values, float* gradient, int64_t count, int64_t is_approximate,
                    int64_t threads) {
  int is_wild = 0;
#pragma omp parallel num_threads(threads) reduction(| : is_wild)
  {
    Vector wildness = {};
#pragma omp for schedule(static) nowait
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vector x = load(values + i, count - i);
      Vector share, slope;
      is_approximate ? logistic(x, share, slope) : normal(x, share, slope);
      const Vector result = gradient ? load(gradient + i, count - i) * (share + x * slope) : x * share;
      store(out + i, count - i, result);
      wildness += result * 0.f;
    }
    for (int lane = 0; lane < kLanes; ++lane) is_wild |= wildness[lane] != 0;
  }
  return is_wild;
}
