"""The settings under `algo` and `train`. Objectives, advantages and batch rules declare their own, joined in here."""

import math
from dataclasses import field
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Literal

from annotated_types import Interval, Len

from grpo_cli.algorithms.advantages import GroupAdvantage
from grpo_cli.algorithms.gae import Gae
from grpo_cli.algorithms.kl import Kl
from grpo_cli.algorithms.loss import Mismatch, Overlong
from grpo_cli.algorithms.objectives import Objective
from grpo_cli.algorithms.reductions import Reduction
from grpo_cli.rollout.settings import Budget, Rounds
from grpo_cli.settings import (
    HOUSEKEEPING,
    MAY_CHANGE,
    PATH,
    PATH_OR_HUB_ID,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ReadBy,
    ReplacedBy,
    Section,
    Share,
    parts_by_name,
    with_settings_of,
)
from grpo_cli.system.plugin_settings import Plugin

OBJECTIVES, GROUP_ADVANTAGES = parts_by_name(Objective), parts_by_name(GroupAdvantage)
if TYPE_CHECKING:
    ObjectiveName = str
    AdvantageName = str
else:
    ObjectiveName, AdvantageName = Literal[*OBJECTIVES], Literal[*GROUP_ADVANTAGES, "gae", "teacher"]
_WITH_CRITIC = ReadBy("algo.advantage", ("gae",))


class CriticSettings(Section):
    lr: PositiveFloat | None = None
    """The learning rate of the critic, which predicts a response's reward from its beginning. Null uses `train.lr`."""
    head_lr: PositiveFloat | Literal["auto"] | None = "auto"
    """The learning rate of the critic's last layer, the value head. Null uses the critic's. `auto` suits it to the
    model, unless `algo.critic.lr` is set."""
    clip: PositiveFloat | None = 0.2
    """The critic gains nothing by moving a prediction further than this within a step. Null turns that off."""
    max_grad_norm: PositiveFloat = 1.0
    """The critic's gradient is scaled down if its norm is above this."""
    pretrain_steps: NonNegativeInt = 0
    """How many steps at the start train only the critic, as in VC-PPO. They count in `train.steps`."""
    trusted_at: Annotated[Annotated[float, Interval(gt=0, le=1)] | None, ReadBy("algo.collector", ("windowed",))] = 0.5
    """T-PPO trains on unfinished responses only in a step in which the critic explains this share of the variance of
    the finished ones' rewards. Otherwise their tokens wait. Null always does, as the paper does."""
    init: Annotated[str | None, PATH] = None
    """A checkpoint of an earlier run, as `RUN/checkpoints/step-N`, whose critic this run starts from."""


@with_settings_of(GROUP_ADVANTAGES, chosen_by="algo.advantage")
@with_settings_of(OBJECTIVES, chosen_by="algo.objective")
class AlgoSettings(Section):
    name: Annotated[str, MAY_CHANGE]
    """The preset that the `algo` settings start from. Reports label the run with it."""
    collector: Literal["plain", "dynamic", "refill", "budget", "windowed"] = "plain"
    """Which groups make a step's batch: all (`plain`), only those with right and wrong responses (`dynamic`), tied ones
    replaced (`refill`), enough for a token budget (`budget`), or parts of responses (`windowed`)."""
    advantage: AdvantageName | Plugin = "standardised"
    """How much better than expected a response counts as: from its group's rewards, from a critic (`gae`) or from a
    `teacher`. For your own function, set `algo.advantage._target_`."""
    objective: ObjectiveName | Plugin = "clipped"
    """What is maximised at each token, given its ratio and its advantage. For your own function, set
    `algo.objective._target_`."""
    reduction: Reduction = "sequence_mean"
    """How the tokens' objectives are averaged into one loss, and so whether long responses weigh more than short
    ones."""
    default_updates: Annotated[PositiveInt, HOUSEKEEPING] = 4
    """What `train.updates` is unless you set it. It is lowered to `rollout.prompts` if that is less."""
    teacher: Annotated[str | None, PATH_OR_HUB_ID, MAY_CHANGE, ReadBy("algo.advantage", ("teacher",))] = None
    """The model to learn from: a hub id, a folder, a PEFT adapter, or the URL of a `vllm serve`."""
    per_reward: bool = False
    """Computes an advantage from each reward by itself, and adds those up by `reward.weights`, as GDPO does."""
    whiten: bool = False
    """Shifts and scales the advantages to a mean of 0 and a standard deviation of 1, over the batch's responses, or
    with a critic or a teacher over its tokens."""
    rescale: bool = False
    """Scales the advantages up to make up for tied groups, as GPG does: by all responses over those in other groups."""
    entropy: NonNegativeFloat = 0.0
    """The weight of a bonus for entropy, which keeps the policy from becoming too sure of its tokens."""
    nll: NonNegativeFloat = 0.0
    """The weight of an ordinary fine-tuning loss (negative log-likelihood) on the correct responses, as in VAPO."""
    window: Annotated[PositiveInt | None, ReadBy("algo.collector", ("windowed",))] = None
    """How many tokens each response grows by in one step of T-PPO. Null is a third of `rollout.max_new_tokens`."""
    kl: Kl
    overlong: Overlong
    rounds: Rounds
    budget: Annotated[Budget, ReadBy("algo.collector", ("budget",))]
    gae: Annotated[Gae, _WITH_CRITIC]
    critic: Annotated[CriticSettings, _WITH_CRITIC]
    mismatch: Mismatch

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def has_teacher(self) -> bool:
        return self.advantage == "teacher"

    @property
    def teacher_is_served(self) -> bool:
        return "://" in (self.teacher or "")

    @property
    def compares_responses(self) -> bool:
        """Whether advantages come from a group's rewards, and not from a critic or a teacher."""
        return not (self.has_critic or self.has_teacher)

    @property
    def pretrain_steps(self) -> int:
        """The first steps, in which the policy does not train."""
        return self.critic.pretrain_steps if self.has_critic else 0


