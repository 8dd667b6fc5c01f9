// One kernel's launch plan, and the argument values that it makes of a call.
#pragma once
#include <array>
#include <optional>

#include "launcher/call.h"
#include "launcher/cuda_driver.h"

namespace tile {

struct TensorMapPlan {
  static constexpr size_t kMaxAxes = 5;
  int dtype, swizzle;  // as the driver numbers them
  std::vector<Formula> sizes, strides, box;
  struct Window {
    int lower, upper;
    uint32_t stride;
  };
  std::optional<Window> window;  // of an im2col map

  explicit TensorMapPlan(py::handle encoded)
      : dtype(encoded["dtype"].cast<int>()),
        swizzle(encoded["swizzle"].cast<int>()),
        sizes(read_list<Formula>(encoded["sizes"])),
        strides(read_list<Formula>(encoded["strides"])),
        box(read_list<Formula>(encoded["box"])) {
    if (encoded.contains("window")) {
      const py::object given = encoded["window"];
      window = {given["lower"].cast<int>(), given["upper"].cast<int>(), given["stride"].cast<uint32_t>()};
    }
    if (sizes.size() > kMaxAxes || box.size() != sizes.size() || strides.size() + 1 != sizes.size())
      throw py::value_error("a tensor map has up to five axes, and a stride for each but the first");
  }
};

// A scalar has a `value` and a `type`; a pointer has a `tensor`; a tensor map has a `tensor` and a `map`.
struct ArgumentPlan {
  int tensor = -1;
  std::optional<Formula> value;
  std::optional<ScalarType> type;
  std::optional<TensorMapPlan> map;

  explicit ArgumentPlan(py::handle encoded) {
    if (encoded.contains("tensor")) tensor = encoded["tensor"].cast<int>();
    if (encoded.contains("map")) map.emplace(encoded["map"]);
    if (encoded.contains("value")) {
      value.emplace(encoded["value"]);
      type.emplace(encoded["type"]);
    }
  }

  bool is_null() const { return !value && tensor < 0; }
};

struct KernelPlan {
  std::string symbol;
  std::vector<Formula> grid;
  int threads, shared_bytes;
  bool overlaps;
  bool waits;  // its blocks may wait for each other
  bool is_cooperative;  // they do, at a barrier for the whole grid
  Formula paired;  // whether its blocks form clusters of two
  std::vector<ArgumentPlan> arguments;

  explicit KernelPlan(py::handle encoded)
      : symbol(encoded["symbol"].cast<std::string>()),
        grid(read_list<Formula>(encoded["grid"])),
        threads(encoded["threads"].cast<int>()),
        shared_bytes(encoded["shared_bytes"].cast<int>()),
        overlaps(encoded["overlaps"].cast<bool>()),
        waits(encoded.contains("waits") && encoded["waits"].cast<bool>()),
        is_cooperative(encoded.contains("is_cooperative") && encoded["is_cooperative"].cast<bool>()),
        paired(encoded.contains("paired") ? py::object(encoded["paired"]) : py::int_(0)),
        arguments(read_list<ArgumentPlan>(encoded["arguments"])) {}
};

using Grid = std::array<int64_t, 3>;

// The values of one launch's arguments, and the array of their addresses that a launch takes.
class ArgumentValues {
 public:
  ArgumentValues(const KernelPlan& kernel, const Signature& signature, const Call& call, const cuda::MapEncoders& encode)
      : cells_(kernel.arguments.size()), addresses_(kernel.arguments.size()) {
    for (size_t i = 0; i < cells_.size(); ++i) {
      const ArgumentPlan& argument = kernel.arguments[i];
      Cell& cell = cells_[i];
      addresses_[i] = &cell;
      if (argument.map) write_map(cell, argument, signature, call, encode);
      else if (argument.value) write_scalar(cell, *argument.type, (*argument.value)(call.slots.data()));
      else cell.pointer = argument.is_null() ? nullptr : call.operands[argument.tensor].view.data;
    }
  }

  void** addresses() { return addresses_.data(); }

 private:
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "narrow integers are read from the start of `integer`");
  union Cell {
    cuda::TensorMap map;
    void* pointer;
    int64_t integer;
    float single;
  };

  static void write_scalar(Cell& cell, const ScalarType& type, int64_t value) {
    cell.integer = value;
    if (!type.is_float() || type.element.bits == 64) return;
    double number;
    std::memcpy(&number, &value, sizeof number);
    cell.single = float(number);
  }

  static void write_map(Cell& cell, const ArgumentPlan& argument, const Signature& signature, const Call& call,
                        const cuda::MapEncoders& encode) {
    const TensorMapPlan& map = *argument.map;
    if (map.window ? !encode.im2col : !encode.tiled)
      throw py::value_error("the plan has a tensor map, which this library cannot encode");
    const int rank = int(map.sizes.size());
    uint64_t sizes[TensorMapPlan::kMaxAxes] = {}, strides[TensorMapPlan::kMaxAxes] = {};
    const uint32_t steps[TensorMapPlan::kMaxAxes] = {1, 1, 1, 1, 1};
    for (int axis = 0; axis < rank; ++axis) sizes[axis] = map.sizes[axis](call.slots.data());
    uint32_t box[TensorMapPlan::kMaxAxes] = {};
    for (int axis = 0; axis < rank; ++axis) box[axis] = map.box[axis](call.slots.data());
    for (int axis = 0; axis + 1 < rank; ++axis) strides[axis] = map.strides[axis](call.slots.data());
    void* const data = call.operands[argument.tensor].view.data;
    int status;
    if (const auto& window = map.window) {
      const int lower[] = {window->lower, window->lower}, upper[] = {window->upper, window->upper};
      const uint32_t pixel_steps[] = {1, window->stride, window->stride, 1};
      status = encode.im2col(&cell.map, map.dtype, rank, data, sizes, strides, lower, upper, box[0], box[1],
                             pixel_steps, cuda::kNoInterleave, map.swizzle, cuda::kPromote128Bytes, cuda::kFillZeros);
    } else {
      status = encode.tiled(&cell.map, map.dtype, rank, data, sizes, strides, box, steps,
                            cuda::kNoInterleave, map.swizzle, cuda::kPromote128Bytes, cuda::kFillZeros);
    }
    if (status == 0) return;
    const TensorParameter& parameter = signature.tensors[argument.tensor];
    const auto shown = [](const auto* values, int count) {
      return tuple_text(std::vector<int64_t>(values, values + count).data(), count);
    };
    refuse(text(signature.name, ": `", parameter.name, "` cannot be described to the copy engine (error ", status,
                "): sizes ", shown(sizes, rank), ", byte strides ", shown(strides, rank - 1), ", box ",
                shown(box, rank)),
           parameter.location, "keep each axis below 2**32 elements");
  }

  std::vector<Cell> cells_;
  std::vector<void*> addresses_;
};

}  // namespace tile
