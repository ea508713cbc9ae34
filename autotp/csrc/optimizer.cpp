// Optimizer updates and the gradient norm, each as one pass over memory.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "export.h"

enum Type : int64_t { kFloat32, kBfloat16, kFloat16 };
enum Path : int64_t { kPortable, kAvx2, kAvx512 };

struct Array {
  char* data;
  Type type;
};

// One tensor's step. `second` is absent for Lion, and `copy` where there is no 16-bit weight.
struct Update {
  int64_t size;
  Array master, grad, first, second, copy;
  int64_t follow_copy;  // the copy is the user's parameter: where it was changed, it replaces the master
  int64_t seed;         // for rounding 16-bit moments
  float grad_scale;     // unscales and clips the gradient
  float l2;             // the share of the weight that is added to the gradient
  float keep;           // the share of the weight that decay leaves
  float beta1, rest1;   // rest1 is 1 - beta1, taken in double precision
  float beta2, rest2;
  float step_size;     // the learning rate, with the first moment's bias correction
  float second_scale;  // the bias correction of the second moment's square root
  float eps;
};

namespace {

#define INLINE inline __attribute__((always_inline))
constexpr int64_t kChunk = 1 << 16;  // elements that a thread takes at a time

namespace portable {
constexpr int Width = 4;
#include "optimizer_loop.h"
}  // namespace portable

#if defined(__x86_64__) && !defined(__clang__)
#define HAS_X86_PATHS
#pragma GCC push_options
#pragma GCC target("avx2,fma")
namespace avx2 {
constexpr int Width = 8;
#include "optimizer_loop.h"
}  // namespace avx2
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
namespace avx512 {
constexpr int Width = 16;
#include "optimizer_loop.h"
}  // namespace avx512
#pragma GCC pop_options
constexpr decltype(&portable::run) kPaths[] = {portable::run, avx2::run, avx512::run};
#else
constexpr decltype(&portable::run) kPaths[] = {portable::run};
#endif

}  // namespace

EXPORT int64_t optimizer_best_path() {
#ifdef HAS_X86_PATHS
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    return kAvx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2;
#endif
  return kPortable;
}

// Applies the updates. For those without a master it returns the sum of the squared gradients instead,
// added in an order that does not depend on the number of threads.
EXPORT double optimizer_run(const Update* updates, int64_t count, int64_t path, int64_t threads) {
  std::vector<int64_t> first_chunks(count);  // the chunks of all tensors are numbered in one sequence
  int64_t chunks = 0;
  for (int64_t tensor = 0; tensor < count; ++tensor) {
    first_chunks[tensor] = chunks;
    chunks += (updates[tensor].size + kChunk - 1) / kChunk;
  }
  std::vector<double> sums(chunks);
#pragma omp parallel for num_threads(threads) schedule(dynamic, 4) if (chunks > 4)
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const auto next_tensor = std::upper_bound(first_chunks.begin(), first_chunks.end(), chunk);
    const int64_t tensor = next_tensor - first_chunks.begin() - 1;
    const int64_t start = (chunk - first_chunks[tensor]) * kChunk;
    const int64_t stop = std::min(start + kChunk, updates[tensor].size);
    sums[chunk] = kPaths[path](updates[tensor], start, stop);
  }
  double total = 0;
  for (double sum : sums) total += sum;
  return total;
}
