// Pinned host memory. Its pages are protected while a copy is under way, so that the host's own reads and writes are
// seen too, whether torch, NumPy or a C++ kernel makes them.
#pragma once

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "memory.h"

namespace simulated {

inline auto& protected_blocks = *new std::set<std::shared_ptr<Block>>;
inline struct sigaction other_handler;

inline Span pages_of(const Span& span) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  auto round_down = [](char* address) { return address - reinterpret_cast<uintptr_t>(address) % page; };
  return {round_down(span.begin), round_down(span.end + page - 1)};
}

inline void allow(const Span& span, int rights) { mprotect(pages_of(span).begin, pages_of(span).size(), rights); }

inline void on_host_access(int, siginfo_t* signal, void*) {
  Lock lock(bookkeeping);
  char* address = static_cast<char*>(signal->si_addr);
  auto block = block_at(address);
  if (!block || !block->is_pinned()) {  // a real crash, which happens again under the other handler
    sigaction(SIGSEGV, &other_handler, nullptr);
    other_handler = {};
    return;
  }
  Span byte = {address, address + 1};
  auto writes_to_page = [&](const Access& copy) { return copy.writes && copy.span.overlaps(pages_of(byte)); };
  bool host_writes = std::ranges::none_of(block->accesses, writes_to_page);  // as the page could be read
  for (const Access& copy : block->accesses) {
    if (!copy.span.covers(byte) || !(copy.writes || host_writes)) continue;
    note_fault("race: the host ", copy.writes ? "uses" : "writes", " pinned memory that ", describe(copy.launch),
               copy.writes ? " writes" : " reads", ", and has not waited for that");
    break;
  }
  allow(byte, PROT_READ | PROT_WRITE);
}

// Python's faulthandler may have taken the signal since the last time.
inline void catch_host_accesses() {
  struct sigaction ours = {}, before = {};
  ours.sa_sigaction = &on_host_access;
  ours.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &ours, &before);
  if (before.sa_sigaction != &on_host_access) other_handler = before;
}

// Forbid the host what would race with the copies that it has not waited for.
inline void protect(std::shared_ptr<Block> block) {
  Lock lock(bookkeeping);
  std::erase_if(block->accesses, [](const Access& copy) { return copy.launch.ended_by(host_clock); });
  allow(block->span, PROT_READ | PROT_WRITE);
  if (block->accesses.empty() || block->running_copies || block->is_freed) {
    protected_blocks.erase(block);
    return;
  }
  catch_host_accesses();
  protected_blocks.insert(block);
  for (const Access& copy : block->accesses) allow(copy.span, PROT_READ);
  for (const Access& copy : block->accesses) {
    if (copy.writes) allow(copy.span, PROT_NONE);
  }
}

// Lets the simulation itself at a pinned block.
class Unprotected {
 public:
  explicit Unprotected(std::shared_ptr<Block> block) : block_(std::move(block)) { count(1); }
  Unprotected(const Unprotected&) = delete;
  ~Unprotected() { count(-1); }

 private:
  void count(int copies) {
    Lock lock(bookkeeping);
    block_->running_copies += copies;
    protect(block_);
  }

  std::shared_ptr<Block> block_;
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    size = std::max<size_t>(size, 1);
    void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK(pages != MAP_FAILED, "CUDA error: out of pinned memory");
    char* begin = static_cast<char*>(pages);
    std::shared_ptr<void> memory(pages, [size](void* address) { munmap(address, size); });
    Lock lock(bookkeeping);
    blocks[begin] = std::make_shared<Block>(Block{{begin, begin + size}, memory});
    return {pages, pages, &release, c10::kCPU};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }

  static void release(void* address) {
    auto block = block_at(address);
    free_block(address);
    protect(block);
  }
};

}  // namespace simulated
