"""Print the validity tables and the timings in Markdown. The exit status is 1 if a target is missed."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from .options import Options
from .reporting import TargetChecker

# Every module here with a `run(options, checker)` is a part.
PARTS = sorted(file.stem for file in Path(__file__).parent.glob("[a-z]*.py") if "\ndef run(" in file.read_text())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="PART", help="any of %(choices)s (default: all)")
    parser.add_argument("--studies", type=int, help="simulated studies per setting (default: depends on the part)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression that selects settings or jobs by name")
    arguments = parser.parse_args()
    checker = TargetChecker()
    for part in arguments.parts or PARTS:
        print(f"\n## {part}\n")
        import_module(f".{part}", __package__).run(Options(arguments.studies, arguments.only, arguments.seed), checker)
    print(f"\n{checker.miss_count} missed")
    return checker.miss_count


if __name__ == "__main__":
    sys.exit(1 if main() else 0)
