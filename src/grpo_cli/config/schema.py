"""Every setting's type, range, default, help and tags, section by section.

Objectives, advantages, built-in rewards and the other parts in `algorithms/` declare their own, and are joined in here.
"""

from collections.abc import Callable
from dataclasses import field, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_type_hints

from annotated_types import Ge, Interval, MinLen
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from grpo_cli.algorithms.advantages import GroupAdvantage
from grpo_cli.algorithms.gae import Gae
from grpo_cli.algorithms.kl import Kl
from grpo_cli.algorithms.objectives import Objective
from grpo_cli.algorithms.overlong import Overlong
from grpo_cli.algorithms.policy_loss import Mismatch
from grpo_cli.algorithms.reductions import Reduction
from grpo_cli.rewards.builtin import BUILT_IN, GRADES
from grpo_cli.rewards.calls import CompletionsForm
from grpo_cli.settings import (
    FREE_TEXT,
    FUNCTION,
    HOUSEKEEPING,
    MAY_CHANGE,
    OWN_TO_A_TASK,
    PATH,
    PATH_OR_HUB_ID,
    Earlier,
    ReadBy,
    ReplacedBy,
    Section,
    parts_by_name,
)

OBJECTIVES, GROUP_ADVANTAGES = parts_by_name(Objective), parts_by_name(GroupAdvantage)
if TYPE_CHECKING:
    ObjectiveName = str
    AdvantageName = str
else:
    ObjectiveName, AdvantageName = Literal[*OBJECTIVES], Literal[*GROUP_ADVANTAGES, "gae", "teacher"]

Share = Annotated[float, Interval(ge=0, le=1)]
_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Names = Annotated[list[str], _AS_LIST, MinLen(1)]
_WITH_CRITIC = ReadBy("algo.advantage", ("gae",))
ALL_LINEAR = "all-linear"
S = TypeVar("S", bound=type)


def with_settings_of(parts: dict[str, Any], chosen_by: str | None = None) -> Callable[[S], S]:
    """Adds the parts' fields to a section. With `chosen_by`, each acts only while a part that has it is chosen."""

    def extend(section: S) -> S:
        annotations, defaults, owners = {}, {}, dict[str, type]()
        for part in parts.values():
            for own in fields(part):
                readers = tuple(name for name, other in parts.items() if own.name in other.__dataclass_fields__)
                hint = get_type_hints(part, include_extras=True)[own.name]
                annotations[own.name] = Annotated[hint, ReadBy(chosen_by, readers)] if chosen_by else hint
                defaults[own.name] = field(
                    default=own.default, metadata={"declared_by": owners.setdefault(own.name, part)}
                )
        namespace = {"__annotations__": annotations, "__module__": section.__module__, **defaults}
        return type(section)(section.__name__, (section,), namespace)

    return extend


class Plugin(BaseModel):
    """A user's function. Its other keys are passed to it by name."""

    model_config = ConfigDict(extra="allow", frozen=True, serialize_by_alias=True)
    target: str = Field(alias="_target_")


class Rounds(Section):
    max: Annotated[PositiveInt, ReadBy("algo.collector", ("dynamic", "refill", "budget"))] = 4
    """How many rounds of sampling a step may take to fill its batch. After that it trains on what there is."""
    adaptive: Annotated[bool, ReadBy("algo.collector", ("dynamic",))] = True
    """Sizes each round from the recent share of useful groups. If false, every round has `rollout.prompts` prompts."""
    min_useful: Annotated[Share, ReadBy("algo.collector", ("refill",))] = 0.6
    """The `refill` collector samples more while less than this share of the groups has unequal rewards."""


class Budget(Section):
    tokens: PositiveInt | None = None
    """The number of tokens in each update, which C3PO's paper calls Phi. Null takes it from `algo.budget.share`."""
    share: Annotated[float, Interval(gt=0, le=1), ReplacedBy("algo.budget.tokens", unless=None)] = 0.5
    """Sets the budget so that a step's updates together take this share of the first batch's tokens."""


