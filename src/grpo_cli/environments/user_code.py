"""A task's tools and environment as the user wrote them: loaded once, and then instantiated for each episode.

This runs in the host and in the episodes' processes, never in the trainer.
"""

import asyncio
import contextlib
import enum
import inspect
import io
import math
import numbers
import pickle
import random
import re
import typing
from collections.abc import Callable
from functools import partial
from types import GenericAlias
from typing import Any

import numpy.random
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from grpo_cli.blame import is_outage, status_of
from grpo_cli.environments.protocol import BUILT_IN_ENVS, BUILT_IN_TOOLS, Declaration, Description, Result, is_url
from grpo_cli.errors import UsageError
from grpo_cli.messages import shorten
from grpo_cli.system.plugins import load_function, quoted_names, snapshot

_NO_TOOLS = "reset", "get_reward"
_PLAIN_MODULES = "builtins", "typing", "types", "collections.abc", "_operator", "_functools"


class UserCode:
    def __init__(self, tools: list[str], env: str | None) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        self.classes: dict[str, Any] = {}  # by target. Their public methods are tools, as in TRL
        self.declarations: list[Declaration] = []
        self.types: dict[str, dict[str, TypeAdapter[Any]]] = {}  # of each tool's parameters
        self.env: Any = None
        self.server: Any = None
        for target in tools:
            self._add_tools(target, load_function(BUILT_IN_TOOLS.get(target, target)))
        if env and is_url(env):
            from grpo_cli.environments.openenv import OpenEnvServer, OpenEnvSession

            self.env, self.server = OpenEnvSession, OpenEnvServer(env)
        elif env:
            self.env = load_function(BUILT_IN_ENVS.get(env, env))
            if not inspect.isclass(self.env) or not hasattr(self.env, "step"):
                raise UsageError(f"env={env} is no class with step(text). For one whose methods are tools, use tools=.")
        self.env_target = env

    def _add_tools(self, target: str, found: Any) -> None:
        if not inspect.isclass(found):
            name = getattr(found, "__name__", "")
            name = name if name.isidentifier() else re.split("[:.]", target)[-1]
            self.functions[name] = found
            self._declare(name, found, takes_self=False)
            return
        if tool_methods(found) == ["step"] and not inspect.getattr_static(found, "step").__doc__:
            raise UsageError(f"{target} has only step, as an environment does. Name it in env=, not in tools=.")
        self.classes[target] = found
        for name in tool_methods(found):
            takes_self = inspect.isfunction(inspect.getattr_static(found, name))
            self._declare(name, getattr(found, name), takes_self)

    def _declare(self, name: str, function: Callable[..., Any], takes_self: bool) -> None:
        signature, inner = inspect.signature(function), function.func if isinstance(function, partial) else function
        parameters = list(signature.parameters.values())[1 if takes_self else 0 :]
        parameters = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        hints = typing.get_type_hints(inner if inspect.isroutine(inner) else type(inner).__call__)
        if untyped := [each.name for each in parameters if each.name not in hints]:
            raise UsageError(f"The tool {name} needs a type for {untyped[0]}, as in {name}({untyped[0]}: str).")
        names = [each.name for each in parameters] + (["return"] if "return" in hints else [])
        required = [each.name for each in parameters if each.default is each.empty]
        plain = {each: _plain(hints[each]) for each in names}
        self.declarations.append(Declaration(name, inspect.getdoc(inner) or "", plain, required))
        self.types[name] = {each.name: _adapter(hints[each.name], each.default is None) for each in parameters}

    def description(self, source_files: dict[str, str]) -> Description:
        classes = [*self.classes.values(), *filter(None, [self.env])]
        resets = [each.reset for each in classes if hasattr(each, "reset")]
        return Description(
            self.declarations,
            has_state=bool(classes),
            has_reset=bool(resets),
            has_reward=bool(self.env) or any(hasattr(each, "get_reward") for each in classes),
            reads=frozenset(
                name
                for reset in resets
                for name in ("seed", *inspect.signature(reset).parameters, *quoted_names(reset))
            ),
            capacity=self.server and self.server.capacity,
            source_files=source_files,
        )


def tool_methods(kind: type) -> list[str]:
    """Every public method but TRL's two reserved ones. A bare `close(self)` is only there to clean up."""
    methods = inspect.getmembers(kind, lambda member: inspect.isfunction(member) or inspect.ismethod(member))
    public = {name: method for name, method in methods if not name.startswith("_") and name not in _NO_TOOLS}
    if (close := public.get("close")) and not close.__doc__ and len(inspect.signature(close).parameters) < 2:
        del public["close"]
    return list(public)


def _adapter(hint: Any, may_be_none: bool) -> TypeAdapter[Any]:
    """A type that pydantic cannot make from JSON gets the value as it is."""
    try:
        in_a_tuple: Any = GenericAlias(tuple, hint | None if may_be_none else hint)  # a model alone takes no config
        return TypeAdapter(in_a_tuple, config={"coerce_numbers_to_str": True})
    except (PydanticUserError, TypeError):
        return TypeAdapter(tuple[Any])


