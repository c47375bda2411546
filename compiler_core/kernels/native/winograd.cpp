// The transforms of Winograd's F(m x m, 3 x 3) convolution (Lavin and Gray, 2016), for m of 2 or 4:
//
//   outputs = A' [(G filter G') * (B' inputs B)] A
//
// Images are float32 (N, H, W, C), with C a multiple of 16. A transformed tensor is (m + 2)^2 planes
// of (tiles, C), so that the products in the middle are matrix products. Each thread takes a few tiles
// at a time through all three stages, while they are in its cache.
//
// A result's rounding error follows the size of its whole transformed tile, not that of its own
// terms. So each result that is not clear of that error is summed again in the direct way, which
// keeps exact zeros and signs. A tile that is not finite would spread its NaN, and ends the attempt.
#include <atomic>
#include <numeric>

#include "convolution.h"

namespace {

using Mask = int32_t __attribute__((vector_size(4 * kLanes)));

// Shares of a transformed tile's mean magnitude. Its results' rounding errors stay below the first.
constexpr float kNoise = 0x1p-14f, kFaint = 0x1p-7f;
constexpr float kLargest = 1e30f;  // of that magnitude, with which no transform overflows

template <int Rows, int Columns>
struct Constants {
  static constexpr int rows = Rows, columns = Columns;
  float entries[Rows][Columns] = {};

