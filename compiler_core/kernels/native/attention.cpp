// Scaled dot-product attention that never holds more than a block of its scores. A block has a row
// for each key and a lane for each query, so that no sum or maximum runs across a vector.
#include "functions.h"
#include "gemm.h"
#include "hashing.h"
#include "scratch.h"

namespace {

constexpr int64_t kKeys = 96, kQueries = kWidth;

// A tensor of (batches, heads, rows, columns). `data` is null if it is absent.
struct Heads {
  float* data;
  int64_t batch_stride, head_stride, row_stride, column_stride;

  Matrix of(int64_t batch, int64_t head, int64_t row = 0) const {
    return {data + batch * batch_stride + head * head_stride + row * row_stride, 0, row_stride,
            column_stride};
  }
};

struct Attention {
  int64_t batches, heads, key_heads, queries, keys, depth, is_causal;
  int64_t drops, first, second, limit;  // a weight is kept if its hash is below the limit
  double scale, kept_scale;
  // A weight is exp(score - shift) factor. Without factors, the shifts are log-sum-exps.
  Heads query, key, value, mask, out, shifts, factors;
  Heads of_out, of_query, of_key, of_value, of_mask;
};

int64_t rounded_up(int64_t count, int64_t size) { return steps(count, size) * size; }

Matrix from(const Matrix& a, int64_t i, int64_t j = 0) {
  return {a.at(i, j), 0, a.row_stride, a.column_stride};
}

// out = a b, or with `adds`, out += a b. `pack` has made panels of b, which has `packed` rows.
__attribute__((noinline)) void multiply_packed(const Matrix& a, int64_t rows, int64_t depth,
                                               float* panels, int64_t packed, int64_t width, float* out,
                                               int64_t stride, bool adds) {
  for (int64_t j = 0; j < width; j += kWidth)
    for (int64_t i = 0; i < rows; i += kRows) {
      float* to = out + i * stride + j;
      any_tile(from(a, i), std::min<int64_t>(kRows, rows - i), panels + j * packed, depth,
               std::min<int64_t>(kWidth, width - j), adds ? to : nullptr, stride, to, stride);
    }
}

// Makes a panel of the transpose, filled up with zeros to whole vectors in both directions.
__attribute__((noinline)) void pack_transposed(const Matrix& a, int64_t rows, int64_t columns,
                                               float* panel) {
  for (int64_t i = 0; i < rows; i += kLanes)
    for (int64_t j = 0; j < columns; j += kLanes) {
      const int64_t height = std::min<int64_t>(kLanes, rows - i),
                    width = std::min<int64_t>(kLanes, columns - j);
      const bool is_whole = height == kLanes && width == kLanes && a.column_stride == 1;
      float block[kLanes][kLanes];
#pragma GCC unroll 1
      for (int64_t r = 0; r < kLanes && !is_whole; ++r) {
        at(block[r]) = r < height && a.column_stride == 1 ? load(a.at(i + r, j), width) : Vector{};
        for (int64_t c = 0; c < width && r < height && a.column_stride != 1; ++c)
          block[r][c] = *a.at(i + r, j + c);
      }
      transpose(is_whole ? a.at(i, j) : block[0], is_whole ? a.row_stride : kLanes,
                panel + j * kWidth + i);
    }
}

// What one thread knows of the heads and the block of queries that it is working on.
struct Worker {
  const Attention& job;
  const int64_t depth = job.depth, padded = rounded_up(depth, kLanes),
                paneled = rounded_up(depth, kWidth);
  Scratch scratch;
  float *const queries = scratch.take(padded * kQueries), *const scores =
                                                              scratch.take(kKeys * kQueries);
  float* const sums = scratch.take(kQueries * padded);  // a row for each query
  int64_t batch, head, top, count, vectors;
  Matrix keys;
  Vector wildness = {};  // NaN once a result is not finite

  Worker(const Attention& job, int64_t rows_for_each_key)
      : job(job),
        scratch((rows_for_each_key * job.keys + 5 * kQueries) * paneled + 2 * kKeys * kQueries) {}

  // Rows that lie far apart would evict one another while the blocks of queries pass over them.
  Matrix gathered(const Matrix& rows, float* copy) const {
    if (job.queries <= kQueries) return rows;
    for (int64_t j = 0; j < job.keys; ++j)
      for (int64_t d = 0; d < depth; d += kLanes)
        at(copy + j * padded + d) = load(rows.at(j, d), depth - d);
    return {copy, 0, padded, 1};
  }

