// The per-call work of a program. Python is called only to compile, and for what torch must do: allocate and copy.
#include <bitset>
#include <cstdlib>
#include <list>
#include <memory>
#include <unordered_map>

#include "launcher/replay.h"

namespace tile {

using BuildKey = std::bitset<kMaxTensors + 2>;

// The builds for one device under one value of TILE_TARGET, with the functions of a Python `Placement`.
struct Placement {
  Device device;
  std::string target_override;
  py::object allocate, load, allows_tf32, needs_long_indices;
  bool counts_bytes;
  std::unordered_map<BuildKey, std::shared_ptr<Build>> builds[2];  // without long indices, and with them
  std::unordered_map<std::string, bool> long_indices;              // by `Call::magnitudes`
};

// While this is set, a thread's calls are checked and their builds asked for, but nothing is launched.
thread_local bool precompiling = false;
// Is told of each of a thread's launches. It holds a reference.
thread_local PyObject* launch_listener = nullptr;

class Launcher {
 public:
  // `place` takes a tensor argument and its index, or None and -1, and gives a `Placement`.
  Launcher(py::handle signature, py::object place) : signature_(signature), place_(std::move(place)) {}

  py::list operator()(const py::args& arguments) {
    Call call(signature_, arguments);
    Placement& placement = placement_for(call);
    if (!signature_.check.is_none()) signature_.check(*call.integers());
    call.allocate(placement.allocate);
    const Build* build = call.has_blocks() ? build_for(placement, call) : nullptr;
    if (build && !precompiling) build->run(signature_, call);
    if (launch_listener) report(call, build);
    return call.finish();
  }

 private:
  // With a `Launched`, or None if nothing ran; the operands; and those of them that the launcher allocated.
  void report(Call call, const Build* build) {
    py::list operands, allocated;
    for (Operand& operand : call.operands) {
      operands.append(operand.allocated ? py::handle(operand.allocated) : operand.given);
      if (operand.allocated) allocated.append(operand.allocated);
      operand.given = operand.allocated = py::object();
    }
    const py::object self = py::cast(this, py::return_value_policy::reference);
    const auto launched = std::make_shared<Launched>(Launched{self, &signature_, build, std::move(call)});
    const py::handle listener = launch_listener;
    listener(build && !precompiling ? launched : nullptr, operands, allocated);
  }

  Placement& placement_for(const Call& call) {
    // With no tensor to say where to run, torch's current device does, and that can change between calls.
    if (call.first_tensor < 0) {
      const py::object placed = place_(py::none(), -1);
      const int32_t index = py::int_(placed.attr("ordinal"));
      return find_or_add({0, index}, [&] { return placed; });
    }
    return find_or_add(call.device, [&] { return place_(call.operands[call.first_tensor].given, call.first_tensor); });
  }

  template <class Place>
  Placement& find_or_add(Device device, Place place) {
    const char* variable = std::getenv("TILE_TARGET");
    const std::string target_override = variable ? variable : "";
    for (Placement& placement : placements_)
      if (placement.device == device && placement.target_override == target_override) return placement;
    const py::object placed = place();
    Placement placement{device, target_override, placed.attr("allocate"), placed.attr("load"),
                        placed.attr("allows_tf32"), placed.attr("needs_long_indices"),
                        placed.attr("counts_bytes").cast<bool>(), {}, {}};
    return placements_.emplace_back(std::move(placement));
  }

  // Null only while precompiling, which does not wait for a build.
  const Build* build_for(Placement& placement, const Call& call) {
    const bool wide = call.is_wide(placement.counts_bytes);
    const bool tf32 = !placement.allows_tf32.is_none() && placement.allows_tf32().cast<bool>();
    BuildKey key(uint64_t(wide) << 1 | tf32);
    for (size_t t = 0; t < call.operands.size(); ++t) key[t + 2] = call.is_aligned(t);
    const bool is_long = has_long_indices(placement, call);
    auto& builds = placement.builds[is_long];
    if (const auto found = builds.find(key); found != builds.end()) return found->second.get();
    py::tuple aligned(call.operands.size());
    for (size_t t = 0; t < call.operands.size(); ++t) aligned[t] = py::bool_(call.is_aligned(t));
    // Other threads run during the compile. If one of them adds this build first, that one is kept.
    auto build = placement.load(aligned, wide, tf32, is_long).cast<std::shared_ptr<Build>>();
    return build ? builds.emplace(key, std::move(build)).first->second.get() : nullptr;
  }

