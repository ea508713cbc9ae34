// What would go wrong on a GPU. A fault is raised once, and kept until a test collects it: no `except` can hide it.
#pragma once

#include <c10/util/Exception.h>

#include <mutex>
#include <string>
#include <vector>

namespace simulated {

// Guards all bookkeeping. It is never held while a kernel runs, since a kernel may need Python's lock.
inline std::recursive_mutex bookkeeping;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Faults {
  std::vector<std::string> found;
  size_t raised = 0;
};
inline Faults& faults = *new Faults;  // never destroyed, as tensors are still freed while the process ends

template <class... Words>
void note_fault(const Words&... words) {
  Lock lock(bookkeeping);
  faults.found.push_back(c10::str(words...));
}

inline void raise_new_faults() {
  Lock lock(bookkeeping);
  size_t first_new = std::exchange(faults.raised, faults.found.size());
  TORCH_CHECK(first_new == faults.found.size(), "simulated GPU: ", faults.found[first_new]);
}

inline std::string collect_faults() {
  Lock lock(bookkeeping);
  std::string lines;
  for (const std::string& fault : std::exchange(faults, {}).found) lines += fault + "\n";
  return lines;
}

}  // namespace simulated
