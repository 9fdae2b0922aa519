"""Runs a build that is killed as it is about to make its n-th change to a file.

Reads a line `[n, settings]` per build, and answers with the number of changes if the build ended,
or with -1. Each build is a fork of this process, which has imported Beam once for all.
"""

import json
import os
import signal
import sys

import pipeline
import transforms  # noqa: F401


def build_until(moment, settings):
    changes = 0

    def count(event, arguments):
        nonlocal changes
        writing = event == "open" and arguments[2] & os.O_WRONLY
        if writing or event in ("os.rename", "os.remove", "os.rmdir"):
            changes += 1
            if changes == moment:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    pipeline.build(pipeline.Settings(**settings))
    print(changes, flush=True)
    os._exit(0)


if __name__ == "__main__":
    for line in sys.stdin:
        if os.fork() == 0:
            build_until(*json.loads(line))
        if os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL:
            print(-1, flush=True)
