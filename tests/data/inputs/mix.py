"""TRL's documented multi-task pattern: None where a reward does not apply. Every response is right."""


def math_reward(completions, task, **kw):
    return [1.0 if t == "math" else None for t in task]


def code_reward(completions, task, **kw):
    return [1.0 if t == "code" else None for t in task]
