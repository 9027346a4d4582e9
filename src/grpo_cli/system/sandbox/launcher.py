"""The first program inside a sandbox: `launcher.py SCRIPT READY_FD UID MEMORY PROCESSES FILE_BYTES [ARGUMENT ...]`.

It sets the limits, says that it is ready, and becomes the script. Nothing untrusted has run by then, so a sandbox that
fails to start can never be taken for a program that failed, nor the other way round.
"""

import os
import resource
import sys

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9

if __name__ == "__main__":
    script, (ready, uid, memory, processes, file_bytes) = sys.argv[1], map(int, sys.argv[2:7])
    if uid:
        os.setgid(uid)
        os.setuid(uid)
    limits = {resource.RLIMIT_FSIZE: file_bytes, resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 256}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = memory
    if processes:
        limits[resource.RLIMIT_NPROC] = processes
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    if sys.platform == "linux" and not processes:  # without bubblewrap, nothing else ends it if its parent is killed
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    os.write(ready, b"1")
    os.close(ready)
    os.execv(sys.executable, [sys.executable, "-s", "-B", script, *sys.argv[7:]])