  // Returns how many keys these queries can see.
  int64_t begin_block(int64_t batch_, int64_t head_, int64_t top_) {
    batch = batch_, head = head_, top = top_;
    count = std::min(kQueries, job.queries - top), vectors = steps(count, kLanes);
    pack_transposed(job.query.of(batch, head, top), count, depth, queries);
    for (int64_t d = 0; d < depth; ++d)
      for (int64_t v = 0; v < vectors; ++v) at(queries + d * kQueries + v * kLanes) *= float(job.scale);
    const int64_t seen = job.is_causal ? std::min(job.keys, top + count) : job.keys;
    const bool may_skip = job.mask.data && job.mask.column_stride == 1 && !job.of_mask.data;
    return may_skip ? without_hidden_tail(seen) : seen;
  }

  // The last keys, such as padding, need no work if the mask hides them from all these queries.
  int64_t without_hidden_tail(const int64_t all) {
    const Matrix mask = job.mask.of(batch, head, top);
    int64_t seen = all;
    for (int64_t first = all; seen == first;) {
      first = std::max<int64_t>(seen - kLanes, 0);
      Integers are_hidden = ~Integers{};
      for (int64_t i = 0; i < (mask.row_stride ? count : 1); ++i)
        are_hidden &= load(mask.at(i, first), seen - first) == -kInfinity;
      while (seen > std::max<int64_t>(first, 1) && are_hidden[seen - 1 - first]) --seen;
    }
    // In torch, even a hidden key spoils the result if it or the query is not finite.
    Vector wild = wildness;
    const Matrix own = job.query.of(batch, head, top);
    for (int64_t i = 0; i < count && seen < all; ++i)
      for (int64_t d = 0; d < depth; d += kLanes) wild += load(own.at(i, d), depth - d) * 0.f;
    for (const Heads& each : {job.key, job.value}) {
      const Matrix rows = each.of(batch, head / (job.heads / job.key_heads));
      for (int64_t j = seen; j < all; ++j)
        for (int64_t d = 0; d < depth; d += kLanes) wild += load(rows.at(j, d), depth - d) * 0.f;
    }
    wildness = wild;
    return seen;
  }

  static Integers lanes() {
    Integers numbers;
    for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
    return numbers;
  }

  __attribute__((noinline)) void score(int64_t left, int64_t width) const {
    if (job.mask.data) {
      const Matrix mask = from(job.mask.of(batch, head, top), 0, left);
      if (mask.row_stride) pack_transposed(mask, count, width, scores);
      for (int64_t j = 0; j < width && !mask.row_stride; ++j)
        for (int v = 0; v < kVectors; ++v)
          at(scores + j * kQueries + v * kLanes) = filled(*mask.at(0, j));
    }
    multiply_packed(from(keys, left), width, depth, queries, 0, vectors * kLanes, scores, kQueries,
                    job.mask.data);
    for (int64_t j = std::max<int64_t>(0, top - left); j < width && job.is_causal; ++j)
      for (int64_t v = 0; v < vectors; ++v) {
        Vector& each = at(scores + j * kQueries + v * kLanes);
        each = lanes() < int32_t(left + j - top - v * kLanes) ? filled(-kInfinity) : each;
      }
  }

  // Where a vector of queries meets the key `left`, in a tensor of all the weights.
  Bits positions(int64_t v, int64_t left) const {
    const uint32_t row = (batch * job.heads + head) * job.queries + top + v * kLanes;
    return (Bits(lanes()) + row) * uint32_t(job.keys) + uint32_t(left);
  }

  Integers keeps(Bits positions) const {
    return Integers(hashed(positions, job.first, job.second)) < int32_t(job.limit);
  }

  // `factors` has one for each row, or is null.
  __attribute__((noinline)) void write(float* rows, int64_t height, float factor, float* factors,
                                       const Matrix& to) {
    Vector wild = wildness;
    for (int64_t i = 0; i < height; ++i)
      for (int64_t d = 0; d < depth; d += kLanes) {
        const Vector values = at(rows + i * padded + d) * (factors ? factor * factors[i] : factor);
        store(to.at(i, d), depth - d, values);
        wild += values * 0.f;
      }
    wildness = wild;
  }

  bool has_failed() const {
    bool is_wild = false;
    for (int lane = 0; lane < kLanes; ++lane) is_wild |= wildness[lane] != 0;
    return is_wild || !scratch.data;
  }
};

struct Forward : Worker {
  float *const key_rows = scratch.take(job.keys * padded), *const values =
                                                               scratch.take(job.keys * paneled);
  float highest[kQueries], totals[kQueries], factors[kQueries];

  explicit Forward(const Attention& job) : Worker(job, 2) {}

