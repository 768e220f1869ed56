// x W^T to float32's precision on Intel's bfloat16 tiles (AMX), for a W that is stored as bfloat16.
// A float32 is exactly the sum of three bfloat16 numbers. Tiles multiply each exactly, and add in
// float32. Those three matmuls take less time than one in float32 vectors.
#pragma once

#include "operands.h"

#if defined(__AVX512F__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WITH_TILES __attribute__((target("amx-tile,amx-bf16,avx512bw,avx512vl")))

namespace amx {

// A tile has 16 rows of 16 words. A word holds steps j and j + 16, of 32 steps of the depth.
using Words = uint32_t __attribute__((vector_size(64)));
constexpr Index SIDE = 16, PAIR = 2 * SIDE, STEPS = 32, PARTS = 3;
constexpr Index TILE = SIDE * SIDE;           // words
constexpr Index DEEPEST = 768, WIDEST = 512;  // a block of W stays in the second cache

inline bool takes(const Operand& x, const Operand& w) {
    const int request_permission = 0x1023, tile_data = 18;
    static const bool has_tiles = syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
    bool is_dense = x.column_stride == 1 && (w.row_stride == 1 || w.column_stride == 1);
    return has_tiles && is_dense && w.is_bfloat16;
}

inline __mmask16 first(Index count) { return (1u << std::clamp<Index>(count, 0, SIDE)) - 1; }

WITH_TILES inline Words widened(const uint16_t* from, Index count) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count), from));
}

// Each round interleaves the first half of the rows with the second.
WITH_TILES inline void transpose(Words* rows) {
    const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        __m512i before[SIDE];
        std::memcpy(before, rows, sizeof before);
#pragma GCC unroll 8
        for (int row = 0; row < SIDE / 2; row++) {
            __m512i a = before[row], b = before[row + SIDE / 2];
            rows[2 * row] = (Words)_mm512_permutex2var_epi32(a, (__m512i)low, b);
            rows[2 * row + 1] = (Words)_mm512_permutex2var_epi32(a, (__m512i)(low + 8), b);
        }
    }
}

// Up to 16 rows of W become a tile's columns. What lies beyond `count` or `steps` is zero.
WITH_TILES inline void pack_tile(
    const Operand& w, const uint16_t* from, Index count, Index steps, float* tile
) {
    Words rows[SIDE];
    if (w.row_stride == 1) {
        for (Index step = 0; step < SIDE; step++, from += w.column_stride) {
            Words later = widened(from + SIDE * w.column_stride, step + SIDE < steps ? count : 0);
            rows[step] = widened(from, step < steps ? count : 0) | later << 16;
        }
    } else {
        for (Index row = 0; row < SIDE; row++, from += w.row_stride) {
            Index valid = row < count ? steps : 0;
            rows[row] = widened(from, valid) | widened(from + SIDE, valid - SIDE) << 16;
        }
        transpose(rows);
    }
    std::memcpy(tile, rows, sizeof rows);
}

// For each 32 columns and each 32 steps, two tiles. W is read along its memory.
WITH_TILES inline void pack(
    const Operand& w, const Block& block, Index start, Index depth, float* tiles
) {
    const uint16_t* from = static_cast<const uint16_t*>(w.data);
    from += block.first_column * w.row_stride + start * w.column_stride;
    Index across = round_up(block.columns, PAIR) / SIDE, down = round_up(depth, STEPS) / STEPS;
    for (Index number = 0; number < across * down; number++) {
        Index column = w.row_stride == 1 ? number % across : number / down;
        Index chunk = w.row_stride == 1 ? number / across : number % down;
        const uint16_t* src = from + column * SIDE * w.row_stride + chunk * STEPS * w.column_stride;
        float* tile = tiles + ((column / 2 * down + chunk) * 2 + column % 2) * TILE;
        pack_tile(w, src, block.columns - column * SIDE, depth - chunk * STEPS, tile);
    }
}

// Splits up to 32 rows of x: for each 32 steps and each part, two tiles.
WITH_TILES inline void split(const float* x, Index stride, Index rows, Index depth, float* tiles) {
    for (Index row = 0; row < PAIR; row++, x += stride) {
        float* to = tiles + row * SIDE;
        for (Index step = 0; step < depth; step += STEPS) {
            Index left = row < rows ? depth - step : 0;
            Floats early = _mm512_maskz_loadu_ps(first(left), x + step);
            Floats late = _mm512_maskz_loadu_ps(first(left - SIDE), x + step + SIDE);
#pragma GCC unroll 3
            for (int part = 0; part < PARTS; part++, to += 2 * TILE) {
                Words early_top = (Words)early & 0xffff0000, late_top = (Words)late & 0xffff0000;
                store(to, (Floats)(early_top >> 16 | late_top));
                early -= (Floats)early_top;
                late -= (Floats)late_top;
            }
        }
    }
}

