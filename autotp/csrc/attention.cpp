// bfloat16 attention with AVX-512 BF16 products. Scores, softmax and sums are float32, as in torch's fused kernel.
//
// The product instruction multiplies pairs of neighbouring bfloat16 values, so operands are handled as 32-bit pairs.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "export.h"

// A (batch, head, position, width) tensor whose last stride is 1.
struct Heads {
  uint16_t* data;
  int64_t batch, head, position;
  uint16_t* row(int64_t b, int64_t h, int64_t i) const { return data + b * batch + h * head + i * position; }
};

struct Attention {
  int64_t batch, heads, key_heads, queries, keys, width, causal, threads;
  double scale;
  float* logsumexp;  // (batch, queries, heads)
  Heads query, key, value, mask, out, grad_out, grad_query, grad_key, grad_value;
};

#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 10
#include <immintrin.h>

EXPORT int attention_supported() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw"); }

#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma")

namespace {

using Pair = uint32_t __attribute__((may_alias));
constexpr int64_t kBlock = 64;  // queries
constexpr int64_t kLanes = 16;

int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }
__mmask16 first(int64_t n) { return n >= kLanes ? 0xffff : n > 0 ? (1 << n) - 1 : 0; }
__m512i widen(__m256i x) { return _mm512_cvtepu16_epi32(x); }
__m256i narrow(__m512 x) { return (__m256i)_mm512_cvtneps_pbh(x); }
__m256i load16(const uint16_t* p, __mmask16 lanes = 0xffff) { return _mm256_maskz_loadu_epi16(lanes, p); }
__m512 as_float(__m256i x) { return _mm512_castsi512_ps(_mm512_slli_epi32(widen(x), 16)); }
__m512i interleave(__m256i even, __m256i odd) { return _mm512_or_si512(widen(even), _mm512_slli_epi32(widen(odd), 16)); }
void store16(uint16_t* p, __m256i x) { _mm256_storeu_si256((__m256i*)p, x); }

// Within 4e-6 of exp, zero below -87, and NaN for NaN.
__m512 exponential(__m512 x) {
  const __mmask16 live = _mm512_cmp_ps_mask(x, _mm512_set1_ps(-87.f), _CMP_NLT_UQ);
  const __m512 t = x * 1.44269504f, n = _mm512_roundscale_ps(t, 0), f = (t - n) * 0.69314718f;
  const __m512 series = 1.f + f * (1.f + f * (0.5f + f * (1.f / 6 + f * (1.f / 24 + f * (1.f / 120)))));
  return _mm512_maskz_scalef_ps(live, series, n);
}

// A matrix of pairs that run along the contracted dimension.
struct Pairs {
  const Pair* data;
  int64_t outer, depth;  // the strides of the free and of the contracted dimension
};

template <int Vectors>
void tile(Pairs a, const Pair* b, int64_t b_stride, int64_t depth, float* c, int64_t c_stride, bool add) {
  __m512 sums[4][Vectors];
#pragma GCC unroll 16
  for (int i = 0; i < 4 * Vectors; ++i)
    sums[i / Vectors][i % Vectors] = _mm512_maskz_loadu_ps(add ? 0xffff : 0, c + i / Vectors * c_stride + i % Vectors * kLanes);
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 16
    for (int i = 0; i < 4 * Vectors; ++i) {
      const auto left = (__m512bh)_mm512_set1_epi32(a.data[i / Vectors * a.outer + k * a.depth]);
      const auto right = (__m512bh)_mm512_loadu_si512(b + k * b_stride + i % Vectors * kLanes);
      sums[i / Vectors][i % Vectors] = _mm512_dpbf16_ps(sums[i / Vectors][i % Vectors], left, right);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < 4 * Vectors; ++i)
    _mm512_storeu_ps(c + i / Vectors * c_stride + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
}

// c = a b, or c += a b. Rows come in fours and columns in sixteens; b is (depth, columns) pairs.
void multiply(Pairs a, const Pair* b, int64_t b_stride, int64_t rows, int64_t columns, int64_t depth, float* c,
              int64_t c_stride, bool add = false) {
  constexpr decltype(&tile<1>) tiles[] = {tile<1>, tile<2>, tile<3>, tile<4>};
  for (int64_t j = 0; j < columns; j += 4 * kLanes)
    for (int64_t i = 0; i < rows; i += 4)
      tiles[std::min<int64_t>((columns - j) / kLanes, 4) - 1]({a.data + i * a.outer, a.outer, a.depth}, b + j, b_stride,
                                                              depth, c + i * c_stride + j, c_stride, add);
}

// The rows of one head, from some position on. Each method lays them out for one role, with zeros up to `padded`.
struct Rows {
  const uint16_t* data;
  int64_t stride, count, width;

  void as_left(Pair* to, int64_t padded) const {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * width / 2, data + i * stride, 2 * width);
    std::memset(to + count * width / 2, 0, 2 * (padded - count) * width);
  }
  void contract_width(Pair* to, int64_t to_stride) const {  // its padding is never written, and starts as zeros
    for (int64_t i = 0; i < count; ++i)
      for (int64_t d = 0; d < width / 2; ++d) std::memcpy(to + d * to_stride + i, data + i * stride + 2 * d, 4);
  }
  void contract_rows(Pair* to, int64_t padded) const {
    for (int64_t i = 0; i < padded; i += 2)
      for (int64_t d = 0; d < width; d += kLanes) {
        const __m256i even = load16(data + i * stride + d, i < count ? 0xffff : 0);
        const __m256i odd = load16(data + (i + 1) * stride + d, i + 1 < count ? 0xffff : 0);
        _mm512_storeu_si512(to + i / 2 * width + d, interleave(even, odd));
      }
  }
};

