// Sorts out a detector's overlapping candidates, for many pictures at once. CPU only.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace ccff {

// Rows of [x1, y1, x2, y2, score, five landmarks], in the order of the pictures that own them.
struct Faces {
  static constexpr int kRow = 15, kScore = 4;
  const int64_t* image_index;
  const double* rows;
  size_t count;

  const double* operator[](size_t n) const { return rows + n * kRow; }
};

inline double area(const double* box) { return (box[2] - box[0]) * (box[3] - box[1]); }

inline double shared(const double* a, const double* b) {
  return std::max(0., std::min(a[2], b[2]) - std::max(a[0], b[0])) *
         std::max(0., std::min(a[3], b[3]) - std::max(a[1], b[1]));
}

// The best face of each cluster, by image and then by falling score. Two faces are of a cluster
// when they share `most` of the smaller one's area, and the other's is under `span` times that.
inline std::vector<int64_t> nms(const Faces& faces, double most, double span) {
  std::vector<int64_t> order(faces.count), kept;
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    const int64_t gap = faces.image_index[a] - faces.image_index[b];
    return gap ? gap < 0 : faces[a][Faces::kScore] > faces[b][Faces::kScore];
  });
  for (const int64_t n : order) {
    bool alone = true;
    for (auto k = kept.rbegin(); alone && k != kept.rend() && faces.image_index[*k] == faces.image_index[n]; ++k) {
      const auto [small, large] = std::minmax({area(faces[n]), area(faces[*k])});
      alone = shared(faces[n], faces[*k]) < most * small || large >= span * small;
    }
    if (alone) kept.push_back(n);
  }
  return kept;
}

// For each anchor, the mean of its image's candidates that overlap it by more than `least` of their
// union, weighted by score, and the best of their scores. With none, both are zero.
// The single best candidate would jump from cell to cell with a little noise.
inline void vote(const Faces& anchors, const Faces& candidates, double least, double* means, double* best) {
  for (size_t a = 0; a < anchors.count; ++a, means += Faces::kRow) {
    const auto [first, last] =
        std::equal_range(candidates.image_index, candidates.image_index + candidates.count, anchors.image_index[a]);
    double total = best[a] = 0;
    std::fill_n(means, Faces::kRow, 0.);
    for (auto at = first; at < last; ++at) {
      const double *row = candidates[at - candidates.image_index], both = shared(row, anchors[a]);
      if (!(both > least * (area(row) + area(anchors[a]) - both))) continue;
      const double score = row[Faces::kScore], weight = score * score * score * score;
      for (int k = 0; k < Faces::kRow; ++k) means[k] += weight * row[k];
      total += weight, best[a] = std::max(best[a], score);
    }
    for (int k = 0; total > 0 && k < Faces::kRow; ++k) means[k] /= total;
  }
}

}  // namespace ccff
