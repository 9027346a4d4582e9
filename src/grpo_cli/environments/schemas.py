"""Describes a tool to the model, with the JSON schema that transformers, and so TRL, makes of a function."""

import inspect
from typing import Any

from grpo_cli.environments.terms import Declaration
from grpo_cli.errors import UsageError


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
