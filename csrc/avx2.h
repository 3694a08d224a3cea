// Align, Resize, Pack and Enlarge, a row at a time, for processors with AVX2. The choice is made at
// run time, so a wheel still runs on any x86-64.
#pragma once

#include <algorithm>
#include <vector>

#include "enlarge.h"
#include "pixel.h"

#if defined(__x86_64__) && defined(__GNUC__) && !defined(CCFF_SCALAR)
#define CCFF_AVX2 __attribute__((target("avx2,fma")))
#include <immintrin.h>

namespace ccff::avx2 {

inline bool present() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

// Two neighbouring pixels, one in each half. This reads two bytes past them.
CCFF_AVX2 CCFF_INLINE __m256i pair(const uint8_t* p) {
  const __m256i spread = _mm256_setr_epi32(-256, -255, -254, -1, -253, -252, -251, -1);
  int64_t bytes;
  std::memcpy(&bytes, p, 8);
  return _mm256_shuffle_epi8(_mm256_set1_epi64x(bytes), spread);
}

// `tapped` from pixel.h, which still does the pixels near the image's edge. kTaps is the item's, or 0 for any.
template <int kTaps>
struct Sampler {
  const Source s;
  const Border border;
  const int taps = kTaps ? kTaps : s.taps;
  const Fixed u_low = low(s.tap[0], s.tap[1]), v_low = low(s.tap[2], s.tap[3]);
  const Fixed u_room = std::max<Fixed>(0, (s.width - 2) * kOne + u_low + low(-s.tap[0], -s.tap[1]));
  const Fixed v_room = std::max<Fixed>(0, (s.height - 1) * kOne + v_low + low(-s.tap[2], -s.tap[3]));

  Fixed low(Fixed a, Fixed b) const { return (std::min<Fixed>(a, 0) + std::min<Fixed>(b, 0)) * (taps - 1); }

