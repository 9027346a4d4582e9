"""Prints the tables of docs/grpo.md, computed by the functions that training uses. With --picture it draws the clip."""

import argparse
from pathlib import Path

import torch
from markdown_tables import markdown_table
from matplotlib.figure import Figure

from grpo_cli.algorithms.advantages import Standardised
from grpo_cli.algorithms.gae import generalised_advantages, token_rewards
from grpo_cli.algorithms.objectives import Clip, Clipped, Tokens
from grpo_cli.algorithms.reductions import Reduction, token_weights
from grpo_cli.graders.base import Response
from grpo_cli.graders.builtin import Regex
from grpo_cli.records import Problem

PROBLEM = Problem("What is the capital of France?", "Paris", {}, "the example", 1)
RESPONSES = [
    "The capital of France is Paris .",
    "Well , the capital city of France , which is Paris .",
    "Paris , France .",
    "France's capital city is the beautiful Lyon , located in Europe .",
]
# Each token's probability when it was sampled, and after some updates. They are made up.
OLD = [
    [0.30, 0.25, 0.40, 0.35, 0.45, 0.60, 0.80],
    [0.15, 0.40, 0.50, 0.45, 0.30, 0.40, 0.35, 0.25, 0.20, 0.60, 0.70, 0.80],
    [0.20, 0.30, 0.25, 0.70],
    [0.10, 0.25, 0.15, 0.40, 0.35, 0.10, 0.60, 0.20, 0.15, 0.45, 0.25, 0.75],
]
NEW = [
    [0.35, 0.28, 0.45, 0.32, 0.50, 0.65, 0.85],
    [0.12, 0.35, 0.55, 0.48, 0.25, 0.45, 0.40, 0.20, 0.15, 0.65, 0.75, 0.85],
    [0.25, 0.35, 0.30, 0.75],
    [0.08, 0.30, 0.18, 0.45, 0.40, 0.08, 0.65, 0.18, 0.12, 0.50, 0.20, 0.80],
]
WORDS = [(number, word) for number, text in enumerate(RESPONSES, 1) for word in text.split()]
LENGTHS = [len(text.split()) for text in RESPONSES]
SHOWN = (1, "Paris"), (2, "which"), (3, "Paris"), (4, "Lyon")
OBJECTIVE = Clipped(clip=Clip())


def rewards() -> torch.Tensor:
    grades = [Regex(pattern=PROBLEM.answer).grade(Response(PROBLEM, text)).value for text in RESPONSES]
    return torch.tensor(grades, dtype=torch.float64)


def tokens() -> Tokens:
    lengths = torch.tensor(LENGTHS)
    old, new = (torch.tensor([p for row in rows for p in row], dtype=torch.float64).log() for rows in (OLD, NEW))
    response = torch.repeat_interleave(lengths)
    return Tokens(new, old, Standardised()(rewards())[response], response, lengths)


def weights(reduction: Reduction) -> torch.Tensor:
    """For each response, the weight of one of its tokens."""
    return torch.tensor(token_weights(reduction, LENGTHS, [0] * len(LENGTHS), max(LENGTHS), None), dtype=torch.float64)


def objective() -> float:
    batch = tokens()
    return float((weights("sequence_mean")[batch.response] * OBJECTIVE(batch)).sum())


def group_table() -> str:
    texts = [text.replace(" ,", ",").replace(" .", ".") for text in RESPONSES]
    rows = zip(range(1, 5), texts, LENGTHS, rewards().int().tolist(), strict=True)
    return markdown_table(["Response", "Text", "Tokens", "Reward"], rows)


def advantage_table() -> str:
    own = rewards()
    rows = [
        (number, f"{reward:.0f}", f"{own.mean():.2f}", f"{own.std(correction=0):.3f}", f"{advantage:+.3f}")
        for number, (reward, advantage) in enumerate(zip(own, Standardised()(own), strict=True), 1)
    ]
    return markdown_table(["Response", "Reward", "The group's mean", "Its standard deviation", "Advantage"], rows)


