// The transforms of Winograd's F(m x m, 3 x 3) convolution (Lavin and Gray, 2016), for m of 2 or 4:
//
//   outputs = A' [(G filter G') * (B' inputs B)] A
//
// Images are float32 (N, H, W, C), with C a multiple of 16. A transformed tensor is (m + 2)^2 planes
// of (tiles, C), so that the products in the middle are one batch of matrix products.
//
// A result's rounding error follows the size of its whole transformed tile, not that of its own
// terms. So each result that is not clear of that error is summed again in the direct way, which
// keeps exact zeros and signs. A tile that is not finite would spread its NaN, and ends the attempt.
#include <atomic>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "vector.h"

namespace {

using Mask = int32_t __attribute__((vector_size(4 * kLanes)));

// Shares of a transformed tile's mean magnitude. Its results' rounding errors stay below the first.
constexpr float kNoise = 0x1p-14f, kFaint = 0x1p-7f;
constexpr float kLargest = 1e30f;  // of that magnitude, with which no transform overflows

template <int Rows, int Columns>
struct Matrix {
  static constexpr int rows = Rows, columns = Columns;
  float entries[Rows][Columns] = {};

  constexpr Matrix<Columns, Rows> transposed() const {
    Matrix<Columns, Rows> result;
    for (int i = 0; i < Rows; ++i)
      for (int j = 0; j < Columns; ++j) result.entries[j][i] = entries[i][j];
    return result;
  }
};

// Toom-Cook interpolation at m + 1 points and at infinity. For m = 4 the points lie on both
// sides of 1, which keeps their powers, and so the rounding errors, small.
constexpr double point(int m, int i) {
  constexpr double few[] = {0, 1, -1}, many[] = {0, 0.625, -0.625, 1.5, -1.5};
  return m == 2 ? few[i] : many[i];
}

template <int m, int Degree>
constexpr Matrix<m + 2, Degree> evaluation(bool divides) {
  Matrix<m + 2, Degree> result;
  for (int i = 0; i <= m; ++i) {
    double value = 1;
    for (int other = 0; divides && other <= m; ++other)
      if (other != i) value /= point(m, i) - point(m, other);
    for (int j = 0; j < Degree; ++j, value *= point(m, i)) result.entries[i][j] = value;
  }
  result.entries[m + 1][Degree - 1] = 1;
  return result;
}

// Row i holds the coefficients of the product of (x - p) over every point p but the i-th.
template <int m>
constexpr Matrix<m + 2, m + 2> interpolation() {
  Matrix<m + 2, m + 2> result;
  for (int i = 0; i < m + 2; ++i) {
    double terms[m + 2] = {1};
    for (int other = 0; other <= m; ++other)
      for (int j = m + 1; other != i && j >= 0; --j)
        terms[j] = (j ? terms[j - 1] : 0) - point(m, other) * terms[j];
    for (int j = 0; j < m + 2; ++j) result.entries[i][j] = terms[j];
  }
  return result;
}

// Each takes a patch to a transformed tile. The way back is the transpose.
template <int m> struct Inputs { static constexpr auto matrix = interpolation<m>(); };
template <int m> struct Outputs { static constexpr auto matrix = evaluation<m, m>(false); };
template <int m> struct Filters { static constexpr auto matrix = evaluation<m, 3>(true); };
template <class Of> struct Back { static constexpr auto matrix = Of::matrix.transposed(); };

// store(i, j, (M X M')[i][j]), where X[i][j] is load(i, j). Unrolling drops the zeros of M.
template <class Of, class Load, class Store>
inline __attribute__((always_inline)) void transform(Load load, Store store) {
  constexpr auto& matrix = Of::matrix;
  constexpr int out = matrix.rows, in = matrix.columns;
  const auto combine = [&](int row, const Vector* values) __attribute__((always_inline)) {
    Vector sum = -Vector{};  // adding to minus zero changes nothing, so it compiles away
#pragma GCC unroll 6
    for (int k = 0; k < in; ++k)
      if (matrix.entries[row][k] != 0) sum += matrix.entries[row][k] * values[k];
    return sum;
  };
  Vector half[out][in];
  for (int j = 0; j < in; ++j) {
    Vector column[in];
#pragma GCC unroll 6
    for (int i = 0; i < in; ++i) column[i] = load(i, j);
#pragma GCC unroll 6
    for (int i = 0; i < out; ++i) half[i][j] = combine(i, column);
  }
  for (int i = 0; i < out; ++i) {
#pragma GCC unroll 6
    for (int j = 0; j < out; ++j) store(i, j, combine(j, half[i]));
  }
}

// As winograd.py lays it out. In the backward pass, the tensors may hold gradients.
struct Convolution {
  float *inputs, *filters, *outputs;
  int64_t images, height, width, channels, outputs_down, outputs_across, output_channels;
  int64_t padding, tile, down, across;

