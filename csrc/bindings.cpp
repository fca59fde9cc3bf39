// The only file that knows pybind11. It turns Python tensors into checked views, without libtorch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <mutex>
#include <string>

#include "build_info.h"
#include "cpu/dispatch.h"
#include "cpu/roofline.h"
#include "dlpack.h"
#include "layers/graph.h"
#include "ogl/executor.h"
#include "tensor_view.h"

namespace py = pybind11;

namespace ogl {
namespace {

// ---- Tensors ----

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A method or property of a torch base class, looked up once. That is faster than a lookup by
// name, and an attribute set on an instance cannot stand in for it.
class Member {
 public:
  Member(py::handle type, const char* name)
      : member_(py::object(type.attr(name)).release()),
        is_method_(PyCallable_Check(member_.ptr())) {}

  py::object operator()(py::handle self) const {
    PyObject* member = member_.ptr();
    if (is_method_) return checked(PyObject_CallOneArg(member, self.ptr()));
    return checked(Py_TYPE(member)->tp_descr_get(member, self.ptr(), nullptr));
  }

  int64_t integer(py::handle self) const { return PyLong_AsLongLong((*this)(self).ptr()); }
  bool flag(py::handle self) const { return (*this)(self).ptr() == Py_True; }

 private:
  py::handle member_;
  bool is_method_;
};

// Null if this torch has no version of it that is known here. Everything then works, more slowly.
const dlpack::Exchange* exchange_of(py::handle tensor_type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  const auto* exchange = static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return exchange->major == dlpack::kMajorVersion && exchange->describe ? exchange : nullptr;
}

struct Torch {
  py::object module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor");
  py::object storage = module.attr("UntypedStorage");
  py::object get_num_threads = module.attr("get_num_threads");
  // In the order of DType.
  py::object dtypes[5] = {module.attr("float32"), module.attr("float64"), module.attr("int32"),
                          module.attr("int64"), module.attr("uint8")};
  Member dtype{tensor, "dtype"}, shape{tensor, "shape"}, stride{tensor, "stride"};
  Member is_cpu{tensor, "is_cpu"}, is_cuda{tensor, "is_cuda"}, get_device{tensor, "get_device"};
  Member is_neg{tensor, "is_neg"}, element_size{tensor, "element_size"};
  Member data_ptr{tensor, "data_ptr"}, untyped_storage{tensor, "untyped_storage"};
  Member storage_ptr{storage, "data_ptr"}, storage_bytes{storage, "nbytes"};
  Member grad{tensor, "grad"};
  py::object increment_version =
      py::module_::import("torch.autograd.graph").attr("increment_version");
  py::object momentum_key = checked(PyUnicode_InternFromString("momentum_buffer"));
  const dlpack::Exchange* exchange = exchange_of(tensor);
};

const Torch* torch = nullptr;  // set at import and never freed: Python may be gone by then

int thread_count() { return torch->get_num_threads().cast<int>(); }

std::string describe(py::handle value) { return py::str(value).cast<std::string>(); }

bool is_tensor(py::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(torch->tensor.ptr()));
}

bool is_inside(py::handle storage, const void* data, int64_t bytes) {
  const int64_t start = torch->storage_ptr.integer(storage);
  const int64_t offset = reinterpret_cast<int64_t>(data) - start;
  return start != 0 && offset >= 0 && offset + bytes <= torch->storage_bytes.integer(storage);
}

// Raises unless `tensor` is a strided CPU or CUDA tensor whose storage holds all of it. The view
// is valid while the caller keeps the tensor alive.
TensorView view_of(py::handle tensor, const char* name = "a tensor") {
  if (!is_tensor(tensor)) {
    throw py::type_error(std::string(name) + " must be a torch.Tensor, not " +
                         Py_TYPE(tensor.ptr())->tp_name);
  }
  const auto refuse = [&](const std::string& cause) {
    throw py::value_error(std::string(name) + " " + cause);
  };
  TensorView view;
  if (!torch->is_cpu.flag(tensor)) {
    if (!torch->is_cuda.flag(tensor)) {
      refuse("must be on a CPU or CUDA device, not " + describe(tensor.attr("device")));
    }
    view.device = static_cast<int>(torch->get_device.integer(tensor));
  }
  const py::object dtype = torch->dtype(tensor);
  int index = 0;
  while (index < static_cast<int>(DType::kOther) && !dtype.is(torch->dtypes[index])) ++index;
  view.dtype = static_cast<DType>(index);

  py::tuple shape, strides;
  py::object storage;
  try {
    view.data = reinterpret_cast<void*>(torch->data_ptr.integer(tensor));
    storage = torch->untyped_storage(tensor);
    shape = torch->shape(tensor);
    strides = torch->stride(tensor);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    refuse("must be a dense tensor with its own memory: " + describe(error.value()));
  }
  if (shape.size() > kMaxDims) refuse("has more than " + std::to_string(kMaxDims) + " dimensions");
  if (torch->is_neg.flag(tensor)) refuse("is a lazily negated view; call resolve_neg() on it");
  view.dims = static_cast<int>(shape.size());
  for (int d = 0; d < view.dims; ++d) {
    view.shape[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), d));
    view.strides[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), d));
  }
  if (view.numel() == 0) return view;

  const int64_t item = view.dtype == DType::kFloat32 ? 4 : torch->element_size.integer(tensor);
  if (!is_inside(storage, view.data, view.span() * item)) {
    refuse("reaches past the end of its storage");
  }
  if (reinterpret_cast<int64_t>(view.data) % item != 0) refuse("is not aligned in memory");
  return view;
}

