// x W^T in float32. W may be bfloat16: it is widened a block at a time, into the cache.
#include "amx.h"
#include "operands.h"

namespace {

constexpr Index DEEPEST = 640;  // a tile's rows of x stay in the first cache,
constexpr Index WIDEST = 128;   // and a block of W in the second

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
                float* c = block.at(row, column);
                Index count = block.columns - column;
                if (count >= PANEL) {
                    TILES[rows](length, a, b, PANEL, c, block.out_stride, adds);
                    continue;
                }
                float edge[ROWS * PANEL];
                TILES[rows](length, a, b, PANEL, edge, PANEL, false);
                block.take_edge(c, edge, PANEL, rows, count, adds);
            }
        }
    }
}

// `block` may be as wide as tiles take it.
void add_term(const Block& block, const Operand& x, const Operand& w, Index depth, bool adds) {
    if (amx::takes(x, w)) return amx::add_product(block, x, w, depth, adds);
    for (Index column = 0; column < block.columns; column += WIDEST) {
        Block part = block;
        part.first_column += column;
        part.columns = std::min(WIDEST, block.columns - column);
        add_product(part, x, w, depth, adds);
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
    Index widest = amx::takes(operands[0], operands[1]) ? amx::WIDEST : WIDEST;
    Index blocks = round_up(columns, widest) / widest;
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
            add_term(block, operands[2 * term], operands[2 * term + 1], depths[term], term > 0);
        }
    }
}
