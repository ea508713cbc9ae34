// CUDA graphs. A capture runs its kernels, to learn their shapes, and then takes back all that they wrote.
#pragma once

#include <cstring>
#include <functional>
#include <list>

#include "pinned.h"

namespace simulated {

class Graph {
 public:
  explicit Graph(StreamId stream) : stream_(stream) {}

  void add_step(std::function<void()> step) { steps_.push_back(std::move(step)); }

  // The graph keeps what was allocated during its capture, even if the tensor is freed.
  void own(std::shared_ptr<Block> block) { pool_.insert(std::move(block)); }

  // Call this before the access is made.
  void note_use(const std::shared_ptr<Block>& block, const Access& access) {
    uses_.push_back({block, access});
    if (access.writes && !pool_.contains(block)) uses_.back().overwritten.assign(access.span.begin, access.span.end);
  }

  void end_capture() {
    Lock lock(bookkeeping);
    bool is_joined = true;
    for (auto use = uses_.rbegin(); use != uses_.rend(); ++use) {
      std::list<Unprotected> opened;
      if (use->block->is_pinned()) opened.emplace_back(use->block);
      std::ranges::copy(std::exchange(use->overwritten, {}), use->access.span.begin);
      is_joined &= use->access.launch.ended_by(clock_of(stream_));
      std::erase_if(use->block->accesses, [&](const Access& each) { return was_captured(each.launch, *use); });
    }
    for (const auto& block : pool_) {
      std::memset(block->span.begin, 0xFF, block->span.size());  // NaN in every floating type
      block->accesses.clear();
    }
    TORCH_CHECK(is_joined, "CUDA error: capturing stream has unjoined work");
  }

  void replay() {
    Launch launch = launch_on(current_streams[streams[stream_].device], "a graph's replay");
    std::list<Unprotected> opened;
    for (const Use& use : uses_) {
      if (use.block->is_freed && !pool_.contains(use.block)) {
        note_fault("use after free: a graph replays ", use.access.launch.name, " on a tensor that has been freed");
      }
      if (use.block->is_pinned()) opened.emplace_back(use.block);
      note_access(*use.block, {use.access.span, use.access.writes, launch});
    }
    raise_new_faults();
    for (const auto& step : steps_) step();
  }

 private:
  struct Use {
    std::shared_ptr<Block> block;
    Access access;
    std::string overwritten;
  };

  static bool was_captured(const Launch& launch, const Use& use) {
    return launch.stream == use.access.launch.stream && launch.tick == use.access.launch.tick;
  }

  StreamId stream_;
  std::vector<std::function<void()>> steps_;
  std::vector<Use> uses_;
  std::set<std::shared_ptr<Block>> pool_;
};

inline Graph* capturing = nullptr;

}  // namespace simulated
