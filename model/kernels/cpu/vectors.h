// Vectors of the processor's own width, and the small matmul that everything is made of.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

using Index = int64_t;

// A tile of a matmul is ROWS x VECTORS vectors, which with its operands fills the registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, VECTORS = 4;
#else
constexpr int LANES = 8, VECTORS = 2;
#endif
constexpr int ROWS = 6;
constexpr int PANEL = LANES * VECTORS;  // the columns of a tile

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));

inline Index round_up(Index number, Index multiple) {
    return (number + multiple - 1) / multiple * multiple;
}

template <typename Vector = Floats>
inline Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

inline Floats all(float value) { return value - Floats{}; }

// To about one unit in the last place. Below e^-60 it is zero, since denormal products are slow.
inline Floats exponential(Floats x) {
    const float to_whole =
        12582912;  // adding 1.5 x 2^23 rounds, and leaves the number in the low bits
    Floats limited = x > 88.0f ? all(88) : x;
    Floats shifted = limited * 1.44269504f + to_whole;
    Floats twos = shifted - to_whole;
    Floats rest = limited - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = all(1.0f / 5040);
    for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = series * rest + term;
    }
    Floats power = (Floats)((((Ints)shifted & 0x1ff) + 127) << 23);
    return x < -60.0f ? all(0) : series * power;
}

// A matrix with any strides.
struct Matrix {
    const float* data;
    Index row_stride;
    Index column_stride;

    Matrix from(Index row, Index column) const {
        return {data + row * row_stride + column * column_stride, row_stride, column_stride};
    }
};

// c = a b, or c += a b, for `rows` x PANEL of c. The rows of b and c are contiguous.
template <int rows, int VECTORS = ::VECTORS>
inline void tile(
    Index depth, Matrix a, const float* b, Index b_stride, float* c, Index c_stride, bool adds
) {
    Floats sums[rows][VECTORS] = {};
    const float* column = a.data;
#pragma GCC unroll 4
    for (Index step = 0; step < depth; step++, column += a.column_stride, b += b_stride) {
        Floats right[VECTORS];
#pragma GCC unroll 4
        for (int vector = 0; vector < VECTORS; vector++) right[vector] = load(b + vector * LANES);
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
            Floats left = all(column[row * a.row_stride]);
#pragma GCC unroll 4
            for (int vector = 0; vector < VECTORS; vector++)
                sums[row][vector] += left * right[vector];
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
        for (int vector = 0; vector < VECTORS; vector++) {
            float* to = c + row * c_stride + vector * LANES;
            store(to, adds ? sums[row][vector] + load(to) : sums[row][vector]);
        }
    }
}

using Tile = void (*)(Index, Matrix, const float*, Index, float*, Index, bool);
template <int n>
constexpr Tile TILES_OF[ROWS + 1] = {
    nullptr, tile<1, n>, tile<2, n>, tile<3, n>, tile<4, n>, tile<5, n>, tile<6, n>
};
constexpr const Tile* TILES = TILES_OF<VECTORS>;

// Picks the tiles that are just wide enough. An adapter's matmul has few columns.
inline const Tile* tiles_for(Index columns) {
    if (columns <= LANES) return TILES_OF<1>;
    return columns <= 2 * LANES ? TILES_OF<2> : TILES;
}

// For operands that lie in the cache. `columns` is a multiple of PANEL, and the stride of b and c.
inline void multiply(
    Index rows, Index columns, Index depth, Matrix a, const float* b, float* c, bool adds
) {
    for (Index column = 0; column < columns; column += PANEL) {
        for (Index row = 0; row < rows; row += ROWS) {
            Tile run = TILES[std::min<Index>(ROWS, rows - row)];
            run(depth, a.from(row, 0), b + column, columns, c + row * columns + column, columns,
                adds);
        }
    }
}

// Zeros that start on a cache line.
class Buffer {
    std::vector<float> room;

public:
    float* data;

    explicit Buffer(Index size) : room(size + 16) {
        data = reinterpret_cast<float*>(round_up(reinterpret_cast<Index>(room.data()), 64));
    }
    Buffer(const Buffer&) = delete;
};
