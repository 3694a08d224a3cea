// Python's arrays, as the kernels see them: on the host (buffer protocol) or on a GPU
// (__cuda_array_interface__).
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "pixel.h"

namespace ccff {

namespace py = pybind11;

template <class T>
using Dense = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Dims = std::vector<py::ssize_t>;

inline void require(bool holds, const char* message) {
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

  template <class T>
  const T* item_at(size_t n) const {
    return reinterpret_cast<const T*>(static_cast<const char*>(data) + n * strides[0]);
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

// Images of any sizes, read once and then picked by number. A 4-D array is a stack of them.
struct Images {
  py::tuple owners;  // a tuple, so that no other thread can free one while the GIL is released
  std::vector<Source> sources;
  bool device = false;

  explicit Images(py::tuple arrays) : owners(std::move(arrays)) {
    for (const py::handle object : owners) {
      const Array a(object, false);
      const size_t first = a.shape.size() == 4;
      require(a.item == 1 && a.shape.size() == first + 3 && a.shape.back() == 3 && a.packed_from(first + 1),
              "an image must be uint8 (H, W, 3) with contiguous rows");
      require(a.shape[first] > 0 && a.shape[first + 1] > 0, "an image is empty");
      require(sources.empty() || a.device == device, "images must all be on the same device");
      device = a.device;
      for (py::ssize_t n = 0; n < (first ? a.shape[0] : 1); ++n) {
        sources.push_back({static_cast<const uint8_t*>(a.data) + n * a.strides[0], a.strides[first],
                           int(a.shape[first]), int(a.shape[first + 1]), {}, 1, {}});
      }
    }
  }

  std::vector<Source> pick(const Dense<int64_t>& index, const Array& out) const {
    require(!index.size() || device == out.device, "images and output must be on the same device");
    std::vector<Source> picked;
    for (const int64_t* n = index.data(); n < index.data() + index.size(); ++n) {
      require(size_t(*n) < sources.size(), "an index names no image");
      picked.push_back(sources[*n]);
    }
    return picked;
  }

  Dense<int64_t> sizes() const {
    Dense<int64_t> out(Dims{py::ssize_t(sources.size()), 2});
    int64_t* at = out.mutable_data();
    for (const Source& s : sources) *at++ = s.width, *at++ = s.height;
    return out;
  }
};

}  // namespace ccff
