"""Reads a TRL or Unsloth recipe in Python, as a script or a notebook, from the calls that set its trainer up."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.importing.command_line import from_shell
from grpo_cli.importing.python_values import Call, Evaluator, Reference
from grpo_cli.importing.source import Source, Unknown, shown
from grpo_cli.messages import first_line
from grpo_cli.redaction import learn_setting

_CONFIG, _TRAINER = re.compile(r"(GRPO|RLOO)Config"), re.compile(r"(GRPO|RLOO)Trainer")
_MAGIC = re.compile(r"^([ \t]*)(?:[\w, ]+= *)?[!%](?![= ]).*?(?<!\\)$", re.MULTILINE | re.DOTALL)
_TRAINER_ARGUMENTS = "model", "reward_funcs", "args", "train_dataset", "eval_dataset"
_LORA_NAMES = "r", "target_modules", "modules_to_save", "target_parameters", "task_type"  # TRL's have lora_ before them
_AS_IN_TRL = {"revision": "model_revision", "use_gradient_checkpointing": "gradient_checkpointing"}
_IDLE = {
    "bias": "none",
    "full_finetuning": False,
    "init_lora_weights": True,
    "load_in_fp8": False,
    "loftq_config": None,
} | {f"finetune_{part}": True for part in ("language_layers", "attention_modules", "mlp_modules")}
_OF_ACTIONS = {"store_true": False, "store_false": True}
_CHANGES = "append", "extend", "insert", "update", "pop", "remove", "clear", "setdefault"


def from_script(text: str, origin: str) -> Source | None:
    try:
        module = _parsed(text)
    except SyntaxError as error:
        raise UsageError(f"{origin}, line {error.lineno} is not valid Python: {error.msg}. Mend that line.") from None
    return _source(module.body, ast.get_docstring(module, clean=False) or _usage(module), origin)


def from_notebook(text: str, origin: str) -> Source | None:
    try:
        cells = [(each["cell_type"], "".join(each["source"])) for each in json.loads(text)["cells"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{origin} is no whole notebook: {first_line(error)}. Save it again as .ipynb.") from None
    statements, commands, unread = [], [], []
    for number, (kind, code) in enumerate(cells, 1):
        if kind != "code":
            continue
        if re.match(r"\s*%%(bash|sh)\b", code):
            commands.append(code.lstrip().partition("\n")[2])
            continue
        commands += [found[0].partition("!")[2] for found in _MAGIC.finditer(code)]
        try:
            statements += _parsed(code).body
        except SyntaxError as error:
            if _CONFIG.search(code) or _TRAINER.search(code):
                raise UsageError(
                    f"{origin}, cell {number}, line {error.lineno} is not valid Python: {error.msg}. Mend that line."
                ) from None
            unread.append(f"Cell {number} is not valid Python, and was not read.")
    source = _source(statements, "", origin) or from_shell("\n".join(commands), origin)
    if source:
        source.remarks += unread
    return source


def _parsed(code: str) -> ast.Module:
    """Python, with or without IPython's magics. Its warnings about the text are not ours to give."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(code)
        except SyntaxError:
            return ast.parse(_MAGIC.sub(lambda found: f"{found[1]}pass" + "\n" * found[0].count("\n"), code))


def _usage(module: ast.Module) -> str:
    """Text that stands alone at the top level, as a docstring does after the imports."""
    alone = (each.value for each in module.body if isinstance(each, ast.Expr))
    return "\n".join(each.value for each in alone if isinstance(each, ast.Constant) and isinstance(each.value, str))