  float* input(int64_t n, int64_t y, int64_t x) const {
    y -= padding, x -= padding;
    const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
    return is_inside ? inputs + ((n * height + y) * width + x) * channels : nullptr;
  }

  float* output(int64_t n, int64_t y, int64_t x) const {
    const bool is_inside = y < outputs_down && x < outputs_across;
    return is_inside ? outputs + ((n * outputs_down + y) * outputs_across + x) * output_channels : nullptr;
  }

  // Filters are (O, C, 3, 3), as torch holds them, and their planes are (O, C).
  float* filter(int64_t o, int64_t c) const { return filters + (o * channels + c) * 9; }
};

struct Planes {
  float* data;
  int64_t plane_stride, row_stride;
};

// One tile's inputs or outputs. A pixel outside the image is null.
template <int m, bool AreInputs>
struct Patch {
  static constexpr int side = AreInputs ? m + 2 : m;
  using Of = std::conditional_t<AreInputs, Inputs<m>, Outputs<m>>;
  float* pixels[side * side];
  int64_t channels;

  Patch(const Convolution& job, int64_t n, int64_t row, int64_t column)
      : channels(AreInputs ? job.channels : job.output_channels) {
    for (int place = 0; place < side * side; ++place) {
      const int64_t y = row * m + place / side, x = column * m + place % side;
      pixels[place] = AreInputs ? job.input(n, y, x) : job.output(n, y, x);
    }
  }

  // The pixel that `tap` joins to `place` of the tile's other patch.
  const float* across(int place, int tap) const {
    constexpr int other = AreInputs ? m : m + 2, way = AreInputs ? 1 : -1;
    const int i = place / other + way * (tap / 3), j = place % other + way * (tap % 3);
    return i >= 0 && i < side && j >= 0 && j < side ? pixels[i * side + j] : nullptr;
  }

  bool gives_only_zeros(int place) const {
    int has_values = 0;
    for (int tap = 0; tap < 9 && !has_values; ++tap)
      if (const float* pixel = across(place, tap))
        for (int64_t c = 0; c < channels; ++c) has_values |= pixel[c] != 0;
    return !has_values;
  }

  float direct_sum(const Convolution& job, int place, int64_t channel) const {
    const float* taps = AreInputs ? job.filter(channel, 0) : job.filter(0, channel);
    const int64_t stride = AreInputs ? 9 : 9 * job.channels;
    float sum = 0;
    for (int tap = 0; tap < 9; ++tap)
      if (const float* pixel = across(place, tap))
#pragma omp simd reduction(+ : sum)
        for (int64_t c = 0; c < channels; ++c) sum += pixel[c] * taps[c * stride + tap];
    return sum;
  }
};

inline Vector magnitude(Vector value) { return Vector(Mask(value) & 0x7FFFFFFF); }

inline bool any(Mask mask) {
  int found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= mask[lane];
  return found;
}

// The results of one transformed tile, for a vector of channels.
template <class Of>
struct Results {
  static constexpr int side = Of::matrix.rows, count = side * side, wide = Of::matrix.columns;
  Vector values[count], scale = {};  // the mean magnitude in the planes
  Mask is_lost;

  inline __attribute__((always_inline)) Results(float* tile, int64_t stride) {
    Vector sums[wide] = {};
    const auto load = [&](int i, int j) {
      const Vector value = at(tile + (i * wide + j) * stride);
      sums[i] += magnitude(value);
      return value;
    };
    transform<Of>(load, [&](int i, int j, Vector value) { values[i * side + j] = value; });
    for (Vector sum : sums) scale += sum * (1.0f / (wide * wide));
    is_lost = ~(scale < kLargest);
  }

  Mask is_below(int place, float share) const { return magnitude(values[place]) < scale * share; }

  // Sums again what is in doubt. `budget` counts down how many sums are worth it.
  template <class Source, class Target>
  void mend(const Convolution& job, const Source& source, const Target& target, int64_t channel,
            std::atomic<int64_t>& budget) {
    int doubts = 0;
    bool is_open[count];
    for (int place = 0; place < count; ++place) {
      is_open[place] = target.pixels[place] && any(is_below(place, kFaint));
      if (is_open[place] && source.gives_only_zeros(place)) values[place] = Vector{}, is_open[place] = false;
      for (int lane = 0; is_open[place] && lane < kLanes; ++lane) doubts -= is_below(place, kNoise)[lane];
    }
    // One doubt is chance. More show a large neighbour, which has cost faint results their digits.
    for (int place = 0; place < count; ++place) {
      const Mask is_doubtful = is_below(place, doubts > 1 ? kFaint : kNoise);
      for (int lane = 0; is_open[place] && lane < kLanes; ++lane)
        if (is_doubtful[lane] && --budget >= 0)
          values[place][lane] = source.direct_sum(job, place, channel + lane);
    }
  }
};

// Calls visit(image, row, column, the tile in the planes). Rows that overlap take `turns`.
template <class Visit>
void each_tile(const Convolution& job, const Planes& planes, int threads, int turns, Visit visit) {
  for (int turn = 0; turn < turns; ++turn) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t n = 0; n < job.images; ++n)
      for (int64_t row = turn; row < job.down; row += turns)
        for (int64_t column = 0; column < job.across; ++column)
          visit(n, row, column, planes.data + ((n * job.down + row) * job.across + column) * planes.row_stride);
  }
}

