"""What a program sees under bubblewrap: this Python and the system's libraries, read-only, and a /tmp of its own."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PROGRAM_FOLDER = "/program"
_WORKING_FOLDER = "/tmp/grpo-program"  # not /tmp itself, where an environment that lies below it would show
UID_UNDER_ROOT = 1000  # inside the sandbox
_NOBODY = 65534
# Not the whole of /usr, or of Python's prefix: projects, and their data, are often kept under those too.
_PARTS = "bin", "sbin", "lib", "lib64", "libexec", "pyvenv.cfg"
_LINKER_FILES = "/etc/ld.so.cache", "/etc/alternatives"


def command(program: Path, scratch_bytes: int) -> list[str]:
    """bwrap and its options, with this folder as /program. No namespace is shared, so there is no network."""
    words = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
    words += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    for folder in "/tmp", "/dev/shm":
        words += ["--perms", "1777", *(["--size", str(scratch_bytes)] if _limits_tmpfs() else []), "--tmpfs", folder]
    words += ["--perms", "1777", "--dir", _WORKING_FOLDER]
    for path in _readable_paths():
        for parent in reversed(Path(path).parents[:-1]):
            words += ["--dir", str(parent)]  # or bwrap would copy the mode of a home folder, which others cannot enter
        words += ["--ro-bind", path, path]
    words += ["--ro-bind", str(program), PROGRAM_FOLDER]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", _WORKING_FOLDER]


@functools.cache
def _readable_paths() -> list[str]:
    """A virtual environment's Python is a link, through any number of others, into the installation that made it."""
    links = [Path(sys.executable)]
    while links[-1].is_symlink():
        links.append(links[-1].parent / links[-1].readlink())
    prefixes = "/", "/usr", "/usr/local", sys.prefix, sys.base_prefix, *(str(link.parents[1]) for link in links)
    paths = [*(os.path.normpath(Path(prefix, part)) for prefix in prefixes for part in _PARTS), *_LINKER_FILES]
    return [path for path in dict.fromkeys(paths) if os.path.exists(path)]


@functools.cache
def _limits_tmpfs() -> bool:
    """Whether bwrap has --size, which came with its version 0.7."""
    return "--size" in subprocess.run(["bwrap", "--help"], capture_output=True, text=True, check=False).stdout


def version_if_too_old() -> str | None:
    """--perms came with 0.5."""
    said = subprocess.run(["bwrap", "--version"], capture_output=True, text=True, check=False).stdout.strip()
    return said if re.search(r" 0\.[0-4]\b", said) else None


class LeavingRoot:
    """Gives a sandbox that root starts a second user to become, since no limit on processes binds root.

    bwrap would map only the caller's own id. So it is told to wait while we write the map of ids ourselves.
    """

    def __init__(self) -> None:
        (self._info, info), (block, self._unblock) = os.pipe(), os.pipe()
        self.descriptors = info, block
        self.options = ["--info-fd", str(info), "--userns-block-fd", str(block)]
        self.options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]

    def map_users(self) -> None:
        """Writes the map, once bwrap has been started, and lets it go on."""
        for descriptor in self.descriptors:
            os.close(descriptor)
        with open(self._info) as info, open(self._unblock, "w"):
            if text := info.read():
                pid = json.loads(text)["child-pid"]
                for name in "uid_map", "gid_map":
                    Path(f"/proc/{pid}/{name}").write_text(f"0 0 1\n{UID_UNDER_ROOT} {_NOBODY} 1\n")
