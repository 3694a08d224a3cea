// ccfftool._kernels: checks its arguments, then runs a batch with the GIL released.
// Arrays are all on the host (buffer protocol) or all on a GPU (__cuda_array_interface__).
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <string>

#include "launch.h"
#include "raster.h"

namespace py = pybind11;
using namespace ccff;

namespace {

template <class T>
using Dense = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Triple = std::array<float, 3>;
using Dims = std::vector<py::ssize_t>;

void require(bool holds, const char* message) {
  if (!holds) throw py::value_error(message);
}

struct Array {
  void* data;
  Dims shape, strides;
  int item;  // bytes per element: 1 for uint8, 4 for float32
  bool device;

  Array(py::handle object, bool writable) : device(!PyObject_CheckBuffer(object.ptr())) {
    std::string type;
    if (device) {
      const py::dict face = object.attr("__cuda_array_interface__");
      const auto [address, readonly] = face["data"].cast<std::pair<uintptr_t, bool>>();
      require(!(writable && readonly), "the output is read-only");
      data = reinterpret_cast<void*>(address);
      shape = face["shape"].cast<Dims>();
      if (face.contains("strides") && !face["strides"].is_none()) strides = face["strides"].cast<Dims>();
      type = face["typestr"].cast<std::string>();
    } else {
      const auto info = py::reinterpret_borrow<py::buffer>(object).request(writable);
      data = info.ptr, shape = info.shape, strides = info.strides, type = info.format;
    }
    item = type == "B" || type == "|u1" ? 1 : type == "f" || type == "<f4" ? 4 : 0;
    require(item != 0, "arrays must be uint8 or float32");
    if (strides.empty()) strides = packed();
  }

  Dims packed() const {
    Dims steps(shape.size(), item);
    for (int axis = int(shape.size()) - 2; axis >= 0; --axis) steps[axis] = steps[axis + 1] * shape[axis + 1];
    return steps;
  }

  bool packed_from(size_t first) const {
    const Dims steps = packed();
    for (size_t axis = first; axis < shape.size(); ++axis) {
      if (shape[axis] > 1 && strides[axis] != steps[axis]) return false;
    }
    return true;
  }
};

Target target_of(const Array& out, size_t count, Triple mean, Triple deviation, bool bgr) {
  const bool planar = out.item == 4;
  require(out.shape.size() == 4 && out.packed_from(0) && out.shape[planar ? 1 : 3] == 3,
          "the output must be contiguous: uint8 (N, H, W, 3) or float32 (N, 3, H, W)");
  require(size_t(out.shape[0]) == count, "the output must have one item for each input");
  if (bgr) std::swap(mean[0], mean[2]), std::swap(deviation[0], deviation[2]);
  return {out.data, int(out.shape[1 + planar]), int(out.shape[2 + planar]), planar, bgr,
          {mean[0], mean[1], mean[2]}, {1 / deviation[0], 1 / deviation[1], 1 / deviation[2]}};
}

std::vector<Source> sources_of(const py::tuple& images, const Array& out) {
  std::vector<Source> sources;
  for (const py::handle object : images) {
    const Array image(object, false);
    require(image.item == 1 && image.shape.size() == 3 && image.shape[2] == 3 && image.packed_from(1),
            "an image must be uint8 (H, W, 3) with contiguous rows");
    require(image.shape[0] > 0 && image.shape[1] > 0, "an image is empty");
    require(image.device == out.device, "images and output must be on the same device");
    sources.push_back({static_cast<const uint8_t*>(image.data), image.strides[0], int(image.shape[0]),
                       int(image.shape[1]), {}, 1, {}});
  }
  return sources;
}

template <class Op, class Item>
void launch(const Op& op, const std::vector<Item>& items, bool device, [[maybe_unused]] uintptr_t stream) {
  if (items.empty()) return;
  py::gil_scoped_release release;
  if (!device) return launch_cpu(op, items);
#ifdef CCFF_CUDA
  launch_cuda(op, items, stream);
#else
  throw std::runtime_error("ccfftool was built without CUDA: reinstall it with nvcc on PATH");
#endif
}

// `images` is a tuple so that no other thread can free one while the GIL is released.
void align(const py::tuple& images, const Dense<double>& maps, const py::object& output, Triple mean,
           Triple deviation, bool bgr, std::optional<float> fill, uintptr_t stream) {
  const Array out(output, true);
  auto sources = sources_of(images, out);
  require(maps.ndim() == 3 && size_t(maps.shape(0)) == sources.size() && maps.shape(1) == 2 && maps.shape(2) == 3,
          "maps must be (N, 2, 3)");
  for (py::ssize_t k = 0; k < maps.size(); ++k) {
    require(std::fabs(maps.data()[k]) < (k % 3 == 2 ? kFarthest * 1e3 : kFarthest), "maps must be finite and in range");
  }
  for (size_t n = 0; n < sources.size(); ++n) sources[n].plan_align(maps.data() + n * 6);
  const Align op{{!fill, fill.value_or(0.f)}, target_of(out, sources.size(), mean, deviation, bgr)};
  launch(op, sources, out.device, stream);
}

void resize(const py::tuple& images, const Dense<double>& steps, const py::object& output, Triple mean,
            Triple deviation, bool bgr, float fill, uintptr_t stream) {
  const Array out(output, true);
  auto sources = sources_of(images, out);
  require(steps.ndim() == 2 && size_t(steps.shape(0)) == sources.size() && steps.shape(1) == 2,
          "steps must be (N, 2)");
  for (size_t n = 0; n < sources.size(); ++n) {
    const double x = steps.at(n, 0), y = steps.at(n, 1);
    require(x > 1e-3 && y > 1e-3 && x < kFarthest && y < kFarthest, "steps must be positive and in range");
    sources[n].m[0] = fixed(x), sources[n].m[4] = fixed(y);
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
    items.push_back({static_cast<const float*>(batch.data) + n * 3 * target.height * target.width, mirror[n]});
  }
  launch(Pack{target}, items, out.device, stream);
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

}  // namespace

PYBIND11_MODULE(_kernels, m) {
  m.def("align", &align);
  m.def("resize", &resize);
  m.def("pack", &pack);
  m.def("rasterize", &raster);
#ifdef CCFF_CUDA
  m.attr("with_cuda") = true;
  m.def("cuda_devices", &cuda_devices);
#else
  m.attr("with_cuda") = false;
  m.def("cuda_devices", [] { return 0; });
#endif
}
