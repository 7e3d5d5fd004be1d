"""`rankwise simulate`, or `python -m rankwise simulate`: runs a script written for torchrun."""

import argparse
import importlib.util
import io
import json
import os
import pkgutil
import runpy
import signal
import sys
import traceback
import types
from typing import NoReturn

from . import Error, UsageError


def _ranks(text: str) -> list[int]:
    try:
        return [int(rank) for rank in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"it takes ranks such as 0,1023, not {text!r}") from None


def _parse(program: str, arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=program)
    simulate = parser.add_subparsers(required=True, dest="command").add_parser(
        "simulate", help="run a script as all ranks of a simulated cluster", allow_abbrev=False
    )
    simulate.add_argument("-n", type=int, help="the ranks, in place of the config's world_size")
    simulate.add_argument(
        "--config", metavar="FILE", help="the world's JSON file (default: $RANKWISE_CONFIG)"
    )
    simulate.add_argument(
        "--device",
        choices=("cpu", "cuda", "virtual", "meta"),
        help='"virtual" makes torch.cuda work without a GPU, and "meta" does so without values, to '
        'predict time and memory at full size (default: the config\'s, or "cpu")',
    )
    simulate.add_argument(
        "--cluster", metavar="PRESET|FILE", help="the cluster, in place of the config's"
    )
    simulate.add_argument(
        "--play",
        metavar="RANKS",
        type=_ranks,
        default=[],
        help='run only these ranks, such as 0,1023; it needs the device "meta"',
    )
    simulate.add_argument(
        "--summary", metavar="FILE", help="write the step's time and the peaks of memory as JSON"
    )
    output = simulate.add_mutually_exclusive_group()
    output.add_argument(
        "--spawns", action="store_true", help="run the script once; it starts the ranks itself"
    )
    output.add_argument("--label", action="store_true", help="mark each line of output by rank")
    simulate.add_argument(
        "--strict", action="store_true", help="make the first warning about training an error"
    )
    simulate.add_argument(
        "--ignore",
        metavar="KIND[:PATTERN]",
        action="append",
        default=[],
        help="switch off a check of training, or only for the parameters or files that match",
    )
    simulate.add_argument(
        "--compare",
        metavar="N",
        type=int,
        help="check that the first steps come out the same on N ranks",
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
    if options.summary is not None:
        folder = os.path.dirname(os.path.abspath(options.summary))
        if os.path.isdir(options.summary or os.curdir) or not os.access(folder, os.W_OK):
            simulate.error(f"--summary cannot write the file {options.summary!r}")
    if importlib.util.find_spec("torch") is None:
        simulate.error("it needs PyTorch: pip install torch")
    return options


def _simulate(options: argparse.Namespace) -> None:
    from .torch._sim._simulation import Simulation
    from .torch._util._site import set_default_site

    script = options.line[0]
    path = os.path.abspath(script)
    if not options.m:
        sys.path[0 : 0 if sys.flags.safe_path else 1] = [os.path.dirname(os.path.realpath(path))]
    elif not sys.flags.safe_path:  # Under `rankwise simulate`, it is the folder of that command.
        sys.path[0] = os.getcwd()
    sys.argv = options.line

    def main() -> None:
        # As in Python itself, the script stays the module __main__ through its exit handlers.
        sys.modules["__main__"] = module = types.ModuleType("__main__")
        if options.m:
            vars(runpy)["_run_module_as_main"](script)
            return
        if pkgutil.get_importer(path) is not None:  # It is a folder or an archive.
            runpy.run_path(path, run_name="__main__")
            return
        module.__file__ = path
        with io.open_code(path) as file:
            source = file.read()
        set_default_site((path, len(source.splitlines())))  # For the last wait for the GPU.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))

    config = options.config or os.environ.get("RANKWISE_CONFIG") or None
    simulation = Simulation(
        options.n,
        config,
        options.device,
        spawns=options.spawns,
        label=options.label,
        strict=options.strict,
        ignore=options.ignore,
        compare=options.compare,
        cluster=options.cluster,
        play=options.play,
        times_steps=options.summary is not None,
        forward_signals=True,
    )
    simulation.run(main)
    if not simulation.has_simulated:
        hints = [] if simulation.device != "cpu" else ["if it needs a GPU, add --device virtual"]
        hints += [] if options.spawns else ["if it starts its ranks itself, add --spawns"]
        raise UsageError(
            f"nothing was simulated, because {script} ended without calling init_process_group"
            + "".join(f"\nhint: {hint}" for hint in hints)
        )
    print(f"rankwise: predicted time {simulation.seconds:.6g} s", file=sys.stderr)
    if options.summary is not None:
        summary = simulation.prediction.summary()
        if summary["step_s"] is None:
            print("rankwise: step_s needs three steps of a torch.optim.Optimizer", file=sys.stderr)
        with open(options.summary, "w") as file:
            print(json.dumps(summary), file=file)


def _report(error: Exception) -> None:
    """Prints Rankwise's own verdicts bare, and the script's errors with their rank's traceback."""
    if isinstance(error, Error):
        print("rankwise:", "".join(traceback.format_exception_only(error)), end="", file=sys.stderr)
    elif error.__cause__ is not None and not error.__cause__.__traceback__:
        notes = getattr(error, "__notes__", [])[-1:]
        print(str(error.__cause__).rstrip(), *notes, sep="\n", file=sys.stderr)
    else:
        traceback.print_exception(error)


def _status_of(options: argparse.Namespace) -> int:
    try:
        _simulate(options)
    except Exception as error:
        _report(error)
        return 1
    except SystemExit as end:
        notes = getattr(end, "__notes__", [])
        print(f"rankwise: the script called exit({end.code!r}).", *notes, file=sys.stderr)
        return end.code if isinstance(end.code, int) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _main(program: str, arguments: list[str]) -> NoReturn:
    status = _status_of(_parse(program, arguments))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # No script has run here, and Python's exit would spend a second on PyTorch.


def simulate() -> NoReturn:
    """The script rankwise-simulate, which the `rankwise` command executes."""
    _main("rankwise", ["simulate", *sys.argv[1:]])


if __name__ == "__main__":
    _main("python -m rankwise", sys.argv[1:])