  CCFF_AVX2 CCFF_INLINE Rgb operator()(Fixed u, Fixed v) const {
    if (uint64_t(u + u_low) >= uint64_t(u_room) || uint64_t(v + v_low) >= uint64_t(v_room)) return tapped(s, border, u, v);
    const int count = kTaps ? kTaps : taps;
    const float unit = 1.f / float(kOne), each = 1.f / float(count * count), slope = unit * each;
    const __m256 left = _mm256_setr_ps(each, each, each, each, 0, 0, 0, 0);
    const __m256 toward = _mm256_setr_ps(-slope, -slope, -slope, -slope, slope, slope, slope, slope);
    const __m256i fraction = _mm256_set1_epi32(int(kOne - 1));
    __m256 sum = _mm256_setzero_ps();
    for (int j = 0; j < count; ++j) {
      Fixed a = u + s.tap[1] * j, b = v + s.tap[3] * j;
      for (int i = 0; i < count; ++i, a += s.tap[0], b += s.tap[2]) {
        const uint8_t* p = s.data + (b >> kBits) * s.stride + (a >> kBits) * 3;
        const __m256i top = pair(p), rise = _mm256_sub_epi32(pair(p + s.stride), top);
        const __m256 across = _mm256_cvtepi32_ps(_mm256_and_si256(_mm256_set1_epi32(int(a)), fraction));
        const __m256 down = _mm256_cvtepi32_ps(_mm256_and_si256(_mm256_set1_epi32(int(b)), fraction));
        const __m256 both = _mm256_fmadd_ps(_mm256_cvtepi32_ps(rise), down * unit, _mm256_cvtepi32_ps(top));
        sum = _mm256_fmadd_ps(both, _mm256_fmadd_ps(across, toward, left), sum);
      }
    }
    return _mm256_castps256_ps128(sum) + _mm256_extractf128_ps(sum, 1);
  }
};

template <int kTaps>
CCFF_AVX2 void align(const Align op, const Source s, int n) {
  const Sampler<kTaps> sample{s, op.border};
  for (int y = 0; y < op.target.height; ++y) {
    Fixed u = s.m[1] * y + s.m[2], v = s.m[4] * y + s.m[5];
    for (int x = 0; x < op.target.width; ++x, u += s.m[0], v += s.m[3]) op.target.store(n, x, y, sample(u, v));
  }
}

inline void run(const Align& op, const Source& s, int n) {
  (s.taps == 1 ? align<1> : s.taps == 2 ? align<2> : align<0>)(op, s, n);
}

// The parts are mixed down a whole row first. Then each step runs along the row, in a short loop of its own.
template <int kTaps>
CCFF_AVX2 void enlarge(const Enlarge op, const Unblended face, int n) {
  const Sampler<kTaps> sample{face.photo, {true, 0}};
  const int width = op.target.width, length = op.side * kParts;
  std::vector<float> line(length), sums(4 * width), places(4 * width);
  std::vector<Between> columns;
  for (int x = 0; x < width; ++x) columns.push_back(op.between(x));

  for (int y = 0; y < op.target.height; ++y) {
    const Between down = op.between(y);
    const float* row = face.parts + down.first * length;
    for (int i = 0; i < length; ++i) line[i] = row[i] + (row[i + length] - row[i]) * down.share;
    for (int k = 0; k < 3; ++k) {
      float* const part = line.data() + 3 * k;
      bool counts = !k;
      for (float* p = part; k && p < part + length; p += kParts) {
        op.into_photo(face.photo, p[0], p[1]);
        counts |= fabsf(p[2]) > Enlarge::kFaintest;
      }
      if (!counts) continue;
      float* const mixed = k ? places.data() : sums.data();
      for (int x = 0; x < width; ++x) {
        const float* p = part + columns[x].first * kParts;
        _mm_storeu_ps(mixed + 4 * x, mix(load(p), load(p + kParts), columns[x].share));
      }
      for (int x = 0; k && x < width; ++x) {
        const float* p = mixed + 4 * x;
        const Rgb seen = sample(Fixed(p[0]) + face.photo.m[2], Fixed(p[1]) + face.photo.m[5]);
        _mm_storeu_ps(&sums[4 * x], load(&sums[4 * x]) + seen * p[2]);
      }
    }
    for (int x = 0; x < width; ++x) op.target.store(n, x, y, load(&sums[4 * x]));
  }
}

inline void run(const Enlarge& op, const Unblended& face, int n) {
  (face.photo.taps == 1 ? enlarge<1> : enlarge<0>)(op, face, n);
}

// An area mean is separable: the image's rows are summed whole, and then cut into pixels.
CCFF_AVX2 inline void run(const Resize& shared, const Source& s, int n) {
  const Resize op = shared;
  std::vector<Span> columns;
  for (int x = 0; x < op.target.width; ++x) columns.emplace_back(x, s.m[0], s.width);
  const int64_t used = 3 * (columns.back().last + 1);
  std::vector<float> sums(used + 1);  // the last pixel's load has a fourth lane
  std::vector<uint16_t> counts(used);
  float* __restrict line = sums.data();
  uint16_t* __restrict whole = counts.data();
  const auto row_at = [&](int64_t j) { return s.data + j * s.stride; };

  for (int y = 0; y < op.target.height; ++y) {
    const Span down(y, s.m[4], s.height);
    if (down.inside) {
      const uint8_t *__restrict first = row_at(down.first), *__restrict last = row_at(down.last);
      const float each = 1 / down.total, head = down.head * each, tail = down.last > down.first ? down.tail * each : 0;
      for (int64_t i = 0; i < used; ++i) line[i] = head * first[i] + tail * last[i];
      // The rows between count in full, so up to 256 of them add up in 16 bits.
      for (int64_t j = down.first + 1; j < down.last;) {
        std::fill_n(whole, used, 0);
        for (const int64_t end = std::min(j + 256, down.last); j < end; ++j) {
          const uint8_t* __restrict row = row_at(j);
          for (int64_t i = 0; i < used; ++i) whole[i] += row[i];
        }
        for (int64_t i = 0; i < used; ++i) line[i] += each * whole[i];
      }
    }
    for (int x = 0; x < op.target.width; ++x) {
      const Span& across = columns[x];
      op.target.store(n, x, y, down.inside && across.inside ? across.sum(line) * (1 / across.total) : grey(op.fill));
    }
  }
}

// Eight pixels at once. Those left over at the end of a row go to `op`.
CCFF_AVX2 inline void run(const Pack& shared, const Planes& s, int n) {
  const Pack op = shared;
  const Target& t = op.target;
  const __m256i order = s.mirror ? _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0) : _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  const __m256i tight = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
  const float scale[3] = {1 / t.gain[0], 1 / t.gain[1], 1 / t.gain[2]};
  for (int y = 0; y < t.height; ++y) {
    const float* row = s.data + int64_t(y) * t.width;
    uint8_t* out = static_cast<uint8_t*>(t.data) + (n * t.plane() + int64_t(y) * t.width) * 3;
    int x = 0;
    for (; x + 8 <= t.width; x += 8, out += 24) {
      __m256i pixels = _mm256_setzero_si256();
      for (int c = 0; c < 3; ++c) {
        const float* from = row + (t.bgr ? 2 - c : c) * t.plane() + (s.mirror ? t.width - 8 - x : x);
        const __m256 value = _mm256_max_ps(_mm256_loadu_ps(from) * scale[c] + t.mean[c], _mm256_setzero_ps());
        pixels |= _mm256_slli_epi32(_mm256_cvttps_epi32(_mm256_min_ps(value, _mm256_set1_ps(255)) + 0.5f), 8 * c);
      }
      const __m256i bytes = _mm256_shuffle_epi8(_mm256_permutevar8x32_epi32(pixels, order), tight);
      std::memcpy(out, &bytes, 12), std::memcpy(out + 12, reinterpret_cast<const char*>(&bytes) + 16, 12);
    }
    for (; x < t.width; ++x) op(s, n, x, y);
  }
}

}  // namespace ccff::avx2
#endif
