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
    """Sampling rounds per step at most."""
    adaptive: Annotated[bool, ReadBy("algo.collector", ("dynamic",))] = True
    """Size each round from the recent share of useful groups, not at `rollout.prompts`."""
    min_useful: Annotated[Share, ReadBy("algo.collector", ("refill",))] = 0.6
    """The `refill` collector samples more while a smaller share of groups is useful."""


class Budget(Section):
    tokens: PositiveInt | None = None
    """Tokens per update (Phi); null takes it from `algo.budget.share`."""
    share: Annotated[float, Interval(gt=0, le=1), ReplacedBy("algo.budget.tokens", unless=None)] = 0.5
    """The share of the first batch's tokens that a step's updates take together."""


class Critic(Section):
    lr: PositiveFloat | None = None
    """The critic's learning rate; null for `train.lr`."""
    head_lr: Annotated[PositiveFloat | Literal["auto"] | None, Earlier(None)] = "auto"
    """The value head's rate; null for the critic's. `auto` suits it to the model, unless `algo.critic.lr` is set."""
    clip: PositiveFloat | None = 0.2
    """How far a value may move from its old one; null for an unclipped loss."""
    max_grad_norm: PositiveFloat = 1.0
    """The critic's gradient is clipped to this norm."""
    pretrain_steps: NonNegativeInt = 0
    """First steps that train the critic alone. They count in `train.steps`."""
    init: Annotated[str | None, PATH] = None
    """A checkpoint folder whose critic to start from."""


@with_settings_of(GROUP_ADVANTAGES, chosen_by="algo.advantage")
@with_settings_of(OBJECTIVES, chosen_by="algo.objective")
class Algo(Section):
    name: Annotated[str, MAY_CHANGE]
    """The preset that these settings start from, and their label."""
    collector: Literal["plain", "dynamic", "refill", "budget", "windowed"] = "plain"
    """The rule that says which groups make a step's batch."""
    advantage: AdvantageName | Plugin = "standardised"
    """How rewards become advantages; or your own, by `algo.advantage._target_`."""
    objective: ObjectiveName | Plugin = "clipped"
    """What is maximised per token; or your own, by `algo.objective._target_`."""
    reduction: Reduction = "sequence_mean"
    """How tokens are weighted in an update."""
    default_updates: Annotated[PositiveInt, HOUSEKEEPING] = 4
    """The default of `train.updates`, at most one per prompt."""
    teacher: Annotated[str | None, PATH_OR_HUB_ID, MAY_CHANGE, ReadBy("algo.advantage", ("teacher",))] = None
    """The model to learn from: a hub id, a folder, a PEFT adapter, or the URL of a `vllm serve`."""
    per_reward: bool = False
    """Take the advantage of each reward by itself, and add those by `reward.weights`."""
    whiten: bool = False
    """Standardise the advantages over all tokens of the batch."""
    rescale: bool = False
    """Multiply advantages by B / (B - M), M being the responses in tied groups."""
    entropy: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    nll: NonNegativeFloat = 0.0
    """Weight of the negative log-likelihood of correct responses."""
    window: Annotated[PositiveInt | None, ReadBy("algo.collector", ("windowed",))] = None
    """Tokens per sequence and step; null for a third of `rollout.max_new_tokens`."""
    kl: Kl
    overlong: Overlong
    rounds: Rounds
    budget: Annotated[Budget, ReadBy("algo.collector", ("budget",))]
    gae: Annotated[Gae, _WITH_CRITIC]
    critic: Annotated[Critic, _WITH_CRITIC]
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


class Lora(Section):
    rank: Annotated[int, Interval(ge=1, le=512)] = 32
    """The adapter's rank."""
    alpha: PositiveInt = 32
    """The adapter's output is scaled by alpha / rank."""
    targets: str | Names = ALL_LINEAR
    """Layers to adapt: a list such as `[q_proj,v_proj]`, or a regex. `all-linear` leaves out routers and vision."""


