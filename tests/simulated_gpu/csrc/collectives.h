// Collectives on device tensors. gloo carries the bytes, under the rules of ProcessGroupNCCL.
//
// An asynchronous collective waits for the current stream, and runs on its group's own. Its handle keeps the tensors
// until `wait`, which makes the stream that is current then wait, and not the host.
#pragma once

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "work.h"

namespace simulated {

using Tensors = std::vector<at::Tensor>;
using Handle = c10::intrusive_ptr<c10d::Work>;

// gloo's work for one collective. It must be waited for exactly once: a reduce-scatter only then stores its result.
struct Transfer {
  Launch launch;
  std::vector<Span> spans;
  Handle work;
};
inline auto& unfinished_transfers = *new std::list<Transfer>;

// The host really waits here. No clock moves, since a GPU's host would not.
inline void finish_transfers(const std::function<bool(const Transfer&)>& is_needed) {
  std::vector<Handle> needed;
  {
    Lock lock(bookkeeping);
    for (const Transfer& transfer : unfinished_transfers) {
      if (is_needed(transfer)) needed.push_back(transfer.work);
    }
    unfinished_transfers.remove_if(is_needed);
  }
  for (const Handle& work : needed) work->wait();
}

class Collective : public c10d::Work {
 public:
  Collective(const Launch& launch, Tensors inputs, Tensors outputs)
      : name_(launch.name), stream_(launch.stream), ended_(record_event(stream_)), inputs_(std::move(inputs)),
        outputs_(std::move(outputs)) {}

  // NCCL's watchdog would keep the tensors until the collective has ended. But they are then held for an unknown time,
  // and the next collective of another group may overtake this one.
  ~Collective() override {
    if (was_awaited_) return;
    note_fault("dropped collective: nothing has waited for ", name_);
    for (const Tensors& tensors : {inputs_, outputs_}) {
      for (const at::Tensor& tensor : tensors) hold_for_stream(span_of(tensor).begin, stream_);
    }
  }

  bool wait(std::chrono::milliseconds = kNoTimeout) override {
    finish();
    wait_event(current_streams[streams[stream_].device], ended_);
    was_awaited_ = true;
    inputs_.clear();
    return true;
  }

  bool isCompleted() override {
    finish();
    host_waits_for(ended_);
    was_awaited_ = true;
    return true;
  }

  void synchronize() override { wait(); }
  Tensors result() override { return outputs_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  void finish() {
    finish_transfers([&](const Transfer& transfer) { return transfer.launch.ended_by(ended_); });
  }

  std::string name_;
  StreamId stream_;
  Clock ended_;
  Tensors inputs_, outputs_;
  bool was_awaited_ = false;
};

class DeviceBackend : public c10d::Backend {
 public:
  DeviceBackend(c10::intrusive_ptr<Backend> gloo, bool is_nccl)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)), is_nccl_(is_nccl) {}

