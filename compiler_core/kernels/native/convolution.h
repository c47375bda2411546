// What the convolutions share. Images are float32 (N, H, W, C), and filters are
// (O, C / groups, taps down, taps across), as torch holds them.
#pragma once

#include <vector>

#include "activations.h"
#include "gemm.h"
#include "scratch.h"

namespace {

struct Pair {
  int64_t down, across;

  int64_t area() const { return down * across; }
};

// As sweeps.py lays it out. `channels` and `outputs` are those of one group.
struct Convolution {
  int64_t images, groups, channels, outputs;
  Pair inputs, results, taps, stride, padding, dilation;
};

// Returns among how many threads the blocks of columns are shared. The others share the rows, and each
// of those prepares all its filters, which costs as much as `preparing` rows do.
int64_t threads_across(int64_t threads, int64_t rows, int64_t blocks, int64_t preparing) {
  const auto cost = [&](int64_t across) {
    return (steps(blocks, across) + 0.25) * steps(rows, threads / across) + steps(blocks, across) * preparing;
  };
  int64_t best = 1;
  for (int64_t across = 2; across <= threads; ++across)
    if (threads % across == 0 && cost(across) < cost(best)) best = across;
  return best;
}

bool is_finite(Vector zeros) {
  bool found = true;
  for (int lane = 0; lane < kLanes; ++lane) found &= zeros[lane] == 0;
  return found;
}

// As sweeps.py lays it out. Each address may be null.
struct Epilogue {
  float *bias, *statistics, *residual;
  Activation activation;
  float eps;
};

// Takes sums on, while they are in the cache: the bias, a batch norm, a residual, and an activation.
class Finish {
 public:
  // The statistics are rows of the mean, the variance, the weight and the bias.
  Finish(const Epilogue given, float* result, int64_t channels)
      : scale_(channels + kLanes, 1), shift_(channels + kLanes), result_(result), residual_(given.residual),
        activation_(given.activation) {
    const float *bias = given.bias, *rows = given.statistics, eps = given.eps;
    if (bias) std::copy_n(bias, channels, shift_.data());
    for (int64_t c = 0; rows && c < channels; ++c) {
      scale_[c] = rows[2 * channels + c] / __builtin_sqrtf(rows[channels + c] + eps);
      shift_[c] = (shift_[c] - rows[c]) * scale_[c] + rows[3 * channels + c];
    }
  }

  // Stores some columns of `count` rows of sums at `places` in the result. Returns zeros if they are finite.
  __attribute__((noinline)) Vector operator()(float* sums, int64_t stride, const int64_t* places, int64_t count,
                                              int64_t column, int64_t width) {
    Vector check = {};
    float *result = result_ + column, *residual = residual_ ? residual_ + column : nullptr;
    const Activation activation = activation_;
    for (int64_t j = 0; j < width; j += kLanes) {
      const Vector scale = at(&scale_[column + j]), shift = at(&shift_[column + j]);
      for (int64_t r = 0; r < count; ++r) {
        if (places[r] < 0) continue;
        Vector x = at(sums + r * stride + j) * scale + shift;
        if (residual) x += load(residual + places[r] + j, width - j);
        check = Vector(Bits(check) | Bits(x * 0));
        store(result + places[r] + j, width - j, activation(x));
      }
    }
    return check;
  }

 private:
  std::vector<float> scale_, shift_;
  float *result_, *residual_;
  Activation activation_;
};

// Transposes a square of vectors, of which only a corner is read. Row i goes to `to(i)`, if that is not null.
template <class To>
inline void transpose_part(float* from, int64_t stride, int64_t rows, int64_t columns, To to, int64_t count = kLanes) {
  float square[kLanes][kLanes];
  const bool is_whole = rows >= kLanes && columns >= kLanes;
#pragma GCC unroll 1
  for (int i = 0; i < kLanes && !is_whole; ++i) at(square[i]) = i < rows ? load(from + i * stride, columns) : Vector{};
  transpose(is_whole ? from : square[0], is_whole ? stride : kLanes, square[0], kLanes);
#pragma GCC unroll 1
  for (int i = 0; i < kLanes; ++i)
    if (float* row = to(i)) store(row, count, at(square[i]));
}

// They are (O, channels, taps). A sum runs over the channels, or going backward, over O.
struct Filters {
  float* data;
  int64_t channels, taps;
  bool is_backward;

  // Into (taps, depth, width), with zeros after the last column up to a whole vector.
  void pack(int64_t first, int64_t depth, int64_t column, int64_t width, float* to) const {
    const int64_t length = steps(width, kLanes) * kLanes, stride = is_backward ? taps : channels * taps;
    const int64_t runs = is_backward ? depth : 1, rows = depth * taps / runs;
    for (int64_t run = 0; run < runs; ++run)
      for (int64_t j = 0; j < width; j += kLanes) {
        float* from = data + (column + j) * stride + (first + run) * (is_backward ? channels * taps : taps);
        int64_t k = 0, c = run, tap = 0;
        const auto next = [&](int) {
          float* row = k++ < rows ? to + (tap * depth + c) * length + j : nullptr;
          if (++tap == taps) tap = 0, ++c;
          return row;
        };
        if (stride == 1) at(next(0)) = load(from, width - j);
        while (k < rows) transpose_part(from + k, stride, width - j, rows - k, next);
      }
  }
};

// Fetches what will soon be read or written, bit by bit during the products, which hides the wait for it.
struct Ahead {
  float* places[3] = {};
  int64_t floats[3] = {};

  void spread_over(int64_t calls) {
    for (int64_t& count : floats) count = steps(count, 16 * calls) * 16;
  }

  void go_on() {
    for (int i = 0; i < 3; ++i)
#pragma GCC unroll 1
      for (int64_t done = 0; done < floats[i]; done += 16, places[i] += 16) __builtin_prefetch(places[i], 0, 2);
  }
};

}  // namespace