class Model(Section):
    name: Annotated[str, PATH_OR_HUB_ID]
    """A hub id or a folder."""
    revision: Annotated[str | None, MAY_CHANGE] = None
    """A branch, tag or commit on the hub; null for the latest, and in a stored run for the one that it began with."""
    trust_remote_code: Annotated[bool, HOUSEKEEPING] = False
    """Run the Python files that come with the model, and with a teacher. Pin `model.revision` with it."""
    adapter: Annotated[str | None, PATH_OR_HUB_ID] = None
    """A PEFT adapter to start from or evaluate. It brings its rank and, unless one is named, its base."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The base's type; `auto` is bfloat16 on CUDA. Adapters and log-probs are always float32."""
    quantization: Literal["nf4"] | None = None
    """`nf4` holds the base's linear layers in 4 bits. It saves memory, not time, and needs the `nf4` extra."""
    fast_path: Annotated[bool, HOUSEKEEPING] = True
    """Use the packed pass where the start-up check allows it."""
    compile: Annotated[bool, HOUSEKEEPING] = False
    """Compile the elementwise work of the packed pass. `grpo doctor --full` times what that gains on your GPU."""
    lora: Lora


class Data(Section):
    """Keys that only say where and how to read may change on a resume, since the problems are compared."""

    train: Annotated[str | Names | None, PATH_OR_HUB_ID, MAY_CHANGE, OWN_TO_A_TASK] = None
    """A file, a glob, a folder or a hub set as `ID[:CONFIG][@SPLIT]`; or a list of them."""
    eval: Annotated[str | Names | None, PATH_OR_HUB_ID, MAY_CHANGE, OWN_TO_A_TASK] = None
    """The same, for evaluation; null holds out part of `data.train`."""
    prompt_template: Annotated[str | None, FREE_TEXT] = None
    """Builds the prompt from columns, as in `{context}\\n\\n{question}`."""
    prompt_column: Annotated[str | None, MAY_CHANGE] = None
    """The prompt's column or dotted path; null finds it by its name."""
    answer_column: Annotated[str | None, MAY_CHANGE] = None
    """The answer's column or dotted path; null finds it by its name."""
    raw_answer: bool = False
    """Give rewards the answer's cell as it is, with its type, not the final answer in it as text."""
    decimal_comma: Annotated[bool | None, MAY_CHANGE] = None
    """Whether answers write an eighth as 0,125. Null reads them so where a CSV file with semicolons proves it."""
    system_prompt: Annotated[str | None, FREE_TEXT] = None
    """A system turn for prompts that have none."""
    instruction: Annotated[str | None, FREE_TEXT] = None
    """Text added after each question."""
    chat_template: bool = True
    """Put prompts in the model's chat template; false continues their text as it is."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """As `data.chat_template_kwargs.NAME`: a keyword for the chat template, such as `enable_thinking`."""
    last_assistant: Literal["prefill", "answer", "drop"] | None = None
    """What a prompt's final assistant turn is; null refuses to guess."""
    encoding: Annotated[str | None, MAY_CHANGE] = None
    """A text file's encoding; null detects UTF-8, UTF-16, UTF-32 and Windows-1252."""
    duplicates: Literal["drop", "keep"] = "drop"
    """What happens to rows that repeat an earlier prompt and answer."""
    max_prompt_tokens: Annotated[PositiveInt, MAY_CHANGE] = 1024
    """Longer prompts, measured after templating, are reported and left out."""
    holdout: Annotated[float, Interval(gt=0, lt=1)] = 0.1
    """The share of prompts held out without `data.eval`, 1,000 at most."""
    seed: int = 0
    """Picks the held-out split and the `eval.limit` subset."""


