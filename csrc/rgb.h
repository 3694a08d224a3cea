// One pixel as three floats: an SSE2 register on x86-64, and plain floats on a GPU or elsewhere.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define CCFF_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define CCFF_INLINE __forceinline
#else
#define CCFF_INLINE inline __attribute__((always_inline))
#endif

#if defined(__SSE2__) && !defined(__CUDACC__) && !defined(CCFF_SCALAR)
#include <emmintrin.h>

namespace ccff {
inline namespace sse2 {

using Rgb = __m128;  // the fourth lane holds no meaning

CCFF_INLINE Rgb rgb(const float* c) { return _mm_setr_ps(c[0], c[1], c[2], 0); }
CCFF_INLINE Rgb grey(float v) { return _mm_set1_ps(v); }

CCFF_INLINE Rgb widen(uint32_t bytes) {
  const __m128i zero = _mm_setzero_si128();
  return _mm_cvtepi32_ps(_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(int(bytes)), zero), zero));
}

// No load reads past the pixels that it is asked for.
CCFF_INLINE Rgb load(const uint8_t* p) {
  uint16_t low;
  std::memcpy(&low, p, 2);
  return widen(low | uint32_t(p[2]) << 16);
}

CCFF_INLINE Rgb load(const float* p) { return _mm_loadu_ps(p); }  // except this one, by a float

CCFF_INLINE void load_pair(const uint8_t* p, Rgb& left, Rgb& right) {
  uint32_t first, last;
  std::memcpy(&first, p, 4), std::memcpy(&last, p + 2, 4);
  left = widen(first), right = widen(last >> 8);
}

CCFF_INLINE void store_planes(Rgb p, float* r, float* g, float* b) { *r = p[0], *g = p[1], *b = p[2]; }

CCFF_INLINE void store_bytes(Rgb p, uint8_t* out) {
  const __m128i words = _mm_cvttps_epi32(_mm_min_ps(_mm_max_ps(p, grey(0)), grey(255)) + 0.5f);
  const __m128i shorts = _mm_packs_epi32(words, words);
  const int bytes = _mm_cvtsi128_si32(_mm_packus_epi16(shorts, shorts));
  std::memcpy(out, &bytes, 3);
}

}  // namespace sse2

#else
#include <cmath>

namespace ccff {
inline namespace scalar {

struct Rgb {
  float r, g, b;
};

CCFF_INLINE Rgb operator+(Rgb p, Rgb q) { return {p.r + q.r, p.g + q.g, p.b + q.b}; }
CCFF_INLINE Rgb operator-(Rgb p, Rgb q) { return {p.r - q.r, p.g - q.g, p.b - q.b}; }
CCFF_INLINE Rgb operator*(Rgb p, Rgb q) { return {p.r * q.r, p.g * q.g, p.b * q.b}; }
CCFF_INLINE Rgb operator*(Rgb p, float k) { return {p.r * k, p.g * k, p.b * k}; }
CCFF_INLINE Rgb rgb(const float* c) { return {c[0], c[1], c[2]}; }
CCFF_INLINE Rgb grey(float v) { return {v, v, v}; }
CCFF_INLINE Rgb load(const uint8_t* p) { return {float(p[0]), float(p[1]), float(p[2])}; }
CCFF_INLINE Rgb load(const float* p) { return rgb(p); }
CCFF_INLINE void load_pair(const uint8_t* p, Rgb& left, Rgb& right) { left = load(p), right = load(p + 3); }
CCFF_INLINE void store_planes(Rgb p, float* r, float* g, float* b) { *r = p.r, *g = p.g, *b = p.b; }
CCFF_INLINE uint8_t to_byte(float v) { return uint8_t(fminf(fmaxf(v, 0.f), 255.f) + 0.5f); }

CCFF_INLINE void store_bytes(Rgb p, uint8_t* out) {
  out[0] = to_byte(p.r), out[1] = to_byte(p.g), out[2] = to_byte(p.b);
}

}  // namespace scalar
#endif

CCFF_INLINE Rgb mix(Rgb p, Rgb q, float share) { return p + (q - p) * share; }

}  // namespace ccff
