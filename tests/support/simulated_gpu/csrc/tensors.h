// Makes, resizes and copies device tensors, and shows them to CPU kernels as host tensors.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include "transfers.h"

namespace simulated {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

static const c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::CUDA);

// When only counting, small tensors and indices are still computed, because programs branch on them.
static bool has_values(const Tensor& tensor) {
  return !settings.count_only || tensor.numel() <= (tensor.is_floating_point() ? 1 << 12 : 1 << 24);
}

static size_t extent(const Tensor& tensor, int64_t offset = 0) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
}

static void check_device(optional<c10::Device> device) {
  TORCH_CHECK(!device || !device->has_index() || *device == this_device(),
              "Expected all tensors to be on the same device, but this process has ", this_device(), " and uses ",
              *device);
}

static void note_access(const Tensor& tensor, bool writes, const std::string& operation) {
  if (!tensor.numel()) return;
  TORCH_CHECK(extent(tensor, tensor.storage_offset()) <= tensor.storage().nbytes(),
              "CUDA error: an illegal memory access was encountered: ", operation, " uses a tensor with no storage");
  note_access(tensor.const_data_ptr(), extent(tensor), writes, operation);
}

// A CPU tensor that shares this tensor's memory.
static Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  if (!tensor.numel()) return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  auto* owner = new c10::Storage(tensor.storage());
  c10::DeleterFnPtr release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  c10::DataPtr data(owner->mutable_data(), owner, release, c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

static Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<c10::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  check_device(device);
  return at::detail::empty_generic(sizes, &device_allocator, kDeviceKeys, c10::dtype_or_default(dtype), format);
}

static Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                            optional<at::Layout> = {}, optional<c10::Device> device = {}, optional<bool> = {}) {
  check_device(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

// Gives the tensor a new shape, and more storage if it needs it. With no strides, it becomes contiguous.
static void set_shape(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides = {}) {
  if (strides.empty()) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  else tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  auto* storage = tensor.storage().unsafeGetStorageImpl();
  size_t needed = extent(tensor, tensor.storage_offset());
  if (needed <= storage->nbytes()) return;
  c10::DataPtr larger = device_allocator.allocate(needed);
  if (storage->nbytes()) memcpy(larger.get(), storage->data(), storage->nbytes());
  storage->set_data_ptr_noswap(std::move(larger));
  storage->set_nbytes(needed);
}

static const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) set_shape(tensor, sizes);
  return tensor;
}

static Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                           IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
  set_shape(tensor, sizes, strides);
  return tensor;
}

static void copy_values(const Tensor& to, const Tensor& from) {
  note_access(from, false, "aten::copy_");
  note_access(to, true, "aten::copy_");
  if (has_values(to)) on_host(to).copy_(on_host(from));
}

static void copy_across(const Tensor& to, const Tensor& from, bool non_blocking) {
  const Tensor& host = to.is_cpu() ? to : from;
  auto* memory = static_cast<const char*>(host.const_data_ptr());
  (to.is_cpu() ? totals.bytes_to_host : totals.bytes_to_device) += to.nbytes();
  finish_transfers_at(memory, extent(host));
  copy_values(to, from);
  // Any other copy goes through pageable memory, which CUDA reads or fills before it returns.
  bool is_direct = is_pinned(memory) && host.is_non_overlapping_and_dense() && host.numel() == to.numel();
  if (!non_blocking || (to.is_cpu() && !is_direct))
    host_waits_for(stream_clocks[current_stream], to.is_cpu() ? "copy to host" : "copy to device");
  else if (is_direct && !settings.count_only)
    start_transfer(host.storage(), memory, extent(host), to.is_cpu());
}

static Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta() || !to.numel()) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  totals.operations++;
  if (to.is_cuda() == from.is_cuda()) copy_values(to, from);
  else copy_across(to, from, non_blocking);
  return to;
}

}  // namespace simulated
