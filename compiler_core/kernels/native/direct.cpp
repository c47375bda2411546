// Convolutions of any geometry, as matrix products that read the pixels where they lie.
//
// Padding is a row of zeros, which would turn an infinite factor into NaN. So each routine returns
// whether its results are finite, and otherwise torch does the work again.
#include "convolution.h"

namespace {

struct Tap {
  int64_t number;
  Pair offset;
};

// A grid of positions that all use the same taps. Position q reads pixel q * step + offset, and
// writes pixel q * spacing + first.
struct Sweep {
  Pair source, target, count, step, spacing, first;
  std::vector<Tap> taps;
  int64_t abreast = 1;  // images whose positions take turns: one, or all

  // How far below a position the lowest tap reads.
  int64_t reach() const { return taps.empty() ? 0 : std::max<int64_t>({taps[0].offset.down, taps.back().offset.down, 0}); }
};

std::vector<Sweep> forward_sweeps(const Convolution& job) {
  Sweep sweep{job.inputs, job.results, job.results, job.stride, {1, 1}, {0, 0}};
  for (int64_t tap = 0; tap < job.taps.area(); ++tap)
    sweep.taps.push_back({tap, {tap / job.taps.across * job.dilation.down - job.padding.down,
                                tap % job.taps.across * job.dilation.across - job.padding.across}});
  return {sweep};
}

// Pixels that are a stride apart have been read by the same taps.
std::vector<Sweep> backward_sweeps(const Convolution& job) {
  const auto taps = forward_sweeps(job)[0].taps;
  // Where there is one result, no tap meets another.
  const auto period = [&](int64_t Pair::*axis) {
    const int64_t beyond = job.inputs.*axis + job.padding.*axis + job.taps.*axis * job.dilation.*axis;
    return job.results.*axis > 1 ? job.stride.*axis : beyond;
  };
  const int64_t down = period(&Pair::down), across = period(&Pair::across);
  std::vector<Sweep> sweeps;
  for (int64_t y = 0; y < std::min(down, job.inputs.down); ++y)
    for (int64_t x = 0; x < std::min(across, job.inputs.across); ++x) {
      const Pair count = {steps(job.inputs.down - y, down), steps(job.inputs.across - x, across)};
      sweeps.push_back({job.results, job.inputs, count, {1, 1}, {down, across}, {y, x}});
      for (const auto& [number, offset] : taps)
        if ((y - offset.down) % down == 0 && (x - offset.across) % across == 0)
          sweeps.back().taps.push_back({number, {(y - offset.down) / down, (x - offset.across) / across}});
    }
  return sweeps;
}

// Where `Size` positions in a row read and write, in floats. Those past `end` repeat the last.
template <int Size>
struct Places {
  int64_t down[Size], across[Size], source[Size], target[Size];

  Places(const Sweep& s, int64_t position, int64_t end, int64_t source_width, int64_t target_width) {
    const int64_t pixel = position / s.abreast;
    int64_t n = pixel / s.count.area() + position % s.abreast, y = pixel / s.count.across % s.count.down;
    for (int64_t i = 0, x = pixel % s.count.across; i < Size; ++i) {
      down[i] = y * s.step.down, across[i] = x * s.step.across;
      source[i] = ((n * s.source.down + down[i]) * s.source.across + across[i]) * source_width;
      const int64_t row = n * s.target.down + y * s.spacing.down + s.first.down;
      target[i] = (row * s.target.across + x * s.spacing.across + s.first.across) * target_width;
      if (position + i + 1 >= end || (s.abreast > 1 && ++n < s.abreast)) continue;
      if (s.abreast > 1) n = 0;
      if (++x == s.count.across)
        if (x = 0; ++y == s.count.down) y = 0, ++n;
    }
  }

  // What the positions that follow will read and write.
  Ahead ahead(const Sweep& s, float* pixels, int64_t source_width, float* results, int64_t target_width,
              float* residual = nullptr) const {
    const int64_t read = Size * s.step.area() * source_width, written = Size * s.spacing.across * target_width;
    const int64_t from = source[0] + s.reach() * s.source.across * source_width + read, to = target[0] + written;
    return {{pixels + from, results + to, residual + to}, {read, written, residual ? written : 0}};
  }

