// Each allocation of device or pinned memory, with the launches that have used it.
//
// Two uses of the same bytes race unless both only read, or the first is known to have ended. As in torch's caching
// allocator, freed memory goes back at once to the stream that allocated it, unless `record_stream` held it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <map>
#include <memory>
#include <set>

#include "streams.h"

namespace simulated {

struct Span {
  char* begin;
  char* end;

  bool overlaps(const Span& other) const { return begin < other.end && other.begin < end; }
  bool covers(const Span& other) const { return begin <= other.begin && other.end <= end; }
  size_t size() const { return end - begin; }
};

// From a tensor's first byte to its last, with the gaps that its strides leave.
inline Span span_of(const at::Tensor& tensor) {
  if (!tensor.numel()) return {};
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); dim++) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  char* begin = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  return {begin, begin + (last + 1) * tensor.element_size()};
}

struct Access {
  Span span;
  bool writes;
  Launch launch;
};

struct Block {
  Span span;
  std::shared_ptr<void> memory;  // it outlives the tensors for as long as a collective or a graph points into it
  std::optional<StreamId> home;  // the stream that allocated it. Pinned memory has none
  std::set<StreamId> held_for;   // by record_stream
  std::vector<Access> accesses;
  bool is_freed = false;
  int running_copies = 0;

  bool is_pinned() const { return !home; }
};

struct Usage {
  int64_t bytes = 0;
  int64_t peak = 0;

  void add(size_t size, int sign) {
    bytes += sign * static_cast<int64_t>((size + 511) / 512 * 512);
    peak = std::max(peak, bytes);
  }
};

inline auto& blocks = *new std::map<const char*, std::shared_ptr<Block>>;
inline std::array<Usage, kDevices> usage;

inline std::shared_ptr<Block> block_at(const void* address) {
  Lock lock(bookkeeping);
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin() || address >= std::prev(after)->second->span.end) return nullptr;
  return std::prev(after)->second;
}

inline void note_access(Block& block, const Access& access) {
  Lock lock(bookkeeping);
  const Clock& clock = clock_of(access.launch.stream);
  auto verb = [](const Access& each) { return each.writes ? " writes" : " reads"; };
  for (const Access& earlier : block.accesses) {
    if ((earlier.writes || access.writes) && earlier.span.overlaps(access.span) && !earlier.launch.ended_by(clock)) {
      note_fault("race: ", describe(access.launch), verb(access), " memory that ", describe(earlier.launch),
                 verb(earlier), ", and has not waited for that");
      break;
    }
  }
  std::erase_if(block.accesses, [&](const Access& earlier) {
    bool is_superseded = access.span.covers(earlier.span) && (access.writes || !earlier.writes);
    return earlier.launch.ended_by(is_superseded ? clock : host_clock);
  });
  block.accesses.push_back(access);
}

inline void hold_for_stream(const void* address, StreamId stream) {
  Lock lock(bookkeeping);
  if (auto block = block_at(address)) block->held_for.insert(stream);
}

// torch does not reuse pinned memory before its copies have ended, so only device memory can be freed too early.
inline void free_block(void* address) {
  Lock lock(bookkeeping);
  std::shared_ptr<Block> block = std::move(blocks.extract(static_cast<char*>(address)).mapped());
  block->is_freed = true;
  if (block->is_pinned()) return;
  Stream& home = streams[*block->home];
  usage[home.device].add(block->span.size(), -1);
  Clock reusable_after = home.clock;
  for (StreamId stream : block->held_for) reusable_after.join(streams[stream].clock);
  for (const Access& access : block->accesses) {
    if (!access.launch.ended_by(reusable_after)) home.using_freed_memory.push_back(access.launch);
  }
}

// Make host memory a block of the stream's device.
inline c10::DataPtr allocate_on(StreamId stream, c10::DataPtr memory, size_t size) {
  Lock lock(bookkeeping);
  Stream& home = streams[stream];
  for (const Launch& launch : std::exchange(home.using_freed_memory, {})) {
    if (launch.ended_by(clock_of(stream))) continue;
    note_fault("use after free: ", describe(launch), " uses a tensor that has been freed, and ", home.name,
               " may hand its memory out again. Keep the tensor until that stream has waited, or call record_stream");
    break;
  }
  char* begin = static_cast<char*>(memory.get());
  auto block = std::make_shared<Block>(Block{{begin, begin + size}, std::make_shared<c10::DataPtr>(std::move(memory))});
  block->home = stream;
  // All that the stream has queued may still use this memory under its last name.
  block->accesses.push_back({block->span, true, {stream, home.clock.of(stream), "work from before its allocation"}});
  blocks[begin] = block;
  usage[home.device].add(size, 1);
  return {begin, begin, &free_block, c10::Device(c10::kCUDA, home.device)};
}

// A CPU tensor on the same bytes. It does not keep the block from being freed, and stays safe to use if it is.
inline at::Tensor host_alias(const at::Tensor& tensor) {
  auto options = at::TensorOptions().dtype(tensor.dtype()).device(c10::kCPU);
  char* begin = span_of(tensor).begin;
  auto block = block_at(begin);
  return at::from_blob(begin, tensor.sizes(), tensor.strides(), [block](void*) {}, options);
}

}  // namespace simulated
