// Group norm on float32 (images, positions, channels). A thread finishes an image while it is in its cache.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace {

using Row = std::vector<float>;

// Few channels would not fill a vector, so several positions make one row.
// The threads share out the images or, if those are too few, the rows of each.
struct Images {
  int64_t count, channels, positions, groups, threads;
  int64_t abreast = std::max<int64_t>(128 / channels, 1), shares = count < threads ? threads : 1, rows, length;

  Images(int64_t count, int64_t channels, int64_t positions, int64_t groups, int64_t threads)
      : count(count), channels(channels), positions(positions), groups(groups), threads(threads) {
    while (positions % abreast) --abreast;
    rows = positions / abreast, length = channels * abreast;
  }

  template <class Work>
  void each(Work work) const {
    if (shares > 1) {
      for (int64_t image = 0; image < count; ++image) work(image);
      return;
    }
#pragma omp parallel for num_threads(threads)
    for (int64_t image = 0; image < count; ++image) work(image);
  }

  // work(the share's number, its first row, the end of its rows)
  template <class Work>
  void each_share(Work work) const {
    if (shares == 1) return work(0, 0, rows);
#pragma omp parallel for num_threads(threads)
    for (int64_t share = 0; share < shares; ++share) work(share, share * rows / shares, (share + 1) * rows / shares);
  }

  // A row that has number(the channel) in each place.
  template <class Number>
  Row row(Number number) const {
    Row found(length);
    for (int64_t c = 0; c < length; ++c) found[c] = c < channels ? number(c) : found[c - channels];
    return found;
  }

  // For each channel, the sum of term(the value's index, its place in the row).
  template <class Term>
  std::vector<double> sums(int64_t image, Term term) const {
    constexpr int64_t kRun = 64;  // rows that are summed in float32 before float64 takes over
    std::vector<double> totals(shares * length);
    each_share([&](int64_t share, int64_t begin, int64_t end) {
      Row runs(length);
      float* run = runs.data();
      for (int64_t first = begin; first < end; first += kRun) {
        for (int64_t at = image * rows + first; at < image * rows + std::min(end, first + kRun); ++at)
#pragma omp simd
          for (int64_t c = 0; c < length; ++c) run[c] += term(at * length + c, c);
        for (int64_t c = 0; c < length; ++c) totals[share * length + c] += run[c], run[c] = 0;
      }
    });
    for (int64_t c = totals.size() - 1; c >= channels; --c) totals[c - channels] += totals[c];
    totals.resize(channels);
    return totals;
  }

  // Gives each place the mean of its group's terms.
  Row means(const std::vector<double>& totals) const {
    const int64_t width = channels / groups;
    std::vector<double> found(groups);
    for (int64_t c = 0; c < channels; ++c) found[c / width] += totals[c];
    return row([&](int64_t c) { return found[c / width] / (width * positions); });
  }

  template <class Term>
  void fill(int64_t image, float* out, Term term) const {
    each_share([&](int64_t, int64_t begin, int64_t end) {
      for (int64_t at = (image * rows + begin) * length; at < (image * rows + end) * length; at += length)
#pragma omp simd
        for (int64_t c = 0; c < length; ++c) out[at + c] = term(at + c, c);
    });
  }

  int64_t statistic(int64_t image, int64_t channel) const { return image * groups + channel / (channels / groups); }
};

}  // namespace

extern "C" void normalise_groups(const float* x, const float* weight, const float* bias, float* out, float* mean,
                                 float* inverse, const double* eps, int64_t images, int64_t channels,
                                 int64_t positions, int64_t groups, int64_t threads) {
  const Images all(images, channels, positions, groups, threads);
  const Row shift = all.row([&](int64_t c) { return bias[c]; });
  all.each([&](int64_t image) {
    // Sums are taken around a value and squares around the mean, or a large one would cancel their digits.
    const Row first = all.row([&](int64_t c) { return x[image * positions * channels + c]; });
    auto totals = all.sums(image, [&](int64_t at, int64_t c) { return x[at] - first[c]; });
    for (int64_t c = 0; c < channels; ++c) totals[c] += double(first[c]) * positions;
    const Row centre = all.means(totals);
    const Row variance = all.means(all.sums(image, [&](int64_t at, int64_t c) { return (x[at] - centre[c]) * (x[at] - centre[c]); }));
    const Row scale = all.row([&](int64_t c) {
      const int64_t group = all.statistic(image, c);
      mean[group] = centre[c], inverse[group] = 1 / std::sqrt(variance[c] + *eps);
      return inverse[group] * weight[c];
    });
    all.fill(image, out, [&](int64_t at, int64_t c) { return (x[at] - centre[c]) * scale[c] + shift[c]; });
  });
}

// `of_weight` and `of_bias` have a row for each image.
extern "C" void groups_backward(const float* gradient, const float* x, const float* weight, const float* mean,
                                const float* inverse, float* of_x, float* of_weight, float* of_bias, int64_t images,
                                int64_t channels, int64_t positions, int64_t groups, int64_t threads) {
  const Images all(images, channels, positions, groups, threads);
  all.each([&](int64_t image) {
    const Row centre = all.row([&](int64_t c) { return mean[all.statistic(image, c)]; });
    const Row factor = all.row([&](int64_t c) { return inverse[all.statistic(image, c)]; });
    const Row scale = all.row([&](int64_t c) { return factor[c] * weight[c]; });
    const auto normal = [&](int64_t at, int64_t c) { return (x[at] - centre[c]) * factor[c]; };
    auto plain = all.sums(image, [&](int64_t at, int64_t) { return gradient[at]; });
    auto products = all.sums(image, [&](int64_t at, int64_t c) { return gradient[at] * normal(at, c); });
    for (int64_t c = 0; c < channels; ++c) {
      of_bias[image * channels + c] = plain[c], of_weight[image * channels + c] = products[c];
      plain[c] *= scale[c], products[c] *= scale[c];
    }
    const Row shift = all.means(plain), slope = all.means(products);
    all.fill(image, of_x, [&](int64_t at, int64_t c) { return gradient[at] * scale[c] - shift[c] - normal(at, c) * slope[c]; });
  });
}
