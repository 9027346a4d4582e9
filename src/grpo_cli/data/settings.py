"""The settings under `data`."""

from dataclasses import field
from typing import Annotated, Any, Literal

from annotated_types import Interval, Predicate

from grpo_cli.settings import (
    AS_LIST,
    FREE_TEXT,
    MAY_CHANGE,
    OWN_TO_A_TASK,
    PATH_OR_HUB_ID,
    TEMPLATE,
    Names,
    PositiveInt,
    ReadWhen,
    ReplacedBy,
    Section,
)

_WITH_TEMPLATE = ReadWhen("data.chat_template=true", lambda value: value("data.chat_template"))

_FileOrJinja = Annotated[str, Predicate(lambda text: bool(set(text) & set("./{")))]  # so that "false" is no text


class DataSettings(Section):
    """Keys that only say where and how to read may change on a resume, since the problems are compared."""

    train: Annotated[str | Names | None, PATH_OR_HUB_ID, MAY_CHANGE, OWN_TO_A_TASK] = None
    """The problems to train on: a file, a glob, a folder, a hub data set as `ID[:CONFIG][@SPLIT]`, or a list of
    these."""
    eval: Annotated[str | Names | None, PATH_OR_HUB_ID, MAY_CHANGE, OWN_TO_A_TASK] = None
    """The problems to evaluate on, in the same forms. Null holds out a part of `data.train`."""
    prompt_template: Annotated[str | None, FREE_TEXT] = None
    """Builds the prompt from columns, as in `{context}\\n\\n{question}`."""
    prompt_column: Annotated[str | None, MAY_CHANGE, ReplacedBy("data.prompt_template", unless=None)] = None
    """The column with the prompt, with dots for a nested one. Null finds it by its usual names."""
    answer_column: Annotated[str | None, MAY_CHANGE] = None
    """The column with the reference answer, with dots for a nested one. Null finds it by its usual names."""
    raw_answer: bool = False
    """Gives rewards the answer's cell as it is, with its type. Otherwise they get the final answer in it, as text."""
    decimal_comma: Annotated[bool | None, MAY_CHANGE, ReplacedBy("data.raw_answer", unless=False)] = None
    """Whether answers write an eighth as 0,125. Null reads them so where a CSV file with semicolons proves it."""
    option_answers: Annotated[Literal["from_0", "from_1", "text"] | None, MAY_CHANGE] = None
    """What a number is as the answer to a question with options: a position counted `from_0` or `from_1`, or an
    option's `text`. Null works that out from all rows, and refuses them if several would fit."""
    dates: Annotated[bool, MAY_CHANGE] = False
    """Says that a workbook's dates are meant as such, and are not what Excel has made of a fraction such as 1/2."""
    lost_backslashes: Annotated[Literal["restore", "keep"] | None, MAY_CHANGE] = None
    """For the control characters that JSON makes of `\\frac` or `\\times` with a single backslash: `restore`
    the commands, or `keep` them. With null, such a file is refused."""
    shows_answer: Annotated[bool, MAY_CHANGE] = False
    """Says that `data.prompt_template` is meant to show the answer's column, as in a task of copying."""
    ignore: Annotated[list[str], AS_LIST, MAY_CHANGE] = field(default_factory=list)
    """Columns and fields that the model need not see, though they look as if it did, such as `image_path`."""
    system_prompt: Annotated[str | None, FREE_TEXT] = None
    """The system message, for prompts that have none of their own."""
    instruction: Annotated[str | None, FREE_TEXT] = None
    """Text that is added after each question, such as how to mark the answer."""
    chat_template: Annotated[bool | _FileOrJinja, TEMPLATE] = True
    """Puts prompts into the model's chat template, or into the one in this `.jinja` file, which checkpoints and exports
    then have. If false, the model continues their text as it is."""
    chat_template_kwargs: Annotated[dict[str, Any], _WITH_TEMPLATE] = field(default_factory=dict)
    """As `data.chat_template_kwargs.NAME`: a keyword for the chat template, such as `enable_thinking`."""
    describe_tools: bool = False
    """Describes the tools in grpo's words, and asks for calls in `<tool_call>` tags, even if the chat template has a
    form of its own."""
    last_assistant: Literal["prefill", "answer", "drop"] | None = None
    """What a final assistant message in a prompt is: the start of the response (`prefill`), the reference `answer`, or
    to be dropped. With null, such a prompt is refused."""
    encoding: Annotated[str | None, MAY_CHANGE] = None
    """A text file's encoding; null detects UTF-8, UTF-16, UTF-32, Windows-1252 and -1251, GBK and Shift JIS."""
    duplicates: Literal["drop", "keep"] = "drop"
    """What happens to rows that repeat an earlier prompt and answer."""
    shuffle: bool = True
    """Draws the training problems in a new random order each epoch. If false, they come in the file's order."""
    max_prompt_tokens: Annotated[PositiveInt, MAY_CHANGE] = 1024
    """Rows of `data.train` whose prompt has more tokens than this, in the chat template, are reported and left out."""
    holdout: Annotated[float, Interval(gt=0, lt=1)] = 0.1
    """The share of the prompts that is held out for evaluation if there is no `data.eval`. It is 1,000 at most."""
    seed: int = 0
    """Picks the held-out problems and those of `eval.limit`. It is apart from `seed`, so that runs share one test."""
