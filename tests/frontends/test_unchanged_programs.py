"""Scripts without a word of autotp train, evaluate, save, resume and save again with one process's numbers."""

import json
import shutil

import programs
import pytest
import torch
import transformers
from marks import slow
from safetensors.torch import load_file
from stored import ROOT
from testbed import compare
from testbed.models import make_tokenizer

EXAMPLES = ROOT / "examples" / "unchanged"
SETTINGS = {"tp": {"tp": 2}, "stage 3": {"zero": 3}}


def llama(folder):
    compare.build("llama", vocab=129)[0].bfloat16().save_pretrained(folder)  # so that loading it in float32 casts
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    tokenizer.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained


def bert(folder):
    import sentence_transformers

    compare.build("bert", vocab=129)[0].bert.save_pretrained(folder)
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "~"
    tokenizer.save_pretrained(folder)
    sentence_transformers.SentenceTransformer(str(folder)).save(str(folder), create_model_card=False)
    return lambda path: sentence_transformers.SentenceTransformer(str(path))


def unet(folder):
    import diffusers

    blocks = {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "layers_per_block": 1}
    blocks["up_block_types"] = ["UpBlock2D", "CrossAttnUpBlock2D"]
    sizes = {"block_out_channels": [8, 16], "cross_attention_dim": 8, "norm_num_groups": 4, "attention_head_dim": 2}
    model = diffusers.UNet2DConditionModel(sample_size=8, **blocks, **sizes)
    model.save_pretrained(folder)

    def load(path):
        if (path / "config.json").exists():
            return type(model).from_pretrained(path)
        model.load_lora_adapter(path, prefix=None, weight_name="pytorch_lora_weights.safetensors")
        return model.peft_config

    return load


PROGRAMS = {
    "Trainer": (llama, ["with_trainer.py", "model"], []),
    "Accelerate": (llama, ["with_accelerate.py", "model"], []),
    "Lightning": (llama, ["with_lightning.py", "model"], []),
    "sentence-transformers": (bert, ["sentence_pairs.py", "model"], []),
    "diffusers": (unet, ["diffusion.py", "model"], []),
    "diffusers with LoRA": (unet, ["diffusion.py", "model"], ["lora"]),
    "from scratch": (lambda _: bool, ["from_scratch.py", "8"], []),
}
IN_CI = {("Trainer", "stage 3"), ("Lightning", "tp"), ("sentence-transformers", "tp"), ("from scratch", "tp")}
CASES = [(name, setting) for name in PROGRAMS for setting in SETTINGS]
CASES += [(name, "pp") for name in ("Trainer", "Accelerate", "Lightning")]


def outcome(folder):
    [weights] = (folder / "final").glob("*.safetensors")
    return load_file(weights), json.loads((folder / "result.json").read_text())


def test_no_example_names_autotp():
    assert not [path.name for path in EXAMPLES.glob("*.*") if "autotp" in path.read_text()]


@pytest.mark.parametrize(("name", "setting"), [case if case in IN_CI else slow(*case) for case in CASES])
def test_a_script_follows_one_process(tmp_path, name, setting):
    make_model, (file, model), words = PROGRAMS[name]
    load = make_model(tmp_path / "model")
    programs.run([EXAMPLES / file, model, "plain", *words], tmp_path)
    for resume in ([], ["resume"]):
        printed = programs.run(
            [EXAMPLES / file, model, "ours", *words, *resume], tmp_path, SETTINGS.get(setting, {"pp": 2})
        )
        assert "autotp: took over" in printed and "Warning: autotp" not in printed, printed
        torch.testing.assert_close(outcome(tmp_path / "ours"), outcome(tmp_path / "plain"), rtol=2e-4, atol=2e-5)
        assert load(tmp_path / "ours" / "final") or resume
        programs.forget(tmp_path / "ours" / "final", tmp_path / "ours" / "result.json")


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_trls_command_line(tmp_path, setting):
    load = llama(tmp_path / "model")
    (tmp_path / "chats").mkdir()
    for split, numbers in (("train", range(16)), ("test", range(16, 21))):
        turns = [[("user", f"{n} times {n}?"), ("assistant", "it is " * (n % 3) + str(n * n))] for n in numbers]
        chats = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
        (tmp_path / "chats" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, chats)))
    shutil.copy(EXAMPLES / "sft.yaml", tmp_path)
    arguments = ["--config", "sft.yaml", "--model_name_or_path", "model", "--dtype", "float32"]

    def result():
        *_, evaluated = json.loads((tmp_path / "sft/checkpoint-4/trainer_state.json").read_text())["log_history"]
        found = load(tmp_path / "sft").state_dict(), evaluated["eval_loss"]
        programs.forget(tmp_path / "sft/checkpoint-4", tmp_path / "sft/model.safetensors")
        return found

    programs.run(["-m", "trl.scripts.sft", *arguments], tmp_path)
    expected = result()
    arguments += ["--per_device_train_batch_size", 4 if setting == "tp" else 2]
    for program in (
        ["-m", "trl.cli.main", "sft"],
        ["-m", "trl.scripts.sft", "--resume_from_checkpoint", "sft/checkpoint-2"],
    ):
        assert "took over SFTTrainer" in programs.run([*program, *arguments], tmp_path, SETTINGS[setting])
        torch.testing.assert_close(result(), expected, rtol=2e-4, atol=2e-5)
