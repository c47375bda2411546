"""Runs the `ipukeras` command. Nothing here imports torch, so that `--help` is instant."""

import argparse
import importlib
import io
import json
import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any, NoReturn

APPLICATIONS = {
    "image": "classify images, with any pretrained timm or Transformers model",
    "resnet": "classify images with a ResNet",
    "bert": "classify, score and tag text, answer questions, pretrain",
    "yolo": "detect objects",
}
USER_ERRORS = (ValueError, OSError, FloatingPointError, MemoryError, ImportError)


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and takes no abbreviations, which a new flag would break."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["allow_abbrev"] = False
        super().__init__(*args, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def build_parser(application: str | None) -> Parser:
    """Builds the whole command, with the actions of `application` filled in."""
    parser = Parser(prog="ipukeras", description="Train, evaluate and run ready-made models.")
    parser.add_argument("--version", action="store_true", help="print the version")
    applications = parser.add_subparsers(dest="application", title="applications")
    for name, purpose in APPLICATIONS.items():
        command = applications.add_parser(
            name, help=purpose, description=f"{purpose.capitalize()}."
        )
        if name == application:
            actions = command.add_subparsers(dest="action", title="actions", required=True)
            importlib.import_module(f"ipukeras.applications.{name}.command").add_actions(actions)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    argv = sys.argv[1:] if argv is None else [str(word) for word in argv]
    parser = build_parser(argv[0] if argv else None)
    try:
        args = parser.parse_args(argv)
        if not (args.application or args.version):
            parser.error(f"choose an application: {', '.join(APPLICATIONS)}")
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    if args.version:
        print(f"ipukeras {metadata.version('ipukeras')}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class or file name must not fail in a narrow encoding, after the work is done.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        if not args.debug:
            warnings.showwarning = _show_warning
        return _run(args)


def is_first_process() -> bool:
    """Tells whether this process prints and writes. Under `torchrun`, only one does."""
    return os.environ.get("RANK", "0") == "0"


def _show_warning(message: Warning | str, *place: Any, **details: Any) -> None:
    if is_first_process():
        print(f"ipukeras: warning: {_one_line(message)}", file=sys.stderr, flush=True)


def _run(args: argparse.Namespace) -> int:
    try:
        from ipukeras.applications import outputs

        with outputs.guarded(args):
            results = args.run(args)
        if is_first_process() and args.json:
            print(json.dumps(plain(results), allow_nan=False), flush=True)
        elif is_first_process():
            args.show(results)
    except KeyboardInterrupt:
        print(f"Interrupted.{_how_to_resume(args)}", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough; Python's last flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except USER_ERRORS as error:
        if args.debug:
            raise
        print(f"ipukeras: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _how_to_resume(args: argparse.Namespace) -> str:
    if args.action != "train" or not args.output:
        return ""
    if getattr(args, "output_is_ours", False):
        return f" The same command with --output {args.output} resumes."
    return f" The same command{' without --overwrite' if args.overwrite else ''} resumes."


def _one_line(error: BaseException | str) -> str:
    from ipukeras.compiler_core import printable

    message = str(error)
    if "Original Traceback" in message:
        # A loader process wraps the message in its own traceback.
        message = message.rpartition(f"\n{type(error).__name__}: ")[2]
    lines = (line.strip() for line in message.strip().split("\n"))
    return printable(" ".join(lines)) or type(error).__name__


def plain(value: Any) -> Any:
    """Returns `value` as strict JSON holds it: arrays as lists, NaN as null, objects as text."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


if __name__ == "__main__":
    sys.exit(main())