def ratio_table() -> str:
    batch = tokens()
    old, new = batch.old_logprobs.exp(), batch.logprobs.exp()
    rows = [
        (*WORDS[place], f"{old[place]:.2f}", f"{new[place]:.2f}", f"{batch.ratio[place]:.3f}")
        for place in map(WORDS.index, SHOWN)
    ]
    return markdown_table(["Response", "Token", "Probability when sampled", "Probability now", "Ratio"], rows)


def clip_table() -> str:
    batch = tokens()
    unclipped, gains, is_clipped = batch.ratio * batch.advantages, OBJECTIVE(batch), OBJECTIVE.is_clipped(batch)
    rows = []
    for place in map(WORDS.index, SHOWN):
        push = "none: it is clipped" if is_clipped[place] else "up" if batch.advantages[place] > 0 else "down"
        numbers = batch.advantages[place], unclipped[place], gains[place]
        rows.append((*WORDS[place], f"{batch.ratio[place]:.3f}", *(f"{each:+.3f}" for each in numbers), push))
    return markdown_table(["Response", "Token", "r", "A", "r A", "Objective", "Push"], rows)


def objective_table() -> str:
    means = [(number, f"{own.mean():+.3f}") for number, own in enumerate(OBJECTIVE(tokens()).split(LENGTHS), 1)]
    return markdown_table(["Response", "Mean over its tokens"], [*means, ("The group", f"{objective():+.4f}")])


def weight_table() -> str:
    by_response, by_token = weights("sequence_mean"), weights("token_mean")
    rows = [
        (place + 1, length, f"{by_response[place]:.4f}", f"{by_token[place]:.4f}")
        for place, length in enumerate(LENGTHS)
    ]
    return markdown_table(["Response", "Tokens", "A token's weight in GRPO", "In a mean over all tokens"], rows)


def critic_table() -> str:
    """A critic that knows that the response is lost once it has said "Lyon"."""
    words, values = ["It", "is", "Lyon", "."], torch.tensor([0.75, 0.75, 0.75, 0.05], dtype=torch.float64)
    by_lambda = [generalised_advantages(token_rewards(0.0, values), values, gamma=1.0, lam=lam) for lam in (0, 0.95, 1)]
    rows = [
        (word, f"{values[place]:.2f}", *(f"{each[place]:+.2f}" for each in by_lambda))
        for place, word in enumerate(words)
    ]
    return markdown_table(["Token", "Value before it", "Advantage at lambda 0", "At 0.95", "At 1"], rows)


TABLES = group_table, advantage_table, ratio_table, clip_table, objective_table, weight_table, critic_table


def draw_clip(target: Path) -> None:
    """The objective against the ratio, for a better and for a worse response, with the example's tokens on it."""
    batch, figure = tokens(), Figure(figsize=(9, 3.4), layout="constrained")
    ratios = torch.linspace(0.5, 1.5, 201, dtype=torch.float64)
    sides = {"A better response": batch.advantages.max(), "A worse response": batch.advantages.min()}
    for axes, (title, advantage) in zip(figure.subplots(1, 2), sides.items(), strict=True):
        line = Tokens(ratios.log(), 0 * ratios, advantage.expand(len(ratios)), batch.response, batch.lengths)
        axes.axvspan(1 - OBJECTIVE.clip.low, 1 + OBJECTIVE.clip.high, color="0.93")
        axes.plot(ratios, ratios * advantage, "--", color="0.6", linewidth=1, label="r A, with no clip")
        axes.plot(ratios, OBJECTIVE(line), linewidth=2, label="the objective")
        for place in (place for place in map(WORDS.index, SHOWN) if batch.advantages[place] == advantage):
            point = float(batch.ratio[place]), float(OBJECTIVE(batch)[place])
            axes.plot(*point, "o", color="tab:orange")
            axes.annotate(
                "{1} ({0})".format(*WORDS[place]), point, (7, -12 if advantage > 0 else 5), "data", "offset points"
            )
        axes.set(title=f"{title}: A = {advantage:+.3f}", xlabel="ratio r")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, help="where to draw the clip, such as docs/images/clip.png")
    picture = parser.parse_args().picture
    print("\n".join(each() for each in TABLES), end="")
    if picture:
        draw_clip(picture)
