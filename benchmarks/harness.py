"""What the timing benchmarks share: ranks, the model, and turn-by-turn measurement."""

import functools
import gc
import importlib.metadata
import os
import platform
import shlex
import subprocess
import sys
import time
from pathlib import Path

import tables
import torch
import torch.distributed as dist
import transformers
from results import Results

from autotp.passes.torch_internals import has_own_memory


def start(processes):
    """Restart this script under torchrun, join the process group, and return this rank's device."""
    if "RANK" not in os.environ:
        environment = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // processes, 1)), **os.environ}
        environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), environment["PATH"]])  # for ninja
        environment["LOCAL_SIZE"] = str(processes)  # as DeepSpeed's launcher sets it, for its shared-memory all-reduce
        if not torch.cuda.is_available():
            environment["DS_ACCELERATOR"] = "cpu"
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
        sys.exit(subprocess.call([*launcher, "--local-addr=127.0.0.1", *sys.argv], env=environment))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpus >= processes else "gloo")
    return device


def model_arguments(parser):
    for name, default in {"layers": 4, "hidden": 1024, "mlp": 2816, "heads": 16, "kv-heads": 8, "vocab": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name, default in {"experts": 0, "rows": 2, "length": 256, "rounds": 21}.items():
        parser.add_argument(f"--{name}", type=int, default=default)


def llama(arguments, dtype):
    """With experts it is a Mixtral, in which a token's two are together as wide as the MLP."""
    sparse = functools.partial(transformers.MixtralConfig, num_local_experts=arguments.experts)
    config = (sparse if arguments.experts else transformers.LlamaConfig)(
        num_hidden_layers=arguments.layers,
        hidden_size=arguments.hidden,
        intermediate_size=arguments.mlp // (2 if arguments.experts else 1),
        num_attention_heads=arguments.heads,
        num_key_value_heads=arguments.kv_heads,
        vocab_size=arguments.vocab,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(dtype).train()


def race(contenders, rounds, device):
    """Milliseconds of the slowest rank. The contenders take turns, so that noise falls on all alike."""
    times = {name: [] for name in contenders}
    for turn in range(3 + rounds):
        for name, step in contenders.items():
            dist.all_reduce(torch.zeros(1))
            begin = time.perf_counter()
            step()
            if device.type == "cuda":
                torch.cuda.synchronize()
            elapsed = torch.tensor(time.perf_counter() - begin)
            dist.all_reduce(elapsed, dist.ReduceOp.MAX)
            if turn >= 3:
                times[name].append(1000 * elapsed.item())
    return times


def profile(step):
    with torch.profiler.profile() as recorded:
        for _ in range(10):
            step()
    say(recorded.key_averages().table(sort_by="self_cpu_time_total", row_limit=25))


def live_tensor_bytes():
    """The CPU memory of every tensor that Python can reach, with its gradient."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
    tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    tensors = [getattr(x, "_local_tensor", x) for x in tensors]
    storages = [x.untyped_storage() for x in tensors if has_own_memory(x) and x.is_cpu]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def peak_bytes(function):
    """The most that ``function`` adds to this process's resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    function()
    return resident("VmHWM") - before


def say(*lines):
    if dist.get_rank() == 0:
        print(*lines, sep="\n", flush=True)


def keep(name, figures, device="cpu"):
    """Write a run's raw figures to ``results/``, with what is needed to repeat it, and print their table."""
    if dist.is_initialized() and dist.get_rank() > 0:
        return
    device = torch.device(device)
    results = Results(shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]]), machine(device), figures)
    if not os.environ.get("REHEARSE"):  # the tiny sizes of ``make gpu REHEARSE=1`` would replace real figures
        results.write(f"{name}-{device.type}")
    print(tables.table_for(name)(results), results.machine, sep="\n", flush=True)


def machine(device):
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0].strip("\t :")
    if device.type == "cuda":
        processor = torch.cuda.get_device_name()
    else:
        instructions = torch.backends.cpu.get_cpu_capability()
        processor = f"{cpu or platform.machine()} with {instructions}, {len(os.sched_getaffinity(0))} cores"
    packages = [name for name in ("torch", "transformers", "deepspeed") if name in sys.modules]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return f"{processor}; {versions}"
    return f"{processor}, {dist.get_world_size()} ranks over {dist.get_backend()}; {versions}"