bool has_layout(const TensorView& view, const TensorView& like) {
  return view.dtype == like.dtype && view.device == like.device &&
         like.has_layout(view.dims, view.shape.data(), view.strides.data());
}

// The first element of a float32 tensor that is laid out as `like` is. Null means "ask view_of".
void* quick_data(py::handle tensor, const TensorView& like) {
  if (torch->exchange == nullptr || like.dtype != DType::kFloat32) return nullptr;
  dlpack::Tensor described;
  if (torch->exchange->describe(tensor.ptr(), &described) != 0) {
    PyErr_Clear();
    return nullptr;
  }
  return described.resembles(like) ? described.data + described.byte_offset : nullptr;
}

// As quick_data, with the remaining checks of view_of: for a tensor that is seen only once.
float* quick_checked_data(py::handle tensor, const TensorView& like) {
  void* data = is_tensor(tensor) ? quick_data(tensor, like) : nullptr;
  const bool usable = data != nullptr && reinterpret_cast<uintptr_t>(data) % sizeof(float) == 0 &&
                      !torch->is_neg.flag(tensor) &&
                      is_inside(torch->untyped_storage(tensor), data, like.span() * sizeof(float));
  return usable ? static_cast<float*>(data) : nullptr;
}

std::string device_name(int device) {
  return device == kCpu ? "cpu" : "cuda:" + std::to_string(device);
}

// Raises unless `tensor` has the dtype, device and shape of `like`.
TensorView view_like(py::handle tensor, const TensorView& like, const std::string& name) {
  const TensorView view = view_of(tensor, name.c_str());
  if (view.device != like.device) {
    throw py::value_error(name + " must be on " + device_name(like.device) + ", not " +
                          device_name(view.device));
  }
  if (view.dtype != DType::kFloat32) {
    throw py::type_error(name + " must be float32, not " + describe(torch->dtype(tensor)));
  }
  if (view.dims != like.dims || view.shape != like.shape) {
    const auto shape = [](const TensorView& of) {
      return describe(
          py::tuple(py::cast(std::vector(of.shape.begin(), of.shape.begin() + of.dims))));
    };
    throw py::value_error(name + " must have shape " + shape(like) + ", not " + shape(view));
  }
  return view;
}

// A step's checks touch thousands of small objects that the forward and backward passes have
// pushed out of the cache. Fetched one at a time, they would cost as much as the kernels.
void prefetch(const void* address, size_t bytes) {
  for (size_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + at));
  }
}

// A tensor or a storage, with the address of torch's object behind it, which is only prefetched.
struct Hinted {
  py::object object;
  const void* behind = nullptr;

