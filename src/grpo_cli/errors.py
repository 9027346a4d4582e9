"""The ways a command ends early, each with its exit code."""


class RunError(Exception):
    """The run failed. The message gives the cause and the way out, so no traceback is shown."""

    exit_code = 1


class UsageError(RunError):
    """The user's input is wrong."""

    exit_code = 2


class PeerFailed(RunError):
    """Another rank failed, with this message."""


class Interrupted(KeyboardInterrupt):
    """A signal asked for a stop. As a KeyboardInterrupt, it passes through asyncio and through libraries' handlers."""

    exit_code = 75