  void read_by(const Sweep& s, const Tap tap, float* pixels, int64_t width, float* zeros, float** found) const {
    const int64_t offset = (tap.offset.down * s.source.across + tap.offset.across) * width;
    const uint64_t height = s.source.down, length = s.source.across;
#pragma omp simd
    for (int i = 0; i < Size; ++i) {
      const bool is_inside = (down[i] + tap.offset.down < height) & (across[i] + tap.offset.across < length);
      found[i] = is_inside ? pixels + offset + source[i] : zeros;
    }
  }
};

constexpr int kPositions = 24;  // which tiles of either height fill

// Some columns of one group, for some of its channels. `packed` is (taps, channels, whole vectors).
struct Panel {
  float *packed, *zeros;
  int64_t column, width, channel, channels;
  bool goes_on, ends;
};

// Between blocks of channels, the sums wait in the result.
__attribute__((noinline)) void carry(const Panel& panel, float* sums, int64_t stride, float* result,
                                     const int64_t* targets, int64_t count) {
  for (int64_t r = 0; r < count; ++r)
    for (int64_t j = 0; j < panel.width; j += kLanes) {
      if (panel.goes_on) at(sums + r * stride + j) += load(result + targets[r] + j, panel.width - j);
      if (!panel.ends) store(result + targets[r] + j, panel.width - j, at(sums + r * stride + j));
    }
}

// With `IsDepthwise`, each column has a channel of its own. Returns zeros if the results are finite.
template <int Vectors, bool IsDepthwise>
__attribute__((noinline)) Vector convolve_strip(const Panel panel, const std::vector<Tap>& taps, float* const* pixels,
                                                float* result, const int64_t* targets, int64_t count, Finish& finish,
                                                Ahead& ahead) {
  constexpr int kHeight = 2 * Vectors > kVectors ? 6 : 8, kLength = Vectors * kLanes;
  const int64_t rest = panel.width - kLength + kLanes;
  const auto is_padding = [&](float* row) { return row == panel.zeros; };
  Vector check = {};
  for (int64_t top = 0; top < count; top += kHeight) {
    ahead.go_on();
    Vector sums[kHeight][Vectors] = {};
#pragma GCC unroll 32
    for (int i = 0; i < kHeight * Vectors; ++i)
      __builtin_prefetch(result + targets[top + i / Vectors] + i % Vectors * kLanes, 1);
    float* const* rows = pixels + top;
    for (const Tap& tap : taps) {
      float *factors[kHeight], *weights = panel.packed + tap.number * panel.channels * kLength;
#pragma GCC unroll 8
      for (int r = 0; r < kHeight; ++r) factors[r] = rows[r];
      rows += kPositions;
      // The very first tile skips no padding, so that any factor which is not finite shows.
      if (!IsDepthwise && targets[top] && std::all_of(factors, factors + kHeight, is_padding)) continue;
      int64_t c = panel.channel;
      do {
        Vector values[Vectors];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) values[v] = at(weights + v * kLanes);
#pragma GCC unroll 32
        for (int i = 0; i < kHeight * Vectors; ++i) {
          const int r = i / Vectors, v = i % Vectors;
          if constexpr (!IsDepthwise) sums[r][v] += factors[r][c] * values[v];
          else sums[r][v] += load(factors[r] + c + v * kLanes, v < Vectors - 1 ? kLanes : rest) * values[v];
        }
        weights += kLength;
      } while (!IsDepthwise && ++c < panel.channel + panel.channels);
    }
    float found[kHeight][kLength];
#pragma GCC unroll 32
    for (int i = 0; i < kHeight * Vectors; ++i) at(found[0] + i * kLanes) = sums[i / Vectors][i % Vectors];
    const int64_t height = std::min<int64_t>(kHeight, count - top);
    if (panel.goes_on || !panel.ends) carry(panel, found[0], kLength, result, targets + top, height);
    if (panel.ends) check += finish(found[0], kLength, targets + top, height, panel.column, panel.width);
  }
  return check;
}

