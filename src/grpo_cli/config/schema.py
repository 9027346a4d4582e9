"""The type, range and meaning of every setting. Defaults live in conf/defaults.yaml."""

from typing import Annotated, Literal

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

CLIPPING = ("clipped", "sequence_clipped", "clipped_weight")  # the objectives that read algo.clip
Share = Annotated[float, Field(ge=0, le=1)]
_as_list = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Names = Annotated[list[str], _as_list, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )


class Plugin(BaseModel):
    """A user's function. Its other keys are passed to it by name."""

    model_config = ConfigDict(extra="allow", frozen=True, serialize_by_alias=True)
    target: str = Field(alias="_target_")


class Clip(Section):
    low: Share
    """The ratio's lower bound is 1 - low."""
    high: NonNegativeFloat
    """The ratio's upper bound is 1 + high."""


class Gate(Section):
    tau_positive: PositiveFloat
    """The soft gate's temperature where the advantage is positive."""
    tau_negative: PositiveFloat
    """The soft gate's temperature elsewhere."""


class Kl(Section):
    beta: NonNegativeFloat
    """Weight of the KL divergence from the reference."""
    estimator: Literal["k2", "k3"]
    """The estimator in the loss. The reward always uses k1, which has no expected gradient in a loss."""
    placement: Literal["loss", "reward"]
    """Where the KL term goes. `reward` needs a critic."""
    refresh_every: NonNegativeInt
    """Steps after which the reference becomes the current policy; 0 for never."""


class Overlong(Section):
    factor: NonNegativeFloat
    """The penalty at the length limit."""
    start: Annotated[float, Field(ge=0, lt=1)]
    """The share of the limit where the penalty starts."""
    mask: bool
    """Leave cut-off responses out of the loss. They still count in their group's baseline."""


class Rounds(Section):
    max: PositiveInt
    """Sampling rounds per step at most."""
    adaptive: bool
    """Size each round from the recent share of useful groups, not at `rollout.prompts`."""
    min_useful: Share
    """The `refill` collector samples more while a smaller share of groups is useful."""


class Budget(Section):
    tokens: PositiveInt | None
    """Tokens per update (Phi); null takes it from `algo.budget.share`."""
    share: Annotated[float, Field(gt=0, le=1)]
    """The share of the first rollout's tokens that a step's updates take together."""


class Gae(Section):
    gamma: Share
    """The discount."""
    lam: Share
    """Lambda for the advantages; with `length_alpha`, its floor."""
    critic_lam: Share | None
    """Lambda for the critic's targets; null for the advantages' own."""
    length_alpha: PositiveFloat | None
    """Makes lambda 1 - 1 / (alpha x length)."""


class Critic(Section):
    lr: PositiveFloat | None
    """The critic's learning rate; null for `train.lr`."""
    clip: PositiveFloat | None
    """How far a value may move from its old one; null for an unclipped loss."""
    max_grad_norm: PositiveFloat
    """The critic's gradient is clipped to this norm."""
    pretrain_steps: NonNegativeInt
    """First steps that train the critic alone. They count in `train.steps`."""
    init: str | None
    """A checkpoint folder whose critic to start from."""


class Mismatch(Section):
    cap: Annotated[float, Field(ge=1)] | None
    """Cap on the weight that corrects for the sampler's log-probs; null for no correction."""
    reuse_logprobs: bool
    """Take the sampler's log-probs as the old ones, which saves a pass."""


class Algo(Section):
    name: str
    """The preset that these settings start from, and their label."""
    collector: Literal["plain", "dynamic", "refill", "budget", "windowed"]
    """How a step's responses are gathered."""
    advantage: Literal["standardised", "centred", "leave_one_out", "gae"] | Plugin
    """How rewards become advantages; or your own, by `algo.advantage._target_`."""
    objective: Literal["clipped", "sequence_clipped", "clipped_weight", "soft_gate", "log_prob"] | Plugin
    """What is maximised per token; or your own, by `algo.objective._target_`."""
    reduction: Literal["sequence_mean", "token_mean", "prompt_mean", "sequence_sum", "constant", "budget"]
    """How tokens are weighted in an update."""
    default_updates: PositiveInt
    """The default of `train.updates`, at most one per prompt."""
    std: Literal["population", "sample"]
    """Whether a group's variance divides by G or by G - 1."""
    whiten: bool
    """Standardise the advantages over all tokens of the rollout."""
    rescale: bool
    """Multiply advantages by B / (B - M), M being the responses in tied groups."""
    entropy: NonNegativeFloat
    """Weight of the entropy bonus."""
    nll: NonNegativeFloat
    """Weight of the negative log-likelihood of correct responses."""
    window: PositiveInt | None
    """Tokens per sequence and step; null for a third of `rollout.max_new_tokens`."""
    clip: Clip
    gate: Gate
    kl: Kl
    overlong: Overlong
    rounds: Rounds
    budget: Budget
    gae: Gae
    critic: Critic
    mismatch: Mismatch

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def clips(self) -> bool:
        return self.objective in CLIPPING

    @property
    def pretrain_steps(self) -> int:
        return self.critic.pretrain_steps if self.has_critic else 0


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=512)]
    """The adapter's rank, on all linear layers."""
    alpha: PositiveInt
    """The adapter's output is scaled by alpha / rank."""


