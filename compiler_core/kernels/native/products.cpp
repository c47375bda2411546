// float32 matrix products that read their factors where they lie. A BLAS first repacks both, and
// with a small batch that takes as long as the arithmetic.
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "functions.h"

namespace {

struct Matrix {
  float* data;
  int64_t rows, columns, row_stride, column_stride;

  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }

  // A tile that passes the last row does that row again.
  float* row(int64_t i) const { return data + std::min(i, rows - 1) * row_stride; }

  Matrix with_dense_rows(std::vector<float>& storage) const {
    if (column_stride == 1) return *this;
    storage.resize(rows * columns);
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t j = 0; j < columns; ++j) storage[i * columns + j] = row(i)[j * column_stride];
    return {storage.data(), rows, columns, columns, 1};
  }
};

bool is_worth_sharing(const Matrix& a, const Matrix& out) {
  return a.columns * out.rows * out.columns >= 1 << 19;
}

// The two innermost loops are functions of their own, so that their sums get all the registers.
constexpr int kRows = 6, kWidth = 2 * kLanes;

__attribute__((noinline)) void add_multiples(const Matrix& a, int64_t i, const Matrix& b, int64_t j,
                                             const Matrix& out) {
  const float* factors[kRows];
  for (int r = 0; r < kRows; ++r) factors[r] = a.row(i + r);
  Vector sums[kRows][2] = {};
  float* values = b.data + j;
  for (int64_t k = a.columns, offset = 0; k; --k, offset += a.column_stride, values += b.row_stride) {
    const Vector low = at(values), high = at(values + kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      sums[r][0] += factors[r][offset] * low;
      sums[r][1] += factors[r][offset] * high;
    }
  }
  const Matrix result = out;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    at(result.row(i + r) + j) = sums[r][0];
    at(result.row(i + r) + j + kLanes) = sums[r][1];
  }
}

// out = a b, as sums of multiples of b's rows, which must be dense and at least two vectors long.
void by_rows(const Matrix a, const Matrix b, const Matrix out) {
#pragma omp parallel for collapse(2) if (is_worth_sharing(a, out))
  for (int64_t i = 0; i < a.rows; i += kRows)
    for (int64_t j = 0; j < b.columns; j += kWidth)
      add_multiples(a, i, b, std::min(j, b.columns - kWidth), out);
}

constexpr int kOfA = 4, kOfB = kLanes == 16 ? 4 : 3;  // as the registers allow

inline Vector in_register(Vector value) {
#ifdef __x86_64__
  asm("" : "+v"(value));  // or the compiler reads memory again for each use
#endif
  return value;
}

// Returns the sum of each vector's lanes, in a lane of its own.
inline Vector totals(Vector* sums) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 4
  for (int half = kLanes / 2; half; half /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i)
      sums[i] = interleaved<0>(sums[i], sums[i + half], lanes) +
                interleaved<kLanes / 2>(sums[i], sums[i + half], lanes);
  return sums[0];
}

__attribute__((noinline)) void dot_products(float* const* a, float* const* b, int64_t length,
                                            float* out) {
  Vector sums[16] = {};
  const auto add = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Vector values[kOfB];
#pragma GCC unroll 4
    for (int c = 0; c < kOfB; ++c) values[c] = in_register(load(b[c] + k, count));
#pragma GCC unroll 4
    for (int r = 0; r < kOfA; ++r) {
      const Vector factor = in_register(load(a[r] + k, count));
#pragma GCC unroll 4
      for (int c = 0; c < kOfB; ++c) sums[r * kOfB + c] += factor * values[c];
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= length; k += kLanes) add(k, kLanes);
  if (k < length) add(k, length - k);
#pragma GCC unroll 4
  for (int i = 0; i < kOfA * kOfB; i += kLanes) at(out + i) = totals(sums + i);
}

