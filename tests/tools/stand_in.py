"""A worker whose cases do as their names say: python -m tests.tools.stand_in CASE..."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from functools import partial

from tools.gpu import journal
from tools.gpu.cases import print_the_stack_when_stopped, run_cases

context_is_dead = False


def probe():
    if context_is_dead:
        raise RuntimeError("device-side assert triggered")


def wait_forever():
    time.sleep(600)


def act(name):
    global context_is_dead
    print(f"running {name}")
    match name.split("-")[0]:
        case "fail":
            raise ValueError(f"the reason for {name}")
        case "skip":
            return journal.SKIPPED, ""
        case "kill":
            context_is_dead = True
        case "crash":
            ctypes.string_at(0)
        case "hang":
            wait_forever()
        case "deaf":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            wait_forever()
        case "spawn":
            print("child", subprocess.Popen(["sleep", "600"]).pid)
        case "interrupt":
            os.kill(os.getppid(), signal.SIGTERM)
            wait_forever()
        case "measure":
            journal.tell("measured", row=f"| {name} | MISSED |", result={"case": name})
        case "flood":
            print(("x" * 99 + "\n") * 200_000)
    return None


if __name__ == "__main__":
    print_the_stack_when_stopped()
    run_cases([(name, partial(act, name)) for name in sys.argv[1:]], probe)
