// The backward pass of batch norm in training, on float32 (positions, channels), in two sweeps.
#include <algorithm>
#include <cstdint>
#include <vector>

extern "C" int batch_norm_backward(const float* gradient, const float* images, const float* weight,
                                   const float* mean, const float* inverse, float* of_images,
                                   float* of_weight, float* of_bias, int64_t positions,
                                   int64_t channels, int64_t threads) {
  constexpr int64_t kRun = 64;  // positions that are summed in float32 before float64 takes over
  std::vector<double> totals(threads * 2 * channels);
  const int64_t share = (positions + threads - 1) / threads;
#pragma omp parallel for num_threads(threads)
  for (int64_t part = 0; part < threads; ++part) {
    std::vector<float> run(2 * channels);
    const int64_t end = std::min(positions, (part + 1) * share);
    for (int64_t first = part * share; first < end; first += kRun) {
      float *sums = run.data(), *products = sums + channels;
      for (int64_t at = first * channels; at < std::min(end, first + kRun) * channels; at += channels)
#pragma omp simd
        for (int64_t c = 0; c < channels; ++c) {
          sums[c] += gradient[at + c];
          products[c] += gradient[at + c] * (images[at + c] - mean[c]);
        }
      for (int64_t c = 0; c < 2 * channels; ++c) totals[part * 2 * channels + c] += run[c], run[c] = 0;
    }
  }
  std::vector<float> scale(channels), shift(channels), slope(channels);
  for (int64_t c = 0; c < channels; ++c) {
    double sum = 0, product = 0;
    for (int64_t part = 0; part < threads; ++part) {
      sum += totals[2 * part * channels + c];
      product += totals[(2 * part + 1) * channels + c];
    }
    of_bias[c] = sum, of_weight[c] = product * inverse[c];
    scale[c] = weight[c] * inverse[c], shift[c] = sum / positions;
    slope[c] = product * inverse[c] * inverse[c] / positions;
  }
#pragma omp parallel for num_threads(threads)
  for (int64_t at = 0; at < positions * channels; at += channels)
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c)
      of_images[at + c] = (gradient[at + c] - shift[c] - (images[at + c] - mean[c]) * slope[c]) * scale[c];
  return 0;
}
