// Registers the device with torch, in the places that a CUDA build fills.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "fallback.h"

namespace simulated {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// What `torch.Stream`, `torch.Event` and autograd's engine call.
struct Guard : c10::impl::DeviceGuardImplInterface {
  static Stream stream(int id) { return Stream(Stream::UNSAFE, this_device(), id); }
  static Event& event(void* handle) { return *static_cast<Event*>(handle); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return settings.device_count; }
  Device getDevice() const override { return this_device(); }
  Device exchangeDevice(Device) const override { return this_device(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getNewStream(Device, int) const override { return stream(next_stream()); }
  Stream exchangeStream(Stream next) const override { return stream(std::exchange(current_stream, next.id())); }

  void record(void** handle, const Stream& on, DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    if (!*handle) *handle = new Event;
    event(*handle) = {stream_clocks[on.id()]};
  }
  void block(void* handle, const Stream& waiting) const override {
    if (handle) advance(stream_clocks[waiting.id()], event(handle).clock);
  }
  void destroyEvent(void* handle, DeviceIndex) const noexcept override { delete static_cast<Event*>(handle); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(event(end).time - event(start).time).count();
  }

  // The device is always as far behind as it may be: work has finished only once the host has waited for it.
  bool queryEvent(void* handle) const override { return !handle || host_has_seen(event(handle).clock); }
  bool queryStream(const Stream& stream) const override { return host_has_seen(stream_clocks[stream.id()]); }

  void synchronizeEvent(void* handle) const override {
    if (handle) host_waits_for(event(handle).clock, "Event.synchronize");
  }
  void synchronizeStream(const Stream& stream) const override {
    host_waits_for(stream_clocks[stream.id()], "Stream.synchronize");
  }
  void synchronizeDevice(DeviceIndex) const override {
    Clock all{};
    for (const Clock& clock : stream_clocks) advance(all, clock);
    host_waits_for(all, "synchronize");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_stream(data.get(), stream.id());
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, &device_allocator)

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

// What the fallback cannot do: allocate, copy between devices, and make views.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
  library.impl("record_stream",
               [](Tensor& tensor, Stream stream) { record_stream(tensor.storage().data(), stream.id()); });
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
}

// For the kernels and collectives that are written in Python.
TORCH_LIBRARY(simulated, library) {
  library.def("has_values", has_values);
  library.def("access", [](const Tensor& tensor, bool writes, std::string operation) {
    check_device(tensor.device());
    note_access(tensor, writes, operation);
    return on_host(tensor);
  });
}

}  // namespace simulated

namespace at {

// torch looks this class up by its name.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index == simulated::settings.index; }
  DeviceIndex deviceCount() const override { return simulated::settings.device_count; }
  DeviceIndex getCurrentDevice() const override { return simulated::settings.index; }
  bool isPinnedPtr(const void* address) const override { return simulated::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated::pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &simulated::device_allocator; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
