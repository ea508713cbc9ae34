"""A Llama split by hand, in the ways that autotp is measured against."""

import importlib.util
import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, parallel
from torch.distributed.tensor.experimental import context_parallel
from transformers.distributed import DistributedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

SPLIT_SIZES = ("intermediate_size", "moe_intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")


def compile_blocks(model, **options):
    for block in model.model.layers:
        block.compile(**options)
    return model


def with_dtensor_plan(model, device_type, **compile_options):
    """torch's own tensor parallelism, with compiled blocks. Take its loss with ``dtensor_step``."""
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    plan = {f"model.layers.*.{name}": parallel.ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": parallel.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    plan["model.embed_tokens"] = parallel.RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = parallel.ColwiseParallel(use_local_output=False)
    mesh = dist.init_device_mesh(device_type, (dist.get_world_size(),))
    parallel.parallelize_module(model, mesh, plan, src_data_rank=None)
    # A compiled block cannot take a collective that is still pending, and the sum waits for it.
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: output + 0)
    return compile_blocks(model, **compile_options)


def dtensor_step(model, ids, mask=None, labels=None):
    """Forward and backward, with the loss on the vocabulary's pieces."""
    labels = F.pad((ids if labels is None else labels)[:, 1:], (0, 1), value=-100)
    with parallel.loss_parallel():
        loss = F.cross_entropy(model(ids, mask).logits.flatten(0, 1).float(), labels.flatten())
        loss.backward()
    return loss.full_tensor()


def loss_on_distinct_tokens(model, batch):
    """A plain Llama's loss. Only attention sees the rows, and the head sees only the positions that have a label."""
    ids, is_real = batch["input_ids"], batch["attention_mask"].bool()
    rows, length = ids.shape
    is_alike = (ids[:, None] == ids[None]).cummin(-1).values
    owners = is_alike.int().argmax(1) * length + torch.arange(length, device=ids.device)
    kept, stands_for = owners.where(is_real, owners[is_real][0]).flatten().unique(return_inverse=True)
    columns = torch.arange(length, device=ids.device)
    mask = ((columns[:, None] >= columns) & is_real[:, None, None]) | (columns[:, None] == columns)
    x = model.model.embed_tokens(ids.flatten()[kept])
    angles = model.model.rotary_emb(x, columns[None])
    for block in model.model.layers:
        attention, normed = block.self_attn, block.input_layernorm(x)
        query, key, value = (
            layer(normed).index_select(0, stands_for).view(rows, length, -1, attention.head_dim).transpose(1, 2)
            for layer in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        mixed = F.scaled_dot_product_attention(*apply_rotary_pos_emb(query, key, *angles), value, mask, enable_gqa=True)
        x = x + attention.o_proj(mixed.transpose(1, 2).reshape(rows * length, -1).index_select(0, kept))
        x = x + block.mlp(block.post_attention_layernorm(x))
    has_label = batch["labels"][:, 1:] != -100
    hidden = model.model.norm(x[stands_for.view(rows, length)[:, :-1][has_label]])
    return F.cross_entropy(model.lm_head(hidden).float(), batch["labels"][:, 1:][has_label])


def with_fsdp2(model, device_type):
    """With float32 masters and bfloat16 compute."""
    mesh = dist.init_device_mesh(device_type, (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def with_ulysses(model, compiles):
    """DeepSpeed's Ulysses over all ranks. Take its loss with ``ulysses_step``."""
    from deepspeed import comm
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    name = "ulysses"
    if name not in ALL_ATTENTION_FUNCTIONS:  # it takes the place of an implementation, in every model
        comm.init_distributed()
        ALL_ATTENTION_FUNCTIONS[name] = ALL_ATTENTION_FUNCTIONS["sdpa"]
        model.config._attn_implementation = name
        UlyssesSPAttentionHF.register_with_transformers(model, name, dist.get_world_size(), micro_batch_size=1)
        ALL_ATTENTION_FUNCTIONS[name] = torch.compiler.disable(ALL_ATTENTION_FUNCTIONS[name])
    model.config._attn_implementation = name
    return compile_blocks(model) if compiles else model


def ulysses_step(model, ids):
    """Forward and backward of this rank's part of the tokens. The loss is that of this part."""
    labels = F.pad(ids[:, 1:], (0, 1), value=-100)
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    ids, labels, positions = (x.chunk(dist.get_world_size(), 1)[dist.get_rank()] for x in (ids, labels, positions))
    loss = model(input_ids=ids, position_ids=positions, labels=labels, shift_labels=labels).loss
    loss.backward()
    return loss


def ring_step(model, ids, mesh):
    """As ``ulysses_step``, under torch's context parallelism."""
    labels = F.pad(ids[:, 1:], (0, 1), value=-100)
    ids, positions = ids.clone(), torch.arange(ids.shape[1], device=ids.device)[None]
    with context_parallel(mesh, buffers=[ids, labels, positions], buffer_seq_dims=[1, 1, 1]):
        unmasked = torch.ones_like(ids)  # or the jump in the positions would be taken for packed documents
        model(ids, unmasked, positions, labels=labels, shift_labels=labels).loss.backward()


def answer_own_counts():
    """Under the fake process group, have transformers' experts receive as many tokens as the rank sends."""
    if module := importlib.util.find_spec("transformers.distributed.expert_parallel"):
        importlib.import_module(module.name).all_to_all_single = lambda received, sent, group: received.copy_(sent)


def as_transformers_splits(model, **sizes):
    """It loads only from files."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        save_file(model.state_dict(), f"{folder}/model.safetensors")
        config = DistributedConfig(**sizes)
        return type(model).from_pretrained(folder, dtype=model.dtype, distributed_config=config).train()


def give_deepspeed_shared_memory():
    """On a CPU, send DeepSpeed's all-reduces through its shared-memory kernel. By itself only decoding uses that."""
    from deepspeed import comm

    if torch.cuda.is_available() or comm.all_reduce.__module__ == __name__:
        return
    comm.init_distributed()
    assert hasattr(torch.ops.deepspeed, "inference_all_reduce_"), "DeepSpeed could not build its shared-memory kernel"
    assert os.environ["LOCAL_SIZE"] == os.environ["WORLD_SIZE"], "the kernel needs all ranks on one host"
    stock = comm.all_reduce

    def all_reduce(tensor, op=comm.ReduceOp.SUM, group=None, async_op=False, **options):
        is_plain_sum = op == comm.ReduceOp.SUM and not async_op and dist.get_world_size(group) == dist.get_world_size()
        if not (is_plain_sum and tensor.dtype in (torch.float32, torch.bfloat16) and tensor.is_contiguous()):
            return stock(tensor, op, group, async_op, **options)
        comm.inference_all_reduce(tensor.detach(), group=group)

    comm.all_reduce = all_reduce


def one_ranks_sizes(sizes, tp):
    return sizes | {key: max(sizes[key] // tp, 1) for key in SPLIT_SIZES if key in sizes}


def with_all_reduces(model):
    """Megatron's four all-reduces a layer, for a model that was built at one rank's sizes."""
    for block in model.model.layers:
        for norm in (block.input_layernorm, block.post_attention_layernorm):
            norm.register_forward_hook(lambda module, args, output: _SumInBackward.apply(output))
        for last in (block.self_attn.o_proj, block.mlp.down_proj):
            last.register_forward_hook(lambda module, args, output: _SumInForward.apply(output))
    return model


def _summed(x):
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", dist.group.WORLD))


class _SumInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: _summed(grad))


class _SumInForward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: _summed(x))
    backward = staticmethod(lambda ctx, grad: grad)
