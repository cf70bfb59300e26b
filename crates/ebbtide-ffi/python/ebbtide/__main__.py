"""Runs a Python program on ebbtide, with no edit of it.

usage: python -m ebbtide script.py [argument ...]
       python -m ebbtide -m module [argument ...]
       torchrun [option ...] -m ebbtide script.py [argument ...]

The Python processes that it starts run on ebbtide too. EBBTIDE_CONF has the settings.
"""

import os
import re
import sys
from pathlib import Path


def interpreter_options() -> list[str]:
    """What stood between `python` and `-m ebbtide`, such as torchrun's `-u`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    last = options.pop()
    if not last.startswith("-"):
        last = options.pop()
    # `-m` can end a group of flags, as in `-um`.
    flags = re.sub("m.*", "", last)
    return options if flags == "-" else [*options, flags]


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in ([], ["-h"], ["--help"]):
        print(__doc__, end="", file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("error: python -m ebbtide does not work with -E, -I or -S")
    if re.match("-[^-cmWX]*[EIS]", arguments[0]):
        sys.exit(f"error: python -m ebbtide does not work with {arguments[0]}")
    # A new interpreter gives the program its usual argv, path and tracebacks.
    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execv(sys.executable, [sys.executable, *interpreter_options(), *arguments])


if __name__ == "__main__":
    main()
