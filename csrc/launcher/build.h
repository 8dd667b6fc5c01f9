// A loaded binary with its launch plans. Binaries are never unloaded: a captured graph may still point into them.
#pragma once
#include "common/host_abi.h"
#include "launcher/kernel.h"

namespace tile {

class Build {
 public:
  virtual ~Build() = default;

  void run(const Signature& signature, const Call& call) const {
    for (const KernelPlan& kernel : kernels_) check_grid(signature, grid_of(kernel, call));
    for (size_t index = 0; index < kernels_.size(); ++index) {
      const Grid grid = grid_of(kernels_[index], call);
      if (!is_empty(grid)) launch(index, grid, signature, call);
    }
  }

 protected:
  Build(py::handle kernels, bool has_gpu_limits)
      : kernels_(read_list<KernelPlan>(kernels)), outer_limit_(has_gpu_limits ? 65535 : INT32_MAX) {}

  virtual void launch(size_t index, const Grid& grid, const Signature& signature, const Call& call) const = 0;

  std::vector<KernelPlan> kernels_;

 private:
  static Grid grid_of(const KernelPlan& kernel, const Call& call) {
    const int64_t* slots = call.slots.data();
    return {kernel.grid[0](slots), kernel.grid[1](slots), kernel.grid[2](slots)};
  }

  static bool is_empty(const Grid& grid) { return grid[0] < 1 || grid[1] < 1 || grid[2] < 1; }

  void check_grid(const Signature& signature, const Grid& grid) const {
    const Grid limits = {INT32_MAX, outer_limit_, outer_limit_};
    const bool fits = grid[0] <= limits[0] && grid[1] <= limits[1] && grid[2] <= limits[2];
    if (is_empty(grid) || (fits && __int128(grid[0]) * grid[1] * grid[2] <= INT64_MAX)) return;
    refuse(text(signature.name, " needs a grid of ", tuple_text(grid.data(), 3), " blocks; the limit is ",
                tuple_text(limits.data(), 3)),
           signature.location, "give each block more work");
  }

  int64_t outer_limit_;
};

class HostLibrary {
 public:
  explicit HostLibrary(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_)
      refuse(text("cannot load a compiled kernel: ", dlerror()), py::none(),
             "point TMPDIR at a folder from which programs may be run");
  }

  void* find(const std::string& name) const { return dlsym(handle_, name.c_str()); }

 private:
  void* handle_;
};

class HostBuild : public Build {
 public:
  // `report_fault` raises; it takes the message, the remedy and the two sites.
  HostBuild(const HostLibrary& library, py::handle kernels, bool has_gpu_limits, py::object report_fault)
      : Build(kernels, has_gpu_limits),
        encoders_{reinterpret_cast<cuda::EncodeTensorMap>(library.find("tile_encode_tensor_map")),
                  reinterpret_cast<cuda::EncodeIm2colMap>(library.find("tile_encode_im2col_map"))},
        report_fault_(std::move(report_fault)),
        is_emulated_(has_gpu_limits) {
    for (const KernelPlan& kernel : kernels_) {
      entries_.push_back(reinterpret_cast<HostEntry>(library.find(kernel.symbol + "_launch")));
      if (!entries_.back()) throw py::value_error(text("the library does not export ", kernel.symbol, "_launch"));
    }
  }

