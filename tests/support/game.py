"""Environments for the tiny models. Their episodes are ragged: in turns, in observations and in how they end."""

import os
import random

SECRET = None


class Game:
    """All of its chance comes from the global generator, which the trainer seeds."""

    def reset(self, **row):
        self.turn, self.last, self.secret = 0, random.randint(2, 4), random.choice("123")
        return f"Say {self.secret}" + "!" * random.randrange(3)

    def step(self, text):
        self.turn += 1
        reward = float(text.startswith(self.secret)) + random.random() * len(text) / 50
        return f"ok{self.turn}" + "." * len(text), reward, self.turn == self.last or text.endswith("3")


class Unruly(Game):
    """It ignores the seed, so the episodes of a group have different prompts."""

    def reset(self, **row):
        return super().reset() + "?" * (os.getpid() % 3)


class InAGlobal(Game):
    """It fails if its module's state is lost, and no pickle could hold it."""

    def reset(self, **row):
        global SECRET
        SECRET, self.file = 7, (each for each in ())
        return super().reset()

    def step(self, text):
        assert SECRET == 7
        return super().step(text)
