"""Write reference.md from the signatures and docstrings of autotp's public names.

make reference
"""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import autotp

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

This page lists every public name of autotp. `make reference` writes it from the signatures and the docstrings, so
change those and not this page. The [glossary](glossary.md) explains the words.

`autotp.__version__` is the version of the package, as text."""

# The title of each section, the page that explains its subject, and its names.
SECTIONS = [
    ("Making a model parallel", "interface.md", "compile shard from_pretrained topology Topology check CheckResult"),
    ("The training loop", "zero.md", "sampler no_sync loss_denominator step_status StepStatus Zero Precision"),
    ("Optimizers and offload", "optimizers.md", "Adam AdamW Lion ZenFlow Offload"),
    ("Checkpoints", "checkpoints.md", "save load"),
    (
        "Parameters, gradients and optimizer state",
        "outside.md",
        "whole clip_grad_norm_ get_full_param get_full_grad get_full_state set_full_param set_full_grad set_full_state "
        "get_local_param get_local_grad get_local_state set_local_param set_local_grad set_local_state",
    ),
    ("Trainers", "trainer.md", "trainer accelerator strategy"),
    ("DeepSpeed's interface", "deepspeed.md", "initialize Engine"),
    ("Plans and costs", "plans.md", "plan Plan cost Cost"),
    ("Rules", "rules.md", "register_rule check_rule"),
    (
        "Errors and warnings",
        "troubleshooting.md",
        "UsageError NonFiniteError SlowPathWarning ShardWarning SkippedStepWarning",
    ),
]

# The members that are meant for users. Python does not tell them from those that autotp's own modules call.
MEMBERS = {
    "Adam": "step load_state_dict",
    "CheckResult": "ok mismatches",
    "Cost": "memory weights traffic at",
    "Engine": (
        "forward backward scale step no_sync is_gradient_accumulation_boundary set_gradient_accumulation_boundary "
        "skipped_steps was_step_applied get_lr get_global_grad_norm save_checkpoint load_checkpoint save_16bit_model "
        "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping "
        "zero_optimization zero_optimization_stage fp16_enabled bfloat16_enabled set_train_batch_size "
        "set_train_micro_batch_size"
    ),
    "Plan": "share collectives to_json from_json save load",
}
ONLY_RETURNED = ("CheckResult", "Cost", "Engine", "Plan", "StepStatus", "Topology")  # users never call these


def call_of(name: str, function: Any) -> str:
    """The signature, without annotations: many of them name private types."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"


def markdown(docstring: str) -> str:
    text = re.sub(r":(?:func|class|meth):`(?:autotp\.)?([\w.]+)`", r"`\1`", docstring).replace("``", "`")
    text = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text)
    return "\n\n".join(arguments(part) if part.startswith("Args:") else part for part in text.split("\n\n"))


def arguments(paragraph: str) -> str:
    """A docstring's ``Args:`` as a list."""
    entries = re.split(r"\n(?=\S)", textwrap.dedent(paragraph.removeprefix("Args:\n")))
    lines = []
    for entry in entries:
        names, _, meaning = entry.partition(": ")
        quoted = ", ".join(f"`{name}`" for name in names.split(", "))
        lines.append(f"- {quoted}: {' '.join(meaning.split())}")
    return "\n".join(lines)


def member(cls: type, name: str) -> str:
    value = getattr(cls, name)
    heading = name if isinstance(value, property) else call_of(name, value)
    meaning = " ".join(markdown(value.__doc__ or "").split())
    return f"- `{heading}`: {meaning}" if meaning else f"- `{heading}`"


def entry(name: str) -> list[str]:
    value = getattr(autotp, name)
    parts = [f"### `{name}`"]
    if inspect.isclass(value) and issubclass(value, Exception):
        parts.append(f"A subclass of {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}.")
    elif name not in ONLY_RETURNED:
        call = textwrap.fill(call_of(f"autotp.{name}", value), 100, subsequent_indent="    ")
        parts.append(f"```text\n{call}\n```")
    docstring = inspect.cleandoc(value.__doc__)
    if name == "shard":  # its docstring ends with the same long list as compile's
        docstring = docstring.partition("Args:")[0] + "Its arguments are those of [`compile`](#compile)."
    parts.append(markdown(docstring))
    if name in ONLY_RETURNED and dataclasses.is_dataclass(value):
        parts.append(f"Its fields are {', '.join(f'`{field.name}`' for field in dataclasses.fields(value))}.")
    if name in MEMBERS:
        parts.append("Its members:\n\n" + "\n".join(member(value, each) for each in MEMBERS[name].split()))
    return parts


def text() -> str:
    listed = [name for _, _, names in SECTIONS for name in names.split()]
    if differing := set(listed) ^ set(autotp.__all__):
        raise ValueError(f"SECTIONS in {Path(__file__).name} and autotp.__all__ differ in {sorted(differing)}")
    parts = [INTRODUCTION]
    for title, page, names in SECTIONS:
        parts += [f"## {title}", f"[{page}]({page}) explains these."]
        parts += [part for name in names.split() for part in entry(name)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
