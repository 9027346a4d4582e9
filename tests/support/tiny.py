"""Tiny random models with Qwen's traps, and a task that they can learn."""

import json
from pathlib import Path

import torch
import yaml
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from grpo_cli.commands.build import build_model
from grpo_cli.config.compose import compose
from grpo_cli.model.facts import read_model_facts
from grpo_cli.system.ranks import Ranks, choose_device

END_OF_TEXT, TURN_START, TURN_END, BOS = range(256, 260)
STOPS = [END_OF_TEXT, TURN_END]
VOCABULARY, NO_TEXT = 272, 270  # the output layer is wider than the tokenizer
IDLE = "train.needs_update=false"  # for a run whose rewards never vary, or that trains only its critic
CPU = Ranks(torch.device("cpu"))
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REWARDS = """
def starts_with_one(completions, **_):
    return [float(text.startswith("1")) for text in completions]
"""
OTHER_REWARDS = """
def compute_score(solution_str, ground_truth, **_):
    return float(solution_str.startswith(ground_truth))

def short(completion_ids, **_):
    return [1 / len(ids) for ids in completion_ids]
"""


def tokenizer(bos=False, template=True):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({symbol: place for place, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"])
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        bos_token="<s>" if bos else None,
        chat_template="{{ bos_token }}" * bos + TEMPLATE if template else None,
    )


def random_model(folder, kind, **changes):
    """Random, but leaning toward a few tokens, so that it stops by itself and is right some of the time."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    if kind == "qwen2":  # vLLM takes its head size from the hidden size
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    traps = {"vocab_size": VOCABULARY, "attention_dropout": 0.1, "eos_token_id": TURN_END, "bos_token_id": None}
    config = AutoConfig.for_model(kind, **sizes | traps | changes, initializer_range=0.08, tie_word_embeddings=False)
    model, words = AutoModelForCausalLM.from_config(config), tokenizer(bos=kind == "llama")
    with torch.no_grad():
        model.get_input_embeddings().weight.normal_(0, 0.5)[:, 0] = 4
        head = model.get_output_embeddings().weight
        head[:, 0] = -1
        head[[*words.encode("123 .", add_special_tokens=False), *STOPS, NO_TEXT], 0] = 1
    model.generation_config = GenerationConfig(
        eos_token_id=[TURN_END, END_OF_TEXT],
        do_sample=True,
        top_k=1,
        top_p=0.8,
        temperature=0.7,
        repetition_penalty=2.0,
    )
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


class Models:
    def __init__(self, root):
        self.root = root

    def __getitem__(self, kind):
        folder = self.root / kind
        return folder if folder.exists() else random_model(folder, kind)

    @property
    def teacher(self):
        """A model that likes the token 1, and so is better at the tiny task."""
        folder = self.root / "teacher"
        return folder if folder.exists() else variant(self["qwen2"], folder, likes=["1"], strength=2)


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path).absolute()


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def task_file(folder, model):
    (folder / "rewards.py").write_text(REWARDS)
    data = write_jsonl(folder / "task.jsonl", [{"question": f"Q{n}" + "?" * (n % 3), "answer": "1"} for n in range(14)])
    settings = {
        "model": {"name": str(model), "lora": {"rank": 4, "alpha": 4}},
        "data": {"train": str(data)},
        "reward": {"fn": f"{folder / 'rewards.py'}:starts_with_one", "workers": 1},
        "rollout": {"prompts": 4, "group_size": 8, "max_new_tokens": 6},
        "train": {"steps": 2, "lr": 5e-3, "warmup_steps": 0},
        "eval": {"every": 0},
        "logger": {"report": False},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(settings))
    return folder / "tiny.yaml"


def two_tasks(tiny):
    """Arguments for a mix of the tiny task with one that has its own data, prompt and rewards."""
    folder = tiny.parent
    (folder / "other.py").write_text(OTHER_REWARDS)
    data = write_jsonl(folder / "twos.jsonl", [{"question": f"Two {n}", "answer": "2"} for n in range(5)])
    return [
        f"tasks.ones.data={folder / 'task.jsonl'}",
        "tasks.ones.weight=3",
        f"tasks.twos.data.train={data}",
        "tasks.twos.data.instruction=Say 2.",
        f"tasks.twos.reward.fn=[{folder}/other.py:compute_score,{folder}/other.py:short]",
        "tasks.twos.reward.weights=[1,0.1]",
        "tasks.twos.reward.correct=compute_score",
    ]


def load(tiny, *overrides, ranks=CPU):
    """A config and its policy, with every adapter and the value head away from zero."""
    config = compose([str(override) for override in overrides], [tiny])
    policy = build_model(config, read_model_facts(config.model), ranks)
    generator = torch.Generator().manual_seed(1)
    for role in ("policy", "reference", "critic"):
        for name, weight in policy.weights(role).items():
            if "lora_A" not in name:
                weight.data.copy_(0.1 * torch.randn(weight.shape, generator=generator))
    return config, policy


def on_the_card(tiny, *overrides):
    """The policy of `load`, in a process that has the card."""
    return load(tiny, *overrides, ranks=Ranks(choose_device()))[1]


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def words(template=None, special=(), eos=None):
    """The tiny tokenizer, with another template, further special tokens or another stop token."""
    made = tokenizer()
    made.chat_template = template or made.chat_template
    made.add_special_tokens({"additional_special_tokens": list(special)})
    if eos:
        made.eos_token = made.pad_token = eos
    return made


def variant(base, name, own_words=None, likes=(), strength=1.3, **config):
    """A copy of a model with another tokenizer or config, which leans toward some more tokens."""
    folder, model, own_words = Path(name).absolute(), AutoModelForCausalLM.from_pretrained(base), own_words or words()
    model.lm_head.weight.data[own_words.convert_tokens_to_ids(list(likes)), 0] = strength
    model.save_pretrained(folder)
    own_words.save_pretrained(folder)
    edit_json(folder / "config.json", **config)
    if "eos_token_id" in config:
        edit_json(folder / "generation_config.json", eos_token_id=config["eos_token_id"])
    return folder


def peft_adapter(base, name, vocabulary=None, **options):
    """An adapter that PEFT itself has made and saved, away from zero."""
    model = AutoModelForCausalLM.from_pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    torch.manual_seed(1)
    plain = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj", "o_proj", "down_proj"]}
    wrapped = get_peft_model(model, LoraConfig(**plain | options))
    for key, weight in wrapped.named_parameters():
        if "lora_B" in key:
            weight.data.normal_(0, 0.3)
    wrapped.save_pretrained(name)
    return Path(name).absolute()
