// The recurrence of one direction of a GRU or an LSTM layer. Rows lie as in a PackedSequence: step
// after step, with the sequences that end first last.
#include <omp.h>

#include "functions.h"
#include "panels.h"

namespace {

constexpr int64_t kBatch = 8 * kRows;  // the rows that pass over a gate's panel at a time
constexpr int64_t kCachedWeights = 1 << 17;

// All matrices are dense. Those of the gates hold them side by side, in torch's order.
struct Recurrence {
  int64_t gates, units, length, is_reversed, keeps;
  const int64_t* starts;  // the first row of each step, and the count of all rows
  float *weights, *bias;  // the bias is that of a GRU's candidate, which the reset gate scales
  float* inputs;          // the inputs' products and the other biases, which become the gates
  // Each row's state before its step. `cells` are an LSTM's, or else the candidate's product.
  // Unless the pass `keeps` them for the backward one, they have room for two steps.
  float *hidden, *cells;
  float *out, *last_hidden, *last_cells;  // the last two begin as the first state
  float *of_gates, *of_bias;              // four gates wide. `of_bias` has a row for each sequence

  int64_t time(int64_t step) const { return is_reversed ? length - 1 - step : step; }
  int64_t start(int64_t step) const { return starts[time(step)]; }
  int64_t rows(int64_t step) const { return step < 0 || step == length ? 0 : starts[time(step) + 1] - start(step); }
  int64_t state(int64_t step) const { return (keeps && step < length ? start(step) : step % 2 * starts[1]) * units; }
};

// One thread's sequences and units. Threads that share sequences meet after every step, so they do
// that only if the weights would not fit each one's cache, or if there are few sequences.
struct Share {
  int64_t top, bottom, left, right;
  bool meets;

  explicit Share(const Recurrence& job) {
    const int64_t threads = omp_get_num_threads(), thread = omp_get_thread_num(), rows = job.starts[1];
    const int64_t panels = steps(job.units, kWidth), weights = job.gates * job.units * job.units;
    const auto cost = [&](int64_t across) {
      const int64_t tiles = steps(steps(rows, threads / across), kRows) * steps(panels, across);
      return tiles * ((across > 1 ? 11 : 10) + (weights > across * kCachedWeights ? 2 : 0));
    };
    int64_t across = 1;
    for (int64_t count = 2; count <= threads; ++count)
      if (threads % count == 0 && cost(count) < cost(across)) across = count;
    const int64_t height = steps(rows, threads / across), width = steps(panels, across) * kWidth;
    top = thread / across * height, bottom = top + height, meets = across > 1;
    left = std::min(job.units, thread % across * width), right = std::min(job.units, left + width);
  }

  void meet() const {
    if (meets) {
#pragma omp barrier
    }
  }
};

// Packs a thread's columns of each gate's weights, or of their transpose, one gate after another.
struct Panels {
  const int64_t size;
  Scratch scratch;