class CriticSettings(Section):
    lr: PositiveFloat | None = None
    """The learning rate of the critic, which predicts a response's reward from its beginning. Null uses `train.lr`."""
    head_lr: Annotated[PositiveFloat | Literal["auto"] | None, Earlier(None)] = "auto"
    """The learning rate of the critic's last layer, the value head. Null uses the critic's. `auto` suits it to the
    model, unless `algo.critic.lr` is set."""
    clip: PositiveFloat | None = 0.2
    """The critic gains nothing by moving a prediction further than this within a step. Null turns that off."""
    max_grad_norm: PositiveFloat = 1.0
    """The critic's gradient is scaled down if its norm is above this."""
    pretrain_steps: NonNegativeInt = 0
    """How many steps at the start train only the critic, as in VC-PPO. They count in `train.steps`."""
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
    """Shifts and scales the advantages to a mean of 0 and a standard deviation of 1, over all tokens of the batch."""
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


class LoraSettings(Section):
    rank: Annotated[int, Interval(ge=1, le=512)] = 32
    """The rank of the adapter's matrices. A higher one can learn more, and takes more memory."""
    alpha: PositiveInt = 32
    """The adapter's output is scaled by alpha / rank."""
    targets: str | Names = ALL_LINEAR
    """The layers that get an adapter: a list such as `[q_proj,v_proj]`, or a regular expression. `all-linear` is all
    but the output layer, routers and a vision tower."""


class ModelSettings(Section):
    name: Annotated[str, PATH_OR_HUB_ID]
    """The base model, as its id on the Hugging Face hub or as a folder. Its weights stay frozen."""
    revision: Annotated[str | None, MAY_CHANGE] = None
    """A branch, tag or commit of that model on the hub. Null is the latest; a stored run keeps the one it began
    with."""
    trust_remote_code: Annotated[bool, HOUSEKEEPING] = False
    """Run the Python files that come with the model, and with a teacher. Pin `model.revision` with it."""
    adapter: Annotated[str | None, PATH_OR_HUB_ID] = None
    """A PEFT LoRA adapter to start from or to evaluate. It brings its rank and, unless you name one, its base model."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The number type of the base's weights. `auto` is bfloat16 on a GPU that has it, and else float32. Adapters and
    log-probs are always float32."""
    quantization: Literal["nf4"] | None = None
    """`nf4` holds the base's linear layers in 4 bits. It saves memory, not time, and needs the `nf4` extra."""
    fast_path: Annotated[bool, HOUSEKEEPING] = True
    """Runs responses end to end without padding, behind one copy of their prompt, if a check at start-up shows that
    this gives the model's own results."""
    compile: Annotated[bool, HOUSEKEEPING] = False
    """Uses `torch.compile` between the matrix products of an update. `grpo doctor --full` times what that gains."""
    lora: LoraSettings