  static bool has_long_indices(Placement& placement, const Call& call) {
    std::string key = call.magnitudes();
    if (const auto found = placement.long_indices.find(key); found != placement.long_indices.end()) return found->second;
    const bool needed = placement.needs_long_indices(*call.integers()).cast<bool>();
    return placement.long_indices[std::move(key)] = needed;
  }

  Signature signature_;
  py::object place_;
  std::list<Placement> placements_;  // a list, so that adding one moves none that a call is using
};

// A built-in function, which is called in a fraction of the time of a bound class's `__call__`.
template <class Function>
py::object as_builtin(Function function) {
  static PyMethodDef definition = {
      "builtin",
      [](PyObject* self, PyObject* arguments) -> PyObject* {
        try {
          const auto* called = static_cast<Function*>(PyCapsule_GetPointer(self, nullptr));
          return (*called)(py::reinterpret_borrow<py::args>(arguments)).release().ptr();
        } catch (py::error_already_set& error) {
          error.restore();
        } catch (const std::exception& error) {
          PyErr_SetString(PyExc_RuntimeError, error.what());
        }
        return nullptr;
      },
      METH_VARARGS, nullptr};
  const py::capsule self(new Function(std::move(function)), [](void* held) { delete static_cast<Function*>(held); });
  return checked(PyCFunction_New(&definition, self.ptr()));
}

}  // namespace tile

PYBIND11_MODULE(_launcher, module) {
  using namespace tile;
  Torch::get();
  module.def("set_precompiling", [](bool value) { precompiling = value; });
  module.def("report_launches", [](py::object listener) {
    Py_XSETREF(launch_listener, listener.is_none() ? nullptr : listener.release().ptr());
  });
  module.def("key_maker", [](py::tuple switches) { return as_builtin(CallKey(std::move(switches))); });
  py::class_<Launched, std::shared_ptr<Launched>>(module, "Launched");
  module.def("tape", [](size_t count, py::object allocator, py::list allocations, py::list steps, py::object results) {
    return as_builtin([tape = Tape(count, allocator, allocations, steps, results)](const py::args& arguments) {
      return tape.run(arguments, !precompiling);
    });
  });
  py::class_<HostLibrary>(module, "HostLibrary").def(py::init<const std::string&>());
  py::class_<CudaModule>(module, "CudaModule").def(py::init([](const std::string& image, int ordinal) {
    const cuda::RelaxedCaptureScope relaxed;
    return CudaModule(image, ordinal);
  }));
  module.def("check_room", [](int ordinal, uintptr_t stream, const std::string& name, int64_t blocks, py::handle at) {
    constexpr int kMostResident = 32;  // on any architecture
    const cuda::RelaxedCaptureScope relaxed;
    static std::unordered_map<int, cuda::Gpu> gpus;
    const cuda::Gpu& gpu = gpus.try_emplace(ordinal, ordinal).first->second;
    const cuda::ContextScope scope(gpu);
    check_room(gpu, reinterpret_cast<void*>(stream), name, blocks, 1, kMostResident, at);
  });
  py::class_<Build, std::shared_ptr<Build>>(module, "Build");
  py::class_<HostBuild, Build, std::shared_ptr<HostBuild>>(module, "HostBuild")
      .def(py::init<const HostLibrary&, py::handle, bool, py::object>());
  py::class_<CudaBuild, Build, std::shared_ptr<CudaBuild>>(module, "CudaBuild")
      .def(py::init<const CudaModule&, py::handle, py::object, py::handle>());
  py::class_<PythonBuild, Build, std::shared_ptr<PythonBuild>>(module, "PythonBuild")
      .def(py::init<py::handle, py::object>());
  py::class_<Launcher>(module, "Launcher")
      .def(py::init<py::handle, py::object>())
      .def("__call__", &Launcher::operator());
}
