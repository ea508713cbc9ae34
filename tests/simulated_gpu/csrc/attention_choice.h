// Which attention kernel an H100 takes, by the conditions of torch's sdp_utils.cpp.
// torch's own scaled_dot_product_attention then prepares the arguments for that kernel.
#pragma once

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/native/transformers/sdp_utils_cpp.h>

namespace simulated {

inline bool is_half(const at::Tensor& tensor) {
  return tensor.scalar_type() == c10::kHalf || tensor.scalar_type() == c10::kBFloat16;
}

inline bool fits_a_fused_kernel(const sdp::sdp_params& call) {
  return sdp::check_tensor_shapes(call, false) && sdp::check_nonzero_sequence_lengths_dense(call, false) &&
         sdp::check_last_dim_stride_equals_1_dense<false>(call, false) &&
         call.query.sym_size(3) == call.key.sym_size(3);
}

inline bool fits_cudnn(const sdp::sdp_params& call) {
  auto fits = [](const c10::SymInt& width) { return width <= 128 && width % 8 == 0; };
  bool drops_from_one_query = call.dropout != 0 && call.query.sym_size(2) == 1;
  return is_half(call.query) && sdp::check_attn_mask_shape(call, false) &&
         sdp::check_batch_size_and_num_heads_dense<true, false>(call, false) && fits(call.query.sym_size(3)) &&
         fits(call.value.sym_size(3)) && call.key.sym_size(2) != 1 && !drops_from_one_query &&
         !at::globalContext().deterministicAlgorithms();
}

inline bool fits_flash(const sdp::sdp_params& call) {
  return is_half(call.query) && !call.attn_mask && sdp::check_batch_size_and_num_heads_dense<true>(call, false) &&
         call.query.sym_size(3) == call.value.sym_size(3) && call.query.sym_size(3) <= 256 &&
         (!call.is_causal || call.query.sym_size(2) == call.key.sym_size(2));
}

inline bool fits_efficient(const sdp::sdp_params& call) {
  int64_t alignment = is_half(call.query) ? 8 : 4;
  return (is_half(call.query) || call.query.scalar_type() == c10::kFloat) &&
         sdp::check_batch_size_and_num_heads_dense<false>(call, false) && call.query.sym_size(3) % alignment == 0 &&
         call.value.sym_size(3) % alignment == 0;
}

inline int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                                std::optional<double>, bool enable_gqa) {
  using Kernel = at::SDPBackend;
  sdp::sdp_params call{query, key, value, mask && mask->defined() ? mask : std::nullopt, dropout, is_causal, enable_gqa};
  at::Context& settings = at::globalContext();
  bool can_fuse = fits_a_fused_kernel(call);
  for (Kernel kernel : settings.sDPPriorityOrder()) {
    if ((kernel == Kernel::cudnn_attention && settings.userEnabledCuDNNSDP() && can_fuse && fits_cudnn(call)) ||
        (kernel == Kernel::flash_attention && settings.userEnabledFlashSDP() && can_fuse && fits_flash(call)) ||
        (kernel == Kernel::efficient_attention && settings.userEnabledMemEfficientSDP() && can_fuse &&
         fits_efficient(call)) ||
        (kernel == Kernel::math && settings.userEnabledMathSDP())) {
      return static_cast<int64_t>(kernel);
    }
  }
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

}  // namespace simulated
