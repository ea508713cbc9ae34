// Every CUDA kernel is the op's CPU kernel. The operands are labelled as CPU tensors for as long as it runs.
#pragma once

#include <ATen/record_function.h>
#include <torch/library.h>

#include "generator.h"
#include "op_kinds.h"
#include "work.h"

namespace simulated {

using c10::IValue;

inline void set_device(const c10::Storage& storage, c10::Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

struct Relabelled : c10::TensorImpl {  // to reach a protected member
  static void set_device(const at::Tensor& tensor, c10::Device device) {
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    impl.*(&Relabelled::device_opt_) = device;
    impl._change_backend_component_keys(device);
    if (impl.has_storage()) simulated::set_device(impl.unsafe_storage(), device);
  }
};

template <class Visit>
void for_each_tensor(const IValue& value, Visit&& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

// Memory that a CPU kernel has just allocated becomes the device's. Says whether the tensor had such memory.
inline bool adopt_memory(const at::Tensor& tensor, int device) {
  if (!tensor.has_storage()) return false;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  c10::DataPtr& memory = storage._mutable_data_ptr_no_checks();
  if (!storage.nbytes() || !memory.get() || block_at(memory.get())) return false;
  memory = allocate_on(current_streams[device], std::move(memory), storage.nbytes());
  if (capturing) capturing->own(block_at(memory.get()));
  return true;
}

inline void run_cpu_kernel(const c10::OperatorHandle& op, c10::Stack& stack, const at::Generator& generator) {
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  at::DisableRecordFunctionGuard unseen_by_the_profiler;
  std::optional<DrawingFrom> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

// What a graph keeps of an argument: the addresses of device and pinned tensors, and the values of the others.
inline IValue frozen(const IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    return tensor.is_cuda() || block_at(span_of(tensor).begin) ? host_alias(tensor) : tensor.clone();
  }
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, frozen(list.get(i)));
  return list;
}

// One call of an op on the device.
class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::Stack& stack)
      : op_(op), schema_(op.schema()), arguments_(stack.end() - schema_.arguments().size(), stack.end()) {
    stack.resize(stack.size() - arguments_.size());
    for (size_t i = 0; i < arguments_.size(); i++) read_argument(i);
    if (!device_) device_ = current_device;
    if (!generator_.defined()) generator_ = default_generator(*device_);
    TORCH_CHECK(!needs_floating_point(schema_) || !c10::isIntegralType(operands_[0].tensor.scalar_type(), true),
                schema_.name(), " is not implemented for integers on CUDA");
  }

  c10::Stack run() {
    if (!launches_kernel(schema_)) {
      c10::Stack results = run_on_host();
      raise_new_faults();
      return results;
    }
    StreamId stream = current_streams[*device_];
    if (waits_for_device(schema_, arguments_)) synchronize(stream);
    for_other_devices([&](StreamId other) { wait_event(stream, record_event(other)); });
    Launch launch = launch_on(stream, schema_.name());
    std::list<Unprotected> opened;
    for (const Operand& operand : operands_) {
      Span span = span_of(operand.tensor);
      auto pinned = operand.device.is_cpu() ? block_at(span.begin) : nullptr;
      if (pinned) opened.emplace_back(pinned);
      if (operand.device.is_cuda() || is_copy(schema_)) use(span, operand.is_written, launch);
    }
    c10::Stack results = run_on_host();
    for (const at::Tensor& tensor : allocated_) use(span_of(tensor), true, launch);
    for_other_devices([&](StreamId other) { wait_event(other, record_event(stream)); });
    if (is_copy(schema_)) end_copy(stream);
    if (capturing) capture(results);
    raise_new_faults();
    return results;
  }

 private:
  struct Operand {
    at::Tensor tensor;
    c10::Device device;
    bool is_written;
  };

