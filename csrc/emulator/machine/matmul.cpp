#include "emulator/machine/matmul.h"

#include <cstring>

namespace tile::emulator {
namespace {

// The tensor cores ignore the last 13 bits of a float.
struct Tfloat32 {
  u32 bits;
  operator float() const { return reinterpret<float>(bits & ~0x1fffu); }
};

// Floats hold 8-bit integers' matmuls, and sums of 32 of them, exactly.
template <class Input, class Right>
struct Multiplier {
  static constexpr int depth = 32 / sizeof(Input), per_chunk = depth / 2;
  using Eight = float __attribute__((vector_size(32)));

  alignas(32) float a[depth][64];
  alignas(32) float b[depth][256 + 8];  // padded to spread its rows over the cache's sets

  template <class Stored, int Width>
  static void read(const Matrix& matrix, const char* shared, float (&values)[depth][Width]) {
    matrix.for_each_chunk([&](u32 offset, u32 position, u32 part) {
      const Stored* chunk = reinterpret_cast<const Stored*>(shared + offset);
      float wide[per_chunk];
#pragma GCC unroll 1  // so that it is vectorised
      for (int i = 0; i < per_chunk; ++i) wide[i] = chunk[i];
      if (matrix.major_mn())
        std::memcpy(&values[part][position], wide, sizeof(wide));
      else
        for (int i = 0; i < per_chunk; ++i) values[part * per_chunk + i][position] = wide[i];
    });
  }

  // Lane l of warp w holds rows 16 w + l / 4 and eight below, at byte l % 4 * 4 of each half of K.
  void read_registers(const Matmul& matmul) {
    constexpr int per_word = 4 / sizeof(Input);
    for (int thread = 0; thread < 128; ++thread) {
      const Input* values = reinterpret_cast<const Input*>(matmul.a_values[thread]);
      for (int word = 0; word < 4; ++word)
        for (int i = 0; i < per_word; ++i)
          a[word / 2 * per_chunk + thread % 4 * per_word + i][row_of(thread) + word % 2 * 8] = *values++;
    }
  }

  static int row_of(int thread) { return thread / 32 * 16 + thread % 32 / 4; }

  // In each eight columns, a thread's four accumulators are two neighbours in its row, then two eight rows below.
  static void add(const Matmul& matmul, int thread, int column, const Eight& upper, const Eight& lower) {
    const int pair = thread % 4 * 2;
    const float accumulator[4] = {upper[pair], upper[pair + 1], lower[pair], lower[pair + 1]};
    if constexpr (same<Input, i8> || same<Input, u8>) {
      u32* d = static_cast<u32*>(matmul.accumulators[thread]) + column / 2;
      for (int i = 0; i < 4; ++i) d[i] = (matmul.accumulate ? d[i] : 0) + i32(accumulator[i]);
    } else {
      float* d = static_cast<float*>(matmul.accumulators[thread]) + column / 2;
      for (int i = 0; i < 4; ++i) d[i] = (matmul.accumulate ? d[i] : 0) + accumulator[i];
    }
  }

  void run(const Matmul& matmul, const char* shared) {
    const MatmulShape& shape = matmul.shape;
    if (matmul.a_in_registers)
      read_registers(matmul);
    else
      read<Input>(Matrix(matmul.a, 64, shape.major_m), shared, a);
    read<Right>(Matrix(matmul.b, shape.columns, shape.major_n), shared, b);
    // Sixteen threads hold eight rows, which is enough independent sums to keep the processor busy.
    for (int first = 0; first < 128; first += 16) {
      const int row = row_of(first);
      for (int column = 0; column < shape.columns; column += 8) {
        Eight upper[4] = {}, lower[4] = {};
        for (int k = 0; k < depth; ++k) {
          const Eight right = *reinterpret_cast<const Eight*>(&b[k][column]);
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) {
            upper[i] += a[k][row + i] * right;
            lower[i] += a[k][row + i + 8] * right;
          }
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; ++i) add(matmul, first + i, column, upper[i / 4], lower[i / 4]);
      }
    }
  }
};

template <class Input, class Right = Input>
void multiply_as(const Matmul& matmul, const char* shared) {
  Multiplier<Input, Right> multiplier;
  multiplier.run(matmul, shared);
}

}  // namespace

void multiply(const Matmul& matmul, const char* shared) {
  if (matmul.shape.input != matmul.shape.right) {
    if (matmul.shape.input == Element::float8_e4m3) return multiply_as<float8_e4m3, float8_e5m2>(matmul, shared);
    return multiply_as<float8_e5m2, float8_e4m3>(matmul, shared);
  }
  switch (matmul.shape.input) {
    case Element::float16: return multiply_as<half>(matmul, shared);
    case Element::bfloat16: return multiply_as<bfloat16>(matmul, shared);
    case Element::tfloat32: return multiply_as<Tfloat32>(matmul, shared);
    case Element::int8: return multiply_as<i8>(matmul, shared);
    case Element::uint8: return multiply_as<u8>(matmul, shared);
    case Element::float8_e4m3: return multiply_as<float8_e4m3>(matmul, shared);
    case Element::float8_e5m2: return multiply_as<float8_e5m2>(matmul, shared);
  }
}

}  // namespace tile::emulator
