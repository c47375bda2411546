// Convolutions with one filter for each channel. Images are float32 (N, H, W, C), with C of at
// least 16. Sixteen channels of one image at a time are copied to a plane with a border of zeros,
// so that the inner loops test no bounds.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "vector.h"

namespace {

constexpr int kChannels = 16, kVectors = kChannels / kLanes, kRun = 8 / kVectors;

struct alignas(64) Pixel {
  float channels[kChannels];
  Vector& operator[](int vector) { return at(channels + vector * kLanes); }
};

struct Pair {
  int64_t down, across;
};

// As depthwise.py lays it out.
struct Job {
  int64_t images, channels;
  Pair source, result, taps, stride, dilation;
  Pair border, spacing;  // where the source's pixels go in the plane

  int64_t blocks() const { return (channels + kChannels - 1) / kChannels; }

  // The last block may overlap its neighbour, and then writes the same values again.
  int64_t first_channel(int64_t block) const {
    return std::min(block * kChannels, channels - kChannels);
  }
};

class Plane {
 public:
  Plane(Pair size, Pair border, Pair spacing, Pair least)
      : size_(size), border_(border), spacing_(spacing),
        width_(std::max(least.across, border.across + size.across * spacing.across)),
        pixels_(width_ * std::max(least.down, border.down + size.down * spacing.down)) {}

  void fill(const float* images, int64_t image, int64_t channel, int64_t channels) {
    const float* from = images + image * size_.down * size_.across * channels + channel;
    for (int64_t y = 0; y < size_.down; ++y) {
      Pixel* to = row(border_.down + y * spacing_.down) + border_.across;
      for (int64_t x = 0; x < size_.across; ++x, from += channels)
        std::memcpy(to + x * spacing_.across, from, sizeof(Pixel));
    }
  }

  Pixel* row(int64_t y) { return pixels_.data() + y * width_; }

 private:
  Pair size_, border_, spacing_;
  int64_t width_;
  std::vector<Pixel> pixels_;
};

// Large enough for a run of outputs that passes the end of a row.
Plane source_plane(const Job& job) {
  const Pair read = {job.result.down * job.stride.down + job.taps.down * job.dilation.down,
                     (job.result.across + kRun) * job.stride.across + job.taps.across * job.dilation.across};
  return Plane(job.source, job.border, job.spacing, read);
}

void convolve_run(const Job& job, Plane& plane, Pixel* filter, int64_t y, int64_t x, float* out) {
  Vector sums[kRun][kVectors] = {};
  const int64_t step = job.stride.across;
  for (int64_t i = 0; i < job.taps.down; ++i) {
    Pixel* pixel = plane.row(y * job.stride.down + i * job.dilation.down) + x * step;
    for (int64_t j = 0; j < job.taps.across; ++j, ++filter, pixel += job.dilation.across)
#pragma GCC unroll 8
      for (int k = 0; k < kRun * kVectors; ++k)
        sums[k / kVectors][k % kVectors] += (*filter)[k % kVectors] * pixel[k / kVectors * step][k % kVectors];
  }
#pragma GCC unroll 8
  for (int k = 0; k < kRun * kVectors; ++k)
    if (x + k / kVectors < job.result.across)
      at(out + k / kVectors * job.channels + k % kVectors * kLanes) = sums[k / kVectors][k % kVectors];
}

// The sum over all outputs of their gradient times the source's pixel under tap (i, j).
void correlate(const Job& job, Plane& plane, Plane& gradient, int64_t i, int64_t j, float* out) {
  Vector sums[kRun][kVectors] = {};
  const int64_t step = job.stride.across, whole = job.result.across / kRun * kRun;
  for (int64_t y = 0; y < job.result.down; ++y) {
    Pixel* pixel = plane.row(y * job.stride.down + i * job.dilation.down) + j * job.dilation.across;
    Pixel* factor = gradient.row(y);
    for (int64_t x = 0; x < whole; x += kRun, pixel += kRun * step, factor += kRun)
#pragma GCC unroll 8
      for (int k = 0; k < kRun * kVectors; ++k)
        sums[k / kVectors][k % kVectors] += factor[k / kVectors][k % kVectors] * pixel[k / kVectors * step][k % kVectors];
    for (int64_t x = whole; x < job.result.across; ++x, pixel += step, ++factor)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[0][v] += (*factor)[v] * (*pixel)[v];
  }
#pragma GCC unroll 8
  for (int k = kVectors; k < kRun * kVectors; ++k) sums[0][k % kVectors] += sums[k / kVectors][k % kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) at(out + v * kLanes) = sums[0][v];
}

}  // namespace

// `filters` are (taps down, taps across, C).
extern "C" int convolve(const Job* given, const float* source, const float* filters, float* result,
                        int64_t threads) {
  const Job job = *given;
#pragma omp parallel num_threads(threads)
  {
    Plane plane = source_plane(job), filter(job.taps, {0, 0}, {1, 1}, {0, 0});
#pragma omp for collapse(2)
    for (int64_t image = 0; image < job.images; ++image)
      for (int64_t block = 0; block < job.blocks(); ++block) {
        const int64_t channel = job.first_channel(block);
        plane.fill(source, image, channel, job.channels);
        filter.fill(filters, 0, channel, job.channels);
        for (int64_t y = 0; y < job.result.down; ++y)
          for (int64_t x = 0; x < job.result.across; x += kRun) {
            const int64_t position = (image * job.result.down + y) * job.result.across + x;
            convolve_run(job, plane, filter.row(0), y, x, result + position * job.channels + channel);
          }
      }
  }
  return 0;
}

// `shares` are (N, taps down, taps across, C): each image's part of the filters' gradient.
extern "C" int filter_gradients(const Job* given, const float* source, const float* gradient,
                                float* shares, int64_t threads) {
  const Job job = *given;
#pragma omp parallel num_threads(threads)
  {
    Plane plane = source_plane(job), factors(job.result, {0, 0}, {1, 1}, {0, 0});
#pragma omp for collapse(2)
    for (int64_t image = 0; image < job.images; ++image)
      for (int64_t block = 0; block < job.blocks(); ++block) {
        const int64_t channel = job.first_channel(block);
        plane.fill(source, image, channel, job.channels);
        factors.fill(gradient, image, channel, job.channels);
        for (int64_t i = 0; i < job.taps.down; ++i)
          for (int64_t j = 0; j < job.taps.across; ++j) {
            const int64_t tap = (image * job.taps.down + i) * job.taps.across + j;
            correlate(job, plane, factors, i, j, shares + tap * job.channels + channel);
          }
      }
  }
  return 0;
}
