// Batch norm in training, on float32 (positions, channels). Each pass is two sweeps.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "activations.h"

namespace {

struct Sizes {
  int64_t positions, channels, threads;
};

// For each channel the sum of a, and then for each that of a (x - centre). `factor` gives a vector of a,
// from its place, its channel, how many channels remain, and x - centre. `also` is what else it reads.
template <class Factor>
std::vector<double> sums(float* x, float* centre, float* also, const Sizes s, const Factor factor) {
  constexpr int64_t kRun = 16;  // positions that are summed in float32 before float64 takes over
  const int64_t channels = s.channels, share = (s.positions + s.threads - 1) / s.threads;
  const int64_t pitch = 2 * channels + 2 * kLanes, ahead = std::max<int64_t>(kRun * channels, 1024);
  std::vector<double> totals(s.threads * pitch);
#pragma omp parallel for num_threads(s.threads) firstprivate(factor)
  for (int64_t part = 0; part < s.threads; ++part) {
    const int64_t end = std::min(s.positions, (part + 1) * share);
    for (int64_t first = part * share; first < end; first += kRun)
      for (int64_t c = 0; c < channels; c += kLanes) {
        const int64_t count = channels - c, last = std::min(end, first + kRun) * channels;
        const Vector middle = load(centre + c, count);
        Vector plain = {}, products = {};
        for (int64_t place = first * channels + c; place < last; place += channels) {
          __builtin_prefetch(x + place + ahead, 0, 2), __builtin_prefetch(also + place + ahead, 0, 2);
          const Vector centred = load(x + place, count) - middle, a = factor(place, c, count, centred);
          plain += a, products += a * centred;
        }
        double* to = &totals[part * pitch + c];
        for (int lane = 0; lane < kLanes; ++lane) to[lane] += plain[lane];
        for (int lane = 0; lane < kLanes; ++lane) to[channels + lane] += products[lane];
      }
  }
  for (size_t place = pitch; place < totals.size(); ++place) totals[place % pitch] += totals[place];
  return totals;
}

bool are_finite(const std::vector<double>& totals) {
  return std::all_of(totals.begin(), totals.end(), [](float total) { return std::isfinite(total); });
}

}  // namespace

// Each routine returns whether its sums are finite, and otherwise leaves the running statistics alone.
// `numbers` are eps and the momentum. The running statistics may be null.
extern "C" int forward(float* images, const float* weight, const float* bias, float* running_mean,
                       float* running_variance, float* out, float* mean, float* inverse, const double* numbers,
                       int64_t positions, int64_t channels, int64_t threads) {
  // Squares are taken around a rough mean, or a large one would cancel their digits.
  const int64_t samples = std::min<int64_t>(positions, 61);
  std::vector<float> centre(channels), scale(channels);
  for (int64_t n = 0; n < samples; ++n)
    for (int64_t c = 0; c < channels; ++c)
      centre[c] += images[(2 * n + 1) * positions / (2 * samples) * channels + c] / samples;
  const auto totals = sums(images, centre.data(), images, {positions, channels, threads},
                           [](int64_t, int64_t, int64_t, Vector centred) { return centred; });
  if (!are_finite(totals)) return false;
  const auto follow = [&](float& running, double newest) { running = numbers[1] * newest + (1 - numbers[1]) * running; };
  for (int64_t c = 0; c < channels; ++c) {
    const double offset = totals[c] / positions;
    const double spread = std::max(totals[channels + c] / positions - offset * offset, 0.0);
    mean[c] = centre[c] + offset, inverse[c] = 1 / std::sqrt(spread + numbers[0]), scale[c] = inverse[c] * weight[c];
    if (running_mean) follow(running_mean[c], mean[c]);
    if (running_variance) follow(running_variance[c], spread * positions / (positions - 1));
  }
#pragma omp parallel for num_threads(threads)
  for (int64_t at = 0; at < positions * channels; at += channels)
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) out[at + c] = (images[at + c] - mean[c]) * scale[c] + bias[c];
  return true;
}

// With an activation, `statistics` are rows of the forward pass's mean, inverse, weight and bias.
extern "C" int backward(float* gradient, float* images, const float* weight, float* mean, const float* inverse,
                        float* of_images, float* of_weight, float* of_bias, float* statistics,
                        const Activation* given, int64_t positions, int64_t channels, int64_t threads) {
  const auto of_result = [=, activation = *given](int64_t place, int64_t c, int64_t count, Vector centred) {
    Vector found = load(gradient + place, count);
    if (!statistics) return found;
    const auto row = [&](int number) { return load(statistics + number * channels + c, count); };
    found = activation.backward(centred * (row(1) * row(2)) + row(3), found);
    store(of_images + place, count, found);
    return found;
  };
  const auto totals = sums(images, mean, gradient, {positions, channels, threads}, of_result);
  if (statistics) gradient = of_images;
  if (!are_finite(totals)) return false;
  std::vector<float> scale(channels), shift(channels), slope(channels);
  for (int64_t c = 0; c < channels; ++c) {
    const double product = totals[channels + c] * inverse[c];
    of_bias[c] = totals[c], of_weight[c] = product, scale[c] = weight[c] * inverse[c];
    shift[c] = totals[c] / positions, slope[c] = product * inverse[c] / positions;
  }
#pragma omp parallel for num_threads(threads)
  for (int64_t at = 0; at < positions * channels; at += channels)
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c)
      of_images[at + c] = (gradient[at + c] - shift[c] - (images[at + c] - mean[c]) * slope[c]) * scale[c];
  return true;
}
