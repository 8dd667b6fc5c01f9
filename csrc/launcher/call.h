// One call: checks the arguments against the signature, binds the symbols, and allocates what the kernels need.
#pragma once
#include <cstring>

#include "launcher/signature.h"

namespace tile {

struct Operand {
  py::handle given;      // the caller's tensor; null for outputs and scratch
  py::object allocated;  // an output, scratch, or the copy that stands in for `given`
  bool needs_copy = false;
  View view;

  Operand() {}  // leaves `view` uninitialised, which saves clearing it on every call
};

class Call {
 public:
  std::vector<int64_t> slots;
  std::vector<Operand> operands;
  Device device;  // of type 0 when no argument is a tensor
  int first_tensor = -1;

  Call(const Signature& signature, const py::args& arguments)
      : slots(signature.variables.size()),
        operands(signature.tensors.size()),
        signature_(signature),
        origins_(signature.variables.size(), kUnbound) {
    if (arguments.size() != signature.inputs.size()) refuse_count(arguments.size());
    for (size_t i = 0; i < signature.inputs.size(); ++i) {
      const Input& input = signature.inputs[i];
      const py::handle value = PyTuple_GET_ITEM(arguments.ptr(), i);
      input.is_tensor ? read_tensor(input.index, value) : read_scalar(input.index, value);
    }
    for_inputs([&](int t) { bind_sizes(t); });
    for (const Solution& solution : signature.solutions) solve(solution);
    for_inputs([&](int t) { separate_if_written(t); });
    for_inputs([&](int t) { bind_strides(t); });
    for_inputs([&](int t) { choose_free_strides(t); });
    for_inputs([&](int t) { check_sizes(t); });
  }

  // Gives every tensor memory with the declared strides. `allocator` takes sizes, strides and a dtype.
  void allocate(py::handle allocator) {
    for (size_t t = 0; t < operands.size(); ++t)
      signature_.tensors[t].is_input ? conform_input(t, allocator) : create_output(t, allocator);
  }

  bool has_blocks() const {
    return std::any_of(signature_.grids.begin(), signature_.grids.end(), [&](const auto& grid) {
      return std::all_of(grid.begin(), grid.end(), [&](const Formula& size) { return size(slots.data()) > 0; });
    });
  }

  // These two are the promises of `Assumptions`.
  bool is_aligned(size_t t) const {
    const View& view = operands[t].view;
    if (view.empty() || reinterpret_cast<uintptr_t>(view.data) % 16) return false;
    for (int axis = 0; axis < view.rank; ++axis) {
      if (signature_.tensors[t].strides[axis].is_constant()) continue;
      const int64_t stride = view.strides[axis];
      const bool fits = stride > 0 && stride < (int64_t(1) << 40) / view.element_bytes;
      if (axis == view.rank - 1 ? stride != 1 : !fits || stride * view.element_bytes % 16) return false;
    }
    return true;
  }

  bool is_wide(bool counts_bytes) const {
    return std::any_of(operands.begin(), operands.end(), [&](const Operand& o) {
      return o.view.span() > (counts_bytes ? (INT32_MAX - 1) / o.view.element_bytes : INT32_MAX);
    });
  }

  // The slots, with 0 for each float.
  py::tuple integers() const {
    py::tuple values(slots.size());
    for (size_t i = 0; i < slots.size(); ++i) values[i] = py::int_(integer(i));
    return values;
  }

  // The sign and the number of bits of each.
  std::string magnitudes() const {
    std::string key(slots.size(), 0);
    for (size_t i = 0; i < slots.size(); ++i) key[i] = char(__builtin_clrsbll(integer(i)) << 1 | (integer(i) < 0));
    return key;
  }

  py::list finish() const {
    for (size_t t = 0; t < operands.size(); ++t)
      if (operands[t].needs_copy && signature_.tensors[t].is_written)
        Torch::copy(operands[t].given, operands[t].allocated);
    py::list outputs(signature_.outputs.size());
    for (size_t i = 0; i < signature_.outputs.size(); ++i)
      PyList_SET_ITEM(outputs.ptr(), i, operands[signature_.outputs[i]].allocated.inc_ref().ptr());
    return outputs;
  }