  const std::string getBackendName() const override { return is_nccl_ ? "nccl" : "gloo"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    bool is_root = options.rootRank == rank_;
    return start("broadcast", options, is_root ? tensors : Tensors(), is_root ? Tensors() : tensors,
                 [=](Backend& gloo, Tensors& in, Tensors& out) { return gloo.broadcast(is_root ? in : out, options); });
  }

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start("all_reduce", options, {}, tensors,
                 [=](Backend& gloo, Tensors&, Tensors& out) { return gloo.allreduce(out, options); });
  }

  Handle allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return start("all_reduce", options, {}, tensors,
                 [=](Backend& gloo, Tensors&, Tensors& out) { return gloo.allreduce_coalesced(out, options); });
  }

  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return start("reduce", options, {}, tensors,
                 [=](Backend& gloo, Tensors&, Tensors& out) { return gloo.reduce(out, options); });
  }

  Handle allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return start("all_gather", options, inputs, outputs.at(0), [=](Backend& gloo, Tensors& in, Tensors& out) {
      std::vector<Tensors> lists = {out};
      return gloo.allgather(lists, in, options);
    }, Listed::kOutputs);
  }

  Handle gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return start("gather", options, inputs, only(outputs), [=](Backend& gloo, Tensors& in, Tensors& out) {
      std::vector<Tensors> lists(!out.empty(), out);
      return gloo.gather(lists, in, options);
    });
  }

  Handle scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    return start("scatter", options, only(inputs), outputs, [=](Backend& gloo, Tensors& in, Tensors& out) {
      std::vector<Tensors> lists(!in.empty(), in);
      return gloo.scatter(out, lists, options);
    });
  }

  Handle reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                        const c10d::ReduceScatterOptions& options) override {
    return start("reduce_scatter", options, inputs.at(0), outputs, [=](Backend& gloo, Tensors& in, Tensors& out) {
      std::vector<Tensors> lists = {in};
      return gloo.reduce_scatter(out, lists, options);
    }, Listed::kInputs);
  }

  Handle _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs = {output}, inputs = {input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    require_one_part_each(outputs, inputs);
    return start("all_gather", options, inputs, outputs, [=](Backend& gloo, Tensors& in, Tensors& out) {
      return gloo.allgather_into_tensor_coalesced(flatten(out), flatten(in), options);
    });
  }

  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    Tensors outputs = {output}, inputs = {input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override {
    require_one_part_each(inputs, outputs);
    return start("reduce_scatter", options, inputs, outputs, [=](Backend& gloo, Tensors& in, Tensors& out) {
      return gloo.reduce_scatter_tensor_coalesced(flatten(out), flatten(in), options);
    });
  }

  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& received,
                       std::vector<int64_t>& sent, const c10d::AllToAllOptions& options) override {
    return start("all_to_all", options, {input}, {output}, [=](Backend& gloo, Tensors& in, Tensors& out) mutable {
      return gloo.alltoall_base(out[0], in[0], received, sent, options);
    });
  }

  // NCCL has no tags.
  Handle send(Tensors& tensors, int peer, int) override {
    return start("send", WithPeer{peer}, tensors, {},
                 [=](Backend& gloo, Tensors& in, Tensors&) { return gloo.send(in, peer, 0); });
  }

  Handle recv(Tensors& tensors, int peer, int) override {
    return start("recv", WithPeer{peer}, {}, tensors,
                 [=](Backend& gloo, Tensors&, Tensors& out) { return gloo.recv(out, peer, 0); });
  }

  Handle barrier(const c10d::BarrierOptions& options) override {
    if (is_nccl_) host_waits_for(record_event(current_streams[current_device]));
    return gloo_->barrier(options);
  }

 private:
  using Carry = std::function<Handle(Backend& gloo, Tensors& inputs, Tensors& outputs)>;
  enum class Listed { kNeither, kInputs, kOutputs };  // NCCL copies these, so they may have any strides
  static constexpr int kAllRanks = -1;
  struct WithPeer {
    int peer;
  };

  static Tensors only(const std::vector<Tensors>& lists) { return lists.empty() ? Tensors() : lists[0]; }

  static Tensors& flatten(Tensors& tensors) {
    for (at::Tensor& tensor : tensors) tensor = tensor.as_strided({tensor.numel()}, {1});
    return tensors;
  }

  void require_one_part_each(const Tensors& wholes, const Tensors& parts) const {
    for (size_t i = 0; i < wholes.size(); i++) {
      TORCH_CHECK_TYPE(wholes[i].dtype() == parts[i].dtype(), "output tensor must have the same type as input tensor");
      TORCH_CHECK_VALUE(wholes[i].numel() == parts[i].numel() * size_, "one tensor must be world_size times the other");
    }
  }

  void require_fit(const Tensors& tensors, bool may_be_strided) {
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK_VALUE(tensor.is_cuda(), "Tensors must be CUDA and dense");
      if (!is_nccl_) continue;
      TORCH_CHECK_VALUE(may_be_strided || tensor.is_contiguous(tensor.suggest_memory_format()),
                        "Tensors must be contiguous");
      TORCH_CHECK_TYPE(tensor.scalar_type() != c10::kShort && !c10::isBarebonesUnsignedType(tensor.scalar_type()),
                       "Input tensor data type is not supported for NCCL process group: ", tensor.scalar_type());
      TORCH_CHECK(device_.value_or(tensor.get_device()) == tensor.get_device(), "This rank has used two GPUs in a group");
      device_ = tensor.get_device();
    }
  }

  template <class Settings>
  Handle start(const char* name, const Settings& options, const Tensors& inputs, const Tensors& outputs, Carry carry,
               Listed listed = Listed::kNeither) {
    require_fit(inputs, listed == Listed::kInputs);
    require_fit(outputs, listed == Listed::kOutputs);
    int device = (inputs.empty() ? outputs : inputs)[0].get_device();
    StreamId stream = current_streams[device];
    if constexpr (requires { options.reduceOp; }) {
      using Op = c10d::ReduceOp;
      bool is_bitwise = options.reduceOp == Op::BAND || options.reduceOp == Op::BOR || options.reduceOp == Op::BXOR;
      TORCH_CHECK_VALUE(!is_nccl_ || !is_bitwise, "Cannot use a bitwise ReduceOp with NCCL");
    }
    if constexpr (requires { options.peer; }) {
      TORCH_CHECK(is_nccl_, "gloo cannot send or receive CUDA tensors");
      stream = own_stream(device, options.peer);
    } else if (options.asyncOp) {
      stream = own_stream(device, kAllRanks);
    }
    TORCH_CHECK(is_nccl_ || !capturing, "CUDA error: operation not permitted when stream is capturing");
    wait_event(stream, record_event(current_streams[device]));
    return run(launch_on(stream, name), inputs, outputs, std::move(carry));
  }

  Handle run(const Launch& launch, const Tensors& inputs, const Tensors& outputs, Carry carry) {
    std::vector<Span> spans;
    auto on_host = [&](const Tensors& tensors, bool writes) {
      Tensors aliases;
      for (const at::Tensor& tensor : tensors) {
        spans.push_back(span_of(tensor));
        use(spans.back(), writes, launch);
        aliases.push_back(host_alias(tensor));
      }
      return aliases;
    };
    auto begin = [gloo = gloo_, carry, in = on_host(inputs, false), out = on_host(outputs, true)] {
      Tensors sent = in, received = out;
      return carry(*gloo, sent, received);
    };
    raise_new_faults();
    finish_transfers([&](const Transfer& earlier) {  // gloo would run the two side by side
      auto overlap = [](const Span& one, const Span& other) { return one.overlaps(other); };
      return std::ranges::find_first_of(spans, earlier.spans, overlap) != spans.end();
    });
    Transfer transfer = {launch, spans, begin()};
    {
      Lock lock(bookkeeping);
      unfinished_transfers.push_back(transfer);
    }
    if (capturing) capturing->add_step([begin] { begin()->wait(); });
    auto collective = c10::make_intrusive<Collective>(launch, inputs, outputs);
    if (launch.stream == current_streams[streams[launch.stream].device]) collective->wait();
    return collective;
  }

  StreamId own_stream(int device, int peer) {
    auto [place, is_new] = streams_.try_emplace({device, peer});
    if (is_new) place->second = new_stream(device, "a stream of " + getBackendName());
    return place->second;
  }

  c10::intrusive_ptr<Backend> gloo_;
  bool is_nccl_;
  std::optional<int> device_;
  std::map<std::pair<int, int>, StreamId> streams_;
};

inline void wrap_backend(const std::string& group_name, bool is_nccl) {
  using Type = c10d::ProcessGroup::BackendType;
  auto group = c10d::resolve_process_group(group_name);
  c10::intrusive_ptr<c10d::Backend> backend = c10::make_intrusive<DeviceBackend>(group->getBackend(c10::kCUDA), is_nccl);
  group->setBackend(c10::kCUDA, is_nccl ? Type::NCCL : Type::CUSTOM, backend);
}

}  // namespace simulated
