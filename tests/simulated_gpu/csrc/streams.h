// Streams and their vector clocks. Work runs at once, and the clocks say which of it a GPU would keep in order.
#pragma once

#include <c10/core/Device.h>

#include <array>
#include <deque>

#include "faults.h"

namespace simulated {

constexpr int kDevices = 8;
using StreamId = size_t;  // the first `kDevices` are the devices' default streams

// For each stream, how many of its launches are known to have ended.
class Clock {
 public:
  uint64_t of(StreamId stream) const { return stream < ticks_.size() ? ticks_[stream] : 0; }

  void advance(StreamId stream) {
    ticks_.resize(std::max(ticks_.size(), stream + 1));
    ticks_[stream]++;
  }

  void join(const Clock& other) {
    ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
    for (size_t i = 0; i < other.ticks_.size(); i++) ticks_[i] = std::max(ticks_[i], other.ticks_[i]);
  }

 private:
  std::vector<uint64_t> ticks_;
};

// One kernel, copy or collective.
struct Launch {
  StreamId stream;
  uint64_t tick;
  std::string name;

  bool ended_by(const Clock& clock) const { return clock.of(stream) >= tick; }
};

struct Stream {
  int device;
  std::string name;
  Clock clock;
  std::vector<Launch> using_freed_memory;  // other streams' work on memory that this one may now hand out again
};

inline std::deque<Stream>& streams = *[] {
  auto* all = new std::deque<Stream>;
  for (int device = 0; device < kDevices; device++) all->push_back({device, "the default stream"});
  return all;
}();
inline Clock& host_clock = *new Clock;

inline thread_local int current_device = 0;
inline thread_local std::array<StreamId, kDevices> current_streams = {0, 1, 2, 3, 4, 5, 6, 7};

inline int index_of(c10::Device device) {
  TORCH_CHECK(device.index() < kDevices, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : current_device;
}

inline StreamId new_stream(int device, const std::string& name = "") {
  Lock lock(bookkeeping);
  streams.push_back({device, name.empty() ? c10::str("stream ", streams.size()) : name});
  return streams.size() - 1;
}

// What has ended when the stream's next launch starts. That includes all that the host has waited for.
inline Clock& clock_of(StreamId stream) {
  streams[stream].clock.join(host_clock);
  return streams[stream].clock;
}

inline Clock record_event(StreamId stream) {
  Lock lock(bookkeeping);
  return clock_of(stream);
}

inline void wait_event(StreamId stream, const Clock& event) {
  Lock lock(bookkeeping);
  streams[stream].clock.join(event);
}

inline Launch launch_on(StreamId stream, const std::string& name) {
  Lock lock(bookkeeping);
  clock_of(stream).advance(stream);
  return {stream, streams[stream].clock.of(stream), name};
}

inline std::string describe(const Launch& launch) { return launch.name + " on " + streams[launch.stream].name; }

}  // namespace simulated
