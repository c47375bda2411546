// Group norm on float32 (images, positions, channels). A thread finishes an image while it is in its cache.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace {

struct Sizes {
  int64_t images, channels, positions, groups, threads;
};

// Some whole groups of one image: where their values, channels and statistics begin, and the count of channels.
struct Part {
  int64_t image, value, channel, statistic, count;
};

// Images are divided only if there are too few for the threads.
template <class Work>
void for_parts(const Sizes s, Work work) {
  const int64_t parts = std::min(s.groups, (s.threads + s.images - 1) / s.images), width = s.channels / s.groups;
#pragma omp parallel for num_threads(s.threads)
  for (int64_t task = 0; task < s.images * parts; ++task) {
    const int64_t image = task / parts, first = task % parts * s.groups / parts;
    const int64_t end = (task % parts + 1) * s.groups / parts;
    work(Part{image, image * s.positions * s.channels + first * width, first * width, image * s.groups + first,
              (end - first) * width});
  }
}

// For each channel of the part, the sum of term(the value's index, the channel).
template <class Term>
std::vector<double> sums(const Sizes s, const Part p, Term term) {
  constexpr int64_t kRun = 64;  // positions that are summed in float32 before float64 takes over
  std::vector<double> totals(p.count);
  std::vector<float> runs(p.count);
  float* run = runs.data();
  for (int64_t first = 0; first < s.positions; first += kRun) {
    for (int64_t at = first; at < std::min(s.positions, first + kRun); ++at)
#pragma omp simd
      for (int64_t c = 0; c < p.count; ++c) run[c] += term(p.value + at * s.channels + c, c);
    for (int64_t c = 0; c < p.count; ++c) totals[c] += run[c], run[c] = 0;
  }
  return totals;
}

// Gives each channel the mean of its group's terms.
std::vector<float> means(const Sizes s, const std::vector<double>& totals) {
  const size_t width = s.channels / s.groups;
  std::vector<float> found(totals.size());
  for (size_t first = 0; first < totals.size(); first += width) {
    double total = 0;
    for (size_t c = first; c < first + width; ++c) total += totals[c];
    std::fill_n(&found[first], width, total / (width * s.positions));
  }
  return found;
}

template <class Term>
void fill(const Sizes s, const Part p, float* out, Term term) {
  for (int64_t at = p.value; at < p.value + s.positions * s.channels; at += s.channels)
#pragma omp simd
    for (int64_t c = 0; c < p.count; ++c) out[at + c] = term(at + c, c);
}

}  // namespace

extern "C" void normalise_groups(const float* x, const float* weight, const float* bias, float* out, float* mean,
                                 float* inverse, const double* eps, int64_t images, int64_t channels,
                                 int64_t positions, int64_t groups, int64_t threads) {
  const Sizes s{images, channels, positions, groups, threads};
  for_parts(s, [=](const Part p) {
    // Squares are taken around the mean, or a large one would cancel their digits.
    const auto centre = means(s, sums(s, p, [&](int64_t at, int64_t) { return x[at]; }));
    auto scale = means(s, sums(s, p, [&](int64_t at, int64_t c) { return (x[at] - centre[c]) * (x[at] - centre[c]); }));
    for (int64_t c = 0; c < p.count; ++c) {
      const int64_t group = p.statistic + c / (channels / groups);
      mean[group] = centre[c], inverse[group] = 1 / std::sqrt(scale[c] + *eps);
      scale[c] = inverse[group] * weight[p.channel + c];
    }
    fill(s, p, out, [&](int64_t at, int64_t c) { return (x[at] - centre[c]) * scale[c] + bias[p.channel + c]; });
  });
}

// `of_weight` and `of_bias` have a row for each image.
extern "C" void groups_backward(const float* gradient, const float* x, const float* weight, const float* mean,
                                const float* inverse, float* of_x, float* of_weight, float* of_bias, int64_t images,
                                int64_t channels, int64_t positions, int64_t groups, int64_t threads) {
  const Sizes s{images, channels, positions, groups, threads};
  for_parts(s, [=](const Part p) {
    std::vector<float> centre(p.count), factor(p.count), scale(p.count);
    for (int64_t c = 0; c < p.count; ++c) {
      const int64_t group = p.statistic + c / (channels / groups);
      centre[c] = mean[group], factor[c] = inverse[group], scale[c] = inverse[group] * weight[p.channel + c];
    }
    const auto normal = [&](int64_t at, int64_t c) { return (x[at] - centre[c]) * factor[c]; };
    auto plain = sums(s, p, [&](int64_t at, int64_t) { return gradient[at]; });
    auto products = sums(s, p, [&](int64_t at, int64_t c) { return gradient[at] * normal(at, c); });
    for (int64_t c = 0, row = p.image * channels + p.channel; c < p.count; ++c) {
      of_bias[row + c] = plain[c], of_weight[row + c] = products[c];
      plain[c] *= scale[c], products[c] *= scale[c];
    }
    const auto shift = means(s, plain), slope = means(s, products);
    fill(s, p, of_x, [&](int64_t at, int64_t c) { return gradient[at] * scale[c] - shift[c] - normal(at, c) * slope[c]; });
  });
}
