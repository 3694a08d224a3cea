// A z-buffered triangle rasteriser, for 3D face profiling. CPU only.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "pixel.h"

namespace ccff {

// `vertices` is (V, channels): x and y in pixels, z toward the viewer, then anything else.
// `out` is (height, width, channels): the nearest surface's interpolated values, or NaN.
inline void rasterize(const float* vertices, int channels, const int32_t* triangles, int count,
                      float* out, int height, int width) {
  std::fill_n(out, size_t(height) * width * channels, std::numeric_limits<float>::quiet_NaN());
  for (const int32_t* t = triangles; t < triangles + 3 * count; t += 3) {
    const float *a = vertices + t[0] * channels, *b = vertices + t[1] * channels,
                *c = vertices + t[2] * channels;
    const float area = (b[0] - a[0]) * (c[1] - a[1]) - (c[0] - a[0]) * (b[1] - a[1]);
    if (!(std::fabs(area) > 1e-8f)) continue;
    const auto cell = [](float v, int size) { return int(clamp(v + 0.5f, 0.f, float(size))); };
    const int x0 = cell(std::min({a[0], b[0], c[0]}) - 1e-3f, width), x1 = cell(std::max({a[0], b[0], c[0]}), width);
    const int y0 = cell(std::min({a[1], b[1], c[1]}) - 1e-3f, height), y1 = cell(std::max({a[1], b[1], c[1]}), height);
    const float inverse = 1.f / area, slack = -1e-4f;  // slack closes cracks along shared edges
    for (int y = y0; y < y1; ++y) {
      for (int x = x0; x < x1; ++x) {
        const float dx = float(x) + 0.5f - a[0], dy = float(y) + 0.5f - a[1];
        const float wb = (dx * (c[1] - a[1]) - dy * (c[0] - a[0])) * inverse;
        const float wc = (dy * (b[0] - a[0]) - dx * (b[1] - a[1])) * inverse;
        const float wa = 1.f - wb - wc;
        if (wa < slack || wb < slack || wc < slack) continue;
        float* pixel = out + (size_t(y) * width + x) * channels;
        if (pixel[2] > wa * a[2] + wb * b[2] + wc * c[2]) continue;
        for (int k = 0; k < channels; ++k) pixel[k] = wa * a[k] + wb * b[k] + wc * c[k];
      }
    }
  }
}

}  // namespace ccff
