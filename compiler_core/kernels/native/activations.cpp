// GELU, Mish and their gradients, each in one pass with one exponential. Each is x times a share.
// Also gates, and the exponentials of a softmax and RMS norms, a row at a time while that is in the cache.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "activations.h"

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

inline void any_share(int64_t form, Vector x, Vector& share, Vector& slope) {
  if (form == 0) normal(x, share, slope);
  else if (form == 1) logistic(x, share, slope);
  else if (form == 2) softplus_gate(x, share, slope);
  else share = sigmoid(x), slope = share * (1 - share);
}

inline double total(Vector x) {
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

constexpr int64_t kRun = 16 * kLanes;

// Returns the place of the first of the greatest entries. As in torch, NaN is the greatest of all.
// A run is looked at entry by entry only if it may hold a new record.
int64_t place_of_greatest(float* row, int64_t count) {
  int64_t best = 0;
  for (int64_t first = 0; first < count && row[best] == row[best]; first += kRun) {
    const int64_t end = std::min(first + kRun, count);
    Integers are_below = ~Integers{};
    for (int64_t i = first; i < end; i += kLanes) are_below &= load(row + i, end - i) <= row[best];
    int32_t is_below = -1;
    for (int lane = 0; lane < kLanes; ++lane) is_below &= are_below[lane];
    for (int64_t i = first; i < end && !is_below && row[best] == row[best]; ++i)
      if (!(row[i] <= row[best])) best = i;
  }
  return best;
}

}  // namespace

// `gradient` is null in the forward pass, and activations.py numbers the forms. Returns whether a result is not finite.
extern "C" int activate(float* out, float* values, float* gradient, int64_t count, int64_t form,
                    int64_t threads) {
  int is_wild = 0;
#pragma omp parallel num_threads(threads) reduction(| : is_wild)
  {
    Vector wildness = {};
#pragma omp for schedule(static) nowait
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vector x = load(values + i, count - i);
      Vector share, slope;
      any_share(form, x, share, slope);
      const Vector result = gradient ? load(gradient + i, count - i) * (share + x * slope) : x * share;
      store(out + i, count - i, result);
      wildness += result * 0.f;
    }
    for (int lane = 0; lane < kLanes; ++lane) is_wild |= wildness[lane] != 0;
  }
  return is_wild;
}

// out = activation(values) others or, given its gradient, the gradients of those two.
extern "C" int gate(float* out, float* of_others, float* values, float* others, float* gradient,
                    int64_t count, int64_t form, int64_t threads) {
  int is_wild = 0;
#pragma omp parallel num_threads(threads) reduction(| : is_wild)
  {
    Vector wildness = {};
#pragma omp for schedule(static) nowait
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vector x = load(values + i, count - i), other = load(others + i, count - i);
      Vector share, slope;
      any_share(form, x, share, slope);
      Vector result = x * share * other;
      if (gradient) {
        const Vector given = load(gradient + i, count - i);
        store(of_others + i, count - i, x * share * given);
        result = given * other * (share + x * slope);
      }
      store(out + i, count - i, result);
      wildness += result * 0.f;
    }
    is_wild = total(wildness) != 0;
  }
  return is_wild;
}

// out is the RMS norm or, given its gradient, that of the values. `terms` add up to the weight's.
extern "C" int normalise(float* out, float* terms, float* values, float* weight, float* gradient,
                         int64_t rows, int64_t width, int64_t epsilon_bits, int64_t threads) {
  double epsilon;
  std::memcpy(&epsilon, &epsilon_bits, sizeof epsilon);
  int is_wild = 0;
#pragma omp parallel for num_threads(threads) reduction(| : is_wild)
  for (int64_t first = 0; first < rows * width; first += width) {
    Vector squares = {}, products = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vector x = load(values + first + i, width - i);
      squares += x * x;
      if (gradient) products += x * load(gradient + first + i, width - i) * load(weight + i, width - i);
    }
    const float factor = 1 / __builtin_sqrt(float(total(squares)) / width + epsilon);
    const float along = total(products) * factor / width;
    Vector wildness = squares * 0.f;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vector unit = load(values + first + i, width - i) * factor, scale = load(weight + i, width - i);
      const Vector given = gradient ? load(gradient + first + i, width - i) : Vector{};
      const Vector result = gradient ? (given * scale - unit * along) * factor : unit * scale;
      if (terms) store(terms + first + i, width - i, given * unit);
      store(out + first + i, width - i, result);
      wildness += result * 0.f;
    }
    is_wild |= total(wildness) != 0;
  }
  return is_wild;
}

extern "C" int exponentiate_rows(float* values, float* greatest, int64_t* places, float* sums,
                                 int64_t rows, int64_t columns, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t r = 0; r < rows; ++r) {
    float* const row = values + r * columns;
    const float most = greatest[r] = row[places[r] = place_of_greatest(row, columns)];
    double lanes[kLanes] = {};  // a long sum of floats would lose its small terms
    for (int64_t first = 0; first < columns; first += kRun) {
      Vector part = {};
      for (int64_t i = first; i < std::min(first + kRun, columns); i += kLanes) {
        store(row + i, columns - i, exponential(load(row + i, columns - i) - most));
        part += load(row + i, columns - i);
      }
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += part[lane];
    }
    sums[r] = std::accumulate(lanes, lanes + kLanes, 0.0);
  }
  return 0;
}