@with_settings_of(BUILT_IN)
class Reward(Section):
    fn: Annotated[list[str], _AS_LIST, FUNCTION] = field(default_factory=lambda: ["math"])
    """One or a list of built-in names, `file.py:name` or `module:name`. An `env` or a teacher allows `[]`."""
    weights: Annotated[list[float], _AS_LIST] | None = None
    """A weight for each; null for 1."""
    correct: str | None = "first"
    """Which decides `correct`, by giving 1 or more: `first` that is not `None`, a name, a position from 0, or null."""
    args: dict[str, dict[str, Any]] = field(default_factory=dict)
    """As `reward.args.LABEL.NAME`: a keyword for one of your functions, or for the factory that returns it."""
    completions: CompletionsForm = "auto"
    """How your functions get a response. `auto` is `chat` for chat data in TRL's convention, and else `text`."""
    require_stop: bool = False
    """A response that was cut off gets 0 from the reward that decides `correct`."""
    timeout: Annotated[PositiveFloat, MAY_CHANGE] = 10.0
    """Seconds that a reward may take for each response."""
    workers: Annotated[PositiveInt, HOUSEKEEPING] = 2
    """Grading processes per rank and task. Async rewards have as many again, which their calls share."""
    concurrency: Annotated[PositiveInt, HOUSEKEEPING] = 128
    """Calls in flight for each async reward, per rank and task."""
    max_failure_rate: Annotated[Share, HOUSEKEEPING] = 0.25
    """The run stops when a larger share of recent responses fails or times out."""


Tools = Annotated[list[str], _AS_LIST] | None


class TaskSettings(Section):
    weight: NonNegativeFloat = 1.0
    """The task's share of the prompts, relative to the other tasks'. At 0 it is only evaluated."""
    data: Data
    reward: Reward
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


class Vllm(Section):
    sleep: bool | None = None
    """Free the engine's memory during updates; null does so only when both do not fit."""
    share_base: bool | None = None
    """Train on the engine's copy of the base; null does so only when two copies do not fit."""
    kv_cache_gib: PositiveFloat | None = None
    """The size of the engine's cache; null leaves room for the trainer."""
    max_num_seqs: PositiveInt | None = None
    """Responses that the engine decodes at once; null is 256 on a CPU, and on a GPU a whole round if it fits."""
    enforce_eager: bool = False
    """Turn CUDA graphs off."""


class Server(Section):
    urls: Annotated[Names, HOUSEKEEPING] = field(default_factory=lambda: ["http://127.0.0.1:8000"])
    """The address of each `vllm serve`."""
    api_key_env: str = "VLLM_API_KEY"
    """The environment variable that holds the API key, which so stays out of the run folder."""
    adapter_dir: Annotated[str | None, PATH, HOUSEKEEPING] = None
    """A folder that the servers see under the same path; null for the run folder."""
    timeout: PositiveFloat = 600.0
    """Seconds for one request."""
    retries: NonNegativeInt = 10
    """Further tries of a failed request, 1, 2, 4 and at most 30 seconds apart."""
    concurrency: PositiveInt = 64
    """Groups in flight per server and rank."""
    overlap: bool = False
    """Means `rollout.staleness=1` where that is 0: servers sample while the trainer updates."""


class Sampler(Section):
    engine: Literal["auto", "vllm", "vllm_server", "transformers"] = "auto"
    """`auto` is vLLM on CUDA, and else transformers."""
    max_rows: Annotated[PositiveInt | None, HOUSEKEEPING] = None
    """Responses that the transformers engine decodes at once; null is 64 on a CPU, and on a GPU a round if it fits."""
    vllm: Annotated[Vllm, HOUSEKEEPING]
    server: Server

    @property
    def overlaps(self) -> bool:
        """Whether the next batch is sampled while this one trains."""
        return self.engine == "vllm_server" and self.server.overlap