 private:
  // Otherwise a slot's origin is the index of the tensor that bound it.
  enum { kUnbound = -2, kScalar = -1 };

  int64_t integer(size_t i) const { return signature_.variables[i].type.is_float() ? 0 : slots[i]; }

  template <class Function>
  void for_inputs(Function function) {
    for (const Input& input : signature_.inputs)
      if (input.is_tensor) function(input.index);
  }

  [[noreturn]] void refuse_tensor(size_t t, const std::string& problem, const std::string& remedy) const {
    const TensorParameter& parameter = signature_.tensors[t];
    refuse(text(signature_.name, ": `", parameter.name, "` ", problem), parameter.location, remedy);
  }

  [[noreturn]] void refuse_count(size_t given) const {
    std::string names;
    for (const Input& input : signature_.inputs)
      names += (names.empty() ? "" : ", ") +
               (input.is_tensor ? signature_.tensors[input.index].name : signature_.variables[input.index].name);
    const size_t count = signature_.inputs.size();
    refuse(text(signature_.name, " takes ", count, count == 1 ? " argument" : " arguments", ", but got ", given),
           signature_.location, text("call it as ", signature_.name, "(", names, ")"));
  }

  [[noreturn]] void refuse_shape(int t, const int64_t* sizes, int rank, const std::string& detail) const {
    const std::string& declared = signature_.tensors[t].declared_shape;
    refuse_tensor(t, text("has shape ", tuple_text(sizes, rank), ", but is declared as ", declared, detail),
                  "pass a tensor of the declared shape");
  }

  static std::string shown(py::handle value) { return py::str(value); }
  static std::string type_name(py::handle value) { return shown(py::type::handle_of(value).attr("__name__")); }

  void read_scalar(int slot, py::handle value) {
    const Variable& variable = signature_.variables[slot];
    const auto refuse_scalar = [&](const std::string& problem, const std::string& remedy) {
      PyErr_Clear();
      refuse(text(signature_.name, ": `", variable.name, "` ", problem), signature_.location, remedy);
    };
    const auto refuse_type = [&] {
      PyErr_Clear();
      refuse_scalar(text("is declared as a scalar of ", variable.type.name, ", but got ", type_name(value)),
                    variable.type.is_float() ? "pass a Python float" : "pass a Python int");
    };
    origins_[slot] = kScalar;
    if (Torch::get().is_tensor(value)) refuse_type();  // reading it would wait for its device
    if (variable.type.is_float()) {
      const double number = PyFloat_AsDouble(value.ptr());
      if (number == -1 && PyErr_Occurred()) refuse_type();
      std::memcpy(&slots[slot], &number, sizeof number);
      return;
    }
    const auto integer = py::reinterpret_steal<py::object>(PyNumber_Index(value.ptr()));
    if (!integer) refuse_type();
    int overflow = 0;
    __int128 number = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
    if (overflow) number = PyLong_AsUnsignedLongLong(integer.ptr());
    if ((overflow && PyErr_Occurred()) || !variable.type.holds(number)) {
      PyErr_Clear();
      refuse_scalar(text("is ", shown(integer), ", which does not fit ", variable.type.name),
                    "pass a value in range, or declare a wider type");
    }
    slots[slot] = int64_t(number);
  }

  void read_tensor(int t, py::handle value) {
    const TensorParameter& parameter = signature_.tensors[t];
    const Torch& torch = Torch::get();
    if (!torch.is_tensor(value))
      refuse_tensor(t, text("is declared as a tensor, but got ", type_name(value)), "pass a torch.Tensor");
    Operand& operand = operands[t];
    operand.given = value;
    Description description;
    if (!torch.describe(value, description)) refuse_storage(t);
    if (!(description.type == parameter.type.element) && !parameter.byte_dtypes.contains(value.attr("dtype")))
      refuse_tensor(t, text("has dtype ", shown(value.attr("dtype")), ", but is declared as ", parameter.type.name),
                    text("convert it with .to(torch.", parameter.type.name, ")"));
    if (description.rank != parameter.rank()) refuse_shape(t, description.sizes, description.rank, "");
    description.copy_to(operand.view);
    if (!description.data && !operand.view.empty()) refuse_storage(t);
    if (first_tensor < 0) {
      first_tensor = t;
      device = description.device;
    } else if (!(description.device == device)) {
      refuse_tensor(t,
                    text("is on ", shown(value.attr("device")), ", but `", signature_.tensors[first_tensor].name,
                         "` is on ", shown(operands[first_tensor].given.attr("device"))),
                    "move all tensors to one device");
    }
    operand.needs_copy = torch.is_negated(value);
  }