  constexpr Constants<Columns, Rows> transposed() const {
    Constants<Columns, Rows> result;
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
constexpr Constants<m + 2, Degree> evaluation(bool divides) {
  Constants<m + 2, Degree> result;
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
constexpr Constants<m + 2, m + 2> interpolation() {
  Constants<m + 2, m + 2> result;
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
template <int m> struct Taps { static constexpr auto matrix = evaluation<m, 3>(true); };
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

// The gradient of the images is a convolution too, by mirrored filters.
struct Tiled {
  float *inputs, *filters, *outputs;
  int64_t images, height, width, channels, outputs_down, outputs_across, output_channels;
  int64_t padding, tile, is_backward;

  int64_t tiles() const { return images * steps(outputs_down, tile) * steps(outputs_across, tile); }

  Filters weights() const { return {filters, is_backward ? output_channels : channels, 9, bool(is_backward)}; }
};

// One tile's inputs or outputs. A pixel outside the image is `outside`.
template <int m, bool AreInputs>
struct Patch {
  static constexpr int side = AreInputs ? m + 2 : m;
  using Of = std::conditional_t<AreInputs, Inputs<m>, Outputs<m>>;
  float* pixels[side * side];

  Patch(const Tiled& job, int64_t tile, float* outside) {
    const int64_t down = steps(job.outputs_down, m), across = steps(job.outputs_across, m);
    const uint64_t height = AreInputs ? job.height : job.outputs_down, width = AreInputs ? job.width : job.outputs_across;
    const int64_t top = tile / across % down * m - AreInputs * job.padding, left = tile % across * m - AreInputs * job.padding;
    const int64_t channels = AreInputs ? job.channels : job.output_channels;
    float* image = (AreInputs ? job.inputs : job.outputs) + tile / across / down * height * width * channels;
#pragma GCC unroll 1
    for (int64_t y = top, place = 0; y < top + side; ++y)
      for (int64_t x = left; x < left + side; ++x)
        pixels[place++] = uint64_t(y) < height && uint64_t(x) < width ? image + (y * width + x) * channels : outside;
  }

  // The input that `tap` joins to `place` among the outputs.
  float* under(int place, int tap) const { return pixels[(place / m + tap / 3) * side + place % m + tap % 3]; }
};

// Planes a power of two apart would compete for the same lines of the cache.
struct Planes {
  float* data;
  int64_t rows, columns;

  int64_t stride() const { return rows * columns + 16; }

  // In panels, as the right factor of a product has them.
  float* in_panel(int64_t row, int64_t column) const {
    return data + column / kWidth * kWidth * rows + row * kWidth + column % kWidth;
  }
};

// Gives memory to `count` planes of each of three kinds.
struct Room : Scratch {
  Room(int count, Planes& first, Planes& second, Planes& third)
      : Scratch(count * (first.stride() + second.stride() + third.stride())) {
    for (Planes* each : {&first, &second, &third}) each->data = take(count * each->stride());
  }
};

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
    const auto read = [&](int i, int j) {
      const Vector value = at(tile + (i * wide + j) * stride);
      sums[i] += magnitude(value);
      return value;
    };
    transform<Of>(read, [&](int i, int j, Vector value) { values[i * side + j] = value; });
    for (Vector sum : sums) scale += sum * (1.0f / (wide * wide));
    is_lost = ~(scale < kLargest);
  }

  Mask is_below(int place, float share) const { return magnitude(values[place]) < scale * share; }
};

template <int m>
bool gives_only_zeros(const Tiled& job, const Patch<m, true>& source, int place) {
  for (int tap = 0; tap < 9; ++tap)
    for (int64_t c = 0; c < job.channels; c += kLanes)
      if (any(at(source.under(place, tap) + c) != 0)) return false;
  return true;
}

template <int m>
float direct_sum(const Tiled& job, const Patch<m, true>& source, int place, int64_t channel) {
  const int64_t stride = 9 * (job.is_backward ? job.output_channels : 1);
  const float *taps = job.filters + 9 * channel * (job.is_backward ? 1 : job.channels), *pixels[9];
  float sums[9] = {}, sum = 0;
  for (int tap = 0; tap < 9; ++tap) pixels[tap] = source.under(place, job.is_backward ? 8 - tap : tap);
  for (int64_t c = 0; c < job.channels; ++c, taps += stride)
    for (int tap = 0; tap < 9; ++tap) sums[tap] += pixels[tap][c] * taps[tap];
  for (float each : sums) sum += each;
  return sum;
}

// Sums again what is in doubt. `budget` counts down how many sums are worth it.
template <int m>
__attribute__((noinline, cold)) void mend(Results<Back<Outputs<m>>>& results, const Tiled& job,
                                          const Patch<m, true>& source, const Patch<m, false>& target,
                                          int64_t channel, std::atomic<int64_t>& budget) {
  int doubts = 0;
  bool is_open[m * m];
  for (int place = 0; place < m * m; ++place) {
    is_open[place] = target.pixels[place] && any(results.is_below(place, kFaint));
    if (is_open[place] && gives_only_zeros(job, source, place)) results.values[place] = Vector{}, is_open[place] = false;
    const Mask is_noise = results.is_below(place, kNoise);
    for (int lane = 0; is_open[place] && lane < kLanes; ++lane) doubts -= is_noise[lane];
  }
  // One doubt is chance. More show a large neighbour, which has cost faint results their digits.
  for (int place = 0; place < m * m; ++place) {
    const Mask is_doubtful = results.is_below(place, doubts > 1 ? kFaint : kNoise);
    for (int lane = 0; is_open[place] && lane < kLanes; ++lane)
      if (is_doubtful[lane] && --budget >= 0) results.values[place][lane] = direct_sum(job, source, place, channel + lane);
  }
}

// Transforms `count` channels of some tiles. Inputs go into plain rows, and outputs into panels.
template <int m, bool AreInputs>
__attribute__((noinline)) void from_images(const Tiled& job, int64_t first, int64_t tiles, int64_t channel,
                                           int64_t count, float* zeros, const Planes planes) {
  using Source = Patch<m, AreInputs>;
  for (int64_t row = 0, stride = planes.stride(); row < tiles; ++row) {
    const Source source(job, first + row, zeros);
    for (int64_t c = 0; c < count; c += kLanes) {
      float* to = AreInputs ? planes.data + row * planes.columns + c : planes.in_panel(row, c);
      transform<typename Source::Of>([&](int i, int j) { return at(source.pixels[i * Source::side + j] + channel + c); },
                                     [&](int i, int j, Vector value) { at(to + (i * (m + 2) + j) * stride) = value; });
    }
  }
}

template <int m>
void to_outputs(const Tiled& job, int64_t first, int64_t tiles, int64_t channel, int64_t count, float* zeros,
                const Planes planes, std::atomic<int64_t>& budget, Finish& finish) {
  Vector check = {};
  for (int64_t row = 0; row < tiles; ++row) {
    const Patch<m, false> target(job, first + row, nullptr);
    int64_t places[m * m];
    for (int place = 0; place < m * m; ++place) places[place] = target.pixels[place] ? target.pixels[place] - job.outputs : -1;
    for (int64_t c = channel; c < channel + count; c += kLanes) {
      Results<Back<Outputs<m>>> results(planes.data + row * planes.columns + c - channel, planes.stride());
      Mask doubts = results.is_lost;
      for (int place = 0; place < m * m; ++place)
        if (target.pixels[place]) doubts |= results.is_below(place, kNoise);
      if (any(doubts) && any(results.is_lost)) budget = -1;
      else if (any(doubts)) mend(results, job, Patch<m, true>(job, first + row, zeros), target, c, budget);
      check += finish(reinterpret_cast<float*>(results.values), kLanes, places, m * m, c, kLanes);
    }
  }
  if (!is_finite(check)) budget = -1;
}

template <int m>
void from_filters(const Tiled& job, int64_t column, int64_t count, const Planes planes) {
  alignas(64) float packed[kLanes * 9 * kWidth];
  const int64_t stride = planes.stride();
  for (int64_t j = 0; j < count; j += kWidth)
    for (int64_t c = 0, width = std::min<int64_t>(kWidth, count - j); c < job.channels; c += kLanes) {
      job.weights().pack(c, kLanes, column + j, width, packed);
      for (int64_t k = 0, step = (job.is_backward ? -kLanes : kLanes) * width; k < kLanes; ++k)
        for (int64_t lane = 0; lane < width; lane += kLanes) {
          float *taps = packed + (k + 8 * kLanes * job.is_backward) * width + lane, *to = planes.in_panel(c + k, j + lane);
          transform<Taps<m>>([&](int y, int x) { return at(taps + (y * 3 + x) * step); },
                             [&](int y, int x, Vector value) { at(to + (y * (m + 2) + x) * stride) = value; });
        }
    }
}

// A direct sum would read the whole batch, so a gradient that is lost in the rounding is zero.
template <int m>
bool to_filters(const Planes planes, int64_t width, float* filters, int64_t stride) {
  Mask is_lost = {};
  for (int64_t c = 0; c < planes.rows; c += kLanes)
    for (int64_t o = 0; o < width; o += kLanes) {
      float taps[kLanes * 9][kLanes];
      for (int k = 0; k < kLanes; ++k) {
        Results<Back<Taps<m>>> results(planes.data + (c + k) * planes.columns + o, planes.stride());
        is_lost |= results.is_lost;
        for (int tap = 0; tap < 9; ++tap)
          at(taps[k * 9 + tap]) = Vector(Mask(results.values[tap]) & ~results.is_below(tap, kNoise / (m * m)));
      }
      for (int k = 0; k < kLanes * 9; k += kLanes)
        transpose(taps[k], kLanes, filters + o * stride + c * 9 + k, stride);
    }
  return !any(is_lost);
}

// Fetches what will soon be read or written, bit by bit during the products, which hides the wait for it.
struct Ahead {
  float* places[2] = {};
  int64_t floats[2] = {};

  void spread_over(int64_t calls) {
    for (int64_t& count : floats) count = steps(count, 16 * calls) * 16;
  }

  void go_on() {
    for (int i = 0; i < 2; ++i)
#pragma GCC unroll 1
      for (int64_t done = 0; done < floats[i]; done += 16, places[i] += 16) __builtin_prefetch(places[i], 0, 2);
  }
};

// The pixels of some tiles, roughly. With many channels, the products far outlast the wait for them.
Ahead pixels_of(const Tiled& job, int64_t first, int64_t count) {
  if (job.channels * job.output_channels > 128 * 128) return {};
  const double each = job.tiles() / job.images, start = first + steps(job.outputs_across, job.tile) * 1.25;
  const double in = job.height * job.width * job.channels / each;
  const double out = job.outputs_down * job.outputs_across * job.output_channels / each;
  return {{job.inputs + int64_t(in * start), job.outputs + int64_t(out * start)}, {int64_t(in * count), int64_t(out * count)}};
}

// Sets or adds the product of `left` and the panels from `right` on, for each plane.
void multiply_planes(int count, Matrix left, int64_t rows, int64_t depth, const Planes right, int64_t column,
                     int64_t width, const Planes out, bool adds, Ahead ahead) {
  ahead.spread_over(count * steps(width, kWidth) * steps(rows, kRows));
  for (int plane = 0; plane < count; ++plane, left.data += left.batch_stride)
    for (int64_t j = 0; j < width; j += kWidth) {
      float* panel = right.in_panel(0, column + j) + plane * right.stride();
      for (int64_t r = 0; r < rows; r += kRows) {
        float* to = out.data + plane * out.stride() + r * out.columns + j;
        ahead.go_on();
        any_tile({left.at(r, 0), 0, left.row_stride, left.column_stride}, std::min<int64_t>(kRows, rows - r), panel,
                 depth, std::min<int64_t>(kWidth, width - j), adds ? to : nullptr, out.columns, to, out.columns);
      }
    }
}

constexpr int64_t kTiles = 12, kColumns = 64;  // that go through the stages together
constexpr int64_t kFilters = 128 * 128;       // pairs of channels whose planes a thread holds

template <int m>
bool convolve(const Tiled job, const Epilogue& epilogue, int64_t threads) {
  Finish finish(epilogue, job.outputs, job.output_channels);
  constexpr int count = (m + 2) * (m + 2);
  const int64_t tiles = job.tiles(), columns = job.output_channels, runs = steps(columns, kColumns);
  const int64_t across = threads_across(threads, tiles, runs, 24);
  const int64_t down = threads / across, share = steps(tiles, down);
  const int64_t widest = std::clamp<int64_t>(kFilters / job.channels / kColumns, 1, steps(runs, across)) * kColumns;
  const int64_t height = steps(steps(share, steps(share, kTiles)), kRows) * kRows;
  std::vector<float> zeros(job.channels + columns);
  // Beyond this many direct sums, torch is the faster way.
  std::atomic<int64_t> budget = tiles * m * m * columns / 512 + 32;
#pragma omp parallel for num_threads(threads)
  for (int64_t part = 0; part < threads; ++part) {
    Planes filters{nullptr, job.channels, widest}, inputs{nullptr, height, job.channels};
    Planes products{nullptr, height, std::min(kColumns, columns)};
    const Room memory(count, filters, inputs, products);
    if (!memory.data) {
      budget = -1;
      continue;
    }
    const int64_t right = std::min(columns, runs * (part / down + 1) / across * kColumns);
    const int64_t end = std::min(tiles, (part % down + 1) * share);
    for (int64_t left = runs * (part / down) / across * kColumns; left < right; left += widest) {
      const int64_t width = std::min(widest, right - left);
      from_filters<m>(job, left, width, filters);
      for (int64_t first = part % down * share; first < end && budget >= 0; first += height) {
        const int64_t rows = std::min(height, end - first);
        from_images<m, true>(job, first, rows, 0, job.channels, zeros.data(), inputs);
        for (int64_t j = 0; j < width; j += kColumns) {
          const int64_t some = std::min(kColumns, width - j);
          multiply_planes(count, {inputs.data, inputs.stride(), job.channels, 1}, rows, job.channels, filters, j, some, products, false,
                          j + some < width ? Ahead() : pixels_of(job, first + rows, rows));
          to_outputs<m>(job, first, rows, left + j, some, zeros.data(), products, budget, finish);
        }
      }
    }
  }
  return budget >= 0;
}

template <int m>
bool correlate(const Tiled job, int64_t threads) {
  constexpr int count = (m + 2) * (m + 2);
  constexpr int64_t kSide = 128, kRun = 48;
  const int64_t tiles = job.tiles(), size = job.channels * job.output_channels * 9;
  // Where the blocks of channels are too few to share, each thread also takes a slice of the tiles.
  const int64_t blocks = steps(job.channels, kSide) * steps(job.output_channels, kSide);
  const int64_t slices = blocks >= 4 * threads ? 1 : std::min(threads / std::gcd(blocks, threads), tiles);
  const Scratch others((slices - 1) * size);
  if (!others.data) return false;
  std::vector<float> zeros(job.channels + job.output_channels);
  bool is_sound = true;
#pragma omp parallel for collapse(3) num_threads(threads) reduction(&& : is_sound)
  for (int64_t slice = 0; slice < slices; ++slice)
    for (int64_t o = 0; o < job.output_channels; o += kSide)
      for (int64_t c = 0; c < job.channels; c += kSide) {
        const int64_t rows = std::min(kSide, job.channels - c), width = std::min(kSide, job.output_channels - o);
        const int64_t begin = tiles * slice / slices, end = tiles * (slice + 1) / slices;
        const int64_t run = steps(end - begin, steps(end - begin, kRun));
        Planes sums{nullptr, rows, width}, inputs{nullptr, run, rows}, outputs{nullptr, run, steps(width, kWidth) * kWidth};
        const Room memory(count, sums, inputs, outputs);
        if (!memory.data) {
          is_sound = false;
          continue;
        }
        for (int64_t first = begin; first < end; first += run) {
          const int64_t depth = std::min(run, end - first);
          from_images<m, true>(job, first, depth, c, rows, zeros.data(), inputs);
          from_images<m, false>(job, first, depth, o, width, zeros.data(), outputs);
          multiply_planes(count, {inputs.data, inputs.stride(), 1, rows}, rows, depth, outputs, 0, width, sums, first > begin,
                          pixels_of(job, first + depth, depth));
        }
        float* filters = slice ? others.data + (slice - 1) * size : job.filters;
        is_sound &= to_filters<m>(sums, width, filters + (o * job.channels + c) * 9, job.channels * 9);
      }
  for (int64_t slice = 1; slice < slices; ++slice)
    for (int64_t i = 0; i < size; i += kLanes) at(job.filters + i) += at(others.data + (slice - 1) * size + i);
  return is_sound;
}

// Whether some filter may count or sum: all its taps have one sign, or are whole numbers. A module may
// compare such results for equality, and this method would round them.
bool has_exact_filter(const Tiled& job) {
  const int64_t channels = job.weights().channels;
  for (int64_t o = 0; o < job.channels + job.output_channels - channels; ++o) {
    // A filter whose first channels are neither needs no further look.
    const float* taps = job.filters + o * channels * 9;
    float least = taps[0], most = taps[0];
#pragma omp simd reduction(min : least) reduction(max : most)
    for (int i = 0; i < 8 * 9; ++i) least = std::min(least, taps[i]), most = std::max(most, taps[i]);
    if (least >= 0 || most <= 0 || (least == __builtin_floorf(least) && most == __builtin_floorf(most))) return true;
  }
  return false;
}

Tiled tiled(const Convolution& job, float* source, float* filters, float* result, bool is_backward) {
  const Pair from = is_backward ? job.results : job.inputs, to = is_backward ? job.inputs : job.results;
  const int64_t inner = is_backward ? job.outputs : job.channels;
  return {source, filters, result, job.images, from.down, from.across, inner, to.down, to.across,
          job.channels + job.outputs - inner, is_backward ? 2 - job.padding.down : job.padding.down, job.tile, is_backward};
}

}  // namespace

// Both take what those of direct.cpp do, and return whether what they have written can be trusted.
extern "C" int sweep_tiles(const Convolution* given, float* source, float* filters, float* result,
                           const Epilogue* epilogue, int64_t is_backward, int64_t threads) {
  const Tiled job = tiled(*given, source, filters, result, is_backward);
  return !has_exact_filter(job) && (job.tile == 2 ? convolve<2> : convolve<4>)(job, *epilogue, threads);
}

extern "C" int correlate_tiles(const Convolution* given, float* images, float* gradient, float* of_filters,
                               int64_t threads) {
  return (given->tile == 2 ? correlate<2> : correlate<4>)(tiled(*given, images, of_filters, gradient, false), threads);
}
