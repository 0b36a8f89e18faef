"""Runs pip, and exits before it starts a build backend or a version control program."""

import os
import re
import runpy
import sys


def get_current_release():
    """Returns `NAME==VERSION` of the source distribution that pip is preparing, or "" if a URL or a path names it."""
    frame = sys._getframe()
    while frame := frame.f_back:
        for value in frame.f_locals.values():
            if type(value).__name__ == "InstallRequirement":
                match = re.fullmatch(r"(.+)-([^-]+)\.(?:tar\.\w+|zip)", value.link.filename if value.link else "")
                return f"{match[1]}=={match[2]}" if match and not value.original_link else ""
    return ""


def block_builds(event, arguments):
    if event != "subprocess.Popen":
        return
    if arguments[0] in (sys.executable, "git", "hg", "svn", "bzr"):
        print(f"Failed to build `{get_current_release()}`", file=sys.stderr, flush=True)
        os._exit(1)
    # pip tolerates the absence of the programs that it probes, such as rustc.
    raise FileNotFoundError(f"{arguments[0]} is not run in this step")


sys.addaudithook(block_builds)
runpy.run_module("pip", run_name="__main__", alter_sys=True)
