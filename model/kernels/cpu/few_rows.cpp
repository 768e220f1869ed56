// x W^T + x A^T B^T for the few rows of generation, where reading W is much of the work.
// Each result is a dot product along a row of W, so W is never transposed. It is decoded four rows
// at a time into the first cache. A row's sums have the same order whatever the other rows are.
#include <immintrin.h>

#include "amx.h"

namespace {

// A tile multiplies GROUP rows of x by STRIP rows of W, which fills the registers.
constexpr int GROUP = LANES == 16 ? 6 : 3, STRIP = 4;
constexpr Index DEEPEST = 1024;  // a strip stays in the first cache,
constexpr Index TALLEST = 96;    // and a run's rows of x in the second
constexpr Index WIDEST = 64;     // columns whose sums are gathered before they are written
constexpr Index NF4_BLOCK = 64;

enum Format : Index { FLOAT32, BFLOAT16, INT8, FP8, NF4 };
constexpr Index BITS[] = {32, 16, 8, 8, 4};

#if defined(__AVX512F__)
inline Ints from_halves(const char* at) { return (Ints)_mm512_cvtepu16_epi32(load<__m256i>(at)); }
inline Ints from_bytes(const char* at) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(at)); }

inline Floats nf4_levels(const char* at, const float* levels) {
    const Ints shifts = {4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24};
    __m256i first = _mm256_set1_epi32(load<int32_t>(at));
    __m256i second = _mm256_set1_epi32(load<int32_t>(at + 4));
    Ints words = (Ints)_mm512_inserti64x4(_mm512_castsi256_si512(first), second, 1);
    return _mm512_permutexvar_ps((__m512i)(words >> shifts), load(levels));
}

inline __m256 in_eight(Floats sums) {
    return _mm512_castps512_ps256(sums) + _mm512_extractf32x8_ps(sums, 1);
}
#else
inline Ints from_halves(const char* at) { return (Ints)_mm256_cvtepu16_epi32(load<__m128i>(at)); }

inline Ints from_bytes(const char* at) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(at)));
}

inline Floats nf4_levels(const char* at, const float* levels) {
    const Ints shifts = {4, 0, 12, 8, 20, 16, 28, 24};
    Ints codes = (Ints)_mm256_set1_epi32(load<int32_t>(at)) >> shifts;
    Floats lower = _mm256_permutevar8x32_ps(load(levels), (__m256i)codes);
    Floats upper = _mm256_permutevar8x32_ps(load(levels + 8), (__m256i)codes);
    return _mm256_blendv_ps(lower, upper, (Floats)(codes << 28));
}

inline __m256 in_eight(Floats sums) { return sums; }
#endif

// Returns the vector of values that starts at `at`, before their scale.
template <Format format>
inline Floats decoded(const char* at, const float* levels) {
    if constexpr (format == FLOAT32) return load(at);
    if constexpr (format == BFLOAT16) return (Floats)(from_halves(at) << 16);
    if constexpr (format == INT8) return __builtin_convertvector(from_bytes(at), Floats);
    if constexpr (format == NF4) return nf4_levels(at, levels);
    // FP8's bits move to their places. A subnormal has then gained a leading one, and loses it.
    Ints codes = from_bytes(at);
    Floats normal = (Floats)(((codes & 0x7f) << 20) + (120 << 23));
    Floats subnormal = normal * 2 - 1.0f / 64;
    return (Floats)((Ints)(subnormal < normal ? subnormal : normal) | (codes & INT32_MIN));
}

// The matrices of all experts, one below the other.
struct Stack {
    const char* values;
    Format format;
    Index height, depth;  // of each matrix
    const uint16_t* scales = nullptr;
    const float* levels = nullptr;

    const char* at(Index row, Index step) const {
        return values + (row * depth + step) * BITS[format] / 8;
    }
};

// Writes some steps of a row into its place in a strip, and meanwhile fetches as much from `ahead`.
template <Format format>
void decode(const Stack& w, Index row, Index start, Index length, float* to, const char* ahead) {
    constexpr Index BYTES = LANES * BITS[format] / 8;
    const char* from = w.at(row, start);
    const float* levels = w.levels;
    const Index block = format == NF4 ? NF4_BLOCK : length;
    for (Index done = 0; done < length; done += block) {
        Floats scale = all(1);
        if constexpr (format >= INT8) {
            Index number = format == NF4 ? (row * w.depth + start + done) / NF4_BLOCK : row;
            scale = (Floats)((Ints{} + w.scales[number]) << 16);
        }
#pragma GCC unroll 4
        for (Index step = 0; step < block; step += LANES) {
            __builtin_prefetch(ahead, 0, 2);
            store(to, decoded<format>(from, levels) * scale);
            from += BYTES, ahead += BYTES, to += STRIP * LANES;
        }
    }
}