  explicit Hinted(py::handle value) : object(py::reinterpret_borrow<py::object>(value)) {
    const py::object address = py::getattr(value, "_cdata", py::none());
    if (py::isinstance<py::int_>(address))
      behind = reinterpret_cast<void*>(address.cast<uintptr_t>());
  }

  void prefetch(size_t bytes_behind) const {
    ogl::prefetch(object.ptr(), 1);
    ogl::prefetch(behind, bytes_behind);
  }
};

// A tensor whose address a plan has recorded. Holding the storage keeps that address its own.
struct Pinned {
  TensorView view;
  Hinted tensor, storage;
  int64_t bytes;

  Pinned(py::handle value, const char* name)
      : view(view_of(value, name)),
        tensor(value),
        storage(torch->untyped_storage(value)),
        bytes(torch->storage_bytes.integer(storage.object)) {}

  void prefetch() const {
    tensor.prefetch(256);
    storage.prefetch(128);
  }

  bool is_current() const {
    if (torch->storage_bytes.integer(storage.object) != bytes) return false;
    if (view.data != nullptr && quick_data(tensor.object, view) == view.data) return true;
    const TensorView now = view_of(tensor.object);
    return now.data == view.data && has_layout(now, view);
  }
};

// ---- Orthogonal gradient learning ----

// Names a capsule that holds a MakeExecutor. The tests pass the CUDA source, built for the CPU.
constexpr const char* kExecutorCapsule = "ogl.make_executor";

MakeExecutor executor_for(int device, py::handle replacement) {
  if (!replacement.is_none()) {
    void* pointer = PyCapsule_GetPointer(replacement.ptr(), kExecutorCapsule);
    if (pointer == nullptr) throw py::error_already_set();
    return reinterpret_cast<MakeExecutor>(pointer);
  }
  if (device == kCpu) return cpu::make_executor;
#ifdef OGL_HAS_CUDA
  return cuda::make_executor;
#else
  throw py::value_error("the extension has no CUDA kernels");
#endif
}

// What both kinds of plan share: the bases, the back end, and the memory that it asked for.
class Runner {
 public:
  Layout layout;

  // Each set of bases is a tuple of rows, spectra and counts.
  Runner(const py::tuple& effective, const py::tuple& learning) {
    for (const py::tuple& bases : {effective, learning}) {
      for (int i = 0; i < 3; ++i) bases_.emplace_back(bases[i], "a tensor of the gradient space");
      if (effective.is(learning)) break;
    }
  }

  int device() const { return bases_[0].view.device; }

  // Call this once the layout is complete.
  void start(py::handle executor) {
    const auto state = [&](const Pinned* bases) {
      return layout.state_of(bases[0].view, bases[1].view, bases[2].view, device());
    };
    effective_ = state(&bases_[0]);
    learning_ = state(&bases_[bases_.size() - 3]);
    executor_ = executor_for(device(), executor)(layout, device(), stream(), [&](size_t bytes) {
      memory_.push_back(torch->module.attr("empty")(bytes,
                                                    py::arg("dtype") = torch->module.attr("uint8"),
                                                    py::arg("device") = device_name(device())));
      return view_of(memory_.back()).data;
    });
  }

  bool accepts(const Slot& slot) const { return executor_->accepts(layout, slot); }

  bool is_current() const {
    return std::all_of(bases_.begin(), bases_.end(),
                       [](const Pinned& p) { return p.is_current(); });
  }

  void run(Mode mode, Call& call) {
    if (call.active.empty()) return;
    call.context.mode = mode;
    call.context.effective = effective_;
    call.context.learning = learning_;
    call.threads = thread_count();
    call.stream = stream();
    const py::gil_scoped_release unlocked;
    const std::lock_guard one_at_a_time(mutex_);
    executor_->run(layout, call);
  }

 private:
  void* stream() const {
    if (device() == kCpu) return nullptr;
    const py::object current = torch->module.attr("cuda").attr("current_stream")(device());
    return reinterpret_cast<void*>(current.attr("cuda_stream").cast<uintptr_t>());
  }

