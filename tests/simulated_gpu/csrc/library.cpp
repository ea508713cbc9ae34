// Registers the device with torch, and offers Python the rest. It is one unit, since torch's headers are slow to read.
#include "attention_choice.h"
#include "device.h"
#include "kernels.h"

using namespace simulated;

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
namespace at {
using CUDAHooks = simulated::Hooks;
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_op>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("_fused_sdp_choice", &choose_attention);
  library.impl("record_stream",
               [](at::Tensor& tensor, c10::Stream stream) { hold_for_stream(tensor.storage().data(), id_of(stream)); });
}

TORCH_LIBRARY_FRAGMENT(simulated_gpu, library) {
  library.def("default_generator", [](int64_t device) { return default_generator(device); });
}

namespace {

thread_local std::string reply;
thread_local std::optional<Launch> raw_launch;

// No exception may pass through ctypes, so each function that can fail returns the message, or null.
template <class Action>
const char* error_of(Action&& action) {
  try {
    action();
    return nullptr;
  } catch (const c10::Error& error) {
    reply = error.what_without_backtrace();
  } catch (const std::exception& error) {
    reply = error.what();
  }
  return reply.c_str();
}

}  // namespace

extern "C" {

int device_count() { return kDevices; }
int is_capturing() { return capturing != nullptr; }
int get_sync_debug_mode() { return static_cast<int>(sync_debug_mode); }
void set_sync_debug_mode(int mode) { sync_debug_mode = static_cast<SyncDebugMode>(mode); }
int get_device() { return current_device; }

const char* select_device(int device) {
  return error_of([&] { current_device = index_of({c10::kCUDA, static_cast<c10::DeviceIndex>(device)}); });
}

const char* take_faults() { return (reply = collect_faults()).c_str(); }

const char* register_device() {
  return error_of([] {
    register_kernels();
    c10::SetAllocator(c10::kCUDA, new simulated::Allocator);
    at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);
    at::globalContext().lazyInitDevice(c10::kCUDA);
  });
}

const char* wrap_process_group(const char* name, int is_nccl) {
  return error_of([&] { wrap_backend(name, is_nccl); });
}

const char* wait_for_stream_of_device(int device) {
  return error_of([&] { synchronize(current_streams.at(device)); });
}

// A kernel that works on raw addresses, and then reports each of its loads and stores.
const char* begin_kernel(const char* name) {
  return error_of([&] {
    TORCH_CHECK(!capturing, "the simulated GPU cannot capture ", name, " in a graph");
    raw_launch = launch_on(current_streams[current_device], name);
  });
}

const char* kernel_uses(char* begin, char* end, int writes) {
  return error_of([&] {
    auto block = block_at(begin);
    bool is_on_device = block && !block->is_pinned() && streams[*block->home].device == current_device;
    if (is_on_device && block->span.covers({begin, end})) {
      use({begin, end}, writes, *raw_launch);
    } else {
      note_fault("illegal memory access: ", raw_launch->name, " leaves the tensors of cuda:", current_device);
    }
    raise_new_faults();
  });
}

const char* begin_capture(Graph** graph) {
  return error_of([&] {
    StreamId stream = current_streams[current_device];
    TORCH_CHECK(stream >= kDevices, "CUDA graphs must be captured on a non-default stream.");
    TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing");
    capturing = *graph = new Graph(stream);
  });
}

const char* end_capture() {
  return error_of([] { std::exchange(capturing, nullptr)->end_capture(); });
}

const char* replay_graph(Graph* graph) {
  return error_of([&] { graph->replay(); });
}

void delete_graph(Graph* graph) { delete graph; }
}