template <bool IsDepthwise>
constexpr decltype(&convolve_strip<1, true>) kStrips[] = {
    convolve_strip<1, IsDepthwise>, convolve_strip<2, IsDepthwise>,
    convolve_strip<std::min(3, kVectors), IsDepthwise>, convolve_strip<kVectors, IsDepthwise>};

bool is_depthwise(const Convolution& job) { return job.channels * job.outputs == 1; }

// Waking a thread costs more than a little work.
int64_t threads_for(const Convolution& job, int64_t threads) {
  const int64_t vectors = is_depthwise(job) ? steps(job.groups, kLanes) : job.groups * steps(job.outputs, kLanes);
  return std::min(threads, steps(job.images * job.results.area() * job.taps.area() * job.channels * vectors, 1 << 13));
}

bool correlate_channels(const Convolution& job, float* images, float* gradient, float* of_filters, int64_t threads) {
  const Sweep sweep = forward_sweeps(job)[0];
  const int64_t taps = job.taps.area(), count = job.images * job.results.area(), width = job.groups;
  const int64_t pitch = steps(width, kLanes) * kLanes;
  std::vector<float> zeros(width), sums(threads * taps * pitch);
#pragma omp parallel for num_threads(threads)
  for (int64_t part = 0; part < threads; ++part) {
    constexpr int kRun = kLanes == 16 ? 24 : 12;  // whose gradients stay in registers
    std::vector<float*> pixels(taps * kRun);
    const int64_t end = count * (part + 1) / threads;
    for (int64_t position = count * part / threads; position < end; position += kRun) {
      const Places<kRun> places(sweep, position, end, width, width);
      for (int64_t tap = 0; tap < taps; ++tap)
        places.read_by(sweep, sweep.taps[tap], images, width, zeros.data(), &pixels[tap * kRun]);
      Ahead ahead = places.ahead(sweep, images, width, gradient, width);
      ahead.spread_over(pitch / kLanes);
      for (int64_t c = 0; c < width; c += kLanes) {
        ahead.go_on();
        Vector factors[kRun];
#pragma GCC unroll 24
        for (int i = 0; i < kRun; ++i)
          factors[i] = load(position + i < end ? gradient + places.target[i] + c : zeros.data(), width - c);
        for (int64_t tap = 0; tap < taps; ++tap) {
          Vector totals[4] = {};
#pragma GCC unroll 24
          for (int i = 0; i < kRun; ++i) totals[i % 4] += factors[i] * load(pixels[tap * kRun + i] + c, width - c);
          at(&sums[(part * taps + tap) * pitch + c]) += totals[0] + totals[1] + (totals[2] + totals[3]);
        }
      }
    }
  }
  float check = 0;
  for (int64_t c = 0; c < width; ++c)
    for (int64_t tap = 0; tap < taps; ++tap) {
      float total = 0;
      for (int64_t part = 0; part < threads; ++part) total += sums[(part * taps + tap) * pitch + c];
      of_filters[c * taps + tap] = total, check += total * 0;
    }
  return check == 0;
}

// Whether going backward would leave most lanes idle, as the three colours of a generated image do.
bool is_narrow(const Convolution& job, int64_t threads) {
  const bool is_plain = job.groups == 1 && job.dilation.area() == 1 && job.images >= threads;
  const bool overlaps = job.taps.down >= job.stride.down && job.taps.across >= job.stride.across;
  return is_plain && overlaps && 4 * job.channels <= kLanes && job.taps.area() > 1 && job.outputs >= 16;
}