class Rollout(Section):
    prompts: PositiveInt = 32
    """Prompts per step, over all ranks."""
    group_size: PositiveInt = 8
    """Responses per prompt."""
    max_new_tokens: PositiveInt = 512
    """The length limit of a response, or of all that the policy writes in an episode. Observations do not count."""
    max_turns: PositiveInt = 8
    """The policy's messages in an episode with `tools` or an `env`. One that needs more counts as cut off."""
    max_observation_tokens: Annotated[int, Ge(8)] = 256
    """The length limit of what the policy is told between two of its messages. A longer text loses its middle."""
    tool_timeout: Annotated[PositiveFloat, MAY_CHANGE] = 30.0
    """Seconds for one call of a tool, or of an environment's method."""
    env_concurrency: Annotated[PositiveInt, HOUSEKEEPING] = 256
    """Episodes that may be open at once, per rank and task. Each may have a process."""
    temperature: Annotated[float, Ge(0.01)] = 1.0
    """For sampling, and for the trainer's log-probs."""
    stop: Annotated[Annotated[list[Annotated[str, MinLen(1)]], _AS_LIST] | None, FREE_TEXT] = None
    """Strings that end a response, in evaluations too. It keeps the token that completes one."""
    max_repeats: Annotated[int, Ge(2)] | None = None
    """Cuts a training response off once one run of 8 to 64 tokens stands so many times in a row; null for never."""
    staleness: NonNegativeInt = 0
    """How many steps old the policy that sampled a trained token may be. Above 0, batches come from a standing pool."""


class Train(Section):
    steps: Annotated[PositiveInt, MAY_CHANGE, ReplacedBy("train.epochs", unless=None)] = 200
    """Training steps. Each samples a batch, and takes its updates on it."""
    epochs: Annotated[PositiveFloat | None, MAY_CHANGE] = None
    """The run's length in passes over the training problems, at `rollout.prompts` a step, in place of `train.steps`."""
    updates: PositiveInt | None = None
    """Optimiser updates per step, each on its share of the groups; null for the algorithm's default."""
    lr: PositiveFloat = 1e-5
    """AdamW's learning rate, at its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The rate after the warm-up. `linear` and `cosine` fall to 0 at the run's end."""
    warmup_steps: NonNegativeInt = 5
    """Steps over which the rate rises linearly."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The policy's gradient is clipped to this norm."""
    micro_batch_tokens: Annotated[PositiveInt | None, HOUSEKEEPING] = None
    """Tokens per pass, which bounds memory; null is 1,024 on a CPU and follows the memory on a GPU."""
    activation_checkpointing: Annotated[bool, HOUSEKEEPING] = False
    """Recompute each layer in the backward pass, to save memory."""
    fsdp: Annotated[bool, HOUSEKEEPING] = False
    """Shard the frozen layers over the ranks. Needs `sampler=vllm_server`."""
    save_every: Annotated[PositiveInt, HOUSEKEEPING] = 10
    """Steps between checkpoints. The last step and every evaluated one are saved too."""
    keep_checkpoints: Annotated[PositiveInt, HOUSEKEEPING] = 3
    """How many of the latest checkpoints stay, beside the best."""


class Eval(Section):
    every: NonNegativeInt = 50
    """Steps between evaluations, with one before and one after training; 0 for none."""
    patience: PositiveInt | None = None
    """Stop training after so many evaluations in a row that do not beat the best; null for never."""
    samples: PositiveInt = 1
    """Responses per problem."""
    limit: PositiveInt | None = None
    """Problems at most, for each task."""
    temperature: NonNegativeFloat | None = None
    """Null is greedy for one sample, and `rollout.temperature` for several."""
    top_p: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """Nucleus sampling."""
    top_k: NonNegativeInt = 0
    """Sample among this many tokens; 0 for all."""
    max_new_tokens: PositiveInt | None = None
    """Null for `rollout.max_new_tokens`."""


class Wandb(Section):
    project: str | None = None
    """The wandb project; null for `WANDB_PROJECT`, or else grpo."""
    entity: str | None = None
    """The wandb user or team."""
    name: str | None = None
    """The run's name; null for its folder's."""
    mode: Literal["online", "offline"] | None = None
    """Null follows `WANDB_MODE`. Without a key it is offline."""
    samples_every: NonNegativeInt = 10
    """Steps between tables of samples; 0 for none."""


class Logger(Section):
    backend: Literal["local", "wandb", "tensorboard"] = "local"
    """`wandb` and `tensorboard` add to the run folder, which is always written."""
    report: bool = True
    """Write report.html when training ends."""
    wandb: Wandb


class Run(Section):
    dir: Annotated[str | None, PATH] = None
    """The run's folder; null for a new one under `runs/`, or under Slurm one named after the job."""
