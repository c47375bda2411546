// One direction of a GRU or an LSTM layer. Rows lie as in a PackedSequence: step after step, with the
// sequences that end first last. A step's gates are finished as soon as a tile has their sums.
#include <omp.h>

#include "functions.h"
#include "gemm.h"
#include "scratch.h"

namespace {

// All matrices are dense. Weights and biases hold the gates in torch's order.
struct Recurrence {
  int64_t gates, features, units, length, is_reversed, keeps;
  const int64_t* starts;  // the first row of each step, and the count of all rows
  float *inputs, *input_weights, *weights, *input_bias, *bias;
  float* kept;  // four gates a row. A GRU's fourth is the product that its reset gate scales
  // Each row's state before its step. Unless the pass `keeps` them, they have room for two steps.
  float *hidden, *cells;
  // The last states begin as the first. In the backward pass these three hold gradients.
  float *out, *last_hidden, *last_cells;
  float *of_gates, *of_bias;  // like `kept`, but `of_bias` has a row for each sequence

  bool is_lstm() const { return gates == 4; }
  int64_t time(int64_t step) const { return is_reversed ? length - 1 - step : step; }
  int64_t start(int64_t step) const { return starts[time(step)]; }
  int64_t rows(int64_t step) const {
    return step < 0 || step == length ? 0 : starts[time(step) + 1] - start(step);
  }
  int64_t state(int64_t step) const {
    return (keeps && step < length ? start(step) : step % 2 * starts[1]) * units;
  }
};

using Sums = float[kRows][4 * kLanes];

// Adds a product to some `Sums`. Batches are small, so a tile has just the rows that there are.
template <int Rows, int Vectors>
__attribute__((noinline)) void add_tile(float* a, int64_t stride, float* panel, int64_t depth,
                                        float* to) {
  Vector sums[Rows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i)
    sums[i / Vectors][i % Vectors] = at(to + (i / Vectors * 4 + i % Vectors) * kLanes);
  for (float* end = a + depth; a != end; ++a, panel += kWidth)
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i)
      sums[i / Vectors][i % Vectors] += a[i / Vectors * stride] * at(panel + i % Vectors * kLanes);
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i)
    at(to + (i / Vectors * 4 + i % Vectors) * kLanes) = sums[i / Vectors][i % Vectors];
}

template <int... Index>
auto tile_for(int64_t rows, int64_t vectors, std::integer_sequence<int, Index...>) {
  static constexpr decltype(&add_tile<1, 1>) tiles[] = {
      add_tile<Index / kVectors + 1, Index % kVectors + 1>...};
  return tiles[(rows - 1) * kVectors + vectors - 1];
}

// The same, with panels that lie one after another.
void add_product(float* a, int64_t stride, int64_t rows, float* panels, int64_t depth, int64_t vectors,
                 float* to) {
  constexpr auto all = std::make_integer_sequence<int, kRows * kVectors>();
  for (int64_t v = 0; v < vectors; v += kVectors, panels += depth * kWidth)
    tile_for(rows, std::min<int64_t>(kVectors, vectors - v), all)(a, stride, panels, depth,
                                                                  to + v * kLanes);
}

// One thread's sequences and units. Threads that share sequences must meet after every step, so they
// do that only if each would have too few of its own to repay reading all the weights.
struct Share {
  int64_t top, bottom, left, right, across = 1;

  Share(const Recurrence& job, int64_t weights) {
    const int64_t threads = omp_get_num_threads(), thread = omp_get_thread_num(), rows = job.starts[1];
    const int64_t enough = std::clamp<int64_t>(weights >> 14, 1, 64);
    while (threads % across || (across < threads && rows * across < enough * threads)) ++across;
    const int64_t height = steps(rows, threads / across),
                  width = steps(job.units, across * kLanes) * kLanes;
    top = thread / across * height, bottom = top + height;
    left = std::min(job.units, thread % across * width), right = std::min(job.units, left + width);
  }

  void meet() const {
    if (across > 1) {
#pragma omp barrier
    }
  }

  // Cuts the thread's part of so many rows into tiles of nearly equal heights.
  template <class Work>
  void each_tile(int64_t rows, Work work) const {
    const int64_t count = std::min(bottom, rows) - top, tiles = steps(count, kRows);
    for (int64_t turn = 0, i = top; turn < tiles; ++turn) {
      const int64_t height = count / tiles + (turn < count % tiles);
      work(i, height);
      i += height;
    }
  }
};

// A block of the panels makes the gates of one vector of units, first from the inputs and then from
// the state. A GRU's candidate gets a sum from each: the order is candidate, reset, update, candidate.
struct Forward {
  const Recurrence& job;
  const int64_t units = job.units, columns = steps(job.gates, kVectors) * kWidth;
  const int64_t block = (job.features + units) * columns;
  const Share share{job, job.gates * units * (job.features + units)};
  const Scratch panels{steps(share.right - share.left, kLanes) * block};

