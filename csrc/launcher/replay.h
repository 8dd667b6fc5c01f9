// Repeats the launches that an op made for earlier arguments of the same kind, with no Python between them.
#pragma once
#include <memory>

#include "launcher/build.h"

namespace tile {

// Equal for two calls if their tensors differ only in contents and in address beyond 16 bytes, their other arguments
// are equal, and each of `switches` gives the same. None for a call with anything but plain tensors and plain values.
class CallKey {
 public:
  explicit CallKey(py::tuple switches) : switches_(std::move(switches)) {}

  py::object operator()(const py::args& arguments) const {
    std::string key;
    key.reserve(512);
    for (py::handle each : switches_)
      if (!add_value(key, checked(PyObject_CallNoArgs(each.ptr())))) return py::none();
    PyObject** const items = &PyTuple_GET_ITEM(arguments.ptr(), 0);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!(Torch::get().is_plain(items[i]) ? add_tensor(key, items[i], std::find(items, items + i, items[i]) - items)
                                            : add_value(key, items[i])))
        return py::none();
    }
    return py::bytes(key);
  }

 private:
  template <class... Parts>
  static bool add(std::string& key, const Parts&... parts) {
    (key.append(reinterpret_cast<const char*>(&parts), sizeof parts), ...);
    return true;
  }

  // `first` is the position at which this very tensor was first passed.
  static bool add_tensor(std::string& key, py::handle tensor, uint8_t first) {
    const Torch& torch = Torch::get();
    Description seen;
    if (!torch.describe(tensor, seen) || torch.is_negated(tensor)) return false;
    const uint8_t offset = reinterpret_cast<uintptr_t>(seen.address()) % 16, rank = seen.rank;
    add(key, 'T', first, offset, !seen.data, torch.requires_grad(tensor), seen.device, seen.type, rank);
    key.append(reinterpret_cast<const char*>(seen.sizes), rank * sizeof(int64_t));
    key.append(reinterpret_cast<const char*>(seen.strides), rank * sizeof(int64_t));
    return true;
  }

  static bool add_value(std::string& key, py::handle handle) {
    PyObject* const value = handle.ptr();
    if (value == Py_None || PyBool_Check(value)) return add(key, value == Py_None ? 'N' : value == Py_True ? '1' : '0');
    if (PyFloat_CheckExact(value)) return add(key, 'F', PyFloat_AS_DOUBLE(value));
    if (PyLong_CheckExact(value)) {
      int overflow;
      return add(key, 'I', PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
    }
    if (PyUnicode_CheckExact(value) || PyBytes_CheckExact(value)) {
      const auto characters = handle.cast<std::string_view>();
      add(key, 'S', characters.size());
      key.append(characters);
      return true;
    }
    return Torch::get().is_dtype(value) && add(key, 'D', value);  // there is one object for each
  }

  py::tuple switches_;
};

// A call that was checked and run. `launcher` keeps the signature and the build alive.
struct Launched {
  py::object launcher;
  const Signature* signature;
  const Build* build;
  Call call;
};

// The arguments have the first slots, and the tensors that the tape allocates have the rest.
class Tape {
 public:
  // An allocation is (sizes, strides, dtype). A step is a `Launched`, and a (slot, offset in bytes) for each operand.
  // `results` is a slot, None, or a tuple or list of such.
  Tape(size_t arguments, py::object allocator, py::list allocations, py::list steps, py::object results)
      : arguments_(arguments), allocator_(std::move(allocator)), results_(std::move(results)) {
    for (py::handle each : allocations) allocations_.push_back(each.cast<py::tuple>());
    last_uses_.resize(arguments + allocations_.size());
    for (py::handle each : steps) {
      Step step{each[py::int_(0)].cast<std::shared_ptr<Launched>>(), {}};
      for (py::handle place : each[py::int_(1)]) {
        step.places.push_back(place.cast<std::pair<size_t, int64_t>>());
        last_uses_.at(step.places.back().first) = steps_.size();
      }
      steps_.push_back(std::move(step));
    }
    keep(results_);
  }

  // The caller has compared the arguments' key. Scratch lives only from its first launch to its last.
  py::object run(const py::args& arguments, bool launches) const {
    if (arguments.size() != arguments_) throw py::value_error("the tape was recorded for other arguments");
    std::vector<py::object> slots(last_uses_.size());
    for (size_t i = 0; i < arguments_; ++i) slots[i] = arguments[i];
    for (size_t index = 0; launches && index < steps_.size(); ++index) {
      const auto& [launched, places] = steps_[index];
      Call call = launched->call;
      for (size_t t = 0; t < places.size(); ++t) {
        Description seen;
        if (!Torch::get().describe(filled(slots, places[t].first), seen)) throw py::value_error("a tensor has no memory");
        call.operands[t].view.data = seen.address() + places[t].second;
      }
      launched->build->run(*launched->signature, call);
      for (const auto& [slot, offset] : places)
        if (last_uses_[slot] == index) slots[slot] = py::object();
    }
    return gathered(slots, results_);
  }

 private:
  struct Step {
    std::shared_ptr<Launched> launched;
    std::vector<std::pair<size_t, int64_t>> places;
  };

  void keep(py::handle results) {
    if (PyLong_Check(results.ptr())) last_uses_.at(results.cast<size_t>()) = SIZE_MAX;
    else if (!results.is_none())
      for (py::handle each : results) keep(each);
  }

  const py::object& filled(std::vector<py::object>& slots, size_t slot) const {
    if (!slots[slot]) slots[slot] = checked(PyObject_Call(allocator_.ptr(), allocations_[slot - arguments_].ptr(), nullptr));
    return slots[slot];
  }

  py::object gathered(std::vector<py::object>& slots, py::handle results) const {
    PyObject* const given = results.ptr();
    if (given == Py_None) return py::none();
    if (PyLong_Check(given)) return filled(slots, PyLong_AsSize_t(given));
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(given);
    const py::object items = checked(PyList_Check(given) ? PyList_New(count) : PyTuple_New(count));
    for (Py_ssize_t i = 0; i < count; ++i)
      PySequence_Fast_ITEMS(items.ptr())[i] = gathered(slots, PySequence_Fast_GET_ITEM(given, i)).release().ptr();
    return items;
  }

  size_t arguments_;
  py::object allocator_, results_;
  std::vector<py::tuple> allocations_;
  std::vector<Step> steps_;
  std::vector<size_t> last_uses_;  // by slot
};

}  // namespace tile
