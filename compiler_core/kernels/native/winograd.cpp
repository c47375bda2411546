// The transforms of Winograd's F(m x m, 3 x 3) convolution (Lavin and Gray, 2016), for m of 2 or 4:
//
//   outputs = A' [(G filter G') * (B' inputs B)] A
//
// Images are float32 (N, H, W, C), with C a multiple of 16. A transformed tensor is (m + 2)^2 planes
// of (tiles, C), so that the products in the middle are one batch of matrix products.
#include <cstdint>
#include <cstring>
#include <vector>

#include "vector.h"

namespace {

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

// Each takes a patch to a transformed tile. The gradients need their transposes too.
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

struct Tiling {
  int64_t images, height, width, channels, padding, down, across, plane_stride, tile_stride;
};

// Moves one row of tiles between an image and the planes. Patches of inputs overlap, so on the way
// back they are added to what the image holds.
template <class Of, int m, bool ToPlanes>
void move_row(float* images, float* planes, const Tiling& t, int64_t image, int64_t row) {
  constexpr int side = Of::matrix.columns;
  // Stands for every pixel outside the image: zeros to read, or a place to write to.
  std::vector<float> outside(t.channels);
  for (int64_t column = 0; column < t.across; ++column) {
    float* pixels[side][side];
    for (int i = 0; i < side; ++i)
      for (int j = 0; j < side; ++j) {
        const int64_t y = row * m + i - t.padding, x = column * m + j - t.padding;
        const bool is_inside = y >= 0 && y < t.height && x >= 0 && x < t.width;
        pixels[i][j] = is_inside ? images + ((image * t.height + y) * t.width + x) * t.channels
                                 : outside.data();
      }
    float* tile = planes + ((image * t.down + row) * t.across + column) * t.tile_stride;
    const int64_t stride = t.plane_stride;
    for (int64_t c = 0; c < t.channels; c += kLanes) {
      const auto plane = [&](int i, int j) { return tile + (i * (m + 2) + j) * stride + c; };
      if constexpr (ToPlanes)
        transform<Of>([&](int i, int j) { return at(pixels[i][j] + c); },
                      [&](int i, int j, Vector value) { at(plane(i, j)) = value; });
      else
        transform<Back<Of>>([&](int i, int j) { return at(plane(i, j)); },
                            [&](int i, int j, Vector value) {
                              if constexpr (side > m) value += at(pixels[i][j] + c);
                              at(pixels[i][j] + c) = value;
                            });
    }
  }
}

template <class Of, int m, bool ToPlanes>
void move_images(float* images, float* planes, const Tiling& t, int threads) {
  // Neighbouring rows of tiles may write to the same pixels, so they take turns.
  constexpr int turns = !ToPlanes && Of::matrix.columns > m ? 2 : 1;
  for (int turn = 0; turn < turns; ++turn) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t image = 0; image < t.images; ++image)
      for (int64_t row = turn; row < t.down; row += turns)
        move_row<Of, m, ToPlanes>(images, planes, t, image, row);
  }
}

// Filters are (O, C, 3, 3), as torch holds them, and their planes are (O, C).
template <int m, bool ToPlanes>
void move_filters(float* filters, float* planes, int64_t outputs, int64_t channels,
                  int64_t plane_stride, int64_t row_stride, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t output = 0; output < outputs; ++output)
    for (int64_t c = 0; c < channels; c += kLanes) {
      float* packed = filters + (output * channels + c) * 9;
      float* row = planes + output * row_stride + c;
      const auto plane = [&](int i, int j) { return row + (i * (m + 2) + j) * plane_stride; };
      float taps[9][kLanes];
      if constexpr (ToPlanes) {
        for (int lane = 0; lane < kLanes; ++lane)
          for (int tap = 0; tap < 9; ++tap) taps[tap][lane] = packed[lane * 9 + tap];
        transform<Filters<m>>([&](int i, int j) { return at(taps[i * 3 + j]); },
                              [&](int i, int j, Vector value) { at(plane(i, j)) = value; });
      } else {
        transform<Back<Filters<m>>>([&](int i, int j) { return at(plane(i, j)); },
                                    [&](int i, int j, Vector value) { at(taps[i * 3 + j]) = value; });
        for (int lane = 0; lane < kLanes; ++lane)
          for (int tap = 0; tap < 9; ++tap) packed[lane * 9 + tap] = taps[tap][lane];
      }
    }
}

template <int m>
void move_images(bool are_inputs, bool to_planes, float* images, float* planes, const Tiling& t,
                 int threads) {
  if (are_inputs && to_planes) move_images<Inputs<m>, m, true>(images, planes, t, threads);
  else if (are_inputs) move_images<Inputs<m>, m, false>(images, planes, t, threads);
  else if (to_planes) move_images<Outputs<m>, m, true>(images, planes, t, threads);
  else move_images<Outputs<m>, m, false>(images, planes, t, threads);
}

}  // namespace

extern "C" int transform_images(int64_t m, int64_t are_inputs, int64_t to_planes, float* images,
                                float* planes, int64_t count, int64_t height, int64_t width,
                                int64_t channels, int64_t padding, int64_t down, int64_t across,
                                int64_t plane_stride, int64_t tile_stride, int64_t threads) {
  const Tiling t{count, height, width, channels, padding, down, across, plane_stride, tile_stride};
  if (m == 2) move_images<2>(are_inputs, to_planes, images, planes, t, threads);
  else move_images<4>(are_inputs, to_planes, images, planes, t, threads);
  return 0;
}

extern "C" int transform_filters(int64_t m, int64_t to_planes, float* filters, float* planes,
                                 int64_t outputs, int64_t channels, int64_t plane_stride,
                                 int64_t row_stride, int64_t threads) {
  const auto move = m == 2 ? (to_planes ? move_filters<2, true> : move_filters<2, false>)
                           : (to_planes ? move_filters<4, true> : move_filters<4, false>);
  move(filters, planes, outputs, channels, plane_stride, row_stride, threads);
  return 0;
}