  [[noreturn]] void refuse_storage(int t) const {
    const py::handle value = operands[t].given;
    refuse_tensor(t,
                  text("has no plain memory to read: it is a ", type_name(value), " with layout ",
                       shown(value.attr("layout")), " on ", shown(value.attr("device"))),
                  "pass a dense tensor on a CPU or a CUDA device");
  }

  bool is_unbound(const Formula& formula) const { return formula.slot() >= 0 && origins_[formula.slot()] == kUnbound; }

  void bind(int slot, int64_t value, int t) {
    const Variable& symbol = signature_.variables[slot];
    if (!symbol.type.holds(value))
      refuse_tensor(t, text("makes ", symbol.name, " = ", value, ", which does not fit ", symbol.type.name),
                    text("declare it as T.dynamic(\"", symbol.name, "\", \"int64\")"));
    slots[slot] = value;
    origins_[slot] = t;
  }

  void bind_sizes(int t) {
    const TensorParameter& parameter = signature_.tensors[t];
    for (int axis = 0; axis < parameter.rank(); ++axis)
      if (is_unbound(parameter.sizes[axis])) bind(parameter.sizes[axis].slot(), operands[t].view.sizes[axis], t);
  }

  // If no value fits, `check_sizes` says so.
  void solve(const Solution& solution) {
    const View& view = operands[solution.tensor].view;
    slots[solution.slot] = (solution.is_stride ? view.strides : view.sizes)[solution.axis];
    bind(solution.slot, std::max<int64_t>(solution.value(slots.data()), 0), solution.tensor);
  }

  void check_sizes(int t) const {
    const View& view = operands[t].view;
    for (int axis = 0; axis < view.rank; ++axis) {
      const Formula& size = signature_.tensors[t].sizes[axis];
      const int64_t expected = size(slots.data());
      if (expected == view.sizes[axis]) continue;
      std::string detail = size.is_constant() ? "" : text(", so axis ", axis, " must be ", expected);
      if (size.slot() >= 0 && origins_[size.slot()] >= 0)
        detail = text(", and `", signature_.tensors[origins_[size.slot()]].name, "` makes ",
                      signature_.variables[size.slot()].name, " = ", expected);
      refuse_shape(t, view.sizes, view.rank, detail);
    }
  }

  // Back ends assume that nothing else points at what they write. A written tensor that meets one that is only read
  // is worked on in a copy, so that every read sees the values from before the call.
  void separate_if_written(int t) {
    if (!signature_.tensors[t].is_written) return;
    const View& view = operands[t].view;
    if (view.may_overlap_itself())
      refuse_tensor(t, text("is written, but with strides ", tuple_text(view.strides, view.rank),
                            " its elements can share memory"), "pass a .clone() of it");
    for_inputs([&](int other) {
      if (other == t || !view.may_overlap(operands[other].view)) return;
      if (signature_.tensors[other].is_written)
        refuse_tensor(t, text("and `", signature_.tensors[other].name, "` are both written, and can share memory"),
                      "pass separate tensors");
      operands[t].needs_copy = true;
    });
  }

  void bind_strides(int t) {
    Operand& operand = operands[t];
    const View& view = operand.view;
    const std::vector<Formula>& strides = signature_.tensors[t].strides;
    if (view.empty()) return;
    for (int axis = 0; axis < view.rank; ++axis)
      if (view.sizes[axis] > 1 && strides[axis].is_constant() && strides[axis](nullptr) != view.strides[axis])
        operand.needs_copy = true;
    if (operand.needs_copy) return;
    for (int axis = 0; axis < view.rank; ++axis)
      if (view.sizes[axis] > 1 && is_unbound(strides[axis])) bind(strides[axis].slot(), view.strides[axis], t);
  }