 private:
  void launch(size_t index, const Grid& grid, const Signature& signature, const Call& call) const override {
    const KernelPlan& kernel = kernels_[index];
    ArgumentValues values(kernel, signature, call, encoders_);
    HostSpan spans[kMaxTensors + 1];
    for (size_t t = 0; t < call.operands.size(); ++t)
      spans[t] = {call.operands[t].view.data, call.operands[t].view.end()};
    HostLaunch launch{};
    launch.arguments = values.addresses();
    std::copy(grid.begin(), grid.end(), launch.grid);
    launch.threads = kernel.threads;
    launch.shared_bytes = kernel.shared_bytes;
    launch.workers = Torch::get().threads();
    launch.span_count = int32_t(call.operands.size());
    for (const ArgumentPlan& argument : kernel.arguments)  // a kernel that follows addresses may reach anything
      if (argument.is_null() && size_t(launch.span_count) == call.operands.size())
        spans[launch.span_count++] = {reinterpret_cast<const char*>(4096), reinterpret_cast<const char*>(INT64_MAX)};
    launch.spans = spans;
    std::vector<HostGaps> gaps;
    for (size_t t = 0; is_emulated_ && t < call.operands.size(); ++t)
      if (const HostGaps found = call.operands[t].view.gaps(int(t)); found.rank) gaps.push_back(found);
    launch.gaps = gaps.data();
    launch.is_paired = kernel.paired(call.slots.data()) != 0;
    launch.gap_count = gaps.size();
    launch.fault_site = launch.other_site = -1;
    launch.is_interrupted = [] {
      const py::gil_scoped_acquire held;
      return PyErr_CheckSignals() != 0;
    };
    int status;
    {
      py::gil_scoped_release released;
      status = entries_[index](&launch);
    }
    if (status == 0) return;
    if (PyErr_Occurred()) throw py::error_already_set();
    // As bytes, since a message may have been cut in the middle of a character.
    const auto field = [](const auto& chars) { return py::bytes(chars, strnlen(chars, sizeof chars)); };
    report_fault_(field(launch.fault_message), field(launch.fault_remedy), launch.fault_site, launch.other_site);
  }

  std::vector<HostEntry> entries_;
  cuda::MapEncoders encoders_;
  py::object report_fault_;
  bool is_emulated_;
};

// Kernels that Python launches. `run` takes a symbol, a number of blocks and a list of arguments, in which a pointer is
// an address, and a tensor map is (address, bytes of an element, sizes, strides, box).
class PythonBuild : public Build {
 public:
  PythonBuild(py::handle kernels, py::object run) : Build(kernels, true), run_(std::move(run)) {}

 private:
  void launch(size_t index, const Grid& grid, const Signature&, const Call& call) const override {
    py::list arguments;
    for (const ArgumentPlan& argument : kernels_[index].arguments) arguments.append(value_of(argument, call));
    run_(kernels_[index].symbol, grid[0] * grid[1] * grid[2], arguments);
  }

  static py::object value_of(const ArgumentPlan& argument, const Call& call) {
    if (argument.value) {
      const int64_t bits = (*argument.value)(call.slots.data());
      if (argument.type->element.code == ElementType::UInt) return py::int_(uint64_t(bits));
      if (!argument.type->is_float()) return py::int_(bits);
      double number;
      std::memcpy(&number, &bits, sizeof number);
      return py::float_(number);
    }
    if (argument.is_null()) return py::int_(0);
    const View& view = call.operands[argument.tensor].view;
    const py::int_ address(reinterpret_cast<uintptr_t>(view.data));
    if (!argument.map) return address;
    py::list sizes, strides, box;
    for (const Formula& size : argument.map->sizes) sizes.append(size(call.slots.data()));
    for (const Formula& stride : argument.map->strides) strides.append(stride(call.slots.data()));
    for (const Formula& extent : argument.map->box) box.append(extent(call.slots.data()));
    return py::make_tuple(address, view.element_bytes, sizes, strides, box);
  }

  py::object run_;
};

// Blocks that wait for each other must all run at once. A grid that the whole device holds may count on that, and would
// hang in a green context that does not. Each multiprocessor holds between `least` and `most` blocks.
inline void check_room(const cuda::Gpu& gpu, void* stream, const std::string& name, int64_t blocks, int least, int most,
                       py::handle location) {
  const int64_t processors = cuda::Driver::get().green_processors(stream), room = processors * least;
  if (!processors || processors >= gpu.processors || blocks <= room || blocks > int64_t(gpu.processors) * most) return;
  refuse(text(name, " has ", blocks, " blocks that may wait for each other, but the ", processors,
              " multiprocessors of the current green context hold only ", room, " at once"),
         location, text("launch at most ", room, " blocks, or call it outside the green context"));
}

// A cubin for one device. It belongs to no context, so a launch runs in that of its stream.
struct CudaModule {
  int ordinal;
  cuda::Gpu gpu;
  void* library = nullptr;

