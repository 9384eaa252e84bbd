// Tensors arrive as DLPack capsules, so the module needs no libtorch and works with any version of torch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <string>
#include <vector>

#include "kernels.h"
#include "pages.h"

namespace colofast {

namespace py = pybind11;
using Shape = std::vector<int64_t>;

// The layout that the DLPack standard gives the start of a capsule named "dltensor".
struct Exchanged {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t kind, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  bool is_float32_on_cpu() const { return device_type == 1 && kind == 2 && bits == 32 && lanes == 1; }
};

template <class... Arguments>
[[noreturn]] void refuse(const char* message, const Arguments&... arguments) {
  throw py::value_error(py::str(message).format(arguments...).template cast<std::string>());
}

enum Layout { kAnyStrides, kDenseRows, kContiguous };

// Refuses a tensor that the kernels would misread.
template <int RANK>
void expect(const char* name, const View<RANK>& view, const int64_t (&shape)[RANK], Layout layout = kDenseRows) {
  if (!view) refuse("{} is missing or empty", name);
  int64_t dense = 1;
  for (int axis = RANK - 1; axis >= 0; dense *= shape[axis--]) {
    if (view.size[axis] != shape[axis]) {
      refuse("{} has shape {}; pass {}", name, Shape(view.size, view.size + RANK), Shape(shape, shape + RANK));
    }
    const bool must_be_dense = layout == kContiguous || (layout == kDenseRows && axis == RANK - 1);
    if (must_be_dense && shape[axis] > 1 && view.stride[axis] != dense) {
      refuse("{} has strides {}; pass {}", name, Shape(view.stride, view.stride + RANK),
             layout == kContiguous ? "a contiguous tensor" : "adjacent values along the last axis");
    }
  }
}

template <int RANK>
void expect_if(bool is_wanted, const char* name, const View<RANK>& view, const int64_t (&shape)[RANK],
               Layout layout = kDenseRows) {
  if (is_wanted) return expect(name, view, shape, layout);
  if (view) refuse("{} has no use in this call; pass None", name);
}

template <int RANK>
void expect_optional(const char* name, const View<RANK>& view, const int64_t (&shape)[RANK],
                     Layout layout = kDenseRows) {
  expect_if(bool(view), name, view, shape, layout);
}

// For a fresh tensor that a kernel is about to fill.
template <int RANK>
void prefer_huge_pages_for(const View<RANK>& view) {
  int64_t floats = 1;
  for (int axis = 0; axis < RANK; ++axis) floats += (view.size[axis] - 1) * view.stride[axis];
  if (view) prefer_huge_pages(view.data, floats * sizeof(float));
}

}  // namespace colofast

// None and empty tensors become absent views. The capsule, which the call's arguments hold, keeps the tensor alive.
// A replay passes (a tensor's address, bytes): the bytes hold a view's offset into that tensor, sizes and strides.
template <int RANK>
struct pybind11::detail::type_caster<colofast::View<RANK>> {
  PYBIND11_TYPE_CASTER(colofast::View<RANK>, const_name("capsule | tuple[int, bytes] | None"));

  bool load(handle source, bool) {
    value = {};
    if (source.is_none()) return true;
    return isinstance<tuple>(source) ? load_layout(reinterpret_borrow<tuple>(source)) : load_capsule(source);
  }

 private:
  bool load_layout(const tuple& pair) {
    int64_t numbers[1 + 2 * RANK];
    const auto layout = pair[1].cast<std::string_view>();
    if (layout.size() != sizeof numbers) return false;
    std::memcpy(numbers, layout.data(), sizeof numbers);
    point_at(reinterpret_cast<void*>(pair[0].cast<uintptr_t>()), numbers[0], numbers + 1, numbers + 1 + RANK);
    return true;
  }

  bool load_capsule(handle source) {
    if (!PyCapsule_IsValid(source.ptr(), "dltensor")) return false;
    const auto& tensor = *static_cast<const colofast::Exchanged*>(PyCapsule_GetPointer(source.ptr(), "dltensor"));
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.shape[axis] == 0) return true;
    }
    if (!tensor.is_float32_on_cpu() || tensor.rank != RANK) {
      colofast::refuse("a tensor has {} axes of {} bits; pass float32 on a CPU, with {} axes", tensor.rank,
                       int(tensor.bits), RANK);
    }
    point_at(tensor.data, tensor.byte_offset, tensor.shape, tensor.strides);
    return true;
  }

  void point_at(void* data, int64_t bytes, const int64_t* shape, const int64_t* strides) {
    // A view into a freed storage, as FSDP leaves one, has its offset for an address. Nothing is mapped this low.
    if (uintptr_t(data) < 1 << 16) colofast::refuse("a tensor's storage has been freed");
    value.data = reinterpret_cast<float*>(static_cast<char*>(data) + bytes);
    int64_t dense = 1;
    for (int axis = RANK - 1; axis >= 0; dense *= shape[axis--]) {
      value.size[axis] = shape[axis];
      value.stride[axis] = strides ? strides[axis] : dense;
    }
  }
};