  // Strides that the argument leaves open (of unit axes, of empty tensors, of copies) step over the other axes, and
  // are rounded up so as to keep the tensor aligned.
  void choose_free_strides(int t) {
    const View& view = operands[t].view;
    const std::vector<Formula>& strides = signature_.tensors[t].strides;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      if (!is_unbound(strides[axis])) continue;
      int64_t stride = 1;
      for (int other = 0; other < view.rank; ++other)
        if (!is_unbound(strides[other])) stride = std::max(stride, view.sizes[other] * strides[other](slots.data()));
      const int64_t unit = 16 / view.element_bytes;
      const bool is_last = axis == view.rank - 1, is_unused = view.sizes[axis] <= 1;
      if (!is_last) stride = (stride + unit - 1) / unit * unit;
      if (is_unused && is_last) stride = 1;
      else if (is_unused && !signature_.variables[strides[axis].slot()].type.holds(stride)) stride = unit;
      bind(strides[axis].slot(), stride, t);
    }
  }

  void conform_input(size_t t, py::handle allocator) {
    Operand& operand = operands[t];
    View& view = operand.view;
    for (int axis = 0; axis < view.rank; ++axis) {
      const int64_t declared = signature_.tensors[t].strides[axis](slots.data());
      operand.needs_copy |= view.sizes[axis] > 1 && declared != view.strides[axis];
      view.strides[axis] = declared;
    }
    if (view.empty()) operand.needs_copy = false;
    if (!operand.needs_copy) return;
    if (view.may_overlap_itself())
      refuse_tensor(t, text("has strides ", shown(operand.given.attr("stride")()), ", but is declared with ",
                            tuple_text(view.strides, view.rank)), "pass a tensor with the declared strides");
    create(t, allocator);
    Torch::copy(operand.allocated, operand.given);
  }

  void create_output(size_t t, py::handle allocator) {
    const TensorParameter& parameter = signature_.tensors[t];
    View& view = operands[t].view;
    view.rank = parameter.rank();
    view.element_bytes = parameter.type.element.bits / 8;
    for (int axis = 0; axis < view.rank; ++axis) {
      view.sizes[axis] = parameter.sizes[axis](slots.data());
      view.strides[axis] = parameter.strides[axis](slots.data());
    }
    if (std::any_of(view.sizes, view.sizes + view.rank, [](int64_t size) { return size < 0; }))
      refuse_tensor(t, text("would have shape ", tuple_text(view.sizes, view.rank)), "keep its sizes at 0 or above");
    if (view.empty()) {  // the strides that torch.empty gives
      int64_t stride = 1;
      for (int axis = view.rank - 1; axis >= 0; stride *= std::max<int64_t>(view.sizes[axis--], 1))
        view.strides[axis] = stride;
    }
    if (view.may_overlap_itself())
      refuse_tensor(t, text("would have strides ", tuple_text(view.strides, view.rank),
                            ", with which its elements can share memory"), "declare it as a contiguous tensor");
    create(t, allocator);
  }

  void create(size_t t, py::handle allocator) {
    Operand& operand = operands[t];
    const auto as_tuple = [&](const int64_t* values) {
      py::tuple result(operand.view.rank);
      for (int axis = 0; axis < operand.view.rank; ++axis)
        PyTuple_SET_ITEM(result.ptr(), axis, py::int_(values[axis]).release().ptr());
      return result;
    };
    const py::object dtype = operand.given ? operand.given.attr("dtype") : signature_.tensors[t].torch_dtype;
    operand.allocated = allocator(as_tuple(operand.view.sizes), as_tuple(operand.view.strides), dtype);
    Description description;
    if (!Torch::get().describe(operand.allocated, description))
      refuse_tensor(t, "could not be given real memory", "call the kernel's operator when tracing");
    operand.view.data = description.address();
  }

  const Signature& signature_;
  std::vector<int> origins_;
};

}  // namespace tile
