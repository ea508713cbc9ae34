// The interfaces through which torch's core, and autograd's engine, reach a device.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "collectives.h"
#include "generator.h"

namespace simulated {

// To torch, each device's default stream has the number 0.
inline StreamId id_of(const c10::Stream& stream) { return stream.id() ? stream.id() : index_of(stream.device()); }

inline c10::Stream for_torch(StreamId stream) {
  Lock lock(bookkeeping);
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, streams[stream].device), stream < kDevices ? 0 : stream);
}

inline void synchronize_device(int device) {
  Clock all;
  {
    Lock lock(bookkeeping);
    for (const Stream& stream : streams) {
      if (stream.device == device) all.join(stream.clock);
    }
  }
  finish_transfers([&](const Transfer& transfer) { return transfer.launch.ended_by(all); });
  host_waits_for(all);
}

// An event is the clock of its stream when it was recorded. To ask whether work has ended is to wait for it.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }
  void setDevice(Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  void synchronizeDevice(c10::DeviceIndex device) const override { synchronize_device(index_of({c10::kCUDA, device})); }

  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, std::exchange(current_device, index_of(device)));
  }

  Stream getStream(Device device) const override { return for_torch(current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return for_torch(index_of(device)); }
  Stream getNewStream(Device device, int) const override { return for_torch(new_stream(index_of(device))); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  void synchronizeStream(const Stream& stream) const override { synchronize(id_of(stream)); }

  Stream exchangeStream(Stream stream) const override {
    return for_torch(std::exchange(current_streams[index_of(stream.device())], id_of(stream)));
  }

  bool queryStream(const Stream& stream) const override {
    host_waits_for(record_event(id_of(stream)));
    return true;
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Clock*>(std::exchange(*event, new Clock(record_event(id_of(stream)))));
  }

  void block(void* event, const Stream& stream) const override {
    if (event) wait_event(id_of(stream), *static_cast<Clock*>(event));
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(*static_cast<Clock*>(event));
  }

  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    hold_for_stream(memory.get(), id_of(stream));
  }

  double elapsedTime(void*, void*, c10::DeviceIndex) const override {
    TORCH_CHECK(false, "the simulated GPU measures no time");
  }
};

// It caches nothing, so as much is reserved as is allocated.
struct Allocator : c10::DeviceAllocator {
  static constexpr size_t kCapacity = size_t{80} << 30;

  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, c10::Device(c10::kCUDA, current_device)};
    return allocate_on(current_streams[current_device], c10::GetCPUAllocator()->allocate(size), size);
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = usage.at(device).bytes;
    stats.allocated_bytes[0].peak = usage.at(device).peak;
    stats.reserved_bytes = stats.active_bytes = stats.allocated_bytes;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {kCapacity - usage.at(device).bytes, kCapacity};
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override { hold_for_stream(memory.get(), id_of(stream)); }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override { usage.at(device).peak = usage.at(device).bytes; }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex current_device() const override { return simulated::current_device; }
  c10::DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  void deviceSynchronize(c10::DeviceIndex device) const override { synchronize_device(index_of({c10::kCUDA, device})); }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }

  bool isPinnedPtr(const void* address) const override {
    auto block = block_at(address);
    return block && block->is_pinned();
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(index_of({c10::kCUDA, device}));
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override { return at::make_generator<Generator>(device); }
};

}  // namespace simulated