def _converted(arguments: dict[str, Any], types: dict[str, TypeAdapter[Any]]) -> dict[str, Any]:
    """The arguments in their declared types, as 20 for "20". A whole number stays one, which a float would round."""
    converted = dict(arguments)
    for name in (name for name in arguments if name in types):
        try:
            [value] = types[name].validate_python([arguments[name]])
        except ValidationError as error:
            raise TypeError(f"{name}: {error.errors()[0]['msg']}, not {shorten(repr(arguments[name]))}") from None
        converted[name] = arguments[name] if type(arguments[name]) is int and type(value) is float else value
    return converted


class _PlainTypes(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in _PLAIN_MODULES:
            raise pickle.UnpicklingError(module)
        return super().find_class(module, name)


def _plain(hint: Any) -> Any:
    """The type, or `dict` for one of the user's own, which a schema calls an object too."""
    if isinstance(hint, enum.EnumType):
        return typing.Literal[tuple(each.value for each in hint)]  # type: ignore[var-annotated]
    try:
        return _PlainTypes(io.BytesIO(pickle.dumps(hint))).load()
    except (pickle.PickleError, AttributeError, TypeError):
        return dict


class Instances:
    """One episode's objects. Each public method is a request that the trainer may send."""

    def __init__(self, loaded: UserCode) -> None:
        self.loaded, self.objects = loaded, dict[str, Any]()
        self.loop = asyncio.new_event_loop()

    def reset(self, row: dict[str, Any], seed: int) -> tuple[str, str]:
        """Makes and resets the objects, and gives the text of the tools' classes and that of the environment."""
        loaded, texts = self.loaded, {}
        _seed_generators(seed)
        makers = dict(loaded.classes)
        if loaded.env:
            makers[str(loaded.env_target)] = partial(loaded.env, loaded.server) if loaded.server else loaded.env
        for target, make in makers.items():
            self.objects[target] = instance = make()
            if hasattr(instance, "reset"):
                text = self._awaited(instance.reset(**_taken_by(instance.reset, row | {"seed": seed})))
                if not isinstance(text, str | None):
                    raise TypeError(f"reset must return text or None, not {shorten(repr(text))}")
                texts[target] = text or ""
        of_env = texts.pop(str(loaded.env_target), "")
        return "".join(texts.values()), of_env

    def call(self, name: str, arguments: dict[str, Any], seed: int) -> Result:
        tools = dict(self.loaded.functions)
        for target, kind in self.loaded.classes.items():
            tools |= {method: getattr(self.objects[target], method) for method in tool_methods(kind)}
        _seed_generators(seed)
        try:
            result = self._awaited(tools[name](**_converted(arguments, self.loaded.types[name])))
            return Result(str(result), is_list=isinstance(result, list))
        except (Exception, SystemExit) as error:
            if is_outage(error) or status_of(error) >= 500:  # which the model must not learn to avoid
                raise
            return Result.error(str(error) or type(error).__name__)

    def step(self, text: str, seed: int) -> tuple[str, float, bool]:
        _seed_generators(seed)
        outcome = self._awaited(self.objects[str(self.loaded.env_target)].step(text))
        if not isinstance(outcome, tuple | list) or len(outcome) != 3 or outcome[2] not in (True, False, None):
            raise TypeError(f"step must return (observation, reward, done), not {shorten(repr(outcome))}")
        observation, reward, done = outcome
        return "" if observation is None else str(observation), _number(reward, "step"), bool(done)

    def finish(self, with_snapshot: bool) -> tuple[float, bytes | None]:
        """The sum of the objects' `get_reward`, and what a reward function may see of them."""
        scored = [each for each in self.objects.values() if hasattr(each, "get_reward")]
        reward = sum(_number(self._awaited(each.get_reward()), "get_reward") for each in scored)
        return reward, snapshot(*next(iter(self.objects.items()))) if with_snapshot and self.objects else None

    def close(self) -> None:
        """Closes every object, even if one of them fails to."""
        objects, self.objects = self.objects, {}
        with contextlib.ExitStack() as closing:
            for each in objects.values():
                if _can_be_closed(each):
                    closing.callback(lambda close: self._awaited(close()), each.close)

    def _awaited(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        task = asyncio.ensure_future(result, loop=self.loop)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()  # if the time limit has interrupted the loop


def _can_be_closed(instance: Any) -> bool:
    """A `close` that needs arguments, as one for a door does, is only a tool."""
    try:
        inspect.signature(instance.close).bind()
    except (AttributeError, TypeError):
        return False
    return True


def _seed_generators(seed: int) -> None:
    """Seeds the global generators before each request, so that they repeat when the episode is played again."""
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def _taken_by(function: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: cell for name, cell in row.items() if name != "self" and (takes_any or name in parameters)}


def _number(reward: Any, source: str) -> float:
    reward = reward.item() if hasattr(reward, "item") else reward
    if reward is not None and not (isinstance(reward, numbers.Real) and math.isfinite(reward)):
        raise TypeError(f"{source} gave the reward {shorten(repr(reward))}, which is no finite number")
    return float(reward or 0.0)