class DataSettings(Section):
    """Keys that only say where and how to read may change on a resume, since the problems are compared."""

    train: Annotated[str | Names | None, PATH_OR_HUB_ID, MAY_CHANGE, OWN_TO_A_TASK] = None
    """The problems to train on: a file, a glob, a folder, a hub data set as `ID[:CONFIG][@SPLIT]`, or a list of
    these."""
    eval: Annotated[str | Names | None, PATH_OR_HUB_ID, MAY_CHANGE, OWN_TO_A_TASK] = None
    """The problems to evaluate on, in the same forms. Null holds out a part of `data.train`."""
    prompt_template: Annotated[str | None, FREE_TEXT] = None
    """Builds the prompt from columns, as in `{context}\\n\\n{question}`."""
    prompt_column: Annotated[str | None, MAY_CHANGE] = None
    """The column with the prompt, with dots for a nested one. Null finds it by its usual names."""
    answer_column: Annotated[str | None, MAY_CHANGE] = None
    """The column with the reference answer, with dots for a nested one. Null finds it by its usual names."""
    raw_answer: bool = False
    """Gives rewards the answer's cell as it is, with its type. Otherwise they get the final answer in it, as text."""
    decimal_comma: Annotated[bool | None, MAY_CHANGE] = None
    """Whether answers write an eighth as 0,125. Null reads them so where a CSV file with semicolons proves it."""
    system_prompt: Annotated[str | None, FREE_TEXT] = None
    """The system message, for prompts that have none of their own."""
    instruction: Annotated[str | None, FREE_TEXT] = None
    """Text that is added after each question, such as how to mark the answer."""
    chat_template: bool = True
    """Puts prompts into the model's chat template. If false, the model continues their text as it is."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """As `data.chat_template_kwargs.NAME`: a keyword for the chat template, such as `enable_thinking`."""
    last_assistant: Literal["prefill", "answer", "drop"] | None = None
    """What a final assistant message in a prompt is: the start of the response (`prefill`), the reference `answer`, or
    to be dropped. With null, such a prompt is refused."""
    encoding: Annotated[str | None, MAY_CHANGE] = None
    """A text file's encoding; null detects UTF-8, UTF-16, UTF-32 and Windows-1252."""
    duplicates: Literal["drop", "keep"] = "drop"
    """What happens to rows that repeat an earlier prompt and answer."""
    max_prompt_tokens: Annotated[PositiveInt, MAY_CHANGE] = 1024
    """Rows whose prompt has more tokens than this, in the chat template, are reported and left out."""
    holdout: Annotated[float, Interval(gt=0, lt=1)] = 0.1
    """The share of the prompts that is held out for evaluation if there is no `data.eval`. It is 1,000 at most."""
    seed: int = 0
    """Picks the held-out problems and those of `eval.limit`. It is apart from `seed`, so that runs share one test."""


@with_settings_of(BUILT_IN)
class RewardSettings(Section):
    fn: Annotated[list[str], _AS_LIST, FUNCTION] = field(default_factory=lambda: ["math"])
    """What scores a response: a built-in reward's name, `file.py:name` or `module:name`, or a list of these. With an
    `env` or a teacher it may be `[]`."""
    weights: Annotated[list[float], _AS_LIST] | None = None
    """A weight for each entry of `reward.fn`, in their sum. Null gives each a weight of 1."""
    correct: str | None = "first"
    """The reward that says a response is correct, by giving 1 or more: its name, its position from 0, or the `first`
    that gives a number. Null means that there is no notion of correctness."""
    args: dict[str, dict[str, Any]] = field(default_factory=dict)
    """As `reward.args.LABEL.NAME`: a keyword for one of your functions, or for the factory that returns it."""
    completions: CompletionsForm = "auto"
    """The form in which your functions get a response. `auto` is `chat` (messages) for chat data in TRL's convention,
    and else `text`."""
    require_stop: bool = False
    """Gives a response that was cut off at the length limit 0 from the reward that decides what is correct."""
    timeout: Annotated[PositiveFloat, MAY_CHANGE] = 10.0
    """How many seconds a reward may take for each response."""
    workers: Annotated[PositiveInt, HOUSEKEEPING] = 2
    """How many processes run the rewards, for each rank and task. Async rewards have as many again."""
    concurrency: Annotated[PositiveInt, HOUSEKEEPING] = 128
    """How many calls of each async reward may be in flight, for each rank and task."""
    max_failure_rate: Annotated[Share, HOUSEKEEPING] = 0.25
    """The run stops when grading fails or times out for more than this share of the recent responses."""


Tools = Annotated[list[str], _AS_LIST] | None


