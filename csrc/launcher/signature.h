// What a program asks of its arguments. `runtime/plan.py` writes the descriptions that are read here.
#pragma once
#include <algorithm>

#include "launcher/formula.h"
#include "launcher/torch_access.h"

namespace tile {

// Each tensor has one bit in the key of a build.
constexpr int kMaxTensors = 254;
constexpr int kMaxArguments = 62;  // tensors among them; an op has at most 64 parameters

struct ScalarType {
  std::string name;
  ElementType element;

  explicit ScalarType(py::handle encoded)
      : name(encoded["name"].cast<std::string>()),
        element{encoded["code"].cast<uint8_t>(), encoded["bits"].cast<uint8_t>(), 1} {}

  bool is_float() const { return element.code == ElementType::Float || element.code == ElementType::BFloat; }

  bool holds(__int128 value) const {
    if (element.code == ElementType::Bool) return value == 0 || value == 1;
    const __int128 count = __int128(1) << element.bits;
    return element.code == ElementType::UInt ? 0 <= value && value < count : -count / 2 <= value && value < count / 2;
  }
};

// A scalar parameter or a symbol. Its value is kept in the slot of the same index; a float as a double's bits.
struct Variable {
  std::string name;
  ScalarType type;

  explicit Variable(py::handle encoded) : name(encoded["name"].cast<std::string>()), type(encoded["type"]) {}
};

struct TensorParameter {
  std::string name;
  ScalarType type;
  py::object torch_dtype;
  py::list byte_dtypes;  // what else an argument may be, if its bytes encode another type
  py::object location;
  std::string declared_shape;
  std::vector<Formula> sizes, strides;
  bool is_input, is_written;

  explicit TensorParameter(py::handle encoded)
      : name(encoded["name"].cast<std::string>()),
        type(encoded["type"]),
        torch_dtype(encoded["torch_dtype"]),
        byte_dtypes(encoded["byte_dtypes"]),
        location(encoded["location"]),
        declared_shape(encoded["declared_shape"].cast<std::string>()),
        sizes(read_list<Formula>(encoded["sizes"])),
        strides(read_list<Formula>(encoded["strides"])),
        is_input(encoded["is_input"].cast<bool>()),
        is_written(encoded["is_written"].cast<bool>()) {
    if (sizes.size() > kMaxRank)
      refuse(text("`", name, "` has ", sizes.size(), " axes; the limit is ", kMaxRank), location, "merge some axes");
  }

  int rank() const { return int(sizes.size()); }
};

// One positional argument: an index into the tensors or into the variables.
struct Input {
  bool is_tensor;
  int index;

  explicit Input(py::handle encoded)
      : is_tensor(encoded["is_tensor"].cast<bool>()), index(encoded["index"].cast<int>()) {}
};

// A symbol that is nowhere bare. While `value` is worked out, the symbol's slot holds what the tensor measures.
struct Solution {
  int slot, tensor, axis;
  bool is_stride;
  Formula value;

  explicit Solution(py::handle encoded)
      : slot(encoded["slot"].cast<int>()),
        tensor(encoded["tensor"].cast<int>()),
        axis(encoded["axis"].cast<int>()),
        is_stride(encoded["is_stride"].cast<bool>()),
        value(encoded["value"]) {}
};

struct Signature {
  std::string name;
  py::object location;
  std::vector<Variable> variables;
  std::vector<TensorParameter> tensors;
  std::vector<Input> inputs;
  std::vector<Solution> solutions;
  std::vector<int> outputs;
  std::vector<std::vector<Formula>> grids;
  py::object check;  // None, or a function of a call's integers that may refuse it

  explicit Signature(py::handle encoded)
      : name(encoded["name"].cast<std::string>()),
        location(encoded["location"]),
        variables(read_list<Variable>(encoded["variables"])),
        tensors(read_list<TensorParameter>(encoded["tensors"])),
        inputs(read_list<Input>(encoded["inputs"])),
        solutions(read_list<Solution>(encoded["solutions"])),
        check(encoded["check"]) {
    for (py::handle index : encoded["outputs"]) outputs.push_back(index.cast<int>());
    for (py::handle grid : encoded["grids"]) grids.push_back(read_list<Formula>(grid));
    const char* remedy = "stack tensors of one shape into one, or split the kernel";
    const auto given = std::count_if(tensors.begin(), tensors.end(), [](const auto& each) { return each.is_input; });
    if (given > kMaxArguments)
      refuse(text(name, " takes ", given, " tensors; the limit is ", kMaxArguments), location, remedy);
    if (tensors.size() > kMaxTensors)
      refuse(text(name, " uses ", tensors.size(), " tensors; the limit is ", kMaxTensors), location, remedy);
  }
};

}  // namespace tile
