// The per-pixel core, compiled for both the CPU and CUDA.
//
// Images are uint8 RGB, HWC, with any row stride. Coordinates are continuous: pixel (x, y)
// covers [x, x + 1) x [y, y + 1), so its centre is at (x + 0.5, y + 0.5).
// Each operation is a functor that writes one output pixel of one batch item.
#pragma once

#include <cmath>
#include <cstdint>

#include "rgb.h"

namespace ccff {

template <class T>
CCFF_INLINE T clamp(T v, T low, T high) {
  v = v > low ? v : low;
  return v < high ? v : high;
}

// Coordinates are fixed-point: floor and fraction are then a shift and a mask, and a position in
// a large photo is as exact as one in a small one.
using Fixed = int64_t;
constexpr int kBits = 24;
constexpr Fixed kOne = Fixed(1) << kBits;
constexpr double kFarthest = 1e6;  // bounds a map's entries, so that no coordinate overflows

inline Fixed fixed(double v) { return Fixed(std::llround(v * double(kOne))); }
CCFF_INLINE float share(Fixed part) { return float(int(part)) * (1.f / float(kOne)); }

// One batch item: an image, and the affine map from output to image coordinates.
struct Source {
  const uint8_t* data;
  int64_t stride;
  int height, width;
  Fixed m[6];
  int taps;      // samples per axis for Align
  Fixed tap[4];  // m's linear part, scaled to step from one tap to the next

  // Makes m take an output pixel's index to its first tap, with pixel centres on whole numbers.
  // A bilinear sample already spans one pixel, so the taps cover only the rest of the footprint.
  // One tap for each 1.3 pixels lets little alias through, at 60% of the cost of one for each.
  void plan_align(const double* map) {
    const double scale = std::fmax(std::hypot(map[0], map[3]), std::hypot(map[1], map[4]));
    taps = int(std::ceil(std::fmin(std::fmax(scale, 1.), 256.) / 1.3));
    const double spread = taps == 1 ? 0 : (1 - 1 / scale) / (taps - 1), first = 0.5 - 0.5 * spread * (taps - 1);
    for (int axis = 0; axis < 2; ++axis) {
      const double* row = map + 3 * axis;
      for (int k = 0; k < 2; ++k) m[3 * axis + k] = fixed(row[k]), tap[2 * axis + k] = fixed(row[k] * spread);
      m[3 * axis + 2] = fixed((row[0] + row[1]) * first + row[2] - 0.5);
    }
  }
};

// What lies outside the image: its nearest edge pixel, or the grey level `fill`.
struct Border {
  bool replicate;
  float fill;
};

CCFF_INLINE Rgb texel(const Source& s, Border border, int64_t x, int64_t y) {
  const int64_t cx = clamp<int64_t>(x, 0, s.width - 1), cy = clamp<int64_t>(y, 0, s.height - 1);
  if (!border.replicate && (cx != x || cy != y)) return grey(border.fill);
  return load(s.data + cy * s.stride + cx * 3);
}

CCFF_INLINE Rgb bilinear(const Source& s, Border border, Fixed u, Fixed v) {
  const int64_t x = u >> kBits, y = v >> kBits;
  Rgb p00, p01, p10, p11;
  if (uint64_t(x) < uint64_t(s.width - 1) && uint64_t(y) < uint64_t(s.height - 1)) {
    const uint8_t* p = s.data + y * s.stride + x * 3;
    load_pair(p, p00, p01), load_pair(p + s.stride, p10, p11);
  } else {
    p00 = texel(s, border, x, y), p01 = texel(s, border, x + 1, y);
    p10 = texel(s, border, x, y + 1), p11 = texel(s, border, x + 1, y + 1);
  }
  const float down = share(v & (kOne - 1));
  return mix(mix(p00, p10, down), mix(p01, p11, down), share(u & (kOne - 1)));
}

// The mean of taps x taps bilinear samples, from the first at (u, v).
CCFF_INLINE Rgb tapped(const Source& s, Border border, Fixed u, Fixed v) {
  if (s.taps == 1) return bilinear(s, border, u, v);
  const int64_t column = u >> kBits, row = v >> kBits, reach = 2 * s.taps;
  if (!border.replicate && (column < -reach || row < -reach || column > s.width + reach || row > s.height + reach)) {
    return grey(border.fill);
  }
  Rgb sum = grey(0);
  for (int j = 0; j < s.taps; ++j, u += s.tap[1], v += s.tap[3]) {
    for (int i = 0; i < s.taps; ++i) sum = sum + bilinear(s, border, u + s.tap[0] * i, v + s.tap[2] * i);
  }
  return sum * (1.f / float(s.taps * s.taps));
}

// The batch that Align and Resize write: uint8 NHWC RGB, or float32 NCHW as (value - mean) * gain.
struct Target {
  void* data;
  int height, width;
  bool planar, bgr;
  float mean[3], gain[3];  // in RGB order

  CCFF_INLINE int64_t plane() const { return int64_t(height) * width; }

