"""Under torchrun: rank 1 fails and then blocks in its cleanup, while rank 0 is in a call that no signal can end."""

import signal
import time
from pathlib import Path

from grpo_cli.cli.outcome import respond
from grpo_cli.errors import RunError
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import exiting
from grpo_cli.system.ranks import ending_together, join_ranks

exiting.EXIT_SECONDS = 1


def work():
    folder = RunFolder(Path("run"))
    with join_ranks() as ranks:
        try:
            with ending_together(folder.path, ranks, lambda error: folder.update_info(status="failed", error=error)):
                if ranks.is_main:
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                    ranks.gather(None)
                    time.sleep(3600)
                ranks.gather(None)
                raise RunError("rank one is unwell")
        finally:
            time.sleep(3600)


exiting.leave(respond("train", work, as_json=True))