// out = a b', as dot products of dense rows.
void by_dots(const Matrix a, const Matrix b, const Matrix out) {
#pragma omp parallel for collapse(2) if (is_worth_sharing(a, out))
  for (int64_t j = 0; j < b.rows; j += kOfB)
    for (int64_t i = 0; i < a.rows; i += kOfA) {
      float *of_a[kOfA], *of_b[kOfB], found[16 + kLanes];
      for (int r = 0; r < kOfA; ++r) of_a[r] = a.row(i + r);
      for (int c = 0; c < kOfB; ++c) of_b[c] = b.row(j + c);
      dot_products(of_a, of_b, a.columns, found);
      for (int r = 0; r < kOfA; ++r)
        store(out.row(i + r) + j, std::min<int64_t>(kOfB, b.rows - j), at(found + r * kOfB));
    }
}

// Long rows are taken from whichever factor has them, so that only a thin matrix is ever copied.
void by_any_way(const Matrix a, const Matrix b, const Matrix out) {
  std::vector<float> copies[2];
  const bool is_shallow = a.columns <= 32 && a.rows >= 32;
  if (b.columns >= kWidth && (b.column_stride == 1 || is_shallow))
    return by_rows(a, b.with_dense_rows(copies[0]), out);
  if (a.rows < kWidth || a.row_stride != 1 || a.column_stride == 1)
    return by_dots(a.with_dense_rows(copies[0]), b.transposed().with_dense_rows(copies[1]), out);
  copies[0].resize(out.rows * out.columns);
  by_rows(b.transposed(), a.transposed(), {copies[0].data(), out.columns, out.rows, out.rows, 1});
  for (int64_t i = 0; i < out.rows; ++i)
    for (int64_t j = 0; j < out.columns; ++j) out.row(i)[j] = copies[0][j * out.rows + i];
}

// torch's stable C interface, found in the running process so that no header is needed.
using Handle = void*;

template <class... Arguments>
int32_t call(void* function, Arguments... arguments) {
  return reinterpret_cast<int32_t (*)(Arguments...)>(function)(arguments...);
}

void* find(const char* name) {
  static void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return torch ? dlsym(torch, name) : nullptr;
}

Matrix view(Handle tensor) {
  static void *get_data = find("aoti_torch_get_data_ptr"), *get_sizes = find("aoti_torch_get_sizes"),
              *get_strides = find("aoti_torch_get_strides");
  float* data;
  int64_t *sizes, *strides;
  call(get_data, tensor, &data);
  call(get_sizes, tensor, &sizes);
  call(get_strides, tensor, &strides);
  return {data, sizes[0], sizes[1], strides[0], strides[1]};
}

// Takes over the two factors on the stack, and leaves their product there.
void multiply(Handle* stack, uint64_t, uint64_t) {
  static void *make = find("aoti_torch_empty_strided"),
              *release = find("aoti_torch_delete_tensor_object");
  static const int32_t float32 = call(find("aoti_torch_dtype_float32")),
                       cpu = call(find("aoti_torch_device_type_cpu"));
  const Matrix a = view(stack[0]), b = view(stack[1]);
  const int64_t sizes[] = {a.rows, b.columns}, strides[] = {b.columns, 1};
  Handle result;
  if (call(make, int64_t{2}, +sizes, +strides, float32, cpu, int32_t{0}, &result))
    throw std::runtime_error("out of memory for a matrix product");
  by_any_way(a, b, view(result));
  call(release, stack[0]);
  call(release, stack[1]);
  stack[0] = result;
}

}  // namespace

// Makes `multiply` the CPU's kernel of the operator, once. Returns whether that worked.
extern "C" int register_kernel() {
  static void *open = find("aoti_torch_library_init_impl"), *add = find("aoti_torch_library_impl");
  static Handle library;
  static const bool has_worked =
      open && add && !call(open, "ipukeras", "CPU", __FILE__, uint32_t{__LINE__}, &library) &&
      !call(add, library, "multiply_small", &multiply);
  return has_worked;
}
