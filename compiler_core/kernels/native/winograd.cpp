// Winograd's convolution (Lavin and Gray, 2016), with tiles of 4 x 4 outputs for filters of 3 x 3:
//
//   outputs = A' [(G filter G') * (B' inputs B)] A
//
// Channels are multiples of 16. A transformed tensor is 6 x 6 planes of (tiles, C), so that the products
// in the middle are matrix products. Each thread takes a few tiles at a time through all three stages,
// while they are in its cache. Filters of one row have tiles of one row, and 6 planes. They are cut into
// pieces of three taps, and each piece counts as further channels.
//
// A result's rounding error follows the size of its whole transformed tile, not that of its own
// terms. So each result that is not clear of that error is summed again in the direct way, which
// keeps exact zeros and signs. A tile that is not finite would spread its NaN, and ends the attempt.
#include <atomic>

#include "convolution.h"

namespace {

using Mask = Integers;

constexpr int m = 4, kSpan = m + 2, kMostTaps = 12;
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

// Toom-Cook interpolation at these points and at infinity. They lie on both sides of 1, which keeps
// their powers, and so the rounding errors, small.
constexpr double kPoints[] = {0, 0.625, -0.625, 1.5, -1.5};

template <int Degree>
constexpr Constants<kSpan, Degree> evaluation(bool divides) {
  Constants<kSpan, Degree> result;
  for (int i = 0; i <= m; ++i) {
    double value = 1;
    for (int other = 0; divides && other <= m; ++other)
      if (other != i) value /= kPoints[i] - kPoints[other];
    for (int j = 0; j < Degree; ++j, value *= kPoints[i]) result.entries[i][j] = value;
  }
  result.entries[m + 1][Degree - 1] = 1;
  return result;
}

// Row i holds the coefficients of the product of (x - p) over every point p but the i-th.
constexpr Constants<kSpan, kSpan> interpolation() {
  Constants<kSpan, kSpan> result;
  for (int i = 0; i < kSpan; ++i) {
    double terms[kSpan] = {1};
    for (int other = 0; other <= m; ++other)
      for (int j = m + 1; other != i && j >= 0; --j) terms[j] = (j ? terms[j - 1] : 0) - kPoints[other] * terms[j];
    for (int j = 0; j < kSpan; ++j) result.entries[i][j] = terms[j];
  }
  return result;
}

// Each takes a patch to a transformed tile. The way back is the transpose.
struct Inputs { static constexpr auto matrix = interpolation(); };
struct Outputs { static constexpr auto matrix = evaluation<m>(false); };
struct Taps { static constexpr auto matrix = evaluation<3>(true); };
template <class Of> struct Back { static constexpr auto matrix = Of::matrix.transposed(); };

// store(i, j, (M X M')[i][j]), where X[i][j] is load(i, j); or of one row, X M'. Unrolling drops M's zeros.
template <class Of, bool IsRow, class Load, class Store>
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
  Vector half[IsRow ? 1 : out][in];
  for (int j = 0; j < in; ++j) {
    if constexpr (IsRow) {
      half[0][j] = load(0, j);
    } else {
      Vector column[in];
#pragma GCC unroll 6
      for (int i = 0; i < in; ++i) column[i] = load(i, j);
#pragma GCC unroll 6
      for (int i = 0; i < out; ++i) half[i][j] = combine(i, column);
    }
  }
  for (int i = 0; i < (IsRow ? 1 : out); ++i) {
#pragma GCC unroll 6
    for (int j = 0; j < out; ++j) store(i, j, combine(j, half[i]));
  }
}

struct Images {
  float* data;
  Pair size;
  int64_t channels;

  // Null outside the image.
  float* pixel(int64_t n, int64_t y, int64_t x) const {
    const bool is_inside = uint64_t(y) < uint64_t(size.down) && uint64_t(x) < uint64_t(size.across);
    return is_inside ? data + ((n * size.down + y) * size.across + x) * channels : nullptr;
  }
};

struct Corner {
  int64_t image, top, left;
};

// The gradient of the images is a convolution too, by mirrored filters.
struct Tiled {
  Images inputs, outputs;
  Filters filters;
  Pair taps, padding, each;  // `each` counts the tiles of one image
  int64_t tiles, depth;
  std::vector<float> zeros;

