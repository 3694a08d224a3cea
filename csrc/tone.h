// Tone-maps 16-bit HDR pixels to bytes. CPU only. ccfftool's hdr.py makes the tables.
//
//   light = linear[value]                        for each channel
//   out   = coded[matrix * light * gain[luminance(light)]]
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace ccff {

struct ToneCurves {
  static constexpr int kSteps = 1 << 14;  // in each table
  const float* linear;                    // by a value's high 14 bits: from 0 to 1
  const float* gain;                      // by luminance, from 0 to 1
  const float* matrix;                    // 3 x 3, giving places in `coded`
  const uint8_t* coded;
};

inline void tone_map(const uint16_t* in, size_t pixels, const ToneCurves curves, uint8_t* __restrict out) {
  constexpr int last = ToneCurves::kSteps - 1;
  const auto place = [](float at) { return std::clamp(int(at), 0, int(last)); };
  for (const uint16_t* end = in + 3 * pixels; in < end; in += 3, out += 3) {
    const float r = curves.linear[in[0] >> 2], g = curves.linear[in[1] >> 2], b = curves.linear[in[2] >> 2];
    const float gain = curves.gain[place(last * (0.2627f * r + 0.678f * g + 0.0593f * b))];
    for (int c = 0; c < 3; ++c) {
      const float* row = curves.matrix + 3 * c;
      out[c] = curves.coded[place(gain * (row[0] * r + row[1] * g + row[2] * b))];
    }
  }
}

}  // namespace ccff
