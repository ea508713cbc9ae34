// How an op's CUDA kernel differs from its CPU kernel, apart from the arithmetic.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

namespace simulated {

using Names = std::set<std::string, std::less<>>;

inline bool is_among(const c10::FunctionSchema& schema, const Names& names) {
  return schema.name().starts_with("aten::") && names.contains(std::string_view(schema.name()).substr(6));
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline bool is_copy(const c10::FunctionSchema& schema) { return schema.name() == "aten::copy_"; }

// Views, allocations and questions about shapes launch nothing.
inline bool launches_kernel(const c10::FunctionSchema& schema) {
  static const Names others = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "_efficientzerotensor"};
  bool is_view = !schema.returns().empty() && schema.returns()[0].alias_info() && !is_written(schema.returns()[0]);
  return !is_view && !is_among(schema, others);
}

// Their second argument is a list of indices, which may be on the CPU.
inline bool takes_indices(const c10::FunctionSchema& schema) {
  static const Names names = {"index", "_index_put_impl_"};
  return is_among(schema, names);
}

// On a GPU an index that is out of range trips an assert, after which every call of the process fails.
inline bool asserts_on_device(const c10::FunctionSchema& schema, std::string_view error) {
  static const Names names = {
      "index",   "_index_put_impl_", "index_select", "index_add",    "index_add_",     "index_copy",
      "gather",  "index_copy_",      "index_fill_",  "scatter",      "scatter_",       "scatter_add",
      "take",    "scatter_add_",     "put_",         "_assert_async", "scatter_reduce", "scatter_reduce_",
      "nll_loss_forward", "nll_loss2d_forward"};
  auto says = [&](const char* words) { return error.find(words) != error.npos; };
  bool is_about_values = says("out of bounds") || says("index out of range") || schema.name() == "aten::_assert_async";
  return is_about_values && is_among(schema, names);
}

inline bool needs_floating_point(const c10::FunctionSchema& schema) {
  static const Names products = {"mm", "bmm", "addmm", "baddbmm", "addmv", "dot"};
  return is_among(schema, products);
}

// Whether the host needs a value, or the size of a result, from the device.
inline bool waits_for_device(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  static const Names always = {"_local_scalar_dense", "nonzero", "equal",      "masked_select",     "bincount",
                               "_unique",             "_unique2", "unique_dim", "unique_consecutive"};
  if (schema.name() == "aten::repeat_interleave") return arguments[1].isNone();  // without output_size
  if (!takes_indices(schema)) return is_among(schema, always);
  std::vector<at::Tensor> indices;
  for (const c10::IValue& index : arguments[1].toListRef()) {
    if (index.isTensor() && index.toTensor().defined()) indices.push_back(index.toTensor());
  }
  auto is_mask = [](const at::Tensor& index) { return index.scalar_type() == c10::kBool; };
  bool sets_a_number = schema.name() != "aten::index" && arguments[2].toTensor().is_cpu() && !arguments[3].toBool();
  if (sets_a_number && indices.size() == 1 && is_mask(indices[0]) && indices[0].is_cuda()) return false;  // masked_fill_
  return std::ranges::any_of(indices, [&](const at::Tensor& index) { return is_mask(index) || index.is_cpu(); });
}

}  // namespace simulated