// Multiplies each pixel by all taps at once, and adds each row of its patch to a padded image.
bool scatter(const Convolution& job, float* source, float* filters, float* result, const Epilogue& epilogue,
             int64_t threads) {
  const int64_t taps = job.taps.area(), channels = job.channels, run = job.taps.across * channels;
  const int64_t width = steps(taps * channels, kLanes) * kLanes, count = job.results.area();
  const int64_t pitch = (job.inputs.across + 2 * job.padding.across + job.taps.across) * channels + kLanes;
  const int64_t area = (job.inputs.down + 2 * job.padding.down + job.taps.down) * pitch;
  const int64_t packed = steps(width, kWidth) * kWidth * job.outputs, each = area + kStrip * width + kLanes;
  Scratch memory(packed + threads * each);
  if (!memory.data) return false;
  float* panels = memory.take(packed);
  std::fill_n(panels, packed, 0);
  for (int64_t o = 0; o < job.outputs; ++o)
    for (int64_t j = 0; j < taps * channels; ++j)
      panels[(j / kWidth * job.outputs + o) * kWidth + j % kWidth] = filters[(o * channels + j % channels) * taps + j / channels];
  Finish finish(epilogue, result, channels);
  bool is_sound = true;
#pragma omp parallel for num_threads(threads) reduction(&& : is_sound)
  for (int64_t part = 0; part < threads; ++part) {
    float *padded = memory.next + part * each, *patches = padded + area;
    std::vector<int64_t> places(job.inputs.across);
    Vector check = {};
    for (int64_t n = part; n < job.images; n += threads) {
      std::fill_n(padded, area, 0);
      for (int64_t first = 0; first < count; first += kStrip) {
        const int64_t height = std::min(kStrip, count - first);
        for (int64_t r = 0; r < height; r += kRows)
          for (int64_t j = 0; j < width; j += kWidth)
            any_tile({source + (n * count + first + r) * job.outputs, 0, job.outputs, 1}, std::min<int64_t>(kRows, height - r),
                     panels + j * job.outputs, job.outputs, std::min<int64_t>(kWidth, width - j), nullptr, 0,
                     patches + r * width + j, width);
        for (int64_t r = 0; r < height; ++r) {
          const int64_t y = (first + r) / job.results.across, x = (first + r) % job.results.across;
          float* corner = padded + y * job.stride.down * pitch + x * job.stride.across * channels;
          for (int64_t row = 0; row < job.taps.down; ++row)
            for (int64_t j = 0; j < run; j += kLanes)
              at(corner + row * pitch + j) += load(patches + r * width + row * run + j, run - j);
        }
      }
      for (int64_t y = 0; y < job.inputs.down; ++y) {
        for (int64_t x = 0; x < job.inputs.across; ++x)
          places[x] = ((n * job.inputs.down + y) * job.inputs.across + x) * channels;
        float* sums = padded + (y + job.padding.down) * pitch + job.padding.across * channels;
        check += finish(sums, channels, places.data(), job.inputs.across, 0, channels);
      }
    }
    is_sound = is_sound && is_finite(check);
  }
  return is_sound;
}

}  // namespace

