// Generation: attention over the tree cache's pages, and one step of the delta rule in place.
#include "vectors.h"

namespace {

constexpr Index PAGE = 16;
constexpr Index LONGEST_RUN = 96;  // of keys that are scored before their values are summed
constexpr float NEVER = -1e30f;    // the score of a key that is not seen

struct QueryTile {
    Index first_query, queries, first_page, keys, first_position, level;
};

struct Attention {
    Index tokens, heads, key_heads, width, window, levels, tile_count;
    const QueryTile* tiles;
    const Index *pages, *positions;
    const float *q, *keys, *values;
    float* sums;      // (levels, tokens, heads, width): the output over one node's keys
    float* log_sums;  // (levels, tokens, heads)
};

// c = a b, or c += a b. `columns` is a multiple of LANES, and the stride of b and c.
void product(Index rows, Index columns, Index depth, Matrix a, const float* b, float* c, bool adds) {
    for (Index column = 0; column < columns;) {
        const Index left = columns - column;
        const Index own = left >= PANEL ? PANEL : left >= 2 * LANES ? 2 * LANES : LANES;
        for (Index row = 0; row < rows; row += ROWS) {
            Tile run = tiles_for(own)[std::min<Index>(ROWS, rows - row)];
            run(depth, a.from(row, 0), b + column, columns, c + row * columns + column, columns,
                adds);
        }
        column += own;
    }
}

// Every query head that shares this key head is a column, so keys are read where they lie.
void attend(const Attention& p, const QueryTile& tile, Index key_head, float scale, float softcap) {
    const Index group = p.heads / p.key_heads, used = tile.queries * group;
    const Index columns = round_up(used, LANES), stride = p.key_heads * p.width;
    thread_local std::vector<float> room;
    thread_local std::vector<int32_t> reach;  // each column's position, among the node's keys
    room.resize((2 * p.width + LONGEST_RUN + 2) * columns);
    reach.assign(columns, 0);
    float *q = room.data(), *out = q + p.width * columns, *total = out + p.width * columns;
    float *highest = total + columns, *scores = highest + columns;
    std::fill(q, highest, 0.0f);
    std::fill_n(highest, columns, NEVER);

    auto head_of = [&](Index column) {
        return (tile.first_query + column / group) * p.heads + key_head * group + column % group;
    };
    Index first = tile.keys;
    for (Index column = 0; column < used; column++) {
        const float* from = p.q + head_of(column) * p.width;
        for (Index at = 0; at < p.width; at++) q[at * columns + column] = from[at] * scale;
        reach[column] = p.positions[tile.first_query + column / group] - tile.first_position;
        first = std::min(first, std::max<Index>(reach[column] - p.window + 1, 0));
    }

    const Index* pages = p.pages + tile.first_page;
    auto slot_of = [&](Index key) { return pages[key / PAGE] * PAGE + key % PAGE; };
    for (Index count; first < tile.keys; first += count) {
        const Index most = std::min(tile.keys - first, LONGEST_RUN);
        count = PAGE - first % PAGE;
        while (count < most && slot_of(first + count) == slot_of(first) + count) count += PAGE;
        count = std::min(count, most);
        const Index offset = slot_of(first) * stride + key_head * p.width;
        for (Index key = 0; key < count; key++) {
            for (Index at = 0; at < p.width; at += 16) {
                __builtin_prefetch(p.keys + offset + key * stride + at);
                __builtin_prefetch(p.values + offset + key * stride + at);
            }
        }
        product(count, columns, p.width, {p.keys + offset, stride, 1}, q, scores, false);

        for (Index column = 0; column < columns; column += LANES) {
            const Floats before = load(highest + column);
            Floats top = before, sum = {};
            for (Index key = 0; key < count; key++) {
                Floats score = load(scores + key * columns + column);
                if (softcap) score = softcap * (1 - 2 / (1 + exponential(score * (2 / softcap))));
                const Ints distance = load<Ints>(&reach[column]) - int32_t(first + key);
                score = (distance >= 0) & (distance < int32_t(p.window)) ? score : all(NEVER);
                store(scores + key * columns + column, score);
                top = score > top ? score : top;
            }
            for (Index key = 0; key < count; key++) {
                const Floats score = load(scores + key * columns + column);
                const Floats weight = score == NEVER ? all(0) : exponential(score - top);
                store(scores + key * columns + column, weight);
                sum += weight;
            }
            const Floats kept = exponential(before - top);
            store(highest + column, top);
            store(total + column, load(total + column) * kept + sum);
            for (Index at = column; at < p.width * columns; at += columns) {
                store(out + at, load(out + at) * kept);
            }
        }
        product(p.width, columns, count, {p.values + offset, 1, stride}, scores, out, true);
    }

    for (Index column = 0; column < used; column++) {
        if (total[column] == 0) continue;  // its window ends before this node
        const Index row = tile.level * p.tokens * p.heads + head_of(column);
        const float inverse = 1 / total[column];
        p.log_sums[row] = highest[column] + std::log(total[column]);
        for (Index at = 0; at < p.width; at++) {
            p.sums[row * p.width + at] = out[at * columns + column] * inverse;
        }
    }
}

// Weights each level's output by its share of the softmax.
void merge(const Attention& p, Index row, float sink, float* out) {
    const Index rows = p.tokens * p.heads;
    float top = sink;
    for (Index at = row; at < p.levels * rows; at += rows) top = std::max(top, p.log_sums[at]);
    float total = sink == NEVER ? 0 : std::exp(sink - top);
    std::fill_n(out, p.width, 0.0f);
    for (Index at = row; at < p.levels * rows; at += rows) {
        if (p.log_sums[at] == NEVER) continue;
        const float weight = std::exp(p.log_sums[at] - top);
        total += weight;
        for (Index lane = 0; lane < p.width; lane++) out[lane] += weight * p.sums[at * p.width + lane];
    }
    for (Index lane = 0; total && lane < p.width; lane++) out[lane] /= total;
}

float inverse_norm(const float* x, Index width) {
    float squares = 1e-6f;
#pragma omp simd reduction(+ : squares)
    for (Index at = 0; at < width; at++) squares += x[at] * x[at];
    return 1 / std::sqrt(squares);
}

}  // namespace