class TaskSettings(Section):
    weight: NonNegativeFloat = 1.0
    """The task's share of the prompts, relative to the other tasks'. At 0 it is only evaluated."""
    data: DataSettings
    reward: RewardSettings
    tools: Annotated[Tools, FUNCTION] = None
    """The task's tools; `[]` for none."""
    env: Annotated[str | None, FUNCTION] = None
    """The task's environment."""

    @property
    def has_turns(self) -> bool:
        """Whether anything answers the policy."""
        return bool(self.tools or self.env)

    @property
    def has_reward(self) -> bool:
        """Whether it may. That the tools' classes have a `get_reward` is only known once they are loaded."""
        return bool(self.reward.fn) or self.has_turns

    @property
    def judges_correctness(self) -> bool:
        reward = self.reward
        has_only_grades = reward.correct == "first" and bool(reward.fn) and set(reward.fn) <= GRADES
        return self.has_reward and reward.correct is not None and not has_only_grades


class VllmSettings(Section):
    sleep: bool | None = None
    """Frees vLLM's memory during updates. Null does so only when the two would not fit together."""
    share_base: bool | None = None
    """Makes the trainer use vLLM's copy of the base's weights. Null does so only when two copies would not fit."""
    kv_cache_gib: PositiveFloat | None = None
    """The size of vLLM's key-value cache, in GiB. Null takes what the trainer leaves free."""
    max_num_seqs: PositiveInt | None = None
    """How many responses vLLM generates at once. Null is 256 on a CPU, and on a GPU all of a round if they fit."""
    enforce_eager: bool = False
    """Turns vLLM's CUDA graphs off, which saves memory and start-up time, and slows sampling."""


class ServerSettings(Section):
    urls: Annotated[Names, HOUSEKEEPING] = field(default_factory=lambda: ["http://127.0.0.1:8000"])
    """The address of each `vllm serve` to sample from."""
    api_key_env: str = "VLLM_API_KEY"
    """The environment variable that holds the servers' API key. The key itself is never stored."""
    adapter_dir: Annotated[str | None, PATH, HOUSEKEEPING] = None
    """Where adapters are written for the servers, which must see it under the same path. Null is the run's folder."""
    timeout: PositiveFloat = 600.0
    """How many seconds one request may take."""
    retries: NonNegativeInt = 10
    """How often a failed request is tried again, after 1, 2, 4 and at most 30 seconds."""
    concurrency: PositiveInt = 64
    """How many groups each rank may have in flight on each server."""
    overlap: bool = False
    """Lets the servers sample while the trainer updates. It is the same as `rollout.staleness=1`."""


class SamplerSettings(Section):
    engine: Literal["auto", "vllm", "vllm_server", "transformers"] = "auto"
    """What generates the responses. `auto` is vLLM on a GPU where it can do the run, and else the trainer's own model
    (`transformers`)."""
    max_rows: Annotated[PositiveInt | None, HOUSEKEEPING] = None
    """How many responses the `transformers` engine generates at once. Null is 64 on a CPU, and on a GPU all of a round
    if they fit."""
    vllm: Annotated[VllmSettings, HOUSEKEEPING]
    server: ServerSettings

    @property
    def overlaps(self) -> bool:
        """Whether the next batch is sampled while this one trains."""
        return self.engine == "vllm_server" and self.server.overlap