  Tiled(const Convolution& job, float* source, float* weights, float* result, bool is_backward)
      : inputs{source, job.inputs, job.channels}, outputs{result, job.results, job.outputs},
        filters{weights, job.channels, job.taps.area(), is_backward}, taps(job.taps), padding(job.padding),
        zeros(job.channels + job.outputs) {
    if (is_backward) {
      inputs = {source, job.results, job.outputs}, outputs = {result, job.inputs, job.channels};
      padding = {taps.down - 1 - padding.down, taps.across - 1 - padding.across};
    }
    each = {steps(outputs.size.down, height()), steps(outputs.size.across, m)};
    tiles = job.images * each.area(), depth = inputs.channels * steps(taps.across, 3);
  }

  int64_t height() const { return taps.down == 1 ? 1 : m; }

  Corner corner(int64_t tile) const {
    return {tile / each.area(), tile / each.across % each.down * height(), tile % each.across * m};
  }

  // The input that `tap` joins to an output, or null.
  float* under(const Corner at, int64_t tap) const {
    return inputs.pixel(at.image, at.top + tap / taps.across - padding.down, at.left + tap % taps.across - padding.across);
  }

  int64_t mirrored(int64_t tap) const { return filters.is_backward ? filters.taps - 1 - tap : tap; }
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
template <class Of, bool IsRow>
struct Results {
  static constexpr int side = Of::matrix.rows, count = IsRow ? side : side * side, rows = IsRow ? 1 : kSpan;
  Vector values[count], scale = {};  // the mean magnitude in the planes

  inline __attribute__((always_inline)) Results(float* tile, int64_t stride) {
    Vector sums[rows] = {};
    const auto read = [&](int i, int j) {
      const Vector value = at(tile + (i * kSpan + j) * stride);
      sums[i] += magnitude(value);
      return value;
    };
    transform<Of, IsRow>(read, [&](int i, int j, Vector value) { values[i * side + j] = value; });
    for (Vector sum : sums) scale += sum * (1.0f / (rows * kSpan));
  }

