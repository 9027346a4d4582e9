"""GRPO in plain torch: all that `grpo train` does to learn, without what makes it fast and safe.

    python examples/grpo_from_scratch.py [MODEL] [STEPS]

It teaches SmolLM2-135M to reverse a list of words, in a few minutes on a CPU. transformers only supplies the model.
docs/grpo.md explains each idea, and the tests hold this file's gradient to the product's.
"""

import random
import sys
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS, GROUP_SIZE, MAX_NEW_TOKENS = 8, 8, 6  # what a step samples
UPDATES, LEARNING_RATE, CLIP = 2, 3e-4, 0.2  # how it learns from that
WORDS = ["cat", "dog", "sun", "red", "box", "car", "hat", "cup", "bed", "pen", "map", "key", "egg", "ice", "sea"]
SOLVED = "blue fish door -> door fish blue\ntree milk -> milk tree\nbook rain star ship -> ship star rain book\n"


def new_problem() -> tuple[str, str]:
    """A prompt and its answer."""
    words = random.sample(WORDS, random.randint(2, 4))
    return f"{SOLVED}{' '.join(words)} ->", " ".join(reversed(words))


def reward(response: str, answer: str) -> float:
    return float(response.partition("\n")[0].strip() == answer)


class Lora(nn.Module):
    """A frozen linear layer plus a small trained product, B A. B starts at 0, so training starts from the model."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.lora_A = nn.Linear(frozen.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.frozen(inputs) + self.lora_B(self.lora_A(inputs))


def load_policy(name: str, rank: int = 32) -> nn.Module:
    """The model with an adapter on every linear layer of its decoder. Dropout is off, or ratios would be noise."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    for module in list(model.get_decoder().modules()):
        for child_name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, child_name, Lora(child, rank))
    return model


@dataclass
class Group:
    """Several responses to one prompt."""

    prompt: list[int]
    responses: list[list[int]]
    rewards: list[float]


@torch.no_grad()
def sample(policy: nn.Module, prompt: list[int], stop_token: int) -> list[list[int]]:
    """Responses from the policy's own distribution. Top-k or top-p would bias the gradient."""
    inputs, cache, columns = torch.tensor([prompt] * GROUP_SIZE), None, []
    for _ in range(MAX_NEW_TOKENS):
        output = policy(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        inputs, cache = torch.multinomial(output.logits[:, -1].softmax(-1), 1), output.past_key_values
        columns.append(inputs)
    rows = torch.cat(columns, dim=1).tolist()
    # The stop token stays, since stopping is a choice to learn from too.
    return [row[: row.index(stop_token) + 1] if stop_token in row else row for row in rows]


def logprobs(policy: nn.Module, group: Group) -> list[Tensor]:
    """The log-probability of each token of each response, given all before it."""
    width = max(map(len, group.responses))
    ids = torch.tensor([group.prompt + response + [0] * (width - len(response)) for response in group.responses])
    logits = policy(ids[:, :-1], logits_to_keep=width).logits  # each place predicts the next token
    picked = logits.log_softmax(-1).gather(-1, ids[:, -width:, None])[..., 0]
    return [row[: len(response)] for row, response in zip(picked, group.responses, strict=True)]


def advantages(rewards: list[float]) -> Tensor:
    """How much better each response did than its group, in standard deviations. This replaces PPO's critic."""
    values = torch.tensor(rewards)
    return (values - values.mean()) / (values.std(correction=0) + 1e-6)


def loss(policy: nn.Module, group: Group, old_logprobs: list[Tensor]) -> Tensor:
    """Minus PPO's clipped objective, averaged over each response's tokens and then over the responses."""
    gains = []
    for new, old, advantage in zip(logprobs(policy, group), old_logprobs, advantages(group.rewards), strict=True):
        ratio = (new - old).exp()  # how much likelier each token is now than when it was sampled
        # A token that has moved far enough in the direction of its advantage gains nothing more.
        gains.append(torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean())
    return -torch.stack(gains).mean()


def learn(policy: nn.Module, optimiser: torch.optim.Optimizer, groups: list[Group]) -> None:
    """Takes several updates on one batch, each on its own share of the groups.

    After the first, the policy is no longer the one that sampled. The ratio corrects for that, and the clip bounds it.
    """
    with torch.no_grad():
        batch = [(group, logprobs(policy, group)) for group in groups]
    size = len(batch) // UPDATES
    for start in range(0, len(batch), size):
        optimiser.zero_grad()
        for group, old_logprobs in batch[start : start + size]:
            (loss(policy, group, old_logprobs) / size).backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimiser.step()


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "12") -> None:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer, policy = AutoTokenizer.from_pretrained(name), load_policy(name)
    adapter = [weight for weight in policy.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(adapter, lr=LEARNING_RATE, weight_decay=0.0)
    for step in range(1, int(steps) + 1):
        groups = []
        for _ in range(PROMPTS):
            question, answer = new_problem()
            prompt = tokenizer.encode(question)
            responses = sample(policy, prompt, tokenizer.eos_token_id)
            texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
            groups.append(Group(prompt, responses, [reward(text, answer) for text in texts]))
        learn(policy, optimiser, groups)
        mean_reward = sum(sum(group.rewards) for group in groups) / (PROMPTS * GROUP_SIZE)
        print(f"step {step}: {mean_reward:.0%} of the responses are right", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