class Model(Section):
    name: str
    """A hub id or a folder."""
    adapter: str | None
    """A PEFT adapter to start from or evaluate. It brings its rank and, unless one is named, its base."""
    dtype: Literal["auto", "float32", "bfloat16"]
    """The base's type; `auto` is bfloat16 on CUDA. Adapters and log-probs are always float32."""
    fast_path: bool
    """Use the packed pass where the start-up check allows it."""
    lora: Lora


class Data(Section):
    train: str | None
    """A file, a saved `datasets` folder, or a hub set as `ID[:CONFIG][@SPLIT]`."""
    eval: str | None
    """The same, for evaluation; null holds out part of `data.train`."""
    prompt_column: str | None
    """The prompt's column or dotted path; null finds it by its name."""
    answer_column: str | None
    """The answer's column or dotted path; null finds it by its name."""
    raw_answer: bool
    """Give rewards the answer's cell as it is, with its type, not the final answer in it as text."""
    system_prompt: str | None
    """A system turn for prompts that have none."""
    instruction: str | None
    """Text added after each question."""
    chat_template: bool
    """Put plain-text prompts in the model's chat template; false continues them as they are."""
    last_assistant: Literal["prefill", "answer", "drop"] | None
    """What a prompt's final assistant turn is; null refuses to guess."""
    encoding: str | None
    """A text file's encoding; null detects UTF-8, UTF-16, UTF-32 and Windows-1252."""
    duplicates: Literal["drop", "keep"]
    """What happens to rows that repeat an earlier prompt and answer."""
    max_prompt_tokens: PositiveInt
    """Longer prompts, measured after templating, are reported and left out."""
    holdout: Annotated[float, Field(gt=0, lt=1)]
    """The share of prompts held out without `data.eval`, 1,000 at most."""
    seed: int
    """Picks the held-out split and the `eval.limit` subset."""


class Reward(Section):
    fn: Names
    """One or a list of built-in names, `file.py:name` or `module:name`."""
    weights: Annotated[list[float], _as_list] | None
    """A weight for each; null for 1."""
    correct: str | None
    """Which decides `correct`, by giving 1 or more: `first`, a name, a position from 0, or null for none."""
    format: Literal["lenient", "strict"]
    """Whether `math` needs a marked answer."""
    pattern: str | None
    """The regular expression of the `regex` reward."""
    require_stop: bool
    """A response that was cut off gets 0 from the reward that decides `correct`."""
    timeout: PositiveFloat
    """Seconds for one call of a reward."""
    workers: PositiveInt
    """Grading processes per rank."""
    max_failure_rate: Share
    """The run stops when a larger share of recent responses fails or times out."""


class Vllm(Section):
    sleep: bool | None
    """Free the engine's memory during updates; null does so only when both do not fit."""
    kv_cache_gib: PositiveFloat | None
    """The size of the engine's cache; null leaves room for the trainer."""
    max_num_seqs: PositiveInt | None
    """Responses that the engine decodes at once; null is 256 on a CPU, and on a GPU a whole round if it fits."""
    enforce_eager: bool
    """Turn CUDA graphs off."""


class Server(Section):
    urls: Names
    """The address of each `vllm serve`."""
    api_key_env: str
    """The environment variable that holds the API key, which so stays out of the run folder."""
    adapter_dir: str | None
    """A folder that the servers see under the same path; null for the run folder."""
    timeout: PositiveFloat
    """Seconds for one request."""
    retries: NonNegativeInt
    """Further tries of a failed request, 1, 2, 4 and at most 30 seconds apart."""
    concurrency: PositiveInt
    """Requests in flight per server and rank."""
    overlap: bool
    """Sample the next rollout while this one trains, one step stale."""


