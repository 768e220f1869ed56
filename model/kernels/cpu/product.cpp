// x W^T in float32. W may be bfloat16: it is widened a block at a time, into the cache.
#include "vectors.h"

namespace {

constexpr Index DEEPEST = 640;  // a tile's rows of x stay in the first cache,
constexpr Index WIDEST = 128;   // and a block of W in the second

struct Operand {
    const void* data;
    Index row_stride;
    Index column_stride;
    Index is_bfloat16;
};

inline float widened(float value) { return value; }

inline float widened(uint16_t bits) {
    uint32_t wide = uint32_t(bits) << 16;
    return load<float>(&wide);
}

// Rows of W become the columns of a panel. Columns beyond `count` are zero.
template <typename Stored>
void pack(const Operand& w, Index first_row, Index count, Index start, Index depth, float* panel) {
    const Stored* from = static_cast<const Stored*>(w.data);
    from += first_row * w.row_stride + start * w.column_stride;
    if (count == PANEL && w.row_stride == 1) {
        for (Index step = 0; step < depth; step++) {
            const Stored* line = from + step * w.column_stride;
            for (int row = 0; row < PANEL; row++) panel[step * PANEL + row] = widened(line[row]);
        }
        return;
    }
    for (Index step = 0; step < depth; step++) {
        const Stored* line = from + step * w.column_stride;
        for (int row = 0; row < PANEL; row++) {
            panel[step * PANEL + row] = row < count ? widened(line[row * w.row_stride]) : 0;
        }
    }
}

struct Block {
    float* out;
    Index out_stride;
    Index first_row, rows;
    Index first_column, columns;
};

void add_product(const Block& block, const Operand& x, const Operand& w, Index depth, bool adds) {
    thread_local Buffer packed(DEEPEST * WIDEST);
    Matrix left{static_cast<const float*>(x.data), x.row_stride, x.column_stride};
    Index stretches = round_up(depth, DEEPEST) / DEEPEST;
    Index longest = round_up(depth, stretches) / stretches;
    for (Index start = 0; start < depth; start += longest, adds = true) {
        Index length = std::min(longest, depth - start);
        for (Index column = 0; column < block.columns; column += PANEL) {
            Index count = std::min<Index>(PANEL, block.columns - column);
            auto run = w.is_bfloat16 ? pack<uint16_t> : pack<float>;
            run(w, block.first_column + column, count, start, length,
                packed.data + column * length);
        }
        for (Index row = 0; row < block.rows; row += ROWS) {
            Index rows = std::min<Index>(ROWS, block.rows - row);
            Matrix a = left.from(block.first_row + row, start);
            for (Index column = 0; column < block.columns; column += PANEL) {
                const float* b = packed.data + column * length;
                float* c = block.out + (block.first_row + row) * block.out_stride;
                c += block.first_column + column;
                Index count = block.columns - column;
                if (count >= PANEL) {
                    TILES[rows](length, a, b, PANEL, c, block.out_stride, adds);
                    continue;
                }
                float edge[ROWS * PANEL];
                TILES[rows](length, a, b, PANEL, edge, PANEL, false);
                for (Index own = 0; own < rows; own++, c += block.out_stride) {
                    for (Index at = 0; at < count; at++) {
                        c[at] = edge[own * PANEL + at] + (adds ? c[at] : 0);
                    }
                }
            }
        }
    }
}

}  // namespace

// The sum of `terms` products. `operands` has x and W of each in turn.
extern "C" void products(
    int threads, float* out, Index rows, Index columns, Index terms, const Operand* operands,
    const Index* depths
) {
    // Threads share the columns, so that each part of W is packed once. With few, also the rows.
    Index panels = round_up(columns, PANEL) / PANEL;
    Index blocks = round_up(columns, WIDEST) / WIDEST;
    Index row_parts = threads;
    if (blocks >= threads) {
        blocks = std::min(round_up(blocks, threads), panels);
        row_parts = 1;
    }
    Index part_rows = round_up(round_up(rows, row_parts) / row_parts, ROWS);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (Index task = 0; task < blocks * row_parts; task++) {
        Index number = task / row_parts;
        Index first_column = panels * number / blocks * PANEL;
        Index last_column = std::min(panels * (number + 1) / blocks * PANEL, columns);
        Index first_row = task % row_parts * part_rows;
        Index own_rows = std::min(part_rows, rows - first_row);
        if (own_rows <= 0) continue;
        Block block{out, columns, first_row, own_rows, first_column, last_column - first_column};
        for (Index term = 0; term < terms; term++) {
            add_product(block, operands[2 * term], operands[2 * term + 1], depths[term], term > 0);
        }
    }
}