  Mask is_lost() const { return ~(scale < kLargest); }
};

inline Mask is_below(Vector value, Vector scale, float share) { return magnitude(value) < scale * share; }

bool gives_only_zeros(const Tiled& job, const Corner output) {
  for (int64_t tap = 0; tap < job.filters.taps; ++tap)
    if (float* pixel = job.under(output, tap))
      for (int64_t c = 0; c < job.inputs.channels; c += kLanes)
        if (any(at(pixel + c) != 0)) return false;
  return true;
}

float direct_sum(const Tiled& job, const Corner output, int64_t channel) {
  const auto [data, channels, count, is_backward] = job.filters;
  const float *taps = data + count * channel * (is_backward ? 1 : channels), *pixels[kMostTaps];
  float sums[kMostTaps] = {}, sum = 0;
  for (int tap = 0; tap < count; ++tap) pixels[tap] = job.under(output, job.mirrored(tap)) ?: job.zeros.data();
  for (int64_t c = 0; c < job.inputs.channels; ++c, taps += count * (is_backward ? channels : 1))
#pragma GCC unroll 1
    for (int tap = 0; tap < count; ++tap) sums[tap] += pixels[tap][c] * taps[tap];
  for (float each : sums) sum += each;
  return sum;
}

// Sums again what is in doubt. `budget` counts down how many sums are worth it.
__attribute__((noinline, cold)) void mend(const Tiled& job, const Corner corner, const int64_t* places, Vector* values,
                                          const Vector scale, int64_t channel, std::atomic<int64_t>& budget) {
  const auto output = [&](int place) { return Corner{corner.image, corner.top + place / m, corner.left + place % m}; };
  int doubts = 0;
  bool is_open[m * m];
  for (int place = 0; place < job.height() * m; ++place) {
    is_open[place] = places[place] >= 0 && any(is_below(values[place], scale, kFaint));
    if (is_open[place] && gives_only_zeros(job, output(place))) values[place] = Vector{}, is_open[place] = false;
    const Mask is_noise = is_below(values[place], scale, kNoise);
    for (int lane = 0; is_open[place] && lane < kLanes; ++lane) doubts -= is_noise[lane];
  }
  // One doubt is chance. More show a large neighbour, which has cost faint results their digits.
  for (int place = 0; place < job.height() * m; ++place) {
    const Mask is_doubtful = is_below(values[place], scale, doubts > 1 ? kFaint : kNoise);
    for (int lane = 0; is_open[place] && lane < kLanes; ++lane)
      if (is_doubtful[lane] && --budget >= 0) values[place][lane] = direct_sum(job, output(place), channel + lane);
  }
}

// Transforms `count` channels of some tiles. Inputs go into plain rows, and outputs into panels.
template <bool IsRow, bool AreInputs>
__attribute__((noinline)) void from_images(const Tiled& job, int64_t first, int64_t tiles, int64_t channel,
                                           int64_t count, const Planes planes) {
  constexpr int side = AreInputs ? kSpan : m;
  const Images images = AreInputs ? job.inputs : job.outputs;
  const Pair padding = AreInputs ? job.padding : Pair{0, 0};
  for (int64_t row = 0, stride = planes.stride(); row < tiles; ++row) {
    const auto [image, top, left] = job.corner(first + row);
    for (int64_t c = 0, piece = channel / images.channels; c < count; ++piece) {
      float* pixels[side * side];
#pragma GCC unroll 1
      for (int i = 0; i < (IsRow ? 1 : side); ++i)
        for (int j = 0; j < side; ++j)
          pixels[i * side + j] = images.pixel(image, top + i - padding.down, left + j + 3 * piece - padding.across)
                                     ?: const_cast<float*>(job.zeros.data());
      for (int64_t own = channel + c - piece * images.channels; c < count && own < images.channels; c += kLanes, own += kLanes) {
        float* to = AreInputs ? planes.data + row * planes.columns + c : planes.in_panel(row, c);
        transform<std::conditional_t<AreInputs, Inputs, Outputs>, IsRow>(
            [&](int i, int j) { return at(pixels[i * side + j] + own); },
            [&](int i, int j, Vector value) { at(to + (i * kSpan + j) * stride) = value; });
      }
    }
  }
}

template <bool IsRow>
void to_outputs(const Tiled& job, int64_t first, int64_t tiles, int64_t channel, int64_t count, const Planes planes,
                std::atomic<int64_t>& budget, Finish& finish) {
  using Tile = Results<Back<Outputs>, IsRow>;
  Vector check = {};
  for (int64_t row = 0; row < tiles; ++row) {
    const Corner corner = job.corner(first + row);
    int64_t places[Tile::count];
#pragma GCC unroll 1
    for (int place = 0; place < Tile::count; ++place) {
      const float* pixel = job.outputs.pixel(corner.image, corner.top + place / m, corner.left + place % m);
      places[place] = pixel ? pixel - job.outputs.data : -1;
    }
    for (int64_t c = channel; c < channel + count; c += kLanes) {
      Tile results(planes.data + row * planes.columns + c - channel, planes.stride());
      Mask doubts = results.is_lost();
      for (int place = 0; place < Tile::count; ++place)
        if (places[place] >= 0) doubts |= is_below(results.values[place], results.scale, kNoise);
      if (any(doubts) && any(results.is_lost())) budget = -1;
      else if (any(doubts)) mend(job, corner, places, results.values, results.scale, c, budget);
      check += finish(reinterpret_cast<float*>(results.values), kLanes, places, Tile::count, c, kLanes);
    }
  }
  if (!is_finite(check)) budget = -1;
}

template <bool IsRow>
void from_filters(const Tiled& job, int64_t column, int64_t count, const Planes planes) {
  alignas(64) float packed[kMostTaps * kLanes * kWidth];
  const int64_t stride = planes.stride(), channels = job.inputs.channels;
  for (int64_t j = 0; j < count; j += kWidth)
    for (int64_t c = 0, width = std::min<int64_t>(kWidth, count - j); c < channels; c += kLanes) {
      job.filters.pack(c, kLanes, column + j, width, packed);
      for (int64_t piece = 0; piece * channels < job.depth; ++piece)
        for (int64_t k = 0; k < kLanes; ++k)
          for (int64_t lane = 0; lane < width; lane += kLanes) {
            const auto read = [&](int y, int x) {
              const int64_t tap = (y + piece) * 3 + x;
              return IsRow && tap >= job.filters.taps ? Vector{} : at(packed + (job.mirrored(tap) * kLanes + k) * width + lane);
            };
            float* to = planes.in_panel(piece * channels + c + k, j + lane);
            transform<Taps, IsRow>(read, [&](int y, int x, Vector value) { at(to + (y * kSpan + x) * stride) = value; });
          }
    }
}

// A direct sum would read the whole batch, so a gradient that is lost in the rounding is zero.
template <bool IsRow>
bool to_filters(const Tiled& job, const Planes planes, int64_t first, float* filters) {
  using Tile = Results<Back<Taps>, IsRow>;
  const int64_t channels = job.inputs.channels, count = job.filters.taps, stride = channels * count;
  Mask is_lost = {};
  for (int64_t c = 0; c < planes.rows; c += kLanes)
    for (int64_t o = 0; o < planes.columns; o += kLanes) {
      const int64_t start = (first + c) / channels * 3;
      float taps[kLanes * Tile::count][kLanes], *to = filters + o * stride + (first + c) % channels * count + start;
      for (int k = 0; k < kLanes; ++k) {
        Tile results(planes.data + (c + k) * planes.columns + o, planes.stride());
        is_lost |= results.is_lost();
        for (int tap = 0; tap < Tile::count; ++tap) {
          const Vector value = results.values[tap];
          at(taps[k * Tile::count + tap]) = Vector(Mask(value) & ~is_below(value, results.scale, kNoise / (m * m)));
        }
      }
      if (count == Tile::count)
        for (int k = 0; k < kLanes * count; k += kLanes) transpose(taps[k], kLanes, to + k, stride);
      else
#pragma GCC unroll 1
        for (int i = 0; i < kLanes * kLanes; ++i)
          for (int tap = 0; tap < std::min<int64_t>(3, count - start); ++tap)
            to[i / kLanes * stride + i % kLanes * count + tap] = taps[i % kLanes * 3 + tap][i / kLanes];
    }
  return !any(is_lost);
}

// The pixels of some tiles, roughly. With many channels, the products far outlast the wait for them.
Ahead pixels_of(const Tiled& job, int64_t first, int64_t count) {
  if (job.inputs.channels * job.outputs.channels > 128 * 128) return {};
  const double each = job.each.area(), start = first + (job.height() > 1 ? job.each.across * 1.25 : 0);
  const double in = job.inputs.size.area() * job.inputs.channels / each;
  const double out = job.outputs.size.area() * job.outputs.channels / each;
  return {{job.inputs.data + int64_t(in * start), job.outputs.data + int64_t(out * start)},
          {int64_t(in * count), int64_t(out * count)}};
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

template <bool IsRow>
bool convolve(const Tiled& job, const Epilogue& epilogue, int64_t threads) {
  constexpr int count = IsRow ? kSpan : kSpan * kSpan;
  constexpr int64_t kTiles = IsRow ? 24 : 12, kColumns = 64;  // that go through the stages together
  constexpr int64_t kFilters = 36 * 128 * 128;                // transformed weights that a thread holds
  const int64_t columns = job.outputs.channels, runs = steps(columns, kColumns);
  const int64_t across = threads_across(threads, job.tiles, runs, 24);
  const int64_t down = threads / across, share = steps(job.tiles, down);
  const int64_t widest = std::clamp<int64_t>(kFilters / count / job.depth / kColumns, 1, steps(runs, across)) * kColumns;
  const int64_t height = steps(steps(share, steps(share, kTiles)), kRows) * kRows;
  Finish finish(epilogue, job.outputs.data, columns);
  // Beyond this many direct sums, torch is the faster way.
  std::atomic<int64_t> budget = job.tiles * job.height() * m * columns / 512 + 32;
#pragma omp parallel for num_threads(threads)
  for (int64_t part = 0; part < threads; ++part) {
    Planes filters{nullptr, job.depth, widest}, inputs{nullptr, height, job.depth};
    Planes products{nullptr, height, std::min(kColumns, columns)};
    const Room memory(count, filters, inputs, products);
    if (!memory.data) budget = -1;
    const int64_t right = std::min(columns, runs * (part / down + 1) / across * kColumns);
    const int64_t end = std::min(job.tiles, (part % down + 1) * share);
    for (int64_t left = runs * (part / down) / across * kColumns; left < right && budget >= 0; left += widest) {
      const int64_t width = std::min(widest, right - left);
      from_filters<IsRow>(job, left, width, filters);
      for (int64_t first = part % down * share; first < end && budget >= 0; first += height) {
        const int64_t rows = std::min(height, end - first);
        from_images<IsRow, true>(job, first, rows, 0, job.depth, inputs);
        for (int64_t j = 0; j < width; j += kColumns) {
          const int64_t some = std::min(kColumns, width - j);
          multiply_planes(count, {inputs.data, inputs.stride(), job.depth, 1}, rows, job.depth, filters, j, some,
                          products, false, j + some < width ? Ahead() : pixels_of(job, first + rows, rows));
          to_outputs<IsRow>(job, first, rows, left + j, some, products, budget, finish);
        }
      }
    }
  }
  return budget >= 0;
}

template <bool IsRow>
bool correlate(const Tiled& job, int64_t threads) {
  constexpr int count = IsRow ? kSpan : kSpan * kSpan;
  constexpr int64_t kSide = 128, kRun = IsRow ? 96 : 48;
  const int64_t columns = job.outputs.channels, stride = job.inputs.channels * job.filters.taps, size = columns * stride;
  // Where the blocks of channels are too few to share, each thread also takes a slice of the tiles.
  const int64_t blocks = steps(job.depth, kSide) * steps(columns, kSide);
  int64_t slices = 1;
  while (slices * blocks % threads && slices * blocks < 4 * threads && slices < job.tiles) ++slices;
  const Scratch others((slices - 1) * size);
  if (!others.data) return false;
  bool is_sound = true;
#pragma omp parallel for collapse(3) num_threads(threads) reduction(&& : is_sound)
  for (int64_t slice = 0; slice < slices; ++slice)
    for (int64_t o = 0; o < columns; o += kSide)
      for (int64_t c = 0; c < job.depth; c += kSide) {
        const int64_t rows = std::min(kSide, job.depth - c), width = std::min(kSide, columns - o);
        const int64_t begin = job.tiles * slice / slices, end = job.tiles * (slice + 1) / slices;
        const int64_t run = steps(end - begin, steps(end - begin, kRun));
        Planes sums{nullptr, rows, width}, inputs{nullptr, run, rows}, outputs{nullptr, run, steps(width, kWidth) * kWidth};
        const Room memory(count, sums, inputs, outputs);
        for (int64_t first = begin; memory.data && first < end; first += run) {
          const int64_t depth = std::min(run, end - first);
          from_images<IsRow, true>(job, first, depth, c, rows, inputs);
          from_images<IsRow, false>(job, first, depth, o, width, outputs);
          multiply_planes(count, {inputs.data, inputs.stride(), 1, rows}, rows, depth, outputs, 0, width, sums,
                          first > begin, pixels_of(job, first + depth, depth));
        }
        float* filters = slice ? others.data + (slice - 1) * size : job.filters.data;
        is_sound = is_sound && memory.data && to_filters<IsRow>(job, sums, c, filters + o * stride);
      }
  for (int64_t slice = 1; is_sound && slice < slices; ++slice)
    for (int64_t i = 0; i < size; i += kLanes) at(job.filters.data + i) += at(others.data + (slice - 1) * size + i);
  return is_sound;
}

// Whether some filter may count or sum: all its taps have one sign, or are whole numbers. A module may
// compare such results for equality, and this method would round them.
bool has_exact_filter(const Convolution& job, const float* taps) {
  // A filter whose first weights are neither needs no further look.
  for (int64_t o = 0; o < job.outputs; ++o, taps += job.channels * job.taps.area()) {
    float least = taps[0], most = taps[0];
#pragma omp simd reduction(min : least) reduction(max : most)
    for (int i = 0; i < 48; ++i) least = std::min(least, taps[i]), most = std::max(most, taps[i]);
    if (least >= 0 || most <= 0 || (least == __builtin_floorf(least) && most == __builtin_floorf(most))) return true;
  }
  return false;
}

}  // namespace

// Both take what those of direct.cpp do, and return whether what they have written can be trusted.
extern "C" int sweep_tiles(const Convolution* given, float* source, float* filters, float* result,
                           const Epilogue* epilogue, int64_t is_backward, int64_t threads) {
  if (has_exact_filter(*given, filters)) return false;
  const Tiled job(*given, source, filters, result, is_backward);
  return (job.height() == 1 ? convolve<true> : convolve<false>)(job, *epilogue, threads);
}

extern "C" int correlate_tiles(const Convolution* given, float* images, float* gradient, float* of_filters,
                               int64_t threads) {
  const Tiled job(*given, images, of_filters, gradient, false);
  return (job.height() == 1 ? correlate<true> : correlate<false>)(job, threads);
}
