// Runs any operator on device tensors with its CPU kernel, under CUDA's rules.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "tensors.h"

namespace simulated {

using c10::IValue;

// The host needs a value from these, or the size of their result.
static const std::set<std::string> kWaiting = {
    "aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",    "aten::masked_select",
    "aten::repeat_interleave",   "aten::bincount", "aten::unique_dim", "aten::unique_consecutive",
    "aten::_unique2"};

// Where each matmul has its left factor. The right one follows it.
static const std::map<std::string, int> kMatmuls = {{"aten::mm", 0},     {"aten::bmm", 0},     {"aten::addmm", 1},
                                                    {"aten::addmm_", 1}, {"aten::baddbmm", 1}, {"aten::baddbmm_", 1}};

// The value, with each tensor in it replaced by what `change` returns.
template <class Change>
static IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

static Tensor without_values(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op(op), name(op.schema().name()), parameters(op.schema().arguments()),
        arguments(torch::jit::pop(stack, parameters.size())), waits(kWaiting.count(name)) {}

  void run(torch::jit::Stack& stack) {
    for (size_t i = 0; i < arguments.size(); i++)
      map_tensors(arguments[i], [&](const Tensor& tensor) { return inspect(i, tensor), tensor; });
    count();
    torch::jit::Stack results = call_kernel();
    const auto& returns = op.schema().returns();
    for (size_t i = 0; i < returns.size(); i++) {
      if (auto* alias = returns[i].alias_info()) stack.push_back(argument_behind(*alias));
      else stack.push_back(map_tensors(results[i], [&](const Tensor& tensor) { return to_device(tensor); }));
    }
    if (waits) host_waits_for(stream_clocks[current_stream], name);
  }

 private:
  const c10::OperatorHandle& op;
  const std::string& name;
  const std::vector<c10::Argument>& parameters;
  const std::vector<IValue> arguments;
  bool waits, computes = true, outputs_have_shapes = true;

  bool writes(size_t i) const { return parameters[i].alias_info() && parameters[i].alias_info()->isWrite(); }

  void inspect(size_t i, const Tensor& tensor) {
    bool is_index = parameters[i].name() == "indices" && arguments[i].isList();
    bool is_scalar = !tensor.dim() && arguments[i].isTensor() && !writes(i);
    TORCH_CHECK(tensor.device() == this_device() || (tensor.is_cpu() && (is_index || is_scalar)),
                "Expected all tensors to be on the same device, but ", name, " on ", this_device(), " got `",
                parameters[i].name(), "` on ", tensor.device());
    // Indices on the host are copied first, and a mask is first turned into indices.
    waits |= is_index && tensor.dim() && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
    computes &= has_values(tensor);
    outputs_have_shapes &= !writes(i) || tensor.numel();
    if (tensor.is_cuda()) note_access(tensor, writes(i), name);
  }

  void count() const {
    totals.operations++;
    if (auto found = kMatmuls.find(name); found != kMatmuls.end()) {
      const Tensor &left = arguments[found->second].toTensor(), &right = arguments[found->second + 1].toTensor();
      totals.matmul_flops += 2 * left.numel() * right.size(-1);
    }
  }

  // The CPU kernel's results. Without values it is the meta kernel's, which give only shapes.
  torch::jit::Stack call_kernel() const {
    const auto& returns = op.schema().returns();
    bool in_place = std::all_of(returns.begin(), returns.end(), [](auto& out) { return out.alias_info(); });
    if (!computes && in_place && outputs_have_shapes) return {};
    // These two have no meta kernel. The second gets the largest result that it could have.
    if (!computes && name == "aten::equal") return {true};
    if (!computes && name == "aten::masked_select") return {without_values(arguments[0].toTensor()).flatten()};

    torch::jit::Stack passed;
    for (const IValue& argument : arguments) {
      if (argument.isDevice()) passed.emplace_back(c10::Device(computes ? c10::kCPU : c10::kMeta));
      else passed.push_back(map_tensors(argument, computes ? on_host : without_values));
    }
    torch::jit::Stack results = passed;
    op.redispatchBoxed(c10::DispatchKeySet(computes ? c10::DispatchKey::CPU : c10::DispatchKey::Meta), &results);
    for (size_t i = 0; i < arguments.size(); i++)
      if (writes(i) && arguments[i].isTensor()) follow_resize(arguments[i].toTensor(), passed[i].toTensor());
    return results;
  }

  // A kernel may resize an `out` argument, which moves its stand-in to other memory.
  void follow_resize(const Tensor& out, const Tensor& stand_in) const {
    if (!out.defined() || out.sizes() == stand_in.sizes()) return;
    set_shape(out, stand_in.sizes(), stand_in.strides());
    if (computes) on_host(out).copy_(stand_in);
    note_access(out, true, name);
  }

  IValue argument_behind(const c10::AliasInfo& alias) const {
    for (size_t i = 0; i < arguments.size(); i++)
      if (writes(i) && *parameters[i].alias_info() == alias) return arguments[i];
    TORCH_CHECK_NOT_IMPLEMENTED(false, "The simulated GPU lacks the view ", name, ". Register it in device.cpp.");
  }

  Tensor to_device(const Tensor& result) const {
    Tensor tensor = empty_strided(result.sizes(), result.strides(), result.scalar_type());
    if (computes && result.numel()) memcpy(tensor.data_ptr(), result.const_data_ptr(), extent(result));
    note_access(tensor, true, name);
    return tensor;
  }
};

static void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Call(op, *stack).run(*stack); }

}  // namespace simulated
