// Large views. A generator's view is a blend of a warped crop and its mirror image, plus paint.
// Unblend recovers those parts, and Enlarge blends them again from the photo itself, at any size.
#pragma once

#include "pixel.h"

namespace ccff {

// A view pixel's parts: the paint's RGB, then x and y in the crop and a weight for each of the two
// warps. The last float is padding, for `load`.
constexpr int kParts = 10;

CCFF_INLINE Fixed fixed_of(float v) { return Fixed(v * float(kOne)); }

// A square plane's bilinear value at (x, y), both from 0 to 1. Its outer cells hold to the edge.
CCFF_INLINE float plane_at(const float* plane, int side, float x, float y) {
  x = clamp(x * side - 0.5f, 0.f, side - 1.f), y = clamp(y * side - 0.5f, 0.f, side - 1.f);
  const int column = clamp(int(x), 0, side - 2), row = clamp(int(y), 0, side - 2);
  const float *p = plane + row * side + column, across = x - column;
  const float top = p[0] + (p[1] - p[0]) * across, bottom = p[side] + (p[side + 1] - p[side]) * across;
  return top + (bottom - top) * (y - row);
}

// One face for Unblend. docs/models.md defines `source` and `blend`.
struct Generated {
  Source crop;
  const uint8_t* view;
  const float *source, *blend;
  bool mirror;  // the view has been mirrored back, and the other three have not
};

struct Unblend {
  int source_side, blend_side;
  Target target;  // float32 (N, side, side, kParts)

  CCFF_INLINE void operator()(const Generated& g, int n, int x, int y) const {
    const int side = target.width;
    const int64_t at = int64_t(y) * side + x;
    float* parts = static_cast<float*>(target.data) + (n * target.plane() + at) * kParts;
    const float across = ((g.mirror ? side - 1 - x : x) + 0.5f) / side, down = (y + 0.5f) / side;
    // Past the outer cells' centres it is the flow that holds, not the place.
    const float edge = 0.5f / source_side;
    const auto beyond = [=](float v) { return (v - clamp(v, edge, 1 - edge)) * side; };
    Rgb paint = load(g.view + at * 3);
    for (int k = 0; k < 2; ++k) {
      const float from = k ? 1 - across : across;
      const float* rows = g.source + source_side * source_side;
      const float u = clamp(plane_at(g.source, source_side, from, down) + beyond(from), 0.f, float(g.crop.width));
      const float v = clamp(plane_at(rows, source_side, from, down) + beyond(down), 0.f, float(g.crop.height));
      const float weight = plane_at(g.blend + k * blend_side * blend_side, blend_side, across, down);
      if (weight != 0) paint = paint - bilinear(g.crop, {true, 0}, fixed_of(u - 0.5f), fixed_of(v - 0.5f)) * weight;
      parts[3 + 3 * k] = u, parts[4 + 3 * k] = v, parts[5 + 3 * k] = weight;
    }
    store_planes(paint, parts, parts + 1, parts + 2);
    parts[kParts - 1] = 0;
  }
};

// One face for Enlarge. The photo's map is planned for the crop, enlarged as much as the view is.
struct Unblended {
  Source photo;
  const float* parts;
};

// A place along an axis: a share of the way from one pixel to the next.
struct Between {
  int first;
  float share;
};

struct Enlarge {
  static constexpr float kFaintest = 0.5f / 255;  // a smaller weight adds under half a grey level
  int side;                                       // of the parts
  float zoom;                                     // the target's side over that
  Target target;

  CCFF_INLINE void operator()(const Unblended& face, int n, int x, int y) const {
    const Between across = between(x), down = between(y);
    const float* corner = face.parts + (down.first * side + across.first) * kParts;
    Rgb sum = part(corner, across.share, down.share);
    for (int k = 1; k < 3; ++k) {
      float u, v, weight;
      store_planes(part(corner + 3 * k, across.share, down.share), &u, &v, &weight);
      if (fabsf(weight) <= kFaintest) continue;
      into_photo(face.photo, u, v);
      sum = sum + tapped(face.photo, {true, 0}, Fixed(u) + face.photo.m[2], Fixed(v) + face.photo.m[5]) * weight;
    }
    target.store(n, x, y, sum);
  }

  // The outer pixels' parts are extended linearly to the edge.
  CCFF_INLINE Between between(int at) const {
    const float place = (at + 0.5f) / zoom - 0.5f;
    const int first = clamp(int(place), 0, side - 2);
    return {first, place - first};
  }

  // From a place in the crop to its first tap in the photo, in Fixed's units, less the map's shift.
  CCFF_INLINE void into_photo(const Source& photo, float& u, float& v) const {
    const float x = u * zoom - 0.5f, y = v * zoom - 0.5f;
    u = float(photo.m[0]) * x + float(photo.m[1]) * y, v = float(photo.m[3]) * x + float(photo.m[4]) * y;
  }

  CCFF_INLINE Rgb part(const float* p, float across, float down) const {
    const float* q = p + side * kParts;
    return mix(mix(load(p), load(q), down), mix(load(p + kParts), load(q + kParts), down), across);
  }
};

}  // namespace ccff