template <typename T>
struct Buffer {  // zeroed, and aligned to a cache line
  explicit Buffer(int64_t size) : storage(size + 64), data((T*)round_up((intptr_t)storage.data(), 64)) {}
  operator T*() const { return data; }
  std::vector<T> storage;
  T* data;
};

// One thread's work on a key head and the query heads that share it.
struct Worker {
  const Attention& p;
  const int64_t width = p.width, keys = round_up(p.keys, kLanes);
  const int64_t stride = keys | kLanes;  // an odd number of cache lines, so that rows do not evict each other
  Buffer<uint32_t> key_columns{width / 2 * stride}, query{kBlock * width / 2}, by_rows{keys / 2 * width};
  Buffer<uint32_t> weights{kBlock * stride / 2};
  Buffer<float> scores{kBlock * stride}, result{kBlock * width};
  int64_t b = 0, h = 0, start = 0, count = 0, padded = 0, seen = 0;  // the current block

  Rows all(const Heads& x, int64_t head) const { return {x.row(b, head, 0), x.position, p.keys, width}; }
  Rows block(const Heads& x) const { return {x.row(b, h, start), x.position, count, width}; }
  float& logsumexp(int64_t i) const { return p.logsumexp[(b * p.queries + start + i) * p.heads + h]; }

  // Leaves the raw scores of each block in `scores`, then calls `finish`.
  template <typename Finish>
  void each_block(int64_t key_head, Finish finish) {
    all(p.key, key_head).contract_width(key_columns, stride);
    const int64_t group = p.heads / p.key_heads;
    for (h = key_head * group; h < (key_head + 1) * group; ++h)
      for (start = 0; start < p.queries; start += kBlock) {
        count = std::min(kBlock, p.queries - start), padded = round_up(count, 4);
        seen = p.causal ? std::min(keys, round_up(start + count, kLanes)) : keys;
        block(p.query).as_left(query, padded);
        multiply({query, width / 2, 1}, key_columns, stride, padded, seen, width / 2, scores, stride);
        finish();
      }
  }

  // Sixteen scaled and masked scores of a query. Padding sees nothing.
  __m512 score(int64_t i, int64_t j) const {
    const __mmask16 visible = i < count ? first((p.causal ? std::min(start + i + 1, p.keys) : p.keys) - j) : 0;
    __m512 x = _mm512_load_ps(scores + i * stride + j) * (float)p.scale;
    if (p.mask.data) x += as_float(load16(p.mask.row(b, h, start + i) + j, visible));
    return _mm512_mask_blend_ps(visible, _mm512_set1_ps(-INFINITY), x);
  }

  void write(uint16_t* to, const float* from, float factor = 1.f) const {
    for (int64_t d = 0; d < width; d += kLanes) store16(to + d, narrow(_mm512_load_ps(from + d) * factor));
  }
};

struct Forward : Worker {
  explicit Forward(const Attention& p) : Worker{p} {}