constexpr decltype(&decode<FLOAT32>) DECODERS[] = {
    decode<FLOAT32>, decode<BFLOAT16>, decode<INT8>, decode<FP8>, decode<NF4>
};

// Copies floats to every `rows`-th vector of `to`, which is the layout of groups and strips.
void interleave(const float* from, Index count, float* to, Index rows) {
    for (; count >= LANES; count -= LANES, from += LANES, to += rows * LANES) store(to, load(from));
    if (count) std::fill(std::copy_n(from, count, to), to + LANES, 0.0f);
}

// Adds a group's dot products with a strip to `sums`, and fetches `pace` bytes ahead at each step.
template <int rows>
void add_dots(
    Index length, const float* group, const float* strip, float* sums, const char* ahead, Index pace
) {
    Floats parts[rows][STRIP] = {};
#pragma GCC unroll 2
    for (Index step = 0; step < length; step += LANES) {
        __builtin_prefetch(ahead, 0, 2);
        Floats left[rows];
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) left[row] = load(group + row * LANES);
#pragma GCC unroll 4
        for (int column = 0; column < STRIP; column++) {
            Floats right = load(strip + column * LANES);
            asm("" : "+v"(right));  // or the compiler would load it again for each row
#pragma GCC unroll 6
            for (int row = 0; row < rows; row++) parts[row][column] += left[row] * right;
        }
        group += rows * LANES, strip += STRIP * LANES, ahead += pace;
    }
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++, sums += WIDEST) {
        __m256 first = _mm256_hadd_ps(in_eight(parts[row][0]), in_eight(parts[row][1]));
        __m256 second = _mm256_hadd_ps(in_eight(parts[row][2]), in_eight(parts[row][3]));
        __m256 halves = _mm256_hadd_ps(first, second);
        __m128 four = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
        _mm_storeu_ps(sums, _mm_loadu_ps(sums) + four);
    }
}

constexpr decltype(&add_dots<1>) DOTS[] = {
    nullptr,     add_dots<1>, add_dots<2>, add_dots<3>,
#if defined(__AVX512F__)
    add_dots<4>, add_dots<5>, add_dots<6>,
#endif
};

// Some rows of one expert. Each is packed as its row of x and then its row of x A^T.
struct Run {
    Index expert, first_row, rows;
    float* packed;
    Index stride;

    Index rows_in_group(Index row) const {
        return std::min<Index>(GROUP, rows - row / GROUP * GROUP);
    }

    float* at(Index row, Index step) const {
        float* group = packed + row / GROUP * GROUP * stride;
        return group + (step / LANES * rows_in_group(row) + row % GROUP) * LANES + step % LANES;
    }
};

// Computes `count` columns of a run's product with W, and with B if it has a rank.
void multiply_run(
    const Run& run, const Stack& w, const float* b, Index rank, Index first_column, Index count,
    float* strip, float* sums
) {
    std::fill_n(sums, run.rows * WIDEST, 0.0f);
    const Index groups = round_up(run.rows, GROUP) / GROUP;
    const Index pace = LANES * BITS[w.format] / 8, row_bytes = w.depth * BITS[w.format] / 8;
    const Index slices = round_up(w.depth, DEEPEST) / DEEPEST;
    const Index longest = round_up(round_up(w.depth, slices) / slices, NF4_BLOCK);
    const Index top = run.expert * w.height + first_column;
    for (Index start = 0; start < w.depth; start += longest) {
        const Index length = std::min(longest, w.depth - start);
        const bool is_last = start + length == w.depth;
        const Index own_rank = is_last ? rank : 0;
        for (Index column = 0; column < count; column += STRIP) {
            // The first groups each fetch a row of the next strip, and decoding fetches the rest.
            const char* next = w.at(top + column + STRIP, start);
            if (column + STRIP >= count) {
                next = is_last ? w.at(top + count, 0) : w.at(top, start + length);
            }
            for (Index own = 0; own < STRIP; own++) {
                Index row = top + std::min(column + own, count - 1);
                float* to = strip + own * LANES;
                const char* ahead = own < groups ? w.at(row, start) : next + own * row_bytes;
                DECODERS[w.format](w, row, start, length, to, ahead);
                interleave(b + row * own_rank, own_rank, to + length * STRIP, STRIP);
            }
            for (Index group = 0; group < groups; group++) {
                Index row = group * GROUP;
                DOTS[run.rows_in_group(row)](
                    length + own_rank, run.at(row, start), strip, sums + row * WIDEST + column,
                    next + group % STRIP * row_bytes, group < STRIP ? pace : 0
                );
            }
        }
    }
}