class _Reader(Evaluator):
    """Follows assignments up to the trainer. What comes after it, such as inference, is no part of a recipe."""

    def __init__(self) -> None:
        super().__init__()
        self.options: dict[str, Any] = {}  # the defaults of the script's own flags
        self.functions: list[ast.FunctionDef | ast.AsyncFunctionDef] = []

    def last(self, name: re.Pattern[str] | str) -> Call | None:
        return next((call for call in reversed(self.calls) if re.fullmatch(name, call.name)), None)

    def read(self, statements: Sequence[ast.stmt]) -> None:
        self._block(statements)
        for function in self.functions:  # flags are often declared in a function of their own
            for node in ast.walk(function):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
                    self._effect(node, self.value(node))
        for function in self.functions:  # after the top level, whose constants they see
            if not self.last(_TRAINER) and re.search(r"(GRPO|RLOO)(Config|Trainer)\(", ast.unparse(function)):
                self._enter(function)

    def _enter(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        """Reads a function with the arguments of its last call, or else with its defaults."""
        names, call = [each.arg for each in function.args.args], self.last(function.name)
        self.variables |= {name: Unknown(name) for name in names}
        self.variables |= dict(zip(names[::-1], map(self.value, function.args.defaults[::-1]), strict=False))
        self.variables |= dict(zip(names, call.positional, strict=False)) | call.keywords if call else {}
        self._block(function.body)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            before = len(self.calls)
            self._statement(statement)
            if any(_TRAINER.fullmatch(call.name) for call in self.calls[before:]):
                return

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Import(names) | ast.ImportFrom(_, names):
                for each in names:
                    name = each.asname or each.name
                    self.variables[name] = Reference(name, getattr(node, "module", None) or "", each.name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                self.variables[name] = Reference(name, "", name)
                self.functions += [] if isinstance(node, ast.ClassDef) else [node]
            case ast.Assign(targets, value):
                result = self.value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self.value(value))
            case ast.AugAssign(target, operation, value):
                self._assign(target, self.value(ast.BinOp(target, operation, value)))
            case ast.Expr(value) | ast.Return(ast.expr() as value):
                self._effect(value, self.value(value))
            case ast.If(test, body, otherwise):
                truth = "__name__" in ast.unparse(test) or self.value(test)
                if isinstance(truth, Unknown):
                    self._either(body, otherwise, ast.unparse(test))
                else:
                    self._block(body if truth else otherwise)
            case ast.For(target, _, body):
                self._assign(target, Unknown(ast.unparse(target)))
                self._either(body, [], "a loop")
            case ast.While(_, body):
                self._either(body, [], "a loop")
            case ast.With(_, body) | ast.Try(body):
                self._block(body)

    def _either(self, first: Sequence[ast.stmt], second: Sequence[ast.stmt], condition: str) -> None:
        """Reads both branches. A variable that they leave with different values is not known."""
        before = dict(self.variables)
        self._block(first)
        if self.last(_TRAINER):
            return
        one, self.variables = self.variables, before
        self._block(second)
        for name, value in one.items():
            other = self.variables.setdefault(name, Unknown("unset") if "." in name else value)
            if other is not value and other != value:
                self.variables[name] = Unknown(f"{name}, depending on {condition}")

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name() | ast.Attribute():
                self.variables[name := ast.unparse(target)] = value
                learn_setting(name, None, value if isinstance(value, str) else None)
            case ast.Tuple(parts):
                for place, part in enumerate(parts):
                    is_model = isinstance(value, Call) and value.name == "from_pretrained" and not place
                    unpacked = value[place] if isinstance(value, list) and len(value) == len(parts) else None
                    self._assign(
                        part, value if is_model else Unknown(ast.unparse(part)) if unpacked is None else unpacked
                    )
            case ast.Subscript(ast.Name(name), index) if isinstance(owner := self.variables.get(name), dict | list):
                is_plain = isinstance(owner, dict) and isinstance(key := self.value(index), str)
                self.variables[name] = {**owner, key: value} if is_plain else Unknown(name)  # type: ignore[dict-item]

    def _effect(self, node: ast.expr, call: Any) -> None:
        """A call that stands alone may declare a flag, or change a list or a dict."""
        if not isinstance(call, Call):
            return
        if call.name == "add_argument" and call.positional:
            default = call.keywords.get("default", _OF_ACTIONS.get(str(call.keywords.get("action"))))
            name = call.keywords.get("dest") or str(call.positional[-1]).lstrip("-").replace("-", "_")
            self.options[name] = Unknown(f"--{name}") if call.keywords.get("required") else default
        name = ast.unparse(node).partition(".")[0]
        if call.name in _CHANGES and isinstance(self.variables.get(name), list | dict):
            self.variables[name] = Unknown(f"{name}, as {call.name} changes it")

    def _attribute(self, dotted: str, owner: Any, name: str) -> Any:
        if dotted not in self.variables and name in self.options and not isinstance(owner, Reference):
            return self.options[name]
        return super()._attribute(dotted, owner, name)


def _source(statements: Sequence[ast.stmt], usage: str, origin: str) -> Source | None:
    reader = _Reader()
    reader.read(statements)
    trainer = reader.last(_TRAINER)
    arguments = dict(zip(_TRAINER_ARGUMENTS, trainer.positional, strict=False)) | trainer.keywords if trainer else {}
    config = arguments.pop("args", None)
    if not (isinstance(config, Call) and _CONFIG.fullmatch(config.name)):
        config = reader.last(_CONFIG) or config
    if not (trainer or config):
        return None
    source = Source("trl")
    if isinstance(config, Call) and _CONFIG.fullmatch(config.name):
        source.values = dict(zip(["output_dir"], config.positional, strict=False)) | config.keywords
    elif config is not None:
        source = _from_usage(usage, origin)
    source.layers.append("script")
    if reader.options:
        source.remarks.append("The script has flags of its own. Their defaults were taken.")
    if "RLOO" in (trainer or config).name:
        source.layers.append("rloo")
    imports = [f"{each.module}.{each.name}" for each in reader.variables.values() if isinstance(each, Reference)]
    if any(re.match(r"\.?unsloth\b", each) for each in imports):
        source.layers.append("unsloth")
    _assigned_later(source, reader, config)
    _model(source, reader, arguments.pop("model", None) or reader.last("get_peft_model"))
    _trainer_arguments(source, reader, arguments)
    if reader.last("SFTTrainer"):
        source.remarks.append("They fine-tune the model with SFTTrainer first. Name its result as model.adapter.")
    if call := reader.last("get_chat_template|clone_chat_template"):
        source.remarks.append(f"They replace the chat template, by {call.name}. Name it as data.chat_template.")
    return source


def _from_usage(usage: str, origin: str) -> Source:
    """The settings of a script that takes them from its command line, as the example in its docstring has them."""
    for example in re.findall(r"^\s*(?:\w+=\S+ +)*(?:accelerate|python|torchrun|uv)\b.*?(?<!\\)$", usage, re.M | re.S):
        if source := from_shell(example, f"The docstring of {origin}"):
            source.remarks = ["The script takes its settings from its command line. These are its docstring's first."]
            source.layers.append("model_config")
            return source
    raise UsageError(
        f"{origin} takes its settings from elsewhere, and builds no GRPOConfig or RLOOConfig. "
        "Import the YAML file, or a shell script with the command line that you start it with."
    )


def _assigned_later(source: Source, reader: _Reader, config: Any) -> None:
    """Attributes that the script sets on its config, and a tokenizer's template."""
    owners = [name for name, value in reader.variables.items() if value is config]
    for name, value in reader.variables.items():
        owner, _, attribute = name.rpartition(".")
        if (owner in owners and config is not None) or (owner and attribute == "chat_template"):
            is_passed_on = attribute == "model_init_kwargs" and "model_config" in source.layers
            source.values |= {} if is_passed_on else {attribute: value}


def _model(source: Source, reader: _Reader, model: Any) -> None:
    values = source.values
    if isinstance(model, Call) and model.name == "get_peft_model":
        inner, *rest = model.positional or [model.keywords.get("model")]
        if "unsloth" in model.function:
            _adapter(source, model, "unsloth_lora")
        else:
            _peft_config(source, rest[0] if rest else model.keywords.get("peft_config"))
        model = inner
    if model is None:
        loads = (call for call in reader.calls if call.name == "from_pretrained" and "Model" in call.function)
        model = next(loads, None)
    if isinstance(model, Call) and model.name == "from_pretrained":
        keywords = dict(model.keywords)
        named = keywords.pop("model_name", keywords.pop("pretrained_model_name_or_path", None))
        if isinstance(bits := keywords.get("quantization_config"), Call) and bits.name == "BitsAndBytesConfig":
            keywords = {name: each for name, each in keywords.items() if each is not bits} | bits.keywords
        source.layers += ["unsloth_model"] if "unsloth" in model.function else []
        if keywords.get("full_finetuning") or keywords.get("load_in_16bit") or keywords.get("load_in_fp8"):
            keywords.setdefault("load_in_4bit", False)
        _take(source, keywords)
        model = model.positional[0] if model.positional else named
    if model is not None and not (isinstance(model, Unknown) and "model_name_or_path" in values):
        values["model_name_or_path"] = model


def _take(source: Source, keywords: dict[str, Any]) -> None:
    """Adds the arguments of a model or an adapter under TRL's names. The command line wins over what is not known."""
    for name, value in keywords.items():
        name = f"lora_{name}" if name in _LORA_NAMES else _AS_IN_TRL.get(name, name)
        value = True if (name, value) == ("gradient_checkpointing", "unsloth") else value
        if (name in _IDLE and _IDLE[name] == value) or (name, value) == ("finetune_vision_layers", False):
            source.idle.append(name)
        elif not (isinstance(value, Unknown) and "model_config" in source.layers):
            source.values[name] = value


def _adapter(source: Source, call: Call, defaults: str) -> None:
    source.layers = [*(each for each in source.layers if each != "model_config"), defaults]
    source.values["use_peft"] = True
    given = dict(zip(("model", "r", "target_modules", "lora_alpha"), call.positional, strict=False)) | call.keywords
    _take(source, {name: value for name, value in given.items() if name != "model"})


def _peft_config(source: Source, config: Any) -> None:
    if isinstance(config, Call) and config.name == "LoraConfig":
        _adapter(source, config, "lora_config")
    elif config is not None and "model_config" not in source.layers:
        source.values |= {"use_peft": config}


def _trainer_arguments(source: Source, reader: _Reader, arguments: dict[str, Any]) -> None:
    _peft_config(source, arguments.pop("peft_config", None) if arguments else reader.last("LoraConfig"))
    bits = arguments.pop("quantization_config", None)
    _take(source, bits.keywords if isinstance(bits, Call) and bits.name == "BitsAndBytesConfig" else {})
    if isinstance(bits, Unknown) and getattr(bits, "name", "") != "BitsAndBytesConfig":
        _take(source, {"quantization_config": bits})
    for name, value in arguments.items():
        if name == "reward_funcs":
            value = [_reward(each) for each in value] if isinstance(value, list) else _reward(value)
        elif name.endswith("_dataset") and value is not None:
            value = _hub_data_set(value) or Unknown(_name_of(value, reader) or shown("", value))
        source.values["processing_class" if name == "tokenizer" else name] = value


def _name_of(value: Any, reader: _Reader) -> str | None:
    return next((name for name, each in reader.variables.items() if each is value), None)


def _reward(value: Any) -> Any:
    return f"{value.module}:{value.name}" if isinstance(value, Reference) else value


def _hub_data_set(value: Any) -> str | None:
    """Our name for a split of a hub's data set that the script leaves as it is."""
    if not (isinstance(value, Call) and value.function == "datasets.load_dataset"):
        return None
    given = dict(zip(("path", "name"), value.positional, strict=False)) | value.keywords
    if given.keys() - {"name"} != {"path", "split"} or not all(isinstance(each, str) for each in given.values()):
        return None
    config = f":{given['name']}" if "name" in given else ""
    return f"{given['path']}{config}@{given['split']}" if given["split"].isidentifier() else None