  void run(int64_t key_head) {
    all(p.value, key_head).contract_rows(by_rows, keys);
    each_block(key_head, [&] {
      float shares[kBlock];
      for (int64_t i = 0; i < count; ++i) {
        __m512 peaks = _mm512_set1_ps(-INFINITY), sums = _mm512_setzero_ps();
        for (int64_t j = 0; j < seen; j += kLanes) {
          const __m512 x = score(i, j);
          _mm512_store_ps(scores + i * stride + j, x);
          peaks = _mm512_max_ps(peaks, x);
        }
        float peak = _mm512_reduce_max_ps(peaks);
        if (peak == -INFINITY) peak = 0;  // a query that sees no key gives zeros
        for (int64_t j = 0; j < seen; j += kLanes) {
          const __m512 weight = exponential(_mm512_load_ps(scores + i * stride + j) - peak);
          store16((uint16_t*)weights.data + i * stride + j, narrow(weight));
          sums += weight;
        }
        const float sum = _mm512_reduce_add_ps(sums);
        shares[i] = sum == 0 ? 0 : 1 / sum;
        logsumexp(i) = sum == 0 ? 0 : peak + std::log(sum);
      }
      multiply({weights, stride / 2, 1}, by_rows, width, padded, width, seen / 2, result, width);
      for (int64_t i = 0; i < count; ++i) write(p.out.row(b, h, start + i), result + i * width, shares[i]);
    });
  }
};

struct Backward : Worker {
  explicit Backward(const Attention& p) : Worker{p} {}
  Buffer<uint32_t> value_columns{width / 2 * stride}, operand{kBlock * width / 2};
  Buffer<uint32_t> slopes{kBlock * stride / 2}, slopes_by_rows{kBlock * stride / 2};  // the gradient of the scores
  Buffer<float> grad_weights{kBlock * stride}, grad_key{keys * width}, grad_value{keys * width};

  float drift(int64_t i) const {
    __m512 sums = _mm512_setzero_ps();
    for (int64_t d = 0; d < width; d += kLanes)
      sums += as_float(load16(p.out.row(b, h, start + i) + d)) * as_float(load16(p.grad_out.row(b, h, start + i) + d));
    return _mm512_reduce_add_ps(sums);
  }

  void differentiate_softmax() {
    for (int64_t i = 0; i < padded; i += 2) {
      float drifts[2], offsets[2];
      for (int r : {0, 1}) drifts[r] = i + r < count ? drift(i + r) : 0, offsets[r] = i + r < count ? logsumexp(i + r) : 0;
      for (int64_t j = 0; j < seen; j += kLanes) {
        __m256i weight[2], slope[2];
        for (int r : {0, 1}) {
          const __m512 w = exponential(score(i + r, j) - offsets[r]);
          weight[r] = narrow(w);
          slope[r] = narrow(w * (_mm512_load_ps(grad_weights + (i + r) * stride + j) - drifts[r]));
          store16((uint16_t*)slopes.data + (i + r) * stride + j, slope[r]);
        }
        _mm512_store_si512(weights + i / 2 * stride + j, interleave(weight[0], weight[1]));
        _mm512_store_si512(slopes_by_rows + i / 2 * stride + j, interleave(slope[0], slope[1]));
      }
    }
  }

  void run(int64_t key_head) {
    all(p.value, key_head).contract_width(value_columns, stride);
    all(p.key, key_head).contract_rows(by_rows, keys);
    std::fill_n(grad_key.data, keys * width, 0.f), std::fill_n(grad_value.data, keys * width, 0.f);
    each_block(key_head, [&] {
      block(p.grad_out).as_left(operand, padded);
      multiply({operand, width / 2, 1}, value_columns, stride, padded, seen, width / 2, grad_weights, stride);
      differentiate_softmax();
      multiply({slopes, stride / 2, 1}, by_rows, width, padded, width, seen / 2, result, width);
      for (int64_t i = 0; i < count; ++i) write(p.grad_query.row(b, h, start + i), result + i * width, p.scale);
      block(p.grad_out).contract_rows(operand, padded);
      multiply({weights, 1, stride}, operand, width, seen, width, padded / 2, grad_value, width, true);
      block(p.query).contract_rows(operand, padded);
      multiply({slopes_by_rows, 1, stride}, operand, width, seen, width, padded / 2, grad_key, width, true);
    });
    for (int64_t j = 0; j < p.keys; ++j) {
      write(p.grad_key.row(b, key_head, j), grad_key + j * width, p.scale);
      write(p.grad_value.row(b, key_head, j), grad_value + j * width);
    }
  }
};

template <typename Kind>
void run(const Attention& p) {
#pragma omp parallel num_threads(std::clamp<int64_t>(p.batch * p.key_heads, 1, p.threads))
  {
    Kind worker(p);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < p.batch * p.key_heads; ++task) {
      worker.b = task / p.key_heads;
      worker.run(task % p.key_heads);
    }
  }
}

}  // namespace

EXPORT void attention_forward(const Attention* p) { run<Forward>(*p); }
EXPORT void attention_backward(const Attention* p) { run<Backward>(*p); }

#pragma GCC pop_options
#else
EXPORT int attention_supported() { return 0; }
#endif