  void pack_weights() const {
    for (int64_t j = share.left; j < share.right; j += kLanes)
      for (int64_t part = 0; part < 2 * job.gates; ++part) {
        const int64_t slot = part % job.gates, is_state = part / job.gates,
                      depth = is_state ? units : job.features;
        const int64_t gate = is_state || job.is_lstm() ? slot : (slot + 2) % 3;
        float* to = panels.data + (j - share.left) / kLanes * block + is_state * job.features * columns;
        pack({(is_state ? job.weights : job.input_weights) + (gate * units + j) * depth, 0, 1, depth},
             depth, std::min<int64_t>(kLanes, units - j),
             to + slot / kVectors * depth * kWidth + slot % kVectors * kLanes);
      }
  }

  // Sequences that begin at this step get their first state.
  void begin(int64_t step) const {
    const int64_t bytes = sizeof(float) * (share.right - share.left);
    for (int64_t i = std::max(share.top, job.rows(step - 1));
         i < std::min(share.bottom, job.rows(step)); ++i) {
      const int64_t own = i * units + share.left;
      std::memcpy(job.hidden + job.state(step) + own, job.last_hidden + own, bytes);
      if (job.is_lstm()) std::memcpy(job.cells + job.state(step) + own, job.last_cells + own, bytes);
    }
  }

  void advance(int64_t step, int64_t top, int64_t height, int64_t j) const {
    const int64_t units = this->units, count = units - j, row = job.start(step) + top,
                  going_on = job.rows(step + 1) - top;
    const int64_t own = top * units + j, now = job.state(step) + own, next = job.state(step + 1) + own;
    const bool is_lstm = job.is_lstm(), keeps = job.keeps;
    float *const kept = job.kept + row * 4 * units + j, *const out = job.out + row * units + j;
    float *const hidden = job.hidden, *const cells = job.cells;
    Vector bias[4];
    for (int gate = 0; gate < job.gates; ++gate) {
      const Vector first = load(job.input_bias + gate * units + j, count),
                   second = load(job.bias + gate * units + j, count);
      if (is_lstm || gate < 2) bias[gate + !is_lstm] = first + second;
      else bias[0] = first, bias[3] = second;
    }
    alignas(64) Sums sums;
    for (int64_t r = 0; r < height; ++r) {
      for (int gate = 0; gate < 4; ++gate) at(sums[r] + gate * kLanes) = bias[gate];
      for (int gate = 0; gate < 4 && keeps; ++gate)
        __builtin_prefetch(kept + (4 * r + gate) * units, 1);
      for (float* each : {out, hidden + next, cells + next}) __builtin_prefetch(each + r * units, 1);
    }
    float* const weights = panels.data + (j - share.left) / kLanes * block;
    add_product(job.inputs + row * job.features, job.features, height, weights, job.features, job.gates,
                sums[0]);
    add_product(hidden + now - j, units, height, weights + job.features * columns, units, job.gates,
                sums[0] + !is_lstm * kLanes);
    // In two loops, whose rows the processor can overlap.
    for (int64_t r = 0; r < height; ++r)
      for (int gate = !is_lstm; gate < 3 + is_lstm; ++gate) {
        Vector& sum = at(sums[r] + gate * kLanes);
        sum = is_lstm && gate == 2 ? hyperbolic_tangent(sum) : sigmoid(sum);
      }
    for (int64_t r = 0, i = 0; r < height; ++r, i += units) {
      const auto sum = [&](int gate) -> Vector& { return at(sums[r] + gate * kLanes); };
      Vector result;
      if (is_lstm) {
        const Vector cell = sum(1) * load(cells + now + i, count) + sum(0) * sum(2);
        store(r < going_on ? cells + next + i : job.last_cells + own + i, count, cell);
        result = sum(3) * hyperbolic_tangent(cell);
      } else {
        sum(0) = hyperbolic_tangent(sum(0) + sum(1) * sum(3));
        result = (load(hidden + now + i, count) - sum(0)) * sum(2) + sum(0);
      }
      for (int gate = 0; gate < 4 && keeps; ++gate)
        store(kept + 4 * i + gate * units, count, sum(gate));
      store(out + i, count, result);
      store(r < going_on ? hidden + next + i : job.last_hidden + own + i, count, result);
    }
  }

  void run() const {
    for (int64_t step = 0; step < job.length; ++step) {
      begin(step);
      share.meet();
      for (int64_t j = share.left; j < share.right; j += kLanes)
        share.each_tile(job.rows(step),
                        [&](int64_t i, int64_t height) { advance(step, i, height, j); });
    }
  }
};

// A block of the panels takes the gates' gradients back to a panel's width of the state.
struct Backward {
  const Recurrence& job;
  const int64_t units = job.units, block = job.gates * units * kWidth;
  const Share share{job, job.gates * units * units};
  const Scratch panels{steps(share.right - share.left, kWidth) * block};

  void pack_weights() const {
    pack({job.weights + share.left, 0, units, 1}, job.gates * units, share.right - share.left,
         panels.data);
  }

