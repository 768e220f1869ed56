// The gated activation, RMSNorm and RoPE, each in one sweep over its rows.
#include "vectors.h"

namespace {

// SiLU is x sigmoid(x), and GELU's tanh form is x sigmoid(a x + b x^3).
struct Sigmoid {
    Floats value, slope;

    Sigmoid(Floats x, bool is_gelu) {
        const float a = is_gelu ? 1.5957691216f : 1, b = is_gelu ? 0.0713548163f : 0;
        value = 1 / (1 + exponential(-x * (a + b * x * x)));
        slope = value * (1 - value) * (a + 3 * b * x * x);
    }
};

}  // namespace

// Each row of `halves` is the gate and then what it multiplies. `width` is a multiple of LANES.
extern "C" void gate_forward(
    int threads, Index rows, Index width, Index is_gelu, const float* halves, float* out
) {
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        const float* src = halves + 2 * row * width;
        for (Index at = 0; at < width; at += LANES) {
            Floats gate = load(src + at);
            store(
                out + row * width + at, gate * Sigmoid(gate, is_gelu).value * load(src + width + at)
            );
        }
    }
}

extern "C" void gate_backward(
    int threads, Index rows, Index width, Index is_gelu, const float* halves, const float* grad,
    float* grad_halves
) {
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        for (Index column = 0; column < width; column += LANES) {
            const Index at = 2 * row * width + column;
            Floats gate = load(halves + at), up = load(halves + at + width);
            Floats src_grad = load(grad + row * width + column);
            Sigmoid sigmoid(gate, is_gelu);
            store(grad_halves + at, src_grad * up * (sigmoid.value + gate * sigmoid.slope));
            store(grad_halves + at + width, src_grad * gate * sigmoid.value);
        }
    }
}

extern "C" void norm_forward(
    int threads, Index rows, Index width, double eps, const float* x, const float* gain, float* out,
    float* inverse_rms
) {
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        const float* src = x + row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (Index at = 0; at < width; at++) squares += src[at] * src[at];
        const float inverse = inverse_rms[row] = 1 / std::sqrt(squares / width + float(eps));
#pragma omp simd
        for (Index at = 0; at < width; at++) out[row * width + at] = src[at] * inverse * gain[at];
    }
}

extern "C" void norm_backward(
    int threads, Index rows, Index width, const float* x, const float* gain,
    const float* inverse_rms, const float* grad, float* grad_x
) {
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        const float *src = x + row * width, *src_grad = grad + row * width;
        const float inverse = inverse_rms[row];
        // A change along the input's own direction is normalised away.
        float along = 0;
#pragma omp simd reduction(+ : along)
        for (Index at = 0; at < width; at++) along += src_grad[at] * gain[at] * src[at];
        along *= inverse * inverse / width;
#pragma omp simd
        for (Index at = 0; at < width; at++) {
            grad_x[row * width + at] = (src_grad[at] * gain[at] - src[at] * along) * inverse;
        }
    }
}

// With a `direction` of -1 it turns back, which is the backward pass.
extern "C" void rotate(
    int threads, Index tokens, Index heads, Index width, Index token_stride, double direction,
    const float* x, const float* cos, const float* signed_sin, float* out
) {
    const Index half = width / 2;
    const float sign = direction;
#pragma omp parallel for num_threads(threads)
    for (Index token = 0; token < tokens; token++) {
        const float *own_cos = cos + token * width, *sin = signed_sin + token * width + half;
        for (Index head = 0; head < heads; head++) {
            const float* from = x + token * token_stride + head * width;
            float* to = out + (token * heads + head) * width;
#pragma omp simd
            for (Index at = 0; at < half; at++) {
                to[at] = from[at] * own_cos[at] - sign * from[half + at] * sin[at];
                to[half + at] = from[half + at] * own_cos[at] + sign * from[at] * sin[at];
            }
        }
    }
}
