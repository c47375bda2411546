// Batch norm in training, on float32 (positions, channels). Each pass is two sweeps.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace {

struct Sizes {
  int64_t positions, channels, threads;
};

// For each channel the sum of a, and then for each that of a (x - centre). Without `a`, it is x - centre.
template <bool HasA>
std::vector<double> sums(const float* a, const float* x, const float* centre, const Sizes s) {
  constexpr int64_t kRun = 64;  // positions that are summed in float32 before float64 takes over
  const int64_t channels = s.channels, share = (s.positions + s.threads - 1) / s.threads;
  std::vector<double> totals(s.threads * 2 * channels);
#pragma omp parallel for num_threads(s.threads)
  for (int64_t part = 0; part < s.threads; ++part) {
    std::vector<float> run(2 * channels);
    float *plain = run.data(), *products = plain + channels;
    const int64_t end = std::min(s.positions, (part + 1) * share);
    for (int64_t first = part * share; first < end; first += kRun) {
      for (int64_t at = first * channels; at < std::min(end, first + kRun) * channels; at += channels)
#pragma omp simd
        for (int64_t c = 0; c < channels; ++c) {
          const float centred = x[at + c] - centre[c], factor = HasA ? a[at + c] : centred;
          plain[c] += factor, products[c] += factor * centred;
        }
      for (int64_t c = 0; c < 2 * channels; ++c) totals[part * 2 * channels + c] += run[c], run[c] = 0;
    }
  }
  for (size_t at = 2 * channels; at < totals.size(); ++at) totals[at % (2 * channels)] += totals[at];
  return totals;
}

bool are_finite(const std::vector<double>& totals) {
  return std::all_of(totals.begin(), totals.end(), [](float total) { return std::isfinite(total); });
}

}  // namespace

// Each routine returns whether its sums are finite, and otherwise changes nothing that it was given.
// `numbers` are eps and the momentum. The running statistics may be null.
extern "C" int forward(const float* images, const float* weight, const float* bias, float* running_mean,
                       float* running_variance, float* out, float* mean, float* inverse, const double* numbers,
                       int64_t positions, int64_t channels, int64_t threads) {
  // Squares are taken around a rough mean, or a large one would cancel their digits.
  const int64_t samples = std::min<int64_t>(positions, 61);
  std::vector<float> centre(channels), scale(channels);
  for (int64_t n = 0; n < samples; ++n)
    for (int64_t c = 0; c < channels; ++c)
      centre[c] += images[(2 * n + 1) * positions / (2 * samples) * channels + c] / samples;
  const auto totals = sums<false>(nullptr, images, centre.data(), {positions, channels, threads});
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

extern "C" int backward(const float* gradient, const float* images, const float* weight,
                        const float* mean, const float* inverse, float* of_images, float* of_weight,
                        float* of_bias, int64_t positions, int64_t channels, int64_t threads) {
  const auto totals = sums<true>(gradient, images, mean, {positions, channels, threads});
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
