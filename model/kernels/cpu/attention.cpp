// Attention over a forest, forward and backward, by the rule in model/kernels/attention.py.
//
// A tile is some consecutive queries, with every head that shares one key head. It meets the keys
// that any of them sees, a chunk at a time. Scores have a row for each key and a column for each
// query, so the softmax needs no sum across a vector.
#include "vectors.h"

namespace {

constexpr Index CHUNK = 96;    // keys
constexpr Index COLUMNS = 96;  // of a tile, before padding
constexpr float LOWEST = -1e30f;

// Tensors are contiguous, and (tokens, heads, width). Queries are the last of the keys.
struct Problem {
    Index queries, keys, heads, key_heads, width, window;
    const Index *start, *end, *positions;
    const float *q, *k, *v;
    float *out, *log_sums;
    double scale, softcap;
};

class QueryTile {
    const Problem& p;
    const Index group = p.heads / p.key_heads;

public:
    const Index tokens = std::max<Index>(round_up(COLUMNS, PANEL) / group, 1);
    const Index columns = round_up(tokens * group, PANEL);
    const Index width = round_up(p.width, PANEL);
    const Index count = round_up(p.queries, tokens) / tokens;  // of tiles
    Index used = 0;                                            // columns
    std::vector<Index> chunk;                                  // its keys
    Buffer keys{CHUNK * width}, values{CHUNK * width}, scores{CHUNK * columns};
    Buffer queries{width * columns}, slopes{CHUNK * columns};

    explicit QueryTile(const Problem& problem) : p(problem) {}

    void begin(Index number, Index own_key_head) {
        key_head = own_key_head;
        first = number * tokens;
        used = std::min(tokens, p.queries - first) * group;
        first_key = first + p.keys - p.queries;
        stop_key = first_key + used / group;
        next_key = 0;
        lowest_position = *std::min_element(p.positions + first_key, p.positions + stop_key);
        // The last query may lie in an image whose later tokens it sees.
        stop_key = std::lower_bound(p.start + stop_key, p.start + p.keys, stop_key) - p.start;
        for (Index column = 0; column < columns; column++) {
            // A column of padding sees nothing.
            token_of[column] = column < used ? first_key + column / group : -1;
            position_of[column] = column < used ? p.positions[token_of[column]] : 0;
        }
        as_columns(p.q, p.scale, queries.data);
    }

    // A column's place among the tokens and heads.
    Index place(Index column) const {
        return (first + column / group) * p.heads + key_head * group + column % group;
    }

    Index key_place(Index key) const { return (key * p.key_heads + key_head) * p.width; }

    void as_columns(const float* from, float factor, float* to) const {
        for (Index column = 0; column < used; column++) {
            const float* ptr = from + place(column) * p.width;
            for (Index at = 0; at < p.width; at++) to[at * columns + column] = ptr[at] * factor;
        }
    }

    void as_rows(const float* from, float factor, float* to) const {
        for (Index column = 0; column < used; column++) {
            const float* ptr = from + place(column) * p.width;
            for (Index at = 0; at < p.width; at++) to[column * width + at] = ptr[at] * factor;
        }
    }

    void put_column(const float* from, Index column, float factor, float* to) const {
        float* ptr = to + place(column) * p.width;
        for (Index at = 0; at < p.width; at++) ptr[at] = from[at * columns + column] * factor;
    }

    // Takes the next keys and their values, and leaves their masked scores.
    bool next_chunk() {
        chunk.clear();
        while (next_key < stop_key && Index(chunk.size()) < CHUNK) {
            Index key = next_key;
            if (p.end[key] <= first_key) {  // no query is in its subtree
                next_key = std::max(p.end[key], key + 1);
                continue;
            }
            next_key++;
            if (lowest_position - p.positions[key] >= p.window) continue;
            std::copy_n(p.k + key_place(key), p.width, keys.data + chunk.size() * width);
            std::copy_n(p.v + key_place(key), p.width, values.data + chunk.size() * width);
            chunk.push_back(key);
        }
        if (chunk.empty()) return false;
        multiply(
            chunk.size(), columns, p.width, {keys.data, width, 1}, queries.data, scores.data, false
        );
        if (p.softcap) cap_scores();
        mask_scores();
        return true;
    }

private:
    Index key_head = 0, first = 0, first_key = 0, stop_key = 0, next_key = 0, lowest_position = 0;
    std::vector<int32_t> token_of = std::vector<int32_t>(columns);
    std::vector<int32_t> position_of = std::vector<int32_t>(columns);

    void cap_scores() {
        const float softcap = p.softcap;
        for (Index at = 0; at < Index(chunk.size()) * columns; at += LANES) {
            Floats x = load(scores.data + at) / softcap;
            Floats square = x * x;
            // Near zero the other form would cancel.
            Floats series =
                x + x * square * (square * (2.0f / 15 - square * (17.0f / 315)) - 1.0f / 3);
            Floats tanh = square < 0.03f ? series : 1 - 2 / (exponential(2 * x) + 1);
            store(scores.data + at, tanh * softcap);
            store(slopes.data + at, 1 - tanh * tanh);
        }
    }

    void mask_scores() {
        for (size_t row = 0; row < chunk.size(); row++) {
            const int32_t key = chunk[row], start = p.start[key], end = p.end[key];
            const int32_t too_late = p.positions[key] + p.window;
            for (Index column = 0; column < columns; column += LANES) {
                Ints token = load<Ints>(&token_of[column]);
                Ints is_near = load<Ints>(&position_of[column]) < too_late;
                Ints sees = (token >= start) & (token < end) & is_near;
                float* ptr = scores.data + row * columns + column;
                store(ptr, sees ? load(ptr) : all(-INFINITY));
            }
        }
    }
};

}  // namespace

