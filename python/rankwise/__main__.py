"""`python -m rankwise simulate`: runs a script that was written for torchrun."""

import argparse
import importlib.util
import os
import runpy
import sys
import traceback

from . import Error


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m rankwise")
    simulate = parser.add_subparsers(required=True, dest="command").add_parser(
        "simulate", help="run a script as all ranks of a simulated cluster", allow_abbrev=False
    )
    simulate.add_argument("-n", type=int, help="the ranks, in place of the config's world_size")
    simulate.add_argument(
        "--config", metavar="FILE", help="the world's JSON file (default: $RANKWISE_CONFIG)"
    )
    simulate.add_argument(
        "--per-rank",
        metavar="PACKAGE",
        action="append",
        default=[],
        help="import this installed package once for each rank",
    )
    simulate.add_argument("-m", action="store_true", help="SCRIPT is the name of a module")
    simulate.add_argument(
        "line", metavar="SCRIPT ARGS", nargs=argparse.REMAINDER, help="what torchrun would get"
    )
    options = parser.parse_args(arguments)
    if options.line[:1] == ["--"]:
        del options.line[0]
    if not options.line:
        simulate.error("name a script")
    if not options.m and not os.path.exists(options.line[0]):
        simulate.error(f"there is no script {options.line[0]}")
    if options.config == "":
        simulate.error("--config is empty")
    if importlib.util.find_spec("torch") is None:
        simulate.error("it needs PyTorch: pip install torch")
    return options


def _simulate(options: argparse.Namespace) -> None:
    from .torch._simulator import Simulation

    script = options.line[0]
    path = os.path.abspath(script)  # A rank may change its folder before another has begun.
    if not options.m:
        sys.path[0 : 0 if sys.flags.safe_path else 1] = [os.path.dirname(os.path.realpath(path))]
    sys.argv = options.line

    def rank_main() -> None:
        if options.m:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(path, run_name="__main__")

    config = options.config or os.environ.get("RANKWISE_CONFIG") or None
    simulation = Simulation(options.n, config, options.per_rank)
    simulation.run(rank_main)
    print(f"rankwise: predicted time {simulation.seconds():.6g} s", file=sys.stderr)


def _report(error: Exception) -> None:
    """Prints Rankwise's own verdicts bare, and the script's errors from its first line on."""
    if isinstance(error, Error):
        print("rankwise:", *traceback.format_exception_only(error), end="", file=sys.stderr)
        return
    start = frame = error.__traceback__
    while frame is not None:
        if frame.tb_frame.f_globals is vars(runpy):
            start = frame.tb_next
        elif start is not error.__traceback__:
            break
        frame = frame.tb_next
    traceback.print_exception(type(error), error, start)


def _main() -> int:
    options = _parse(sys.argv[1:])
    try:
        _simulate(options)
    except Exception as error:
        _report(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