  void read_argument(size_t position) {
    IValue& value = arguments_[position];
    if (value.isDevice() && value.toDevice().is_cuda()) {
      require_device(value.toDevice());
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      require_device(value.toStorage().device());
      storages_.push_back(value.toStorage());
    } else if (value.isGenerator() && value.toGenerator().defined()) {
      generator_ = value.toGenerator();
      TORCH_CHECK(generator_.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      value = IValue();
    }
    bool writes = is_written(schema_.arguments()[position]);
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      operands_.push_back({tensor, tensor.device(), writes});
      if (is_copy(schema_)) {
        if (tensor.is_cuda()) device_ = tensor.get_device();  // the source's, if both are on GPUs
        return;
      }
      bool is_number = tensor.dim() == 0 && !writes;
      bool is_index = takes_indices(schema_) && position == 1;
      bool is_skipped = schema_.name() == "aten::cat" && !tensor.numel();
      if (tensor.is_cuda() || !(is_number || is_index || is_skipped)) require_device(tensor.device());
    });
  }

  void require_device(c10::Device device) {
    TORCH_CHECK(device.is_cuda() && device_.value_or(index_of(device)) == index_of(device),
                "Expected all tensors to be on the same device, but found at least two devices, one of them ", device,
                " (", schema_.name(), ")");
    device_ = index_of(device);
  }

  // A copy between two GPUs is ordered with the current streams of both.
  template <class Visit>
  void for_other_devices(Visit&& visit) {
    for (const Operand& operand : operands_) {
      if (operand.device.is_cuda() && operand.device.index() != device_) visit(current_streams[operand.device.index()]);
    }
  }

  void label_operands(bool as_cpu) {
    c10::Device cpu(c10::kCPU);
    for (const Operand& operand : operands_) {
      if (operand.device.is_cuda()) Relabelled::set_device(operand.tensor, as_cpu ? cpu : operand.device);
    }
    for (const c10::Storage& storage : storages_) set_device(storage, as_cpu ? cpu : c10::Device(c10::kCUDA, *device_));
  }

  c10::Stack run_on_host() {
    c10::Stack stack = arguments_;
    label_operands(true);
    try {
      run_cpu_kernel(op_, stack, generator_);
    } catch (const std::exception& error) {
      label_operands(false);
      std::string_view message = error.what();
      if (!asserts_on_device(schema_, message)) throw;
      note_fault("device-side assert in ", schema_.name(), ": ", message.substr(0, message.find('\n')));
      raise_new_faults();
      throw;
    }
    label_operands(false);
    for (const Operand& operand : operands_) {
      if (operand.device.is_cuda() && operand.is_written) adopt(operand.tensor, operand.device.index());  // if resized
    }
    for (const IValue& result : stack) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        if (std::ranges::any_of(operands_, [&](const Operand& each) { return each.tensor.is_same(tensor); })) return;
        Relabelled::set_device(tensor, c10::Device(c10::kCUDA, *device_));
        adopt(tensor, *device_);
      });
    }
    return stack;
  }

  void adopt(const at::Tensor& tensor, int device) {
    if (adopt_memory(tensor, device)) allocated_.push_back(tensor);
  }

  // Only a non-blocking copy to or from dense pinned memory is still under way when the call returns.
  void end_copy(StreamId stream) {
    const at::Tensor &target = operands_[0].tensor, &source = operands_[1].tensor;
    if (target.is_cuda() == source.is_cuda() || !target.numel()) return;
    const at::Tensor& on_host = target.is_cpu() ? target : source;
    bool is_pinned = block_at(span_of(on_host).begin) && on_host.is_non_overlapping_and_dense();
    if (!arguments_[2].toBool()) {
      synchronize(stream);
    } else if (!is_pinned && target.is_cpu()) {
      host_waits_for(record_event(stream));  // inside the driver, where torch's sync debug mode does not see it
    }
  }

  void capture(const c10::Stack& results) {
    c10::Stack arguments;
    std::vector<at::Tensor> targets;
    for (const IValue& argument : arguments_) arguments.push_back(frozen(argument));
    for (const IValue& result : results) {
      for_each_tensor(frozen(result), [&](const at::Tensor& tensor) { targets.push_back(tensor); });
    }
    capturing->add_step([op = op_, generator = generator_, arguments, targets] {
      c10::InferenceMode may_write_to_any_tensor;
      c10::Stack stack = arguments;
      run_cpu_kernel(op, stack, generator);
      auto target = targets.begin();
      for (const IValue& result : stack) {
        for_each_tensor(result, [&](const at::Tensor& tensor) {
          if (tensor.const_data_ptr() != target->const_data_ptr()) target->copy_(tensor);
          ++target;
        });
      }
    });
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  c10::Stack arguments_;
  std::vector<Operand> operands_;
  std::vector<c10::Storage> storages_;
  std::vector<at::Tensor> allocated_;
  std::optional<int> device_;
  at::Generator generator_;
};

inline void run_op(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
  for (IValue& result : Call(op, *stack).run()) stack->push_back(std::move(result));
}

// A fallback serves only ops that have no composite kernel. Most that have both need their CPU kernel on a GPU too.
inline void register_kernels() {
  static const Names branch_on_device = {"copy_", "convolution", "convolution_backward"};
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    bool has_own_kernel = op->hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
                          !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
    if (has_own_kernel || (is_among(op->schema(), branch_on_device) && name.overload_name.empty())) {
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_op>());
    }
  }
}

}  // namespace simulated