  // What `retreat` will need is on its way while the products are made.
  void fetch(int64_t row, int64_t left, int64_t right, int64_t gate) const {
    for (int64_t j = left; j < right; j += 16) {
      __builtin_prefetch(job.kept + (row * 4 + gate) * units + j);
      __builtin_prefetch(job.of_gates + (row * 4 + gate) * units + j, 1);
      if (gate < 2)
        __builtin_prefetch((gate ? job.out : job.is_lstm() ? job.cells : job.hidden) + row * units + j);
    }
  }

  // From the gradients of a step's results to those of its gates, for the sequence `i`.
  void retreat(int64_t row, int64_t i, int64_t left, int64_t right) const {
    const int64_t units = this->units;
    const bool is_lstm = job.is_lstm();
    float *const kept = job.kept + row * 4 * units, *const of_out = job.out + row * units;
    float* const state = (is_lstm ? job.cells : job.hidden) + row * units;
    float *const of_hidden = job.last_hidden + i * units, *const of_cells = job.last_cells + i * units;
    float *const of_gates = job.of_gates + row * 4 * units, *const of_bias =
                                                                job.of_bias + i * 4 * units;
    for (int64_t j = left; j < right; j += kLanes) {
      const int64_t count = right - j;
      const auto gate = [&](int which) { return load(kept + which * units + j, count); };
      const Vector of_result = load(of_out + j, count) + load(of_hidden + j, count),
                   before = load(state + j, count);
      Vector of[4];
      if (is_lstm) {
        const Vector input = gate(0), forget = gate(1), candidate = gate(2), output = gate(3);
        const Vector squashed = hyperbolic_tangent(forget * before + input * candidate);
        const Vector of_cell =
            load(of_cells + j, count) + of_result * output * (1 - squashed * squashed);
        of[0] = of_cell * candidate * input * (1 - input);
        of[1] = of_cell * before * forget * (1 - forget);
        of[2] = of_cell * input * (1 - candidate * candidate);
        of[3] = of_result * squashed * output * (1 - output);
        store(of_cells + j, count, of_cell * forget);
      } else {
        const Vector candidate = gate(0), reset = gate(1), update = gate(2);
        of[0] = of_result * (1 - update) * (1 - candidate * candidate);
        of[3] = of[0] * reset;
        of[1] = of[3] * gate(3) * (1 - reset);
        of[2] = of_result * (before - candidate) * update * (1 - update);
      }
      store(of_hidden + j, count, is_lstm ? Vector{} : of_result * gate(2));
      for (int which = 0; which < 4; ++which) {
        store(of_gates + which * units + j, count, of[which]);
        store(of_bias + which * units + j, count, load(of_bias + which * units + j, count) + of[which]);
      }
    }
  }

  // Adds what the gates of `step` owe to the state, and goes on to the gates of the step before.
  void go_back(int64_t step, int64_t top, int64_t height, int64_t left) const {
    const int64_t right = std::min(left + kWidth, share.right), vectors = steps(right - left, kLanes);
    const int64_t later = std::min(height, job.rows(step) - top),
                  earlier = std::min(height, job.rows(step - 1) - top);
    float* const of_hidden = job.last_hidden + top * units;
    float* const weights = panels.data + (left - share.left) / kWidth * block;
    alignas(64) Sums sums;
    for (int64_t r = 0; r < later; ++r)
      for (int64_t j = left; j < right; j += kLanes)
        at(sums[r] + j - left) = load(of_hidden + r * units + j, right - j);
    for (int64_t gate = 0, first = 4 - job.gates; gate < 4; ++gate) {
      for (int64_t r = 0; r < earlier; ++r) fetch(job.start(step - 1) + top + r, left, right, gate);
      if (later > 0 && gate >= first)
        add_product(job.of_gates + ((job.start(step) + top) * 4 + gate) * units, 4 * units, later,
                    weights + (gate - first) * units * kWidth, units, vectors, sums[0]);
    }
    for (int64_t r = 0; r < later; ++r)
      for (int64_t j = left; j < right; j += kLanes)
        store(of_hidden + r * units + j, right - j, at(sums[r] + j - left));
    for (int64_t r = 0; r < earlier; ++r) retreat(job.start(step - 1) + top + r, top + r, left, right);
  }

  void run() const {
    for (int64_t step = job.length; step >= 0; --step) {
      for (int64_t j = share.left; j < share.right; j += kWidth)
        share.each_tile(std::max(job.rows(step), job.rows(step - 1)),
                        [&](int64_t i, int64_t height) { go_back(step, i, height, j); });
      share.meet();
    }
  }
};

template <class Pass>
int run(const Recurrence& job, int64_t threads) {
  int has_failed = 0;
#pragma omp parallel num_threads(threads)
  {
    const Pass pass{job};
    if (pass.panels.data) pass.pack_weights();
#pragma omp atomic
    has_failed |= !pass.panels.data;
#pragma omp barrier
    if (!has_failed) pass.run();
  }
  return has_failed;
}

}  // namespace

// Returns whether it has run out of memory. Each sum has the same order however many threads run.
extern "C" int recur(const Recurrence* job, int64_t is_backward, int64_t threads) {
  return is_backward ? run<Backward>(*job, threads) : run<Forward>(*job, threads);
}