// The threads share each run's columns. `take` gets a row's finished sums, a few at a time.
template <typename Take>
void multiply_runs(
    int threads, const std::vector<Run>& runs, const Stack& w, const float* b, Index rank,
    Take take
) {
    Buffer strip(STRIP * (std::min(DEEPEST, w.depth) + round_up(rank, LANES)));
    alignas(64) float sums[TALLEST * WIDEST];
    const Index strips = round_up(w.height, STRIP) / STRIP;
    // Many columns make more parts than threads, so that a slow thread can take fewer.
    const Index parts = threads * std::max<Index>(w.height / (threads * 4 * WIDEST), 1);
#pragma omp for schedule(dynamic)
    for (Index task = 0; task < Index(runs.size()) * parts; task++) {
        const Run& run = runs[task % runs.size()];
        Index part = task / runs.size();
        Index end = std::min(strips * (part + 1) / parts * STRIP, w.height);
        for (Index column = strips * part / parts * STRIP; column < end; column += WIDEST) {
            Index count = std::min(WIDEST, end - column);
            multiply_run(run, w, b, rank, column, count, strip.data, sums);
            for (Index row = 0; row < run.rows; row++) {
                take(run, row, column, count, sums + row * WIDEST);
            }
        }
    }
}

}  // namespace

// Everything is contiguous, and `depth` is a multiple of LANES. Each expert has its own W, A, B
// and bias, and its rows of x stop at its entry in `ends`. Without `ends`, one has all the rows.
extern "C" void few_rows_matmul(
    int threads, float* out, const float* x, Index rows, Index depth, Index columns, Index rank,
    Index experts, const Index* ends, Format format, const char* values, const uint16_t* scales,
    const float* levels, const char* a, const float* b, const float* bias
) {
    const Index stride = depth + round_up(rank, LANES);
    Buffer packed(rows * stride);
    std::vector<Run> runs;
    for (Index expert = 0, row = 0; expert < experts; expert++) {
        const Index end = ends ? ends[expert] : rows;
        for (Index left = round_up(end - row, TALLEST) / TALLEST; left > 0; left--) {
            Index count = std::min(round_up((end - row) / left, GROUP), end - row);
            runs.push_back({expert, row, count, packed.data + row * stride, stride});
            row += count;
        }
    }
    for (const Run& run : runs) {
        for (Index row = 0; row < run.rows; row++) {
            const float* from = x + (run.first_row + row) * depth;
            interleave(from, depth, run.at(row, 0), run.rows_in_group(row));
        }
    }
    auto pack_low = [&](const Run& run, Index row, Index column, Index count, const float* sums) {
        for (Index at = 0; at < count; at++) *run.at(row, depth + column + at) = sums[at];
    };
    auto write = [&](const Run& run, Index row, Index column, Index count, const float* sums) {
        float* to = out + (run.first_row + row) * columns + column;
        std::copy_n(sums, count, to);
        if (!bias) return;
        for (Index at = 0; at < count; at++) to[at] += bias[run.expert * columns + column + at];
    };
    const Stack down{a, FLOAT32, rank, depth}, w{values, format, columns, depth, scales, levels};
#pragma omp parallel num_threads(threads)
    {
        if (rank) multiply_runs(threads, runs, down, nullptr, 0, pack_low);
        multiply_runs(threads, runs, w, b, rank, write);
    }
}

// Whether `sum_of_matmuls` multiplies a bfloat16 weight on Intel's tiles.
extern "C" int has_tiles() {
    const Operand dense{nullptr, 1, 1, true};
    return amx::takes(dense, dense);
}