  void begin_head(int64_t batch, int64_t key_head) {
    keys = gathered(job.key.of(batch, key_head), key_rows);
    pack(job.value.of(batch, key_head), job.keys, depth, values);
  }

  // Turns scores into weights, relative to the highest score so far. `factors` are for earlier sums.
  void weigh(int64_t v, int64_t left, int64_t width) {
    float* column = scores + v * kLanes;
    const Vector before = left ? at(highest + v * kLanes) : filled(-kInfinity);
    Vector most = before, other = before, total = {};
    for (int64_t j = 0; j < width; j += 2) {
      const Vector even = at(column + j * kQueries),
                   odd = at(column + std::min(j + 1, width - 1) * kQueries);
      most = even > most ? even : most, other = odd > other ? odd : other;
    }
    most = other > most ? other : most;
    const Vector shift = most == -kInfinity ? Vector{} : most, factor = exponential(before - shift);
    for (int64_t j = 0; j < width; ++j)
      total += at(column + j * kQueries) = exponential(at(column + j * kQueries) - shift);
    Bits position = positions(v, left);
    for (int64_t j = 0; j < width && job.drops; ++j, position += 1)
      at(column + j * kQueries) = keeps(position) ? at(column + j * kQueries) : Vector{};
    at(highest + v * kLanes) = most, at(factors + v * kLanes) = factor;
    at(totals + v * kLanes) = left ? at(totals + v * kLanes) * factor + total : total;
  }

  void run_block(int64_t batch, int64_t head, int64_t top) {
    const int64_t seen = begin_block(batch, head, top);
    for (int64_t left = 0; left < seen; left += kKeys) {
      const int64_t width = std::min(kKeys, seen - left);
      score(left, width);
      for (int64_t v = 0; v < vectors; ++v) weigh(v, left, width);
      for (int64_t i = 0; i < count && left; ++i)
        for (int64_t d = 0; d < padded && factors[i] != 1; d += kLanes)
          at(sums + i * padded + d) *= factors[i];
      multiply_packed({scores, 0, 1, kQueries}, count, width, values + left * kWidth, job.keys, padded,
                      sums, padded, left);
    }
    for (int64_t i = 0; i < count; ++i) {
      const bool is_blind = totals[i] == 0;  // a query that sees no key gets zeros
      float& shift = *job.shifts.of(batch, head, top + i).data;
      factors[i] = is_blind ? 0 : 1 / totals[i];
      shift = is_blind ? 0 : job.factors.data ? highest[i] : highest[i] + __builtin_logf(totals[i]);
      if (job.factors.data) *job.factors.of(batch, head, top + i).data = factors[i];
    }
    write(sums, count, job.kept_scale, factors, job.out.of(batch, head, top));
  }
};

struct Backward : Worker {
  float *const key_rows = scratch.take(job.keys * padded), *const value_rows =
                                                               scratch.take(job.keys * padded);
  float *const of_keys = scratch.take(job.keys * padded), *const of_values =
                                                              scratch.take(job.keys * padded);
  float *const key_panels = scratch.take(job.keys * paneled), *const of_scores =
                                                                  scratch.take(kKeys * kQueries);
  float *const query_panels = scratch.take(kQueries * paneled), *const gradient_panels =
                                                                    scratch.take(kQueries * paneled);
  float* const gradients = scratch.take(padded * kQueries);  // transposed, like the queries
  float shifts[kQueries], factors[kQueries], means[kQueries];
  Matrix values;

  explicit Backward(const Attention& job) : Worker(job, 5) {}

  // `means` are those of the weights' gradients, under the weights.
  void read_block() {
    const Matrix gradient = job.of_out.of(batch, head, top);
    pack(job.query.of(batch, head, top), count, depth, query_panels);
    pack(gradient, count, depth, gradient_panels);
    pack_transposed(gradient, count, depth, gradients);
    pack_transposed(job.out.of(batch, head, top), count, depth, sums);
    for (int64_t i = 0; i < vectors * kLanes; i += kLanes) {
      Vector mean = {};
      for (int64_t d = 0; d < depth; ++d)
        mean += at(gradients + d * kQueries + i) * at(sums + d * kQueries + i);
      at(means + i) = mean, at(shifts + i) = Vector{}, at(factors + i) = filled(1);
    }
    for (int64_t i = 0; i < count; ++i) {
      shifts[i] = *job.shifts.of(batch, head, top + i).data;
      if (job.factors.data) factors[i] = *job.factors.of(batch, head, top + i).data;
    }
  }