extern "C" void attention_forward(int threads, const Problem* problem) {
    const Problem& p = *problem;
#pragma omp parallel num_threads(threads)
    {
        QueryTile tile(p);
        const Index columns = tile.columns;
        Buffer out(p.width * columns), peaks(columns), totals(columns);
#pragma omp for schedule(dynamic)
        for (Index task = 0; task < tile.count * p.key_heads; task++) {
            tile.begin(task % tile.count, task / tile.count);
            std::fill_n(out.data, p.width * columns, 0);
            std::fill_n(peaks.data, columns, LOWEST);
            std::fill_n(totals.data, columns, 0);
            while (tile.next_chunk()) {
                const Index rows = tile.chunk.size();
                for (Index column = 0; column < columns; column += LANES) {
                    float* scores = tile.scores.data + column;
                    Floats peak = load(peaks.data + column);
                    for (Index row = 0; row < rows; row++) {
                        Floats score = load(scores + row * columns);
                        peak = score > peak ? score : peak;
                    }
                    Floats total = {};
                    for (Index row = 0; row < rows; row++) {
                        Floats weight = exponential(load(scores + row * columns) - peak);
                        store(scores + row * columns, weight);
                        total += weight;
                    }
                    // It brings the earlier sums to the new peak.
                    Floats fade = exponential(load(peaks.data + column) - peak);
                    store(peaks.data + column, peak);
                    store(totals.data + column, load(totals.data + column) * fade + total);
                    for (Index at = column; at < p.width * columns; at += columns) {
                        store(out.data + at, load(out.data + at) * fade);
                    }
                }
                Matrix by_channel{tile.values.data, 1, tile.width};
                multiply(p.width, columns, rows, by_channel, tile.scores.data, out.data, true);
            }
            for (Index column = 0; column < tile.used; column++) {
                tile.put_column(out.data, column, 1 / totals.data[column], p.out);
                p.log_sums[tile.place(column)] = peaks.data[column] + std::log(totals.data[column]);
            }
        }
    }
}

// Tiles go to `parts`, which each add to a zeroed copy of the keys' and values' gradients.
extern "C" void attention_backward(
    int threads, const Problem* problem, Index parts, const float* grad_out, float* grad_q,
    float* grad_k, float* grad_v
) {
    const Problem& p = *problem;
#pragma omp parallel num_threads(threads)
    {
        QueryTile tile(p);
        const Index columns = tile.columns, width = tile.width;
        Buffer grad_columns(width * columns), grad_rows(columns * width),
            query_rows(columns * width);
        Buffer grad_scores(CHUNK * columns), grad_queries(width * columns),
            grad_chunk(CHUNK * width);
        Buffer log_sums(columns), along_output(columns);

        auto add_to_keys = [&](const float* weights, const float* rows, float* to) {
            multiply(
                tile.chunk.size(), width, tile.used, {weights, columns, 1}, rows, grad_chunk.data,
                false
            );
            for (size_t row = 0; row < tile.chunk.size(); row++) {
                float* ptr = to + tile.key_place(tile.chunk[row]);
                for (Index at = 0; at < p.width; at++) ptr[at] += grad_chunk.data[row * width + at];
            }
        };

#pragma omp for schedule(dynamic)
        for (Index task = 0; task < parts * p.key_heads; task++) {
            const Index part = task % parts;
            const Index copy = part * p.keys * p.key_heads * p.width;
            for (Index number = part; number < tile.count; number += parts) {
                tile.begin(number, task / parts);
                tile.as_columns(grad_out, 1, grad_columns.data);
                tile.as_rows(grad_out, 1, grad_rows.data);
                tile.as_rows(p.q, p.scale, query_rows.data);
                for (Index column = 0; column < tile.used; column++) {
                    const Index first = tile.place(column) * p.width;
                    float sum = 0;
#pragma omp simd reduction(+ : sum)
                    for (Index at = first; at < first + p.width; at++)
                        sum += grad_out[at] * p.out[at];
                    along_output.data[column] = sum;
                    log_sums.data[column] = p.log_sums[tile.place(column)];
                }
                for (bool adds = false; tile.next_chunk(); adds = true) {
                    const Index rows = tile.chunk.size();
                    Matrix values{tile.values.data, width, 1};
                    multiply(
                        rows, columns, p.width, values, grad_columns.data, grad_scores.data, false
                    );
                    for (Index row = 0; row < rows; row++) {
                        for (Index column = 0; column < columns; column += LANES) {
                            const Index at = row * columns + column;
                            Floats share = exponential(
                                load(tile.scores.data + at) - load(log_sums.data + column)
                            );
                            Floats grad = share * (load(grad_scores.data + at) -
                                                   load(along_output.data + column));
                            store(tile.scores.data + at, share);
                            store(
                                grad_scores.data + at,
                                p.softcap ? grad * load(tile.slopes.data + at) : grad
                            );
                        }
                    }
                    add_to_keys(tile.scores.data, grad_rows.data, grad_v + copy);
                    add_to_keys(grad_scores.data, query_rows.data, grad_k + copy);
                    Matrix by_channel{tile.keys.data, 1, width};
                    multiply(
                        p.width, columns, rows, by_channel, grad_scores.data, grad_queries.data,
                        adds
                    );
                }
                for (Index column = 0; column < tile.used; column++) {
                    tile.put_column(grad_queries.data, column, p.scale, grad_q);
                }
            }
        }
    }
}
