// A CUDA generator is a seed and an offset. Each random kernel draws from the CPU's generator, seeded with both.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "streams.h"

namespace simulated {

class Generator : public c10::GeneratorImpl {
 public:
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  explicit Generator(int device, std::shared_ptr<State> state = std::make_shared<State>())
      : GeneratorImpl(c10::Device(c10::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        state_(std::move(state)) {}

  void set_current_seed(uint64_t seed) override { *state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_->seed; }
  uint64_t get_offset() const override { return state_->offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state_->offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_->seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({static_cast<int64_t>(sizeof(State))}, c10::kByte);
    std::memcpy(bytes.data_ptr(), state_.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(state_.get(), bytes.data(), sizeof(State));
  }

  // These two share the state, where the two above copy it.
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device_.index(), state_);
  }

  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state_ = dynamic_cast<Generator&>(*other).state_;
  }

 private:
  Generator* clone_impl() const override { return new Generator(device_.index(), std::make_shared<State>(*state_)); }

  std::shared_ptr<State> state_;
};

inline const at::Generator& default_generator(int device) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int index = 0; index < kDevices; index++) all->push_back(at::make_generator<Generator>(index));
    return all;
  }();
  return generators[device];
}

// While this lives, the CPU's generator draws a CUDA generator's numbers. Its own are not disturbed.
class DrawingFrom {
 public:
  explicit DrawingFrom(at::Generator generator) : generator_(std::move(generator)), saved_(host_.get_state()) {
    uint64_t mixed = (generator_.current_seed() + generator_.get_offset() * 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9;
    host_.set_current_seed(mixed >> 32);  // the CPU's generator reads 32 bits
  }

  ~DrawingFrom() {
    bool has_drawn = host_.get<at::CPUGeneratorImpl>()->engine().data().next_ != 0;
    if (has_drawn) generator_.set_offset(generator_.get_offset() + 4);
    host_.set_state(saved_);
  }

 private:
  at::Generator host_ = at::detail::getDefaultCPUGenerator();
  at::Generator generator_;
  at::Tensor saved_;
};

}  // namespace simulated