  // Turns scores into weights, and the weights' gradients into those of the scores.
  void weigh(int64_t v, int64_t left, int64_t width) {
    const Vector shift = at(shifts + v * kLanes), factor = at(factors + v * kLanes);
    const Vector mean = at(means + v * kLanes), kept_scale = filled(job.kept_scale);
    const bool drops = job.drops;
    Bits position = positions(v, left);
    for (int64_t j = v * kLanes; j < width * kQueries; j += kQueries, position += 1) {
      const Vector weight = exponential(at(scores + j) - shift) * factor;
      const Vector kept = drops ? keeps(position) ? kept_scale : Vector{} : filled(1);
      at(scores + j) = weight * kept;
      at(of_scores + j) = weight * (at(of_scores + j) * kept - mean);
    }
  }

  // The weights are no longer needed, and their memory takes the transpose.
  void write_mask_gradient(int64_t left, int64_t width) const {
    const Matrix to = job.of_mask.of(batch, head, top);
    for (int64_t j = 0; j < width; j += kLanes) {
      pack_transposed({of_scores + j * kQueries, 0, kQueries, 1}, std::min<int64_t>(kLanes, width - j),
                      count, scores);
      for (int64_t i = 0; i < count; ++i) store(to.at(i, left + j), width - j, at(scores + i * kWidth));
    }
  }

  void run_block(int64_t batch, int64_t head, int64_t top) {
    const int64_t seen = begin_block(batch, head, top);
    read_block();
    for (int64_t left = 0; left < seen; left += kKeys) {
      const int64_t width = std::min(kKeys, seen - left);
      score(left, width);
      multiply_packed(from(values, left), width, depth, gradients, 0, vectors * kLanes, of_scores,
                      kQueries, false);
      for (int64_t v = 0; v < vectors; ++v) weigh(v, left, width);
      multiply_packed({scores, 0, kQueries, 1}, width, count, gradient_panels, count, padded,
                      of_values + left * padded, padded, true);
      multiply_packed({of_scores, 0, kQueries, 1}, width, count, query_panels, count, padded,
                      of_keys + left * padded, padded, true);
      multiply_packed({of_scores, 0, 1, kQueries}, count, width, key_panels + left * kWidth, job.keys,
                      padded, sums, padded, left);
      if (job.of_mask.data) write_mask_gradient(left, width);
    }
    write(sums, count, job.scale, nullptr, job.of_query.of(batch, head, top));
  }

  void run_head(int64_t batch, int64_t key_head) {
    keys = gathered(job.key.of(batch, key_head), key_rows);
    values = gathered(job.value.of(batch, key_head), value_rows);
    pack(keys, job.keys, depth, key_panels);
    for (float* each : {of_keys, of_values}) std::memset(each, 0, sizeof(float) * job.keys * padded);
    const int64_t group = job.heads / job.key_heads;
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head)
      for (int64_t top = 0; top < job.queries; top += kQueries) run_block(batch, head, top);
    write(of_keys, job.keys, job.scale, nullptr, job.of_key.of(batch, key_head));
    write(of_values, job.keys, 1, nullptr, job.of_value.of(batch, key_head));
  }
};

// How many tasks a thread takes at a time. Under a mask they differ in length.
int64_t chunk(const Attention& job, int64_t tasks, int64_t threads) {
  return steps(tasks, threads * (job.mask.data ? 8 : 1));
}

}  // namespace

// Both return whether they have failed: for want of memory, or with a result that is not finite.
// Each sum has the same order however many threads run.
extern "C" int attend(const Attention* job, int64_t threads) {
  const int64_t blocks = steps(job->queries, kQueries), group = job->heads / job->key_heads;
  const int64_t tasks = job->batches * job->heads * blocks;
  int has_failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : has_failed)
  {
    Forward worker(*job);
    int64_t begun = -1;
#pragma omp for schedule(dynamic, chunk(*job, tasks, threads)) nowait
    for (int64_t task = 0; task < tasks; ++task) {
      if (!worker.scratch.data) continue;
      const int64_t batch = task / blocks / job->heads, head = task / blocks % job->heads;
      if (std::exchange(begun, task / blocks / group) != task / blocks / group)
        worker.begin_head(batch, head / group);
      worker.run_block(batch, head, task % blocks * kQueries);
    }
    has_failed = worker.has_failed();
  }
  return has_failed;
}

extern "C" int attend_backward(const Attention* job, int64_t threads) {
  const int64_t tasks = job->batches * job->key_heads;
  int has_failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : has_failed)
  {
    Backward worker(*job);
#pragma omp for schedule(dynamic, chunk(*job, tasks, threads)) nowait
    for (int64_t task = 0; task < tasks; ++task)
      if (worker.scratch.data) worker.run_head(task / job->key_heads, task % job->key_heads);
    has_failed = worker.has_failed();
  }
  return has_failed;
}