class RolloutSettings(Section):
    prompts: PositiveInt = 32
    """How many prompts each step samples responses for, over all GPUs together."""
    group_size: PositiveInt = 8
    """How many responses are sampled for each prompt. They make a group, within which rewards are compared."""
    max_new_tokens: PositiveInt = 512
    """The length limit: a response is cut off at this many tokens. In an episode it bounds all that the model writes,
    and not what it is told."""
    max_turns: PositiveInt = 8
    """How many messages the model may write in an episode with `tools` or an `env`. One that needs more is cut off."""
    max_observation_tokens: Annotated[int, Ge(8)] = 256
    """The length limit of what a tool or an environment tells the model in one turn. A longer text loses its middle."""
    tool_timeout: Annotated[PositiveFloat, MAY_CHANGE] = 30.0
    """How many seconds one call of a tool, or of an environment's method, may take."""
    env_concurrency: Annotated[PositiveInt, HOUSEKEEPING] = 256
    """How many episodes may be open at once, for each rank and task. Each may have a process."""
    temperature: Annotated[float, Ge(0.01)] = 1.0
    """The temperature of sampling in training. A higher one gives more varied responses. The trainer uses it too."""
    stop: Annotated[Annotated[list[Annotated[str, MinLen(1)]], _AS_LIST] | None, FREE_TEXT] = None
    """Strings that end a response, in evaluations too. The response keeps the token that completes the string."""
    max_repeats: Annotated[int, Ge(2)] | None = None
    """Cuts off a training response that loops: one in which 8 to 64 tokens come this many times in a row. Null never
    does."""
    staleness: NonNegativeInt = 0
    """How many steps old the policy that sampled a trained token may be. Above 0, sampling runs ahead of training, and
    long responses hold up no step."""


class TrainSettings(Section):
    steps: Annotated[PositiveInt, MAY_CHANGE, ReplacedBy("train.epochs", unless=None)] = 200
    """How long the run is. A step samples a batch of responses, scores them, and updates the model on them."""
    epochs: Annotated[PositiveFloat | None, MAY_CHANGE] = None
    """The run's length in passes over the training problems, in place of `train.steps`."""
    updates: PositiveInt | None = None
    """How many optimiser updates a step takes, each on its own share of the groups. Null is the algorithm's default."""
    lr: PositiveFloat = 1e-5
    """The learning rate of AdamW, at its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """What the learning rate does after the warm-up. `linear` and `cosine` fall to 0 at the run's end."""
    warmup_steps: NonNegativeInt = 5
    """The number of steps over which the learning rate rises to its peak."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The policy's gradient is scaled down if its norm is above this."""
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


class EvalSettings(Section):
    every: NonNegativeInt = 50
    """The model is evaluated every so many steps, and before and after training. 0 turns all of that off."""
    patience: PositiveInt | None = None
    """Ends training after this many evaluations in a row that do not beat the best. Null never does."""
    samples: PositiveInt = 1
    """How many responses are sampled for each problem. With several, there are also pass@k and a majority vote."""
    limit: PositiveInt | None = None
    """Evaluates on at most this many problems of each task. Null takes all."""
    temperature: NonNegativeFloat | None = None
    """The temperature in evaluations. Null is 0 (greedy) for one sample, and `rollout.temperature` for several."""
    top_p: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """Samples only among the likeliest tokens that together have this probability."""
    top_k: NonNegativeInt = 0
    """Samples only among this many of the likeliest tokens. 0 allows all."""
    max_new_tokens: PositiveInt | None = None
    """The length limit of a response in evaluations. Null uses `rollout.max_new_tokens`."""


class WandbSettings(Section):
    project: str | None = None
    """The wandb project. Null uses `WANDB_PROJECT`, or else `grpo`."""
    entity: str | None = None
    """The wandb user or team."""
    name: str | None = None
    """The run's name in wandb. Null uses `WANDB_NAME`, or else its folder's name."""
    mode: Literal["online", "offline"] | None = None
    """Whether wandb uploads during the run. Null follows `WANDB_MODE`. Without a key it is always offline."""
    samples_every: NonNegativeInt = 10
    """A table of responses is sent every so many steps. 0 sends none."""


class LoggerSettings(Section):
    backend: Literal["local", "wandb", "tensorboard"] = "local"
    """A dashboard to send the figures to. The run's folder gets them in any case."""
    report: bool = True
    """Writes `report.html` into the run's folder when training ends."""
    wandb: WandbSettings


class RunSettings(Section):
    dir: Annotated[str | None, PATH] = None
    """The folder that the run writes to. Null makes a new one under `runs/`, named after the job under Slurm."""
