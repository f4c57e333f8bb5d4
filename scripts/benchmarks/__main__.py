"""The command line: one subcommand per benchmark module."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import accuracy, batch, calibrate, cores, draft, experts, scale, sizes, speed

# Each module has a docstring, add_options(parser) and run(options).
BENCHMARKS = {
    "speed": speed,
    "scale": scale,
    "accuracy": accuracy,
    "sizes": sizes,
    "calibrate": calibrate,
    "cores": cores,
    "draft": draft,
    "experts": experts,
    "batch": batch,
}
DEFAULT = "speed"


def add_common_options(parser: argparse.ArgumentParser) -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser.add_argument(
        "--work",
        type=Path,
        default=cache / "requant" / "bench",
        metavar="DIR",
        help="a folder on the disk to be measured (default: %(default)s)",
    )
    parser.add_argument(
        "--tiny", action="store_true", help="use tiny models, only to check that it runs"
    )


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=f"Prints a benchmark's results as Markdown. The default is `{DEFAULT}`.",
    )
    subcommands = parser.add_subparsers(required=True)
    for name, module in BENCHMARKS.items():
        subparser = subcommands.add_parser(name, help=module.__doc__, description=module.__doc__)
        add_common_options(subparser)
        module.add_options(subparser)
        subparser.set_defaults(run=module.run)
    if not arguments or arguments[0] not in (*BENCHMARKS, "-h", "--help"):
        arguments = [DEFAULT, *arguments]
    return parser.parse_args(arguments)


def main() -> None:
    options = parse(sys.argv[1:])
    options.work.mkdir(parents=True, exist_ok=True)
    options.run(options)


if __name__ == "__main__":
    main()