  std::vector<Pinned> bases_;
  std::vector<py::object> memory_;
  State effective_{}, learning_{};
  std::unique_ptr<Executor> executor_;
  std::mutex mutex_;
};

// Updates and projections of free-standing vectors.
class SpacePlan : public Runner {
 public:
  // A shape is a slot's size, limit and capacity.
  SpacePlan(const std::vector<std::tuple<int64_t, int, int>>& shapes, const py::tuple& bases,
            py::handle executor)
      : Runner(bases, bases) {
    for (const auto& [size, limit, capacity] : shapes) {
      layout.add_slot(limit, capacity, {Segment{nullptr, nullptr, 0, size, 1, 1, 0}});
    }
    start(executor);
  }

  // Returns false, having changed nothing, if the plan is stale.
  bool apply(Mode mode, const py::tuple& vectors) {
    if (vectors.size() != layout.slots.size()) {
      throw py::value_error("expected " + std::to_string(layout.slots.size()) +
                            " vectors, one per slot, not " + std::to_string(vectors.size()));
    }
    if (!is_current()) return false;
    Call call;
    py::list changed;
    for (int index = 0; index < static_cast<int>(layout.slots.size()); ++index) {
      const py::handle vector = PyTuple_GET_ITEM(vectors.ptr(), index);
      if (vector.is_none()) continue;
      float* data = data_of(vector, index);
      if (layout.slots[index].capacity == 0) continue;
      call.active.push_back({index, static_cast<int32_t>(call.gradients.size())});
      call.gradients.push_back(data);
      if (mode == Mode::kProject) changed.append(vector);
    }
    if (mode == Mode::kProject) {
      refuse_overlaps(layout, call);
      torch->increment_version(changed);
    }
    run(mode, call);
    return true;
  }

 private:
  float* data_of(py::handle vector, int index) const {
    const TensorView like{nullptr, DType::kFloat32, device(), 1, {layout.slots[index].size}, {1}};
    if (float* data = quick_checked_data(vector, like)) return data;
    const std::string name = "the vector of slot " + std::to_string(index);
    const TensorView view = view_like(vector, like, name);
    if (!view.is_contiguous()) throw py::value_error(name + " must be dense and contiguous");
    return view.as<float>();
  }
};

// A parameter in a plan, made from the Member of ogl_ext/kernels/twin.py.
struct Parameter {
  Pinned weight;
  std::optional<Pinned> momentum;
  std::vector<Pinned> filter_state;
  py::dict state;
  int group;

  Parameter(const py::tuple& member, int device)
      : weight(member[0], "a parameter"), state(member[1]), group(member[2].cast<int>()) {
    if (weight.view.dtype != DType::kFloat32 || weight.view.device != device) {
      throw py::value_error("parameters must be float32, and on " + device_name(device));
    }
    if (buffer() != nullptr) momentum.emplace(buffer(), "a momentum buffer");
  }

  PyObject* buffer() const {
    PyObject* found = PyDict_GetItem(state.ptr(), torch->momentum_key.ptr());
    return found == Py_None ? nullptr : found;
  }

  // Returns false if the kernels cannot walk this parameter and its momentum.
  bool describe(Segment& segment) const {
    segment.weight = weight.view.as<float>();
    segment.momentum = momentum ? momentum->view.as<float>() : nullptr;
    segment.group = group;
    return describe_order(weight.view, segment) &&
           (!momentum || has_layout(momentum->view, weight.view));
  }

  bool is_current(const std::vector<Settings>& groups) const {
    if (!weight.is_current()) return false;
    for (const Pinned& matrix : filter_state) {
      if (!matrix.is_current()) return false;
    }
    if (groups.at(group).momentum == 0) return true;
    return momentum && buffer() == momentum->tensor.object.ptr() && momentum->is_current();
  }

  // `matrices` are the covariance and the filter, or empty.
  Filter attach_filter(const py::tuple& matrices) {
    for (py::handle matrix : matrices) filter_state.emplace_back(matrix, "a tensor of a filter");
    if (filter_state.empty()) return {};
    return filter_of(filter_state[0].view, filter_state.at(1).view, weight.view);
  }