class Sampler(Section):
    engine: Literal["auto", "vllm", "vllm_server", "transformers"]
    """`auto` is vLLM on CUDA, and else transformers."""
    max_rows: PositiveInt | None
    """Responses that the transformers engine decodes at once; null is 64 on a CPU, and on a GPU a round if it fits."""
    vllm: Vllm
    server: Server


class Rollout(Section):
    prompts: PositiveInt
    """Prompts per step, over all ranks."""
    group_size: PositiveInt
    """Responses per prompt."""
    max_new_tokens: PositiveInt
    """The length limit of a response."""
    temperature: Annotated[float, Field(ge=0.01)]
    """For sampling, and for the trainer's log-probs."""


class Train(Section):
    steps: PositiveInt
    """Rollouts."""
    updates: PositiveInt | None
    """Optimiser updates per rollout, each on its share of the groups; null for the algorithm's default."""
    lr: PositiveFloat
    """AdamW's learning rate, constant after the warm-up."""
    warmup_steps: NonNegativeInt
    """Steps over which the rate rises linearly."""
    weight_decay: NonNegativeFloat
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat
    """The policy's gradient is clipped to this norm."""
    micro_batch_tokens: PositiveInt | None
    """Tokens per pass, which bounds memory; null is 1,024 on a CPU and follows the memory on a GPU."""
    activation_checkpointing: bool
    """Recompute each layer in the backward pass, to save memory."""
    fsdp: bool
    """Shard the frozen layers over the ranks. Needs `sampler=vllm_server`."""
    save_every: PositiveInt
    """Steps between checkpoints. The last step and every evaluated one are saved too."""
    keep_checkpoints: PositiveInt
    """How many of the latest checkpoints stay, beside the best."""


class Eval(Section):
    every: NonNegativeInt
    """Steps between evaluations, with one before and one after training; 0 for none."""
    samples: PositiveInt
    """Responses per problem."""
    limit: PositiveInt | None
    """Problems at most."""
    temperature: NonNegativeFloat | None
    """Null is greedy for one sample, and `rollout.temperature` for several."""
    top_p: Annotated[float, Field(gt=0, le=1)]
    """Nucleus sampling."""
    top_k: NonNegativeInt
    """Sample among this many tokens; 0 for all."""
    max_new_tokens: PositiveInt | None
    """Null for `rollout.max_new_tokens`."""


class Wandb(Section):
    project: str | None
    """The wandb project; null for `WANDB_PROJECT`, or else grpo."""
    entity: str | None
    """The wandb user or team."""
    name: str | None
    """The run's name; null for its folder's."""
    mode: Literal["online", "offline"] | None
    """Null follows `WANDB_MODE`. Without a key it is offline."""
    samples_every: NonNegativeInt
    """Steps between tables of samples; 0 for none."""


class Logger(Section):
    backend: Literal["local", "wandb"]
    """`wandb` adds to the run folder, which is always written."""
    report: bool
    """Write report.html when training ends."""
    wandb: Wandb


class Run(Section):
    dir: str | None
    """The run's folder; null for a new one under `runs/`, or under Slurm one named after the job."""


class Config(Section):
    seed: int
    """Everything random in the run derives from it."""
    run: Run
    algo: Algo
    model: Model
    data: Data
    reward: Reward
    sampler: Sampler
    rollout: Rollout
    train: Train
    eval: Eval
    logger: Logger

    @property
    def updates(self) -> int:
        return self.train.updates or min(self.algo.default_updates, self.rollout.prompts)

    @property
    def has_reference_adapter(self) -> bool:
        """Whether the KL's reference needs an adapter of its own. Otherwise it is the base with the adapter off."""
        return bool(self.algo.kl.beta and (self.model.adapter or self.algo.kl.refresh_every))

    @property
    def holds_out(self) -> bool:
        """Whether a new run keeps part of data.train for evaluation."""
        return self.eval.every > 0 and self.data.eval is None

    @property
    def eval_temperature(self) -> float:
        default = 0.0 if self.eval.samples == 1 else self.rollout.temperature
        return default if self.eval.temperature is None else self.eval.temperature

    @property
    def eval_max_new_tokens(self) -> int:
        return self.eval.max_new_tokens or self.rollout.max_new_tokens

    @property
    def longest_response(self) -> int:
        return max(self.rollout.max_new_tokens, self.eval_max_new_tokens)
