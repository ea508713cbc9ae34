"""Which GPU tests CI runs on the simulated device, and which it cannot serve. Each is named by how its id begins."""

QUICK = [
    "tests/api/test_gpu_ranks.py::test_gradients[llama uncompiled]",
    "tests/api/test_gpu_ranks.py::test_short_rows_under_cp[FLASH]",
    "tests/api/test_gpu_programs.py::test_the_command_trains_a_pretrained_model",
    "tests/api/test_gpu_programs.py::test_tokens_come_from_a_cuda_graph[uncompiled]",
    "tests/api/test_gpu_programs.py::test_generation_that_gathers_each_weight_anew",
    "tests/api/test_gpu_programs.py::test_a_scripts_own_loss_in_bfloat16_under_offload",
    "tests/api/test_streams.py",
    "tests/frontends/test_trl_on_gpus.py::test_offloaded_weights_go_to_vllm_from_the_gpu[merged]",
    "tests/serving/test_lone_reads.py::test_one_rank_reads_on_a_gpu[offload]",
    "tests/simulation/",
]

_TOO_LARGE = "its tensors have gigabytes, which Triton's interpreter would take hours over"
NEEDS_A_REAL_GPU = {
    "tests/core/test_endings.py::test_a_rank_that_fails": "NCCL's own shutdown is what it tests",
    "tests/core/test_endings.py::test_a_h": "it tests NCCL's own watchdog and flight recorder",
    "tests/passes/test_gpu_kernels.py::test_flex_attention": "FlexAttention is a Triton kernel that Inductor writes",
    "tests/passes/test_gpu_kernels.py::test_linear_attention": "it runs the kernels of flash-linear-attention",
    "tests/runtime/test_loss_kernels.py::test_real_sizes": _TOO_LARGE,
    "tests/runtime/test_loss_kernels.py::test_a_chunk_may_have_more_than_2_to_the_31_logits": _TOO_LARGE,
    "tests/runtime/test_loss_on_one_device.py::test_a_rank_of_llama_3": _TOO_LARGE,
}


def is_quick(test):
    return test.startswith(tuple(QUICK))


def reason_to_skip(test):
    return next((reason for start, reason in NEEDS_A_REAL_GPU.items() if test.startswith(start)), None)