// With `is_backward`, `source` has the shape of the results, and `result` that of the inputs.
extern "C" int sweep_pixels(const Convolution* given, float* source, float* filters, float* result,
                            const Epilogue* epilogue, int64_t is_backward, int64_t threads) {
  const Convolution job = *given;
  if (is_backward && is_narrow(job, threads)) return scatter(job, source, filters, result, *epilogue, threads);
  auto sweeps = is_backward ? backward_sweeps(job) : forward_sweeps(job);
  // Filters of one channel each are one group with a depth of 1.
  const bool is_flat = is_depthwise(job);
  const int64_t groups = is_flat ? 1 : job.groups, inner = is_backward ? job.outputs : job.channels;
  const int64_t columns = (job.outputs + job.channels - inner) * job.groups / groups, pitch = inner * job.groups;
  const int64_t taps = job.taps.area(), widest = steps(steps(columns, kLanes), steps(columns, kWidth)) * kLanes;
  const int64_t each = steps(columns, widest), panels = each * groups;
  threads = threads_for(job, threads);
  Finish finish(*epilogue, result, columns * groups);
  // A block of packed filters stays in the second-level cache while all positions pass.
  const int64_t most = std::max<int64_t>(kBlock / std::min<int64_t>(2, each) / widest / taps / kLanes, 1) * kLanes;
  const int64_t deepest = std::min(inner, steps(steps(inner, steps(inner, most)), kLanes) * kLanes);
  const int64_t size = deepest * taps * widest, at_once = std::max<int64_t>(kBlock / size, 1);
  const int64_t across = is_flat ? 1 : threads_across(threads, job.images * job.results.area(), panels, 32);
  const int64_t down = threads / across;
  // In small images many taps fall on the padding. A tile of one pixel from several images can skip them.
  const bool is_abreast = !is_flat && job.results.area() <= 64 && job.padding.down + job.padding.across;
  for (Sweep& sweep : sweeps) sweep.abreast = is_abreast ? job.images : 1;
  // Several sweeps read the same pixels, so they take turns on bands that stay in the cache.
  const int64_t bands = sweeps.size() > 1 ? steps(job.images * job.results.area() * pitch, down * kBlock / 4) : 1;
  const bool looks_ahead = !is_abreast && deepest == inner && panels <= at_once && across == 1;
  std::vector<float> zeros(pitch);
  bool is_sound = true;
#pragma omp parallel for num_threads(threads) reduction(&& : is_sound)
  for (int64_t part = 0; part < threads; ++part) {
    const Scratch memory(size * std::min(at_once, panels));
    if (!memory.data) {
      is_sound = false;
      continue;
    }
    std::vector<float*> pixels(taps * kPositions);
    std::vector<Panel> block;
    Vector check = {};
    const int64_t last = panels * (part / down + 1) / across;
    for (int64_t first = panels * (part / down) / across; first < last; first += at_once)
      for (int64_t c = 0; c < inner; c += deepest) {
        block.clear();
        for (int64_t number = first; number < std::min(first + at_once, last); ++number) {
          const int64_t group = number / each, j = number % each * widest, column = group * columns + j;
          const int64_t width = std::min(widest, columns - j), depth = std::min(deepest, inner - c);
          const Filters own{filters + group * inner * columns * taps, job.channels, taps, is_backward && !is_flat};
          float* packed = memory.data + block.size() * size;
          own.pack(c, depth, j, width, packed);
          block.push_back({packed, zeros.data(), column, width, is_flat ? j : group * inner + c, depth, c > 0, c + depth == inner});
        }
        for (size_t turn = 0; turn < bands * sweeps.size(); ++turn) {
          const Sweep& sweep = sweeps[turn % sweeps.size()];
          const int64_t count = job.images * sweep.count.area(), share = steps(count, down * bands * 6) * 6;
          const int64_t band = part % down * bands + turn / sweeps.size(), end = std::min(count, (band + 1) * share);
          for (int64_t position = band * share; position < end; position += kPositions) {
            const Places<kPositions> places(sweep, position, end, pitch, columns * groups);
            for (size_t tap = 0; tap < sweep.taps.size(); ++tap)
              places.read_by(sweep, sweep.taps[tap], source, pitch, zeros.data(), &pixels[tap * kPositions]);
            Ahead ahead;  // only where one block has all the filters, since then the pixels decide
            if (looks_ahead) {
              ahead = places.ahead(sweep, source, pitch, result, columns * groups, epilogue->residual);
              ahead.spread_over(panels * kPositions / (2 * widest > kWidth ? 6 : 8));
            }
            for (const Panel& panel : block)
              check += (is_flat ? kStrips<true> : kStrips<false>)[(panel.width - 1) / kLanes](
                  panel, sweep.taps, pixels.data(), result + panel.column, places.target,
                  std::min<int64_t>(kPositions, end - position), finish, ahead);
          }
        }
      }
    is_sound = is_sound && is_finite(check);
  }
  return is_sound;
}

