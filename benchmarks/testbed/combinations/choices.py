"""All that a combination chooses. To sweep something new, declare it here.

The first value of each choice is its plainest, towards which a failure is shrunk. A value that is listed several
times is drawn that much more often.
"""

WITH_EXPERTS = ("mixtral", "qwen2_moe", "deepseek_v3")
FLOAT8 = ("tensorwise", "rowwise")
CAN_BE_DEEPER = ("llama", "gpt_bigcode", "mixtral", "bert", "t5")  # under pp these have four blocks
AXES = ("tp", "cp", "ep", "dp", "pp")

# The fields of ``Options``. ``building.options_of`` passes each value on, or what ``LONG_FORMS`` makes of it.
OPTIONS = {
    "tp": [1, 2, 4],
    "cp": [1, 2, 4],
    "ep": [1, 2, 4],
    "pp": [1, 1, 2],
    "micro_batches": [None, 1, 2],
    "schedule": [None, "1f1b", "interleaved", "zero-bubble"],
    "zero": [0, 1, 2, 3, 3],
    "dtype": [None, None, None, None, "bfloat16", "float16", *FLOAT8],
    "offload": [None, None, None, "optimizer", "parameters"],
    "plan": [None, None, None, "edited"],
    "example_inputs": [None, "a batch"],
    "inductor": [False, True],
    "exact_rng": [False, True],
    "sequence_parallel": [False, True],
    "chunks": [None, None, 2, 3],
    "async_tp": [None, None, True],
    "lazy_logits": [False, True],
    "recompute": [None, None, 0.3, 0.6, "all"],
    "compact_tokens": [None, True],
}
ZERO = {
    "group_size": [None, None, 1, 2],
    "buckets": [None, None, "small", "persistent", "reused"],
}
MODEL = {
    "model": ["llama", "llama", "gemma3_text", "gpt_bigcode", *WITH_EXPERTS, "bert", "t5", "lfm2", "bamba"],
    "heads": ["4 and 4", "2 and 1", "3 and 1", "5 and 5", "6 and 2", "6 and 3"],  # of queries, and of keys
    "vocabulary": [128, 61, 97],
    "width": [96, 50, 67],
    "experts": [4, 5],
    "tied": [False, True],
    "attention": ["sdpa", "sdpa", "eager"],
    "frozen": [None, None, "some", "the first half", "changing", "lora"],
    "checkpointing": [None, None, None, "plain", "reentrant"],
}
SCRIPT = {
    "entry": ["shard", "shard", "shard", "shard", "compile"],
    "dp": [1, 2, 4, 8],
    "loss": ["the model's", "the model's", "the script's"],
    "accumulation": [None, None, "plain", "no_sync"],
    "clipping": [False, True],
    "evaluation": [None, None, None, None, "no_grad", "inference_mode"],
}
DATA = {
    "rows": [1, 2, 3],
    "length": [16, 9, 13, 19],
    "lengths": ["same", "same", "same", "same", "changing", "one is short", "each rank's own"],
    "mask": [None, None, "right", "left", "packed"],
    "prompts": ["each row's own", "shared"],
    "unlabelled": [False, True],  # some rows have no label
}
CHOICES = OPTIONS | ZERO | MODEL | SCRIPT | DATA
PLAINEST = {name: values[0] for name, values in CHOICES.items()} | {"seed": 0}

# What no user can ask for. A rule's arguments are the choices that it is about.
RULES = [
    lambda ep, dp, cp: dp * cp % ep == 0,
    lambda ep, model: ep == 1 or model in WITH_EXPERTS,
    lambda pp, schedule, model: pp == 1 or schedule != "interleaved" or model in CAN_BE_DEEPER,
    lambda mask, model: mask != "packed" or model != "t5",
    lambda offload, zero: offload != "parameters" or zero == 3,
    lambda inductor, entry: entry == "compile" or not inductor,
    lambda dtype, entry: entry == "compile" or dtype not in FLOAT8,
]


def world_of(combination):
    return combination["tp"] * combination["cp"] * combination["dp"] * combination["pp"]


def unusual(combination):
    """The combination in short. ``PLAINEST | unusual(combination)`` gives it back."""
    return {name: value for name, value in combination.items() if value != PLAINEST[name]}
