// ccfftool._kernels: checks its arguments, then runs a batch with the GIL released.
// A call's pixel arrays are all on the host or all on a GPU.
#include <array>
#include <optional>

#include "arrays.h"
#include "boxes.h"
#include "launch.h"
#include "raster.h"
#include "tone.h"

using namespace ccff;

namespace {

using Triple = std::array<float, 3>;

Target target_of(const Array& out, size_t count, Triple mean, Triple deviation, bool bgr) {
  const bool planar = out.item == 4;
  require(out.shape.size() == 4 && out.packed_from(0) && out.shape[planar ? 1 : 3] == 3,
          "the output must be contiguous: uint8 (N, H, W, 3) or float32 (N, 3, H, W)");
  require(size_t(out.shape[0]) == count, "the output must have one item for each input");
  if (bgr) std::swap(mean[0], mean[2]), std::swap(deviation[0], deviation[2]);
  return {out.data, int(out.shape[1 + planar]), int(out.shape[2 + planar]), planar, bgr,
          {mean[0], mean[1], mean[2]}, {1 / deviation[0], 1 / deviation[1], 1 / deviation[2]}};
}

template <class Op, class Item>
void launch(const Op& op, const std::vector<Item>& items, bool device, [[maybe_unused]] uintptr_t stream) {
  if (items.empty() || !op.target.plane()) return;
  py::gil_scoped_release release;
  if (!device) return launch_cpu(op, items);
#ifdef CCFF_CUDA
  launch_cuda(op, items, stream);
#else
  throw std::runtime_error("ccfftool was built without CUDA: reinstall it with nvcc on PATH");
#endif
}

std::vector<Source> planned(std::vector<Source> sources, const Dense<double>& affines) {
  require(affines.ndim() == 3 && size_t(affines.shape(0)) == sources.size() && affines.shape(1) == 2 && affines.shape(2) == 3,
          "affines must be (N, 2, 3)");
  for (py::ssize_t k = 0; k < affines.size(); ++k) {
    require(std::fabs(affines.data()[k]) < (k % 3 == 2 ? kFarthest * 1e3 : kFarthest), "affines must be finite and in range");
  }
  for (size_t n = 0; n < sources.size(); ++n) sources[n].plan_align(affines.data() + n * 6);
  return sources;
}

void align(const Images& images, const Dense<int64_t>& index, const Dense<double>& affines, const py::object& output,
           Triple mean, Triple deviation, bool bgr, std::optional<float> fill, uintptr_t stream) {
  const Array out(output, true);
  const auto sources = planned(images.pick(index, out), affines);
  const Align op{{!fill, fill.value_or(0.f)}, target_of(out, sources.size(), mean, deviation, bgr)};
  launch(op, sources, out.device, stream);
}

void resize(const Images& images, const Dense<int64_t>& index, const Dense<int64_t>& windows,
            const Dense<double>& steps, const py::object& output, Triple mean, Triple deviation, bool bgr,
            float fill, uintptr_t stream) {
  const Array out(output, true);
  auto sources = images.pick(index, out);
  require(steps.ndim() == 2 && size_t(steps.shape(0)) == sources.size() && steps.shape(1) == 2,
          "steps must be (N, 2)");
  require(size_t(windows.size()) == 4 * sources.size(), "windows must be (N, 4)");
  for (size_t n = 0; n < sources.size(); ++n) {
    const double x = steps.at(n, 0), y = steps.at(n, 1);
    require(x > 1e-3 && y > 1e-3 && x < kFarthest && y < kFarthest, "steps must be positive and in range");
    Source& s = sources[n];
    const int64_t* w = windows.data() + 4 * n;
    require(w[0] >= 0 && w[1] >= 0 && w[2] > w[0] && w[3] > w[1] && w[2] <= s.width && w[3] <= s.height,
            "a window must lie within its image");
    s.data += w[1] * s.stride + w[0] * 3, s.width = int(w[2] - w[0]), s.height = int(w[3] - w[1]);
    s.m[0] = fixed(x), s.m[4] = fixed(y);
  }
  launch(Resize{fill, target_of(out, sources.size(), mean, deviation, bgr)}, sources, out.device, stream);
}

void pack(const py::object& input, const std::vector<bool>& mirror, const py::object& output, Triple mean,
          Triple deviation, bool bgr, uintptr_t stream) {
  const Array batch(input, false), out(output, true);
  const Target target = target_of(out, mirror.size(), mean, deviation, bgr);
  require(out.item == 1 && batch.item == 4 && batch.packed_from(0) && batch.device == out.device &&
              batch.shape == Dims{out.shape[0], 3, target.height, target.width},
          "pack takes contiguous float32 (N, 3, H, W) to uint8 (N, H, W, 3) on the same device");
  std::vector<Planes> items;
  for (size_t n = 0; n < mirror.size(); ++n) {
    items.push_back({batch.item_at<float>(n), mirror[n]});
  }
  launch(Pack{target}, items, out.device, stream);
}

// The side of a contiguous float32 (count, planes, side, side) array that is beside `out`.
int plane_side(const Array& a, py::ssize_t planes, const Array& out) {
  require(a.item == 4 && a.shape.size() == 4 && a.packed_from(0) && a.device == out.device && a.shape[3] > 1 &&
              a.shape == Dims{out.shape[0], planes, a.shape[3], a.shape[3]},
          "source and blend must be contiguous float32 (N, 3, S, S) and (N, 2, S, S)");
  return int(a.shape[3]);
}

int parts_side(const Array& a) {
  require(a.item == 4 && a.shape.size() == 4 && a.packed_from(0) && a.shape[1] > 1 &&
              a.shape == Dims{a.shape[0], a.shape[1], a.shape[1], kParts},
          "the parts must be contiguous float32 (N, S, S, 10)");
  return int(a.shape[1]);
}

void unblend(const Images& crops, const py::object& view_batch, const py::object& source_batch,
             const py::object& blend_batch, const std::vector<bool>& mirror, const py::object& output, uintptr_t stream) {
  const Array views(view_batch, false), source(source_batch, false), blend(blend_batch, false), out(output, true);
  const int side = parts_side(out);
  const Unblend op{plane_side(source, 3, out), plane_side(blend, 2, out), {out.data, side, side, true, false, {}, {}}};
  require(views.item == 1 && views.packed_from(0) && views.shape == Dims{out.shape[0], side, side, 3} &&
              views.device == out.device && crops.device == out.device && crops.sources.size() == mirror.size() &&
              mirror.size() == size_t(out.shape[0]),
          "unblend takes a crop, a uint8 view and a mirror flag for each face, on one device");
  std::vector<Generated> faces;
  for (size_t n = 0; n < mirror.size(); ++n) {
    faces.push_back({crops.sources[n], views.item_at<uint8_t>(n), source.item_at<float>(n), blend.item_at<float>(n), mirror[n]});
  }
  launch(op, faces, out.device, stream);
}

void enlarge(const Images& images, const Dense<int64_t>& index, const Dense<double>& affines, const py::object& input,
             const py::object& output, uintptr_t stream) {
  const Array parts(input, false), out(output, true);
  const auto photos = planned(images.pick(index, out), affines);
  const Target target = target_of(out, photos.size(), {0, 0, 0}, {1, 1, 1}, false);
  const int side = parts_side(parts);
  require(parts.shape[0] == out.shape[0] && parts.device == out.device && target.width == target.height,
          "enlarge takes each face's parts to a square, on one device");
  std::vector<Unblended> faces;
  for (size_t n = 0; n < photos.size(); ++n) faces.push_back({photos[n], parts.item_at<float>(n)});
  launch(Enlarge{side, float(target.width) / side, target}, faces, out.device, stream);
}

void decode_boxes(const py::object& input, float logit, const py::object& output, uintptr_t stream) {
  const Array grid(input, false), out(output, true);
  require(grid.item == 4 && grid.shape.size() == 4 && grid.shape[1] == DecodeBoxes::kChannels && grid.packed_from(0),
          "the grid must be contiguous float32 (N, 15, H, W)");
  const py::ssize_t plane = grid.shape[2] * grid.shape[3], cells = grid.shape[0] * plane;
  require(cells < (1 << 24) && out.item == 4 && out.packed_from(0) && out.device == grid.device &&
              out.shape == Dims{cells + 1, DecodeBoxes::kRow},
          "the output must be contiguous float32 (cells + 1, 16), on the grid's device");
  std::vector<Planes> items;
  for (py::ssize_t n = 0; n < grid.shape[0]; ++n) {
    items.push_back({grid.item_at<float>(n), false});
  }
  if (!out.device) *static_cast<float*>(out.data) = 0;
#ifdef CCFF_CUDA
  if (out.device) clear_cuda(out.data, DecodeBoxes::kRow * sizeof(float), stream);
#endif
  const Target rows{out.data, int(grid.shape[2]), int(grid.shape[3]), true, false, {}, {}};
  launch(DecodeBoxes{logit, rows}, items, out.device, stream);
}

Faces faces_of(const Dense<int64_t>& image_index, const Dense<double>& rows) {
  require(rows.ndim() == 2 && rows.shape(1) == Faces::kRow && image_index.size() == rows.shape(0),
          "faces must be (N, 15), with an image index each");
  require(std::is_sorted(image_index.data(), image_index.data() + image_index.size()), "image_index must be in order");
  return {image_index.data(), rows.data(), size_t(image_index.size())};
}

Dense<int64_t> kept_by_nms(const Dense<int64_t>& image_index, const Dense<double>& rows, double most, double span) {
  const auto kept = nms(faces_of(image_index, rows), most, span);
  return Dense<int64_t>(py::ssize_t(kept.size()), kept.data());
}

py::tuple voted(const Dense<int64_t>& anchor_index, const Dense<double>& anchors, const Dense<int64_t>& image_index,
                const Dense<double>& candidates, double least) {
  const Faces given = faces_of(anchor_index, anchors);
  Dense<double> means(Dims{anchors.shape(0), Faces::kRow}), best(anchors.shape(0));
  vote(given, faces_of(image_index, candidates), least, means.mutable_data(), best.mutable_data());
  return py::make_tuple(means, best);
}

Dense<float> raster(const Dense<float>& vertices, const Dense<int32_t>& triangles, int height, int width) {
  require(vertices.ndim() == 2 && vertices.shape(1) >= 3, "vertices must be (V, 3 or more)");
  require(triangles.ndim() == 2 && triangles.shape(1) == 3, "triangles must be (T, 3)");
  for (py::ssize_t k = 0; k < triangles.size(); ++k) {
    require(triangles.data()[k] >= 0 && triangles.data()[k] < vertices.shape(0), "a triangle names no vertex");
  }
  Dense<float> out(Dims{height, width, vertices.shape(1)});
  float* pixels = out.mutable_data();
  {
    py::gil_scoped_release release;
    rasterize(vertices.data(), int(vertices.shape(1)), triangles.data(), int(triangles.shape(0)), pixels, height, width);
  }
  return out;
}

Dense<uint8_t> tone_mapped(const Dense<uint16_t>& pixels, const Dense<float>& linear, const Dense<float>& gain,
                           const Dense<float>& matrix, const Dense<uint8_t>& coded) {
  require(pixels.ndim() == 3 && pixels.shape(2) == 3, "pixels must be (H, W, 3)");
  require(linear.size() == ToneCurves::kSteps && gain.size() == linear.size() && coded.size() == linear.size() &&
              matrix.size() == 9,
          "each table must have 16384 entries, and the matrix 9");
  Dense<uint8_t> out(Dims{pixels.shape(0), pixels.shape(1), 3});
  uint8_t* bytes = out.mutable_data();
  {
    py::gil_scoped_release release;
    tone_map(pixels.data(), size_t(pixels.size() / 3), {linear.data(), gain.data(), matrix.data(), coded.data()}, bytes);
  }
  return out;
}

}  // namespace

PYBIND11_MODULE(_kernels, m) {
  py::class_<Images>(m, "Images").def(py::init<py::tuple>()).def("sizes", &Images::sizes);
  m.def("align", &align);
  m.def("resize", &resize);
  m.def("pack", &pack);
  m.def("unblend", &unblend);
  m.def("enlarge", &enlarge);
  m.def("decode_boxes", &decode_boxes);
  m.def("nms", &kept_by_nms);
  m.def("vote", &voted);
  m.def("rasterize", &raster);
  m.def("tone_map", &tone_mapped);
#ifdef CCFF_CUDA
  m.attr("with_cuda") = true;
  m.def("cuda_devices", &cuda_devices);
  m.def("cuda_driver", &cuda_driver);
#else
  m.attr("with_cuda") = false;
  m.def("cuda_devices", [] { return 0; });
  m.def("cuda_driver", [] { return 0; });
#endif
}
