// What ops, collectives and Triton's kernels share: noting the memory that they use, and making the host wait.
#pragma once

#include "graphs.h"

namespace simulated {

// Pageable host memory is passed over, since a copy has finished with it when the call returns.
inline void use(const Span& span, bool writes, const Launch& launch) {
  Lock lock(bookkeeping);
  auto block = block_at(span.begin);
  if (!block) return;
  if (capturing) capturing->note_use(block, {span, writes, launch});
  note_access(*block, {span, writes, launch});
}

inline void host_waits_for(const Clock& event) {
  TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing");
  {
    Lock lock(bookkeeping);
    host_clock.join(event);
    for (const auto& block : std::set(protected_blocks)) protect(block);
  }
  raise_new_faults();
}

enum class SyncDebugMode { kDefault, kWarn, kError };
inline SyncDebugMode sync_debug_mode = SyncDebugMode::kDefault;

inline void synchronize(StreamId stream) {
  TORCH_CHECK(sync_debug_mode != SyncDebugMode::kError, "called a synchronizing CUDA operation");
  if (sync_debug_mode == SyncDebugMode::kWarn) TORCH_WARN("called a synchronizing CUDA operation");
  host_waits_for(record_event(stream));
}

}  // namespace simulated
