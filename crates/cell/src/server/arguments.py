# Runs `SCRIPT`, `-m MODULE` or `-c CODE` with arguments from a file, which leaves /proc/PID/cmdline unchanged.
def run_server():
    import os
    import runpy
    import sys

    with open("/runtime/arguments", "rb") as file:
        target, *arguments = map(os.fsdecode, file.read().split(b"\0")[:-1])
    # With -I or -P, Python does not prepend a directory.
    if sys.path[0] == os.path.dirname(__file__):
        sys.path[0] = {"-m": os.getcwd(), "-c": ""}.get(target, os.path.dirname(os.path.realpath(target)))
    operand = arguments.pop(0) if target in ("-m", "-c") else None
    sys.argv[:] = [target, *arguments]
    if target == "-m":
        runpy.run_module(operand, run_name="__main__", alter_sys=True)
    elif target == "-c":
        exec(operand, globals())
    else:
        runpy.run_path(target, run_name="__main__")


run_server()