extern "C" int correlate_pixels(const Convolution* given, float* images, float* gradient, float* of_filters,
                                int64_t threads) {
  constexpr int kRun = 192, kPitch = kStrip + kLanes;
  const Convolution job = *given;
  threads = threads_for(job, threads);
  if (is_depthwise(job)) return correlate_channels(job, images, gradient, of_filters, threads);
  const Sweep sweep = forward_sweeps(job)[0];
  const int64_t taps = job.taps.area(), rows = taps * job.channels, count = job.images * job.results.area();
  // A thread with positions of its own needs sums of its own, which many positions repay.
  const int64_t slices = std::clamp<int64_t>(count / (2 * rows), 1, threads);
  const int64_t parts = steps(threads, slices), strips = steps(rows, kStrip), size = rows * job.outputs;
  const int64_t each = kBlock + kRun * kPitch;
  Scratch memory(slices * (parts * each + job.groups * size));
  if (!memory.data) return false;
  float *own = memory.take(slices * parts * each), *sums = memory.next;  // (slices, groups, taps, channels, outputs)
  const int64_t widest = kBlock / kRun, pitch = job.outputs * job.groups;
  std::vector<float> zeros(job.channels * job.groups);
#pragma omp parallel for collapse(2) num_threads(threads)
  for (int64_t slice = 0; slice < slices; ++slice)
    for (int64_t part = 0; part < parts; ++part) {
      float *panels = own + (slice * parts + part) * each, *strip = panels + kBlock, *pixels[kRun];
      const int64_t begin = count * slice / slices, end = count * (slice + 1) / slices;
      const int64_t first = job.groups * strips * part / parts, last = job.groups * strips * (part + 1) / parts;
      for (int64_t j = 0; j < job.outputs; j += widest)
        for (int64_t position = begin; position < end; position += kRun) {
          const int64_t depth = std::min<int64_t>(kRun, end - position), width = std::min(widest, job.outputs - j);
          const Places<kRun> places(sweep, position, end, zeros.size(), pitch);
          Ahead ahead = parts == 1 ? places.ahead(sweep, images, zeros.size(), gradient, pitch) : Ahead{};
          ahead.spread_over(job.groups * steps(rows, kRows) * steps(width, kWidth));
          for (int64_t number = first; number < last; ++number) {
            const int64_t group = number / strips, top = number % strips * kStrip, height = std::min(kStrip, rows - top);
            if (number == first || top == 0)
              pack({gradient + position * pitch + group * job.outputs + j, 0, pitch, 1}, depth, width, panels);
            for (int64_t done = 0, length; done < height; done += length) {
              const int64_t c = (top + done) % job.channels, channel = group * job.channels + c;
              length = std::min(height - done, job.channels - c);
              places.read_by(sweep, sweep.taps[(top + done) / job.channels], images, zeros.size(), zeros.data(), pixels);
              for (int64_t k = 0; k < depth; ++k)
                for (int64_t i = 0; i < length; i += kLanes)
                  at(strip + k * kPitch + done + i) = load(pixels[k] + channel + i, length - i);
            }
            for (int64_t r = 0; r < height; r += kRows)
              for (int64_t c = 0; c < width; c += kWidth) {
                ahead.go_on();
                float* to = sums + (slice * job.groups + group) * size + (top + r) * job.outputs + j + c;
                any_tile({strip + r, 0, 1, kPitch}, std::min<int64_t>(kRows, height - r), panels + c * depth, depth,
                         std::min<int64_t>(kWidth, width - c), position > begin ? to : nullptr, job.outputs, to, job.outputs);
              }
          }
        }
    }
  bool is_sound = true;
#pragma omp parallel for collapse(2) num_threads(threads) reduction(&& : is_sound)
  for (int64_t group = 0; group < job.groups; ++group)
    for (int64_t o = 0; o < job.outputs; o += kLanes) {
      const int64_t lanes = std::min<int64_t>(kLanes, job.outputs - o);
      float square[kLanes][kLanes] = {};
      Vector check = {};
      for (int64_t k = 0, c = 0, tap = 0; k < rows; k += kLanes) {
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, rows - k); ++i) {
          Vector total = {};
          for (int64_t slice = 0; slice < slices; ++slice)
            total += load(sums + (slice * job.groups + group) * size + (tap * job.channels + c) * job.outputs + o, lanes);
          at(square[i]) = total, check += total * 0;
          if (++tap == taps) tap = 0, ++c;
        }
        float* to = of_filters + group * size + o * rows + k;
        transpose_part(square[0], kLanes, kLanes, kLanes, [&](int i) { return i < lanes ? to + i * rows : nullptr; }, rows - k);
      }
      is_sound = is_sound && is_finite(check);
    }
  return is_sound;
}
