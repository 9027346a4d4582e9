"""What the trainer and the processes of users' tools and environments send each other."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from grpo_cli.errors import UsageError

GRACE_SECONDS = 5  # after its time limit, for a process to answer before it is killed
PYTHON_TOOL = "python"
BUILT_IN_TOOLS = {"calculator": "grpo_cli.environments.calculator:calculator"}
BUILT_IN_ENVS = {"calculator": "grpo_cli.environments.calculator:Calculator"}


def is_url(target: str) -> bool:
    return target.startswith(("http://", "https://", "ws://", "wss://"))


def is_mcp_server(target: str) -> bool:
    return is_url(target) or target.startswith("mcp:")


def is_users_code(target: str) -> bool:
    """Whether an entry of `tools` or `env` names a function or a class of the user's."""
    return target not in (PYTHON_TOOL, *BUILT_IN_TOOLS, *BUILT_IN_ENVS) and not is_mcp_server(target)


@dataclass(frozen=True)
class Declaration:
    """A tool's signature, which can be read without the user's code."""

    name: str
    doc: str
    hints: dict[str, Any]
    required: list[str]


@dataclass(frozen=True)
class Description:
    """What a host found out about a task's tools and environment by loading them."""

    tools: list[Declaration] = field(default_factory=list)
    has_state: bool = False  # whether there is any class, of which each episode gets an instance
    has_reset: bool = False
    has_reward: bool = False
    reads: frozenset[str] = frozenset()  # the names by which a reset may read a row's columns
    capacity: int | None = None  # the sessions that its server takes at once
    source_files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    """What a tool gave."""

    text: str
    failed: bool = False
    is_list: bool = False  # which TRL gives to rewards as it is

    @classmethod
    def error(cls, message: str) -> "Result":
        """An error in the form that TRL shows to the model."""
        return cls(str({"error": message}), failed=True)


def schema_of(tool: Declaration) -> dict[str, Any]:
    """A tool whose docstring does not describe every argument is shown with its types and that docstring alone."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        try:
            return get_json_schema(_stand_in(tool, tool.doc))
        except DocstringParsingException:
            listed = "".join(f"\n    {name}: -" for name in tool.hints if name != "return")
            schema = get_json_schema(_stand_in(tool, f"-\n\nArgs:{listed}" if listed else "-"))
    except TypeHintParsingException as error:
        raise UsageError(f"The types of the tool {tool.name} have no JSON schema: {error}") from None
    schema["function"]["description"] = tool.doc
    for argument in schema["function"]["parameters"]["properties"].values():
        del argument["description"]
    return schema


def _stand_in(tool: Declaration, doc: str) -> Any:
    """A function with the tool's signature, since the tool itself is only ever imported in another process."""
    function: Any = lambda: None  # noqa: E731
    defaults = {name: inspect.Parameter.empty if name in tool.required else None for name in tool.hints}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=hint)
        for name, hint in tool.hints.items()
        if name != "return"
    ]
    function.__name__, function.__doc__, function.__annotations__ = tool.name, doc, tool.hints
    function.__signature__ = inspect.Signature(parameters)
    return function