// Brings rows into the cache a few lines at a time, while the tiles are busy.
struct Prefetcher {
    const float* row;
    Index stride, rows, length, at = 0;

    void next(int lines) {
        for (; lines && rows > 0; lines--) {
            __builtin_prefetch(row + at, 0, 2);
            at += LANES;
            if (at >= length) at = 0, row += stride, rows--;
        }
    }
};

// c = a b, or c += a b, for 32 x 32 of c.
WITH_TILES inline void multiply(
    Index depth, const float* a, const float* b, float* c, Index stride, bool adds,
    Prefetcher& next_x, Prefetcher next_c
) {
    asm volatile("" ::: "memory");  // the compiler doesn't know that tiles read memory
    float* lower = c + SIDE * stride;
    if (adds) {
        _tile_loadd(0, c, 4 * stride);
        _tile_loadd(1, c + SIDE, 4 * stride);
        _tile_loadd(2, lower, 4 * stride);
        _tile_loadd(3, lower + SIDE, 4 * stride);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (Index step = 0; step < depth; step += STEPS, b += 2 * TILE) {
        _tile_stream_loadd(6, b, 64);
        _tile_stream_loadd(7, b + TILE, 64);
        next_c.next(6);
        next_x.next(8);
#pragma GCC unroll 3
        for (int part = 0; part < PARTS; part++, a += 2 * TILE) {
            _tile_loadd(4, a, 64);
            _tile_dpbf16ps(0, 4, 6);
            _tile_dpbf16ps(1, 4, 7);
            _tile_loadd(5, a + TILE, 64);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
    }
    _tile_stored(0, c, 4 * stride);
    _tile_stored(1, c + SIDE, 4 * stride);
    _tile_stored(2, lower, 4 * stride);
    _tile_stored(3, lower + SIDE, 4 * stride);
    asm volatile("" ::: "memory");
}

// oneDNN keeps its own shapes in the same registers, so they are put back afterwards.
class TileShapes {
    alignas(64) uint8_t earlier[64];

public:
    WITH_TILES TileShapes() {
        alignas(64) uint8_t shapes[64] = {1};  // the palette
        for (int tile = 0; tile < 8; tile++) {
            shapes[16 + 2 * tile] = 64;  // bytes in a row
            shapes[48 + tile] = SIDE;    // rows
        }
        asm volatile("sttilecfg %0\n ldtilecfg %1" : "=m"(earlier) : "m"(shapes));
    }
    WITH_TILES ~TileShapes() { asm volatile("ldtilecfg %0" ::"m"(earlier)); }
};

// `finish` gets each few rows of the result while they are still in the cache.
template <typename Finish>
WITH_TILES void matmul(
    const Block& block, const Operand& x, const Operand& w, Index depth, Finish finish
) {
    bool adds = false;
    thread_local Buffer packed(DEEPEST * WIDEST / 2), parts(DEEPEST * PAIR * PARTS / 2);
    TileShapes shapes;
    Index slices = round_up(depth, DEEPEST) / DEEPEST;
    Index longest = round_up(round_up(depth, slices) / slices, STEPS);
    for (Index start = 0; start < depth; start += longest, adds = true) {
        Index length = std::min(longest, depth - start);
        pack(w, block, start, length, packed.data);
        for (Index row = 0; row < block.rows; row += PAIR) {
            Index rows = std::min(PAIR, block.rows - row);
            const float* a = static_cast<const float*>(x.data) + start;
            a += (block.first_row + row) * x.row_stride;
            split(a, x.row_stride, rows, length, parts.data);
            Index later_rows = std::min(PAIR, block.rows - row - PAIR);
            Prefetcher next_x{a + PAIR * x.row_stride, x.row_stride, later_rows, length};
            for (Index column = 0; column < block.columns; column += PAIR) {
                const float* b = packed.data + column * round_up(length, STEPS) / 2;
                float* c = block.at(row, column);
                Index count = std::min(PAIR, block.columns - column);
                bool is_last = column + PAIR >= block.columns;
                const float* later = is_last ? block.at(row + PAIR, 0) : c + PAIR;
                Prefetcher next_c{later, block.out_stride, is_last ? later_rows : rows, PAIR};
                if (rows == PAIR && count == PAIR) {
                    multiply(length, parts.data, b, c, block.out_stride, adds, next_x, next_c);
                    continue;
                }
                alignas(64) float edge[PAIR * PAIR];
                multiply(length, parts.data, b, edge, PAIR, false, next_x, next_c);
                block.take_edge(c, edge, PAIR, rows, count, adds);
            }
            if (start + length == depth) finish(row, rows);
        }
    }
}

}  // namespace amx

#else
namespace amx {
constexpr Index WIDEST = 0;
inline bool takes(const Operand&, const Operand&) { return false; }
template <typename Finish>
void matmul(const Block&, const Operand&, const Operand&, Index, Finish) {}
}  // namespace amx
#endif
