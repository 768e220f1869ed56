// x W^T in float32. W may be bfloat16: it is widened a block at a time, into the cache.
#include <optional>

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
    for (Index step = 0; step < depth; step++, panel += PANEL) {
        const Stored* line = from + step * w.column_stride;
        if (count < PANEL) std::fill_n(panel, PANEL, 0.0f);
        for (Index row = 0; row < count; row++) panel[row] = widened(line[row * w.row_stride]);
    }
}

// Some steps of the depth of one matmul, with its block of W packed.
class Slice {
    const Block& block;
    Matrix x;
    Index length;
    float* panels;

public:
    Slice(const Block& block, const Operand& x, const Operand& w, Index start, Index length)
        : block(block), length(length) {
        thread_local Buffer packed(DEEPEST * WIDEST);
        panels = packed.data;
        Matrix full{static_cast<const float*>(x.data), x.row_stride, x.column_stride};
        this->x = full.from(block.first_row, start);
        auto run = w.is_bfloat16 ? pack<uint16_t> : pack<float>;
        for (Index column = 0; column < block.columns; column += PANEL) {
            Index count = std::min<Index>(PANEL, block.columns - column);
            run(w, block.first_column + column, count, start, length, panels + column * length);
        }
    }

    void multiply(Index first_row, Index end_row, bool adds) const {
        for (Index row = first_row; row < end_row; row += ROWS) {
            Index rows = std::min<Index>(ROWS, end_row - row);
            for (Index column = 0; column < block.columns; column += PANEL) {
                const float* b = panels + column * length;
                float* c = block.at(row, column);
                Index count = block.columns - column;
                if (count >= PANEL) {
                    TILES[rows](length, x.from(row, 0), b, PANEL, c, block.out_stride, adds);
                    continue;
                }
                float edge[ROWS * PANEL];
                tiles_for(count)[rows](length, x.from(row, 0), b, PANEL, edge, PANEL, false);
                block.take_edge(c, edge, PANEL, rows, count, adds);
            }
        }
    }
};

void add_matmul(const Block& block, const Operand& x, const Operand& w, Index depth, bool adds) {
    Index slices = round_up(depth, DEEPEST) / DEEPEST;
    Index longest = round_up(depth, slices) / slices;
    for (Index start = 0; start < depth; start += longest, adds = true) {
        Slice(block, x, w, start, std::min(longest, depth - start)).multiply(0, block.rows, adds);
    }
}

// A frozen weight's matmul, and perhaps its adapter's, whose packed block must fit.
bool suits_tiles(Index terms, const Operand* operands, const Index* depths) {
    bool fits = terms == 1 || (terms == 2 && depths[1] * amx::WIDEST <= DEEPEST * WIDEST);
    return fits && amx::takes(operands[0], operands[1]);
}

void on_tiles(const Block& block, Index terms, const Operand* operands, const Index* depths) {
    std::optional<Slice> update;
    if (terms == 2) update.emplace(block, operands[2], operands[3], 0, depths[1]);
    amx::matmul(block, operands[0], operands[1], depths[0], [&](Index row, Index rows) {
        if (update) update->multiply(row, row + rows, true);
    });
}

}  // namespace

// The sum of `terms` matmuls. `operands` has x and W of each in turn.
extern "C" void sum_of_matmuls(
    int threads, float* out, Index rows, Index columns, Index terms, const Operand* operands,
    const Index* depths
) {
    // Threads share the columns, so that each part of W is packed once. With few, also the rows.
    Index panels = round_up(columns, PANEL) / PANEL;
    bool has_tiles = suits_tiles(terms, operands, depths);
    Index widest = has_tiles ? amx::WIDEST : WIDEST;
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
        if (has_tiles) {
            on_tiles(block, terms, operands, depths);
            continue;
        }
        for (Index term = 0; term < terms; term++) {
            add_matmul(block, operands[2 * term], operands[2 * term + 1], depths[term], term > 0);
        }
    }
}
