// Shares out the products of gemm.h among threads.
#include "gemm.h"

// out = a b + bias, or with `adds`, out += a b. Each sum has the same order however many threads run.
extern "C" int multiply_all(const Job* given, int64_t threads) {
  const Job& job = *given;
  const int64_t parts = job.batches >= 4 * threads ? 1 : threads;
  // Each part packs all of its columns, and reads all of its rows.
  const auto cost = [&](int64_t down) {
    const int64_t rows = steps(job.rows, down * kRows) * kRows;
    const int64_t columns = steps(job.columns, parts / down * kWidth) * kWidth;
    return (rows + 32) * (columns + 8);
  };
  int64_t down = 1;
  for (int64_t count = 2; count <= parts; ++count)
    if (parts % count == 0 && cost(count) < cost(down)) down = count;
  const int64_t height = steps(job.rows, down * kRows) * kRows;
  const int64_t width = steps(job.columns, parts / down * kWidth) * kWidth;
#pragma omp parallel for collapse(2) num_threads(threads)
  for (int64_t batch = 0; batch < job.batches; ++batch)
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t top = part % down * height, left = part / down * width;
      if (top < job.rows)
        multiply(job, batch, top, std::min(top + height, job.rows), left,
                 std::min(left + width, job.columns));
    }
  return 0;
}