  // A gradient in another order than its parameter is replaced by a copy.
  float* gradient_data(py::object& gradient) const {
    if (float* data = quick_checked_data(gradient, weight.view)) return data;
    const TensorView view = view_like(gradient, weight.view, "a gradient");
    if (has_layout(view, weight.view)) return view.as<float>();
    const py::object copy = torch->module.attr("empty_like")(weight.tensor.object);
    gradient = copy.attr("copy_")(gradient.attr("detach")());
    const TensorView copied = view_of(gradient);
    if (!has_layout(copied, weight.view))
      throw py::value_error("a gradient could not be reordered");
    return copied.as<float>();
  }
};

// Optimizer steps.
class StepPlan : public Runner {
 public:
  using Slots = std::vector<std::tuple<int, int, std::vector<py::tuple>>>;

  // Each slot is its limit, its capacity and its members. `filters` has the matrices of the first
  // slots, if those are layers of ogl-filter.
  StepPlan(const Slots& slots, const py::tuple& effective, const py::tuple& learning,
           const std::vector<py::tuple>& filters, float decay, bool keeps_norm, py::handle executor)
      : Runner(effective, learning), decay_(decay), keeps_norm_(keeps_norm) {
    for (const auto& [limit, capacity, members] : slots) {
      std::vector<Segment> segments;
      bool is_native = true;
      for (const py::tuple& member : members) {
        is_native &= parameters_.emplace_back(member, device()).describe(segments.emplace_back());
        tensors_.push_back(parameters_.back().weight.tensor);
        slot_of_.push_back(static_cast<int>(layout.slots.size()));
      }
      Filter filter{};
      if (layout.slots.size() < filters.size()) {
        if (capacity != 0 || members.size() != 1)
          throw py::value_error("a filter takes one tensor");
        filter = parameters_.back().attach_filter(filters[layout.slots.size()]);
        is_native &= filter.groups > 0;
      }
      layout.add_slot(limit, capacity, segments, filter);
      is_native_.push_back(is_native);
    }
    start(executor);
    for (size_t i = 0; i < slots.size(); ++i) {
      is_native_[i] = is_native_[i] && accepts(layout.slots[i]);
    }
  }

  // Returns two lists of active slots: those left to the twin, and those that were filtered. Or
  // None if the plan is stale. Every tensor is checked before any is changed.
  py::object step(const std::vector<py::tuple>& groups, py::handle grad_scale,
                  py::handle found_inf) {
    if (!is_current()) return py::none();
    Call call;
    call.context.grad_scale = scalar_of(grad_scale, "grad_scale");
    call.context.found_inf = scalar_of(found_inf, "found_inf");
    call.context.covariance_decay = decay_;
    call.context.keeps_norm = keeps_norm_;
    for (const py::tuple& group : groups) call.groups.push_back(settings_of(group));

    std::vector<Found> found = find_gradients();  // keeps them alive while the GIL is released
    py::list changed, left, filtered;
    for (size_t i = 0; i < found.size();) {
      const int index = slot_of_[found[i].parameter];
      const Slot& slot = layout.slots[index];
      const size_t first = i;
      for (; i < found.size() && slot_of_[found[i].parameter] == index; ++i) {
        prefetch_ahead(found, i);
        const Parameter& parameter = parameters_[found[i].parameter];
        if (!parameter.is_current(call.groups)) return py::none();
        py::object& gradient = found[i].gradient;
        if (!is_native_[index]) view_like(gradient, parameter.weight.view, "a gradient");
        call.gradients.push_back(is_native_[index] ? parameter.gradient_data(gradient) : nullptr);
        changed.append(parameter.weight.tensor.object);
      }
      const int active = static_cast<int>(i - first);
      if (slot.size == 0) continue;
      if (is_native_[index] && active == slot.segments) {
        call.active.push_back({index, static_cast<int32_t>(first)});
        if (slot.filter.groups > 0) filtered.append(index);
      } else {
        left.append(index);
      }
    }
    torch->increment_version(changed);
    run(Mode::kStep, call);
    return py::make_tuple(left, filtered);
  }

 private:
  struct Found {
    size_t parameter;
    py::object gradient;
  };