  CCFF_INLINE void store(int n, int x, int y, Rgb p) const {
    const int64_t at = int64_t(y) * width + x;
    if (planar) {
      float* green = static_cast<float*>(data) + (int64_t(n) * 3 + 1) * plane() + at;
      const int64_t step = bgr ? -plane() : plane();
      store_planes((p - rgb(mean)) * rgb(gain), green - step, green, green + step);
    } else {
      store_bytes(p, static_cast<uint8_t*>(data) + (n * plane() + at) * 3);
    }
  }
};

// out(x, y) = the mean of taps x taps bilinear samples around map * (x + 0.5, y + 0.5, 1).
struct Align {
  Border border;
  Target target;

  CCFF_INLINE void operator()(const Source& s, int n, int x, int y) const {
    target.store(n, x, y, tapped(s, border, s.m[0] * x + s.m[1] * y + s.m[2], s.m[3] * x + s.m[4] * y + s.m[5]));
  }
};

// The stretch of one image axis that an output pixel averages: at least one pixel wide.
struct Span {
  bool inside;
  int64_t first, last;
  float head, tail, total;  // the weights of the first pixel, of the last if it is another, and of all

  CCFF_INLINE Span(int at, Fixed step, int size) {
    const Fixed centre = step * at + step / 2, half = (step > kOne ? step : kOne) / 2, end = kOne * size;
    const Fixed low = clamp<Fixed>(centre - half, 0, end - 1), high = clamp<Fixed>(centre + half, 1, end);
    inside = centre <= end;
    first = low >> kBits, last = (high - 1) >> kBits;
    head = share((first == last ? high : (first + 1) * kOne) - low), tail = share(high - last * kOne);
    total = float(high - low) * (1.f / float(kOne));
  }

  template <class Value>
  CCFF_INLINE Rgb sum(const Value* row) const {
    Rgb line = load(row + first * 3) * head;
    for (int64_t i = first + 1; i < last; ++i) line = line + load(row + i * 3);
    return last > first ? line + load(row + last * 3) * tail : line;
  }
};

// out(x, y) = the area mean of the image under that pixel, for steps m[0] and m[4].
// Pixels whose centre is past the image's right or bottom edge are `fill`.
struct Resize {
  float fill;
  Target target;

  CCFF_INLINE void operator()(const Source& s, int n, int x, int y) const {
    const Span across(x, s.m[0], s.width), down(y, s.m[4], s.height);
    if (!across.inside || !down.inside) return target.store(n, x, y, grey(fill));
    Rgb sum = across.sum(s.data + down.first * s.stride) * down.head;
    for (int64_t j = down.first + 1; j < down.last; ++j) sum = sum + across.sum(s.data + j * s.stride);
    if (down.last > down.first) sum = sum + across.sum(s.data + down.last * s.stride) * down.tail;
    target.store(n, x, y, sum * (1.f / (across.total * down.total)));
  }
};

// One batch item for Pack or DecodeBoxes: float32 planes. Pack can read them right to left.
struct Planes {
  const float* data;
  bool mirror;
};

// The inverse of a planar Target: bytes = round(value / gain + mean), as uint8 NHWC RGB.
struct Pack {
  Target target;

  CCFF_INLINE void operator()(const Planes& s, int n, int x, int y) const {
    const int64_t step = target.bgr ? -target.plane() : target.plane();
    const float* green = s.data + target.plane() + int64_t(y) * target.width + (s.mirror ? target.width - 1 - x : x);
    const float values[3] = {green[-step], green[0], green[step]};
    const float scale[3] = {1 / target.gain[0], 1 / target.gain[1], 1 / target.gain[2]};
    target.store(n, x, y, rgb(values) * rgb(scale) + rgb(target.mean));
  }
};

// Decodes a dense detector's grid (docs/models.md). Each cell whose score's logit is over `logit`
// adds a row to the target: its own number in the batch, a box, a score and five landmarks.
// The first value of row 0 counts the rows, which a GPU adds in no fixed order.
struct DecodeBoxes {
  static constexpr int kChannels = 15, kRow = 16, kStride = 8;
  float logit;
  Target target;  // its size is the grid's

  CCFF_INLINE void operator()(const Planes& s, int n, int x, int y) const {
    const int64_t plane = target.plane(), at = int64_t(y) * target.width + x;
    const float* cell = s.data + at;
    if (!(cell[0] > logit)) return;
    float* rows = static_cast<float*>(target.data);
#ifdef __CUDA_ARCH__
    float* row = rows + kRow * (1 + int64_t(atomicAdd(rows, 1.f)));
#else
    float* row = rows + kRow * int64_t(++rows[0]);
#endif
    const float origin[2] = {(x + 0.5f) * kStride, (y + 0.5f) * kStride};
    const float size[2] = {expf(cell[3 * plane]) * 4 * kStride, expf(cell[4 * plane]) * 4 * kStride};
    const float unit = fmaxf(size[0], size[1]);
    row[0] = float(n * plane + at), row[5] = 1 / (1 + expf(-cell[0]));
    for (int axis = 0; axis < 2; ++axis) {
      const float centre = origin[axis] + cell[(1 + axis) * plane] * unit;
      row[1 + axis] = centre - size[axis] / 2, row[3 + axis] = centre + size[axis] / 2;
    }
    for (int k = 5; k < kChannels; ++k) row[1 + k] = origin[(k - 5) % 2] + cell[k * plane] * unit;
  }
};

}  // namespace ccff
