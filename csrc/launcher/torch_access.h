// Reading torch's tensors through the DLPack exchange table, whose layout is the same for every version of torch.
#pragma once
#include "launcher/refusal.h"
#include "launcher/view.h"

namespace tile {

// DLPack's DLDevice, DLDataType and DLTensor.
struct Device {
  int32_t type = 0;
  int32_t index = 0;

  bool operator==(const Device& other) const { return type == other.type && index == other.index; }
};

struct ElementType {
  enum : uint8_t { Int = 0, UInt = 1, Float = 2, BFloat = 4, Bool = 6 };
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;

  bool operator==(const ElementType& other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
};

struct Description {
  void* data;
  Device device;
  int32_t rank;
  ElementType type;
  const int64_t* sizes;
  const int64_t* strides;
  uint64_t byte_offset;

  char* address() const { return static_cast<char*>(data) + byte_offset; }

  void copy_to(View& view) const {
    view.data = address();
    view.rank = rank;
    view.element_bytes = type.bits * type.lanes / 8;
    std::copy_n(sizes, rank, view.sizes);
    std::copy_n(strides, rank, view.strides);
  }
};

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

class Torch {
 public:
  // Made once, when the extension is imported, and never destroyed: the interpreter may be gone by then.
  static const Torch& get() {
    static const Torch* const instance = new Torch;
    return *instance;
  }

  bool is_tensor(py::handle value) const {
    return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()));
  }

  bool is_plain(py::handle value) const {
    const py::handle type = py::type::handle_of(value);
    return type.is(tensor_type_) || type.is(parameter_type_);
  }

  bool is_dtype(py::handle value) const { return py::type::handle_of(value).is(dtype_type_); }

  // False for a tensor with no memory of its own to point at: sparse, meta, fake or distributed, say.
  bool describe(py::handle tensor, Description& description) const {
    const bool plain = is_plain(tensor) ||
                       py::type::handle_of(tensor).attr("__torch_dispatch__").is(tensor_type_.attr("__torch_dispatch__"));
    if (plain && exchange_->describe(tensor.ptr(), &description) == 0) return true;
    PyErr_Clear();
    return false;
  }

  bool is_negated(py::handle tensor) const {
    return checked(PyObject_CallOneArg(is_neg_.ptr(), tensor.ptr())).ptr() == Py_True;
  }

  bool requires_grad(py::handle tensor) const { return tensor.attr(requires_grad_).ptr() == Py_True; }

  int threads() const { return checked(PyObject_CallNoArgs(get_num_threads_.ptr())).cast<int>(); }

  static void copy(py::handle destination, py::handle source) {
    destination.attr("detach")().attr("copy_")(source.attr("detach")());
  }

 private:
  // DLPackExchangeAPI, as far as it is needed.
  struct Exchange {
    uint32_t major, minor;
    const Exchange* previous;
    void* unused[3];
    int (*describe)(void* tensor, Description* result);
  };

  Torch() {
    const py::module_ torch = py::module_::import("torch");
    tensor_type_ = torch.attr("Tensor");
    parameter_type_ = torch.attr("nn").attr("Parameter");
    dtype_type_ = torch.attr("dtype");
    requires_grad_ = checked(PyUnicode_InternFromString("requires_grad"));
    is_neg_ = tensor_type_.attr("is_neg");
    get_num_threads_ = torch.attr("get_num_threads");
    const py::object table = py::getattr(tensor_type_, "__dlpack_c_exchange_api__", py::none());
    if (py::isinstance<py::capsule>(table)) exchange_ = table.cast<py::capsule>().get_pointer<Exchange>();
    while (exchange_ && exchange_->major != 1) exchange_ = exchange_->previous;
    if (!exchange_ || !exchange_->describe) throw py::import_error("tile_dsl needs torch 2.11 or later");
  }

  py::object tensor_type_, parameter_type_, dtype_type_, requires_grad_, is_neg_, get_num_threads_;
  const Exchange* exchange_ = nullptr;
};

}  // namespace tile