  CudaModule(const std::string& image, int ordinal) : ordinal(ordinal), gpu(ordinal) {
    const cuda::Driver& driver = cuda::Driver::get();
    const cuda::ContextScope scope(gpu);
    driver.check(driver.load_library(&library, image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
                 "loading a kernel");
  }
};

class CudaBuild : public Build {
 public:
  // `current_stream` takes a device's ordinal, and gives the address of a stream.
  CudaBuild(const CudaModule& module, py::handle kernels, py::object current_stream, py::handle location)
      : Build(kernels, true), gpu_(module.gpu), ordinal_(module.ordinal), current_stream_(std::move(current_stream)) {
    const cuda::RelaxedCaptureScope relaxed;
    const cuda::ContextScope scope(gpu_);
    for (const KernelPlan& kernel : kernels_) {
      if (kernel.shared_bytes > gpu_.shared_limit)
        refuse(text(kernel.symbol, " needs ", kernel.shared_bytes, " bytes of shared memory; this device allows ",
                    gpu_.shared_limit), location, "use smaller tiles or fewer stages");
      loaded_.push_back(load(module, kernel));
    }
  }

 private:
  struct Loaded {
    void* kernel = nullptr;
    int resident = 0;  // blocks on a multiprocessor, if they wait for each other
  };

  Loaded load(const CudaModule& module, const KernelPlan& plan) const {
    const cuda::Driver& driver = cuda::Driver::get();
    Loaded loaded;
    driver.check(driver.get_kernel(&loaded.kernel, module.library, plan.symbol.c_str()), "finding a kernel");
    // Builds with one source share the kernel, whatever their shared memory: so its allowance only ever grows.
    int allowed = 0;
    driver.check(driver.get_kernel_attribute(&allowed, cuda::kMaxDynamicSharedSizeBytes, loaded.kernel, gpu_.device),
                 "reading a kernel's limits");
    if (plan.shared_bytes > allowed)
      driver.check(
          driver.set_kernel_attribute(cuda::kMaxDynamicSharedSizeBytes, plan.shared_bytes, loaded.kernel, gpu_.device),
          "reserving shared memory");
    void* function = nullptr;  // asking for it loads the code now, while capture is relaxed
    driver.check(driver.get_function(&function, loaded.kernel), "loading a kernel");
    if (plan.waits || plan.is_cooperative)
      driver.check(driver.get_occupancy(&loaded.resident, function, plan.threads, plan.shared_bytes),
                   "counting resident blocks");
    return loaded;
  }

  void launch(size_t index, const Grid& grid, const Signature& signature, const Call& call) const override {
    const KernelPlan& kernel = kernels_[index];
    const cuda::Driver& driver = cuda::Driver::get();
    void* stream = PyLong_AsVoidPtr(checked(PyObject_CallOneArg(current_stream_.ptr(), ordinal_.ptr())).ptr());
    if (!stream && PyErr_Occurred()) throw py::error_already_set();
    const cuda::ContextScope scope(gpu_);  // encoding a tensor map needs a context too
    const Loaded& loaded = loaded_[index];
    const int64_t blocks = grid[0] * grid[1] * grid[2], room = int64_t(gpu_.processors) * loaded.resident;
    if (kernel.is_cooperative && blocks > room)
      refuse(text(signature.name, " has ", blocks, " blocks that meet at T.sync_grid, but only ", room, " run at once"),
             signature.location, text("launch at most ", room, " blocks, and loop over the rest of the work"));
    if (kernel.waits)
      check_room(gpu_, stream, signature.name, blocks, loaded.resident, loaded.resident, signature.location);
    ArgumentValues values(kernel, signature, call, driver.encoders);
    cuda::LaunchAttribute attributes[2];
    unsigned count = 0;
    if (kernel.is_cooperative) attributes[count++] = {cuda::kCooperative, {1}};
    else if (kernel.overlaps) attributes[count++] = {cuda::kProgrammaticStreamSerialization, {1}};
    if (kernel.paired(call.slots.data())) attributes[count++] = {cuda::kClusterDimension, {2, 1, 1}};
    const cuda::LaunchConfig config = {{unsigned(grid[0]), unsigned(grid[1]), unsigned(grid[2])},
                                       {unsigned(kernel.threads), 1, 1},
                                       unsigned(kernel.shared_bytes),
                                       stream,
                                       attributes,
                                       count};
    int status;
    {
      py::gil_scoped_release released;  // a launch blocks when the device's queue is full
      status = driver.launch(&config, loaded.kernel, values.addresses(), nullptr);
    }
    if (status != 0) driver.check(status, text("launching ", kernel.symbol).c_str());
  }

  cuda::Gpu gpu_;
  py::int_ ordinal_;
  py::object current_stream_;
  std::vector<Loaded> loaded_;
};

}  // namespace tile