class TrainSettings(Section):
    steps: Annotated[PositiveInt, MAY_CHANGE, ReplacedBy("train.epochs", unless=None)] = 200
    """How long the run is. A step samples a batch of responses, scores them, and updates the model on them."""
    epochs: Annotated[PositiveFloat | None, MAY_CHANGE] = None
    """The run's length in passes over the training problems, in place of `train.steps`."""
    updates: PositiveInt | None = None
    """How many optimiser updates a step takes, each on its own share of the groups. Null is the algorithm's default."""
    passes: PositiveInt = 1
    """How many times a step goes through its updates, with the same old log-probs: PPO's epochs, and GRPO's mu."""
    lr: PositiveFloat = 1e-5
    """The learning rate of AdamW, at its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """What the learning rate does after the warm-up. `linear` and `cosine` fall to `train.min_lr` at the run's end."""
    min_lr: Annotated[NonNegativeFloat, ReadBy("train.schedule", ("linear", "cosine"))] = 0.0
    """The floor of the decay. A critic's rate falls to the same share of its own peak."""
    warmup_steps: Annotated[NonNegativeInt, ReplacedBy("train.warmup_ratio", unless=None)] = 5
    """The number of steps over which the learning rate rises to its peak."""
    warmup_ratio: Share | None = None
    """The warm-up as a share of the run's steps, rounded up, in place of `train.warmup_steps`."""
    betas: Annotated[list[Annotated[float, Interval(ge=0, lt=1)]], Len(2, 2)] = field(
        default_factory=lambda: [0.9, 0.999]
    )
    """How slowly AdamW forgets the gradient and its square."""
    eps: PositiveFloat = 1e-8
    """What AdamW adds to the root of the squared gradient, before it divides by it."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The policy's gradient is scaled down if its norm is above this."""
    needs_update: Annotated[bool, HOUSEKEEPING] = True
    """A run fails if it ends without one update of the policy. Set it to false to train only a critic."""
    micro_batch_tokens: Annotated[PositiveInt | None, HOUSEKEEPING] = None
    """How many tokens go through the model at once. It sets the memory of an update, and not its result. Null is 1,024
    on a CPU, and on a GPU what fits."""
    activation_checkpointing: Annotated[bool, HOUSEKEEPING] = False
    """Computes each layer again in the backward pass, which saves memory and costs time."""
    fsdp: Annotated[bool, HOUSEKEEPING] = False
    """Spreads the base's layers over the GPUs, for a model that is too large for one. Needs `sampler=vllm_server`."""
    save_every: Annotated[PositiveInt, HOUSEKEEPING] = 10
    """A checkpoint is saved every so many steps, and also at each evaluation and at the end."""
    keep_checkpoints: Annotated[PositiveInt, HOUSEKEEPING] = 3
    """How many of the latest checkpoints are kept. The best one is kept too."""

    def warmup_in(self, steps: int) -> int:
        """The steps of warm-up in a schedule of this length."""
        return self.warmup_steps if self.warmup_ratio is None else math.ceil(Fraction(str(self.warmup_ratio)) * steps)