template <int m, bool AreInputs>
bool from_images(const Convolution& job, const Planes& planes, int threads) {
  using Source = Patch<m, AreInputs>;
  std::vector<float> zeros(job.channels + job.output_channels);
  each_tile(job, planes, threads, 1, [&](int64_t n, int64_t row, int64_t column, float* tile) {
    Source source(job, n, row, column);
    for (float*& pixel : source.pixels) pixel = pixel ? pixel : zeros.data();
    const int64_t stride = planes.plane_stride;
    for (int64_t c = 0; c < source.channels; c += kLanes)
      transform<typename Source::Of>(
          [&](int i, int j) { return at(source.pixels[i * Source::side + j] + c); },
          [&](int i, int j, Vector value) { at(tile + (i * (m + 2) + j) * stride + c) = value; });
  });
  return true;
}

// Patches of inputs overlap, so they are added to what the image holds.
template <int m, bool AreInputs>
bool to_images(const Convolution& job, const Planes& planes, int threads) {
  using Target = Patch<m, AreInputs>;
  const int64_t channels = AreInputs ? job.channels : job.output_channels;
  // Beyond this many direct sums, torch is the faster way.
  std::atomic<int64_t> budget = job.images * job.height * job.width * channels / 512 + 32;
  each_tile(job, planes, threads, 1 + AreInputs, [&](int64_t n, int64_t row, int64_t column, float* tile) {
    const Target target(job, n, row, column);
    for (int64_t c = 0; c < channels && budget >= 0; c += kLanes) {
      Results<Back<typename Target::Of>> results(tile + c, planes.plane_stride);
      Mask doubts = results.is_lost;
      for (int place = 0; place < results.count; ++place)
        if (target.pixels[place]) doubts |= results.is_below(place, kNoise);
      if (any(doubts) && any(results.is_lost)) budget = -1;
      else if (any(doubts)) results.mend(job, Patch<m, !AreInputs>(job, n, row, column), target, c, budget);
      for (int place = 0; place < results.count; ++place)
        if (float* pixel = target.pixels[place])
          at(pixel + c) = AreInputs ? at(pixel + c) + results.values[place] : results.values[place];
    }
  });
  return budget >= 0;
}

template <int m>
bool from_filters(const Convolution& job, const Planes& planes, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t o = 0; o < job.output_channels; ++o)
    for (int64_t c = 0; c < job.channels; c += kLanes) {
      float taps[9][kLanes], *tile = planes.data + o * planes.row_stride + c, *packed = job.filter(o, c);
      for (int lane = 0; lane < kLanes; ++lane)
        for (int tap = 0; tap < 9; ++tap) taps[tap][lane] = packed[lane * 9 + tap];
      const int64_t stride = planes.plane_stride;
      transform<Filters<m>>([&](int i, int j) { return at(taps[i * 3 + j]); },
                            [&](int i, int j, Vector value) { at(tile + (i * (m + 2) + j) * stride) = value; });
    }
  return true;
}

// A direct sum would read the whole batch, so a gradient that is lost in the rounding is zero.
template <int m>
bool to_filters(const Convolution& job, const Planes& planes, int threads) {
  bool is_lost = false;
#pragma omp parallel for num_threads(threads) reduction(|| : is_lost)
  for (int64_t o = 0; o < job.output_channels; ++o)
    for (int64_t c = 0; c < job.channels; c += kLanes) {
      Results<Back<Filters<m>>> results(planes.data + o * planes.row_stride + c, planes.plane_stride);
      is_lost = is_lost || any(results.is_lost);
      float taps[9][kLanes], *packed = job.filter(o, c);
      for (int tap = 0; tap < 9; ++tap)
        at(taps[tap]) = Vector(Mask(results.values[tap]) & ~results.is_below(tap, kNoise / (m * m)));
      for (int lane = 0; lane < kLanes; ++lane)
        for (int tap = 0; tap < 9; ++tap) packed[lane * 9 + tap] = taps[tap][lane];
    }
  return !is_lost;
}

// As winograd.py numbers them.
template <int m>
constexpr decltype(&to_filters<m>) kWays[] = {from_images<m, true>, from_images<m, false>, from_filters<m>,
                                              to_images<m, true>,   to_images<m, false>,   to_filters<m>};

}  // namespace

// Returns whether what it has written can be trusted.
extern "C" int move_tiles(int64_t way, const Convolution* job, float* data, int64_t plane_stride,
                          int64_t row_stride, int64_t threads) {
  return (job->tile == 2 ? kWays<2> : kWays<4>)[way](*job, {data, plane_stride, row_stride}, threads);
}