  Panels(const Recurrence& job, const Share& share, bool is_transposed)
      : size(rounded_up(share.right - share.left, kWidth) * job.units), scratch(job.gates * size + 1) {
    for (int64_t gate = 0; gate < job.gates && scratch.data; ++gate) {
      const Matrix weights{job.weights + gate * job.units * job.units, 0, is_transposed ? 1 : job.units,
                           is_transposed ? job.units : 1};
      pack(from(weights, 0, share.left), job.units, share.right - share.left, scratch.data + gate * size);
    }
  }
};

// Sequences that begin at this step get their first state.
void begin(const Recurrence& job, const Share& share, int64_t step) {
  const int64_t bytes = sizeof(float) * (share.right - share.left);
  for (int64_t i = std::max(share.top, job.rows(step - 1)); i < std::min(share.bottom, job.rows(step)); ++i) {
    const int64_t own = i * job.units + share.left;
    std::memcpy(job.hidden + job.state(step) + own, job.last_hidden + own, bytes);
    if (job.gates == 4) std::memcpy(job.cells + job.state(step) + own, job.last_cells + own, bytes);
  }
}

// `products` are those of the sequence `i` with the weights of the units from `left` on.
inline void advance(const Recurrence& job, int64_t step, int64_t i, int64_t left, int64_t right, float* products) {
  const int64_t units = job.units, row = job.start(step) + i;
  const int64_t now = job.state(step) + i * units, next = job.state(step + 1) + i * units;
  const bool goes_on = i < job.rows(step + 1), keeps = job.keeps, is_lstm = job.gates == 4;
  float *const inputs = job.inputs + row * job.gates * units, *const out = job.out + row * units;
  float *const cells = job.cells + now, *const next_cells = goes_on ? job.cells + next : job.last_cells + i * units;
  float *const hidden = job.hidden + now, *const next_hidden = goes_on ? job.hidden + next : job.last_hidden + i * units;
  for (int64_t j = left; j < right; j += kLanes, products += kLanes) {
    const int64_t count = right - j;
    const auto sum = [&](int gate) { return load(inputs + gate * units + j, count) + at(products + gate * kWidth); };
    Vector gates[4] = {sigmoid(sum(0)), sigmoid(sum(1))}, result;
    if (is_lstm) {
      gates[2] = hyperbolic_tangent(sum(2)), gates[3] = sigmoid(sum(3));
      const Vector cell = gates[1] * load(cells + j, count) + gates[0] * gates[2];
      store(next_cells + j, count, cell);
      if (keeps) store(inputs + 3 * units + j, count, gates[3]);
      result = gates[3] * hyperbolic_tangent(cell);
    } else {
      const Vector product = at(products + 2 * kWidth) + load(job.bias + j, count);
      gates[2] = hyperbolic_tangent(load(inputs + 2 * units + j, count) + gates[0] * product);
      if (keeps) store(cells + j, count, product);
      result = (load(hidden + j, count) - gates[2]) * gates[1] + gates[2];
    }
    for (int gate = 0; gate < 3 && keeps; ++gate) store(inputs + gate * units + j, count, gates[gate]);
    store(out + j, count, result);
    store(next_hidden + j, count, result);
  }
}

// `out` and the last states hold their gradients here. Those of the states go back with the steps.
inline void retreat(const Recurrence& job, int64_t step, int64_t i, int64_t left, int64_t right) {
  const int64_t units = job.units, row = job.start(step) + i;
  const bool is_lstm = job.gates == 4;
  float *const gates = job.inputs + row * job.gates * units, *const of_out = job.out + row * units;
  float *const hidden = job.hidden + row * units, *const cells = job.cells + row * units;
  float *const of_hidden = job.last_hidden + i * units, *const of_cells = job.last_cells + i * units;
  float *const of_gates = job.of_gates + row * 4 * units, *const of_bias = job.of_bias + i * 4 * units;
  for (int64_t j = left; j < right; j += kLanes) {
    const int64_t count = right - j;
    const auto gate = [&](int which) { return load(gates + which * units + j, count); };
    const Vector of_result = load(of_out + j, count) + load(of_hidden + j, count), before = load(cells + j, count);
    Vector of[4];
    if (is_lstm) {
      const Vector input = gate(0), forget = gate(1), candidate = gate(2), output = gate(3);
      const Vector squashed = hyperbolic_tangent(forget * before + input * candidate);
      const Vector of_cell = load(of_cells + j, count) + of_result * output * (1 - squashed * squashed);
      of[0] = of_cell * candidate * input * (1 - input);
      of[1] = of_cell * before * forget * (1 - forget);
      of[2] = of_cell * input * (1 - candidate * candidate);
      of[3] = of_result * squashed * output * (1 - output);
      store(of_cells + j, count, of_cell * forget);
    } else {  // the fourth is that of the candidate's product
      const Vector reset = gate(0), update = gate(1), candidate = gate(2);
      of[2] = of_result * (1 - update) * (1 - candidate * candidate);
      of[3] = of[2] * reset;
      of[0] = of[3] * before * (1 - reset);
      of[1] = of_result * (load(hidden + j, count) - candidate) * update * (1 - update);
      store(of_hidden + j, count, of_result * update);
    }
    for (int which = 0; which < 4; ++which) {
      store(of_gates + which * units + j, count, of[which]);
      store(of_bias + which * units + j, count, load(of_bias + which * units + j, count) + of[which]);
    }
  }
}

void forward(const Recurrence& job, const Share& share, const Panels& panels) {
  alignas(64) float products[kBatch][4 * kWidth];
  const int64_t units = job.units;
  for (int64_t step = 0; step < job.length; ++step) {
    begin(job, share, step);
    share.meet();
    const int64_t bottom = std::min(share.bottom, job.rows(step));
    for (int64_t j = share.left; j < share.right; j += kWidth)
      for (int64_t i = share.top; i < bottom; i += kBatch) {
        const int64_t height = std::min(kBatch, bottom - i), right = std::min(j + kWidth, share.right);
        for (int64_t gate = 0; gate < job.gates; ++gate)
          multiply_packed({job.hidden + job.state(step) + i * units, 0, units, 1}, height, units,
                          panels.scratch.data + gate * panels.size + (j - share.left) * units, 0,
                          rounded_up(right - j, kLanes), products[0] + gate * kWidth, 4 * kWidth, false);
        for (int64_t r = 0; r < height; ++r) advance(job, step, i + r, j, right, products[r]);
      }
  }
}

void backward(const Recurrence& job, const Share& share, const Panels& panels) {
  const int64_t units = job.units;
  for (int64_t step = job.length - 1; step >= 0; --step) {
    const int64_t height = std::min(share.bottom, job.rows(step)) - share.top;
    for (int64_t r = 0; r < height; ++r) retreat(job, step, share.top + r, share.left, share.right);
    share.meet();
    for (int64_t gate = 0; gate < job.gates; ++gate) {
      const int64_t column = (gate == job.gates - 1 ? 3 : gate) * units;
      multiply_packed({job.of_gates + (job.start(step) + share.top) * 4 * units + column, 0, 4 * units, 1}, height,
                      units, panels.scratch.data + gate * panels.size, units, share.right - share.left,
                      job.last_hidden + share.top * units + share.left, units, gate || job.gates == 3);
    }
  }
}

}  // namespace

// Returns whether it has run out of memory. Each sum has the same order however many threads run.
extern "C" int recur(const Recurrence* job, int64_t is_backward, int64_t threads) {
  int has_failed = 0;
#pragma omp parallel num_threads(threads)
  {
    const Share share(*job);
    const Panels panels(*job, share, !is_backward);
#pragma omp atomic
    has_failed |= !panels.scratch.data;
#pragma omp barrier
    if (!has_failed) (is_backward ? backward : forward)(*job, share, panels);
  }
  return has_failed;
}