  std::vector<Found> find_gradients() const {
    constexpr size_t kAhead = 8;
    std::vector<Found> found;
    for (size_t p = 0; p < tensors_.size(); ++p) {
      if (p + kAhead < tensors_.size()) tensors_[p + kAhead].prefetch(64);
      py::object gradient = torch->grad(tensors_[p].object);
      if (gradient.is_none()) continue;
      prefetch(&parameters_[p], sizeof(Parameter));
      found.push_back({p, std::move(gradient)});
    }
    return found;
  }

  void prefetch_ahead(const std::vector<Found>& found, size_t i) const {
    if (i + 2 >= found.size()) return;
    const Parameter& parameter = parameters_[found[i + 2].parameter];
    parameter.weight.prefetch();
    if (parameter.momentum) parameter.momentum->prefetch();
    prefetch(parameter.state.ptr(), 1);
  }

  const float* scalar_of(py::handle value, const char* name) const {
    if (value.is_none()) return nullptr;
    return view_like(value, {nullptr, DType::kFloat32, device()}, name).as<float>();
  }

  // From the Settings of ogl_ext/kernels/twin.py.
  Settings settings_of(const py::tuple& group) const {
    const py::object lr = group[0];
    const bool on_device = is_tensor(lr);
    return {on_device ? scalar_of(lr, "lr") : nullptr, on_device ? 0 : lr.cast<float>(),
            group[1].cast<float>(), group[2].cast<float>(), group[3].cast<bool>()};
  }

  std::vector<Parameter> parameters_;  // one per segment
  std::vector<Hinted> tensors_;        // the same, packed for the scan that finds the active ones
  std::vector<int> slot_of_;
  std::vector<bool> is_native_;  // one per slot
  float decay_;
  bool keeps_norm_;
};

void bind_ogl(py::module_& module) {
  using namespace py::literals;

  py::class_<SpacePlan>(module, "SpacePlan")
      .def(py::init<const std::vector<std::tuple<int64_t, int, int>>&, const py::tuple&,
                    py::handle>(),
           "shapes"_a, "bases"_a, "executor"_a = py::none())
      .def("update",
           [](SpacePlan& plan, const py::tuple& v) { return plan.apply(Mode::kLearn, v); })
      .def("project",
           [](SpacePlan& plan, const py::tuple& v) { return plan.apply(Mode::kProject, v); });
  py::class_<StepPlan>(module, "StepPlan")
      .def(py::init<const StepPlan::Slots&, const py::tuple&, const py::tuple&,
                    const std::vector<py::tuple>&, float, bool, py::handle>(),
           "slots"_a, "effective"_a, "learning"_a, "filters"_a = py::list(), "decay"_a = 1.0f,
           "keeps_norm"_a = false, "executor"_a = py::none())
      .def("step", &StepPlan::step);
}

// ---- The build and the machine ----

void bind_machine(py::module_& module) {
  module.attr("source_hash") = kSourceHash;
  module.attr("cuda_absent") = kCudaAbsent;
  module.def("supported_isas", &cpu::supported_isas);
  module.def("current_isa", &cpu::current_isa);
  module.def("set_isa", &cpu::set_isa);
  module.def("read_floats", [](py::handle tensor) {
    const TensorView view = view_of(tensor);
    if (view.dtype != DType::kFloat32 || view.device != kCpu || !view.is_contiguous()) {
      throw py::value_error("read_floats takes a contiguous float32 CPU tensor");
    }
    return OGL_DISPATCH(read_floats)(view.as<float>(), view.numel(), thread_count());
  });
  module.def("multiply_add",
             [](int64_t rounds) { return OGL_DISPATCH(multiply_add)(rounds, thread_count()); });
}

// ---- Layers ----

layers::Tensors views_of(const py::tuple& tensors) {
  layers::Tensors views;
  views.reserve(tensors.size());
  for (py::handle tensor : tensors) views.push_back(view_of(tensor));
  return views;
}