extern "C" void cached_attention(
    int threads, const Attention* problem, double scale, double softcap, const float* sinks,
    float* out
) {
    const Attention& p = *problem;
    std::fill_n(p.log_sums, p.levels * p.tokens * p.heads, NEVER);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic)
        for (Index task = 0; task < p.tile_count * p.key_heads; task++) {
            const QueryTile& tile = p.tiles[task / p.key_heads];
            if (tile.queries) attend(p, tile, task % p.key_heads, scale, softcap);
        }
#pragma omp for
        for (Index row = 0; row < p.tokens * p.heads; row++) {
            merge(p, row, sinks ? sinks[row % p.heads] : NEVER, out + row * p.width);
        }
    }
}

// `decays` has `decay_width` factors for each head of a row: one, or one for each of a key's values.
extern "C" void delta_step(
    int threads, Index rows, Index heads, Index key_heads, Index key_width, Index width,
    Index decay_width, Index normalizes, float* states, const Index* sources, const Index* targets,
    const float* q, const float* k, const float* v, const float* decays, const float* beta,
    float* out
) {
#pragma omp parallel for num_threads(threads)
    for (Index task = 0; task < rows * heads; task++) {
        const Index row = task / heads, head = task % heads, size = key_width * width;
        const float* from = states + (sources[row] * heads + head) * size;
        float* to = states + (targets[row] * heads + head) * size;
        const Index key_row = (row * key_heads + head / (heads / key_heads)) * key_width;
        const float *query = q + key_row, *key = k + key_row, *decay = decays + task * decay_width;
        const float key_scale = normalizes ? inverse_norm(key, key_width) : 1;
        const float query_scale =
            (normalizes ? inverse_norm(query, key_width) : 1) / std::sqrt(float(key_width));

        thread_local std::vector<float> room;
        room.assign(v + task * width, v + (task + 1) * width);
        float *change = room.data(), *output = out + task * width;
        for (Index at = 0; at < key_width; at++) {
            const float factor = key[at] * key_scale * decay[decay_width > 1 ? at : 0];
#pragma omp simd
            for (Index lane = 0; lane < width; lane++) change[lane] -= factor * from[at * width + lane];
        }
        std::fill_n(output, width, 0.0f);
        for (Index at = 0; at < key_width; at++) {
            const float kept = decay[decay_width > 1 ? at : 0];
            const float written = key[at] * key_scale * beta[task], read = query[at] * query_scale;
#pragma omp simd
            for (Index lane = 0; lane < width; lane++) {
                const float state = kept * from[at * width + lane] + written * change[lane];
                to[at * width + lane] = state;
                output[lane] += read * state;
            }
        }
    }
}
