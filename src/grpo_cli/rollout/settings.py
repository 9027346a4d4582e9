"""The settings of sampling for training, and those of the batch rules."""

from dataclasses import field
from typing import Annotated

from annotated_types import Ge, Interval, MinLen

from grpo_cli.settings import (
    AS_LIST,
    FREE_TEXT,
    HOUSEKEEPING,
    MAY_CHANGE,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ReadBy,
    ReadWhen,
    ReplacedBy,
    Section,
    Share,
)
from grpo_cli.system.plugin_settings import Plugin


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


_IN_EPISODES = ReadWhen("tools or an env", lambda value: value("tools") or value("env"))
_WITH_MCP_COMMAND = ReadWhen(
    "tools=mcp:COMMAND", lambda value: "mcp:" in (tools := str(value("tools"))) or "${" in tools
)


class RolloutSettings(Section):
    prompts: PositiveInt = 32
    """How many prompts each step samples responses for, over all GPUs together."""
    group_size: PositiveInt = 8
    """How many responses are sampled for each prompt. They make a group, within which rewards are compared."""
    selector: Plugin | None = None
    """Your own class that chooses the prompts, as `rollout.selector._target_`. Null takes each once an epoch."""
    max_new_tokens: PositiveInt = 512
    """The length limit: a response is cut off at this many tokens. In an episode it bounds all that the model writes,
    and not what it is told."""
    max_turns: Annotated[PositiveInt, _IN_EPISODES] = 8
    """How many messages the model may write in an episode with `tools` or an `env`. One that needs more is cut off."""
    max_observation_tokens: Annotated[Annotated[int, Ge(8)] | None, _IN_EPISODES] = None
    """The length limit of what a tool or an environment tells the model in one turn. A longer text loses its middle.
    Null leaves it to the model's context, of which an episode's observations get 32,768 tokens at most."""
    mcp_variables: Annotated[list[str], AS_LIST, HOUSEKEEPING, _WITH_MCP_COMMAND] = field(default_factory=list)
    """The environment variables that the server of `tools=mcp:COMMAND` gets, beside a few such as `PATH`."""
    tool_timeout: Annotated[PositiveFloat, MAY_CHANGE, _IN_EPISODES] = 30.0
    """How many seconds one call of a tool, or of an environment's method, may take."""
    env_concurrency: Annotated[PositiveInt, HOUSEKEEPING, _IN_EPISODES] = 256
    """How many episodes are played at once, for each rank and task. Each may have a process, and so may paused ones."""
    temperature: Annotated[float, Ge(0.01)] = 1.0
    """The temperature of sampling in training. A higher one gives more varied responses. The trainer uses it too."""
    stop: Annotated[Annotated[list[Annotated[str, MinLen(1)]], AS_LIST] | None, FREE_TEXT] = None
    """Strings that end a response, in evaluations too. The response keeps the token that completes the string."""
    max_repeats: Annotated[int, Ge(2)] | None = None
    """Cuts off a training response that loops: one in which 8 to 64 tokens come this many times in a row. Null never
    does."""
    staleness: NonNegativeInt = 0
    """How many steps old the policy that sampled a trained token may be. Above 0, sampling runs ahead of training, and
    long responses hold up no step."""
