"""`python -m onnxtrt {build,diff} ...`"""

import sys

from onnxtrt.cli import build, diff

_COMMANDS = {"build": build.main, "diff": diff.main}
_USAGE = """usage: python -m onnxtrt {build,diff} ...

  build  convert a model to a TensorRT engine, and check it
  diff   compare an ONNX file with another, an engine or a saved model

Each command has its own --help."""


def main(argv: list[str]) -> int:
    if argv and argv[0] in _COMMANDS:
        return _COMMANDS[argv[0]](argv[1:])
    asked = argv[:1] in (["-h"], ["--help"])
    print(_USAGE, file=sys.stdout if asked else sys.stderr)
    return 0 if asked else 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