// The tuples that these read are defined in ogl_ext/layers/graph.py. The caller keeps them alive.
layers::BatchNorm norm_of(const py::tuple& fields) {
  const auto statistic = [&](int index) {
    return fields[index].is_none() ? std::nullopt : std::optional(view_of(fields[index]));
  };
  return {fields[0].cast<int>(),
          fields[1].cast<int>(),
          statistic(2),
          statistic(3),
          statistic(4),
          fields[5].cast<bool>(),
          fields[6].cast<std::optional<double>>(),
          fields[7].cast<double>()};
}

layers::Unit unit_of(const py::tuple& fields) {
  return {{static_cast<layers::Kind>(fields[0].cast<int>()),
           static_cast<layers::Activation>(fields[1].cast<int>()), fields[2].cast<int>(),
           fields[3].cast<int>(), fields[4].cast<int>(), fields[5].cast<int>()},
          fields[6].cast<bool>(),
          fields[7].cast<std::vector<int>>(),
          fields[8].is_none() ? std::nullopt : std::optional(norm_of(fields[8]))};
}

layers::Graph graph_of(const py::tuple& fields) {
  layers::Graph graph{fields[0].cast<int>(), {}, fields[2].cast<std::vector<int>>()};
  for (py::handle node : py::tuple(fields[1])) {
    auto& branches = graph.nodes.emplace_back();
    for (py::handle item : node.cast<py::tuple>()) {
      const auto branch = item.cast<py::tuple>();
      branches.push_back({branch[0].cast<int>(), branch[1].cast<int>(), branch[2].cast<int>(), {}});
      for (py::handle unit : py::tuple(branch[3])) {
        branches.back().units.push_back(unit_of(unit.cast<py::tuple>()));
      }
    }
  }
  return graph;
}

// A NumPy array that shares the result's memory: the way to a tensor that needs no libtorch.
py::object array_of(const layers::Result& result, const TensorView& like = {}) {
  if (!result.memory) return py::none();
  using Owner = std::shared_ptr<layers::Buffer>;
  const py::capsule owner(new Owner(result.memory),
                          [](void* pointer) { delete static_cast<Owner*>(pointer); });
  const layers::Map& map = result.map;
  if (map.data == nullptr) {
    const std::vector<int64_t> shape(like.shape.begin(), like.shape.begin() + like.dims);
    return py::array_t<float>(shape, result.memory->data(), owner);
  }
  const int64_t item = sizeof(float), pixel = item * map.pitch;
  return py::array_t<float>(
      std::vector<int64_t>{map.batch, map.channels, map.height, map.width},
      std::vector<int64_t>{pixel * map.pixels(), item, pixel * map.width, pixel}, map.data, owner);
}

void bind_layers(py::module_& module) {
  py::class_<layers::Plan>(module, "CellPlan")
      .def_readonly("keeps_output", &layers::Plan::keeps_output)
      .def("backward", [](layers::Plan& plan, const py::tuple& tensors, py::handle gradient) {
        const layers::Tensors views = views_of(tensors);
        const TensorView upstream = view_of(gradient, "the gradient");
        const int threads = thread_count();
        std::vector<layers::Result> results;
        {
          const py::gil_scoped_release unlocked;
          results = layers::backward(plan, views, upstream, threads);
        }
        py::list arrays;
        for (size_t i = 0; i < results.size(); ++i) arrays.append(array_of(results[i], views[i]));
        return arrays;
      });
  module.def("cell_forward", [](const py::tuple& graph, const py::tuple& tensors,
                                const std::vector<bool>& wanted, bool track) {
    const layers::Tensors views = views_of(tensors);
    auto plan = std::make_unique<layers::Plan>(graph_of(graph), views, wanted);
    const int threads = thread_count();
    layers::Result output;
    {
      const py::gil_scoped_release unlocked;
      output = layers::forward(*plan, views, track, threads);
    }
    return py::make_tuple(array_of(output), std::move(plan));
  });
  module.def("release_cached_memory", &layers::release_cached_memory);
}

}  // namespace
}  // namespace ogl

PYBIND11_MODULE(_ogl_native, module) {
  ogl::torch = new ogl::Torch;
  ogl::bind_machine(module);
  ogl::bind_ogl(module);
  ogl::bind_layers(module);
}
