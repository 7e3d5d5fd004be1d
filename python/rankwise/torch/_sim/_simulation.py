"""Runs a function on a simulated world, and reports what the checks have found.

Besides the run itself, it may make further runs: two before it to compare worlds of different
sizes, and one after it to find a branch. Their output is dropped, and their files are restored.
"""

import inspect
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch.distributed as dist

from rankwise import (
    BackendError,
    ConfigError,
    DeadlockError,
    Error,
    MismatchError,
    TrainingError,
    UsageError,
    _core,
)
from rankwise.torch._backend._endpoint import T
from rankwise.torch._checks import _branch, _compare
from rankwise.torch._checks._findings import Finding
from rankwise.torch._checks._first_steps import FirstSteps
from rankwise.torch._checks._records import Step
from rankwise.torch._util._site import Site, origin, set_default_site
from rankwise.torch._util._text import line_of

from ._parent._run import Run
from ._prediction import Prediction
from ._protocol import Purpose
from ._rank import _member

_DEVICES = ("auto", "cpu", "cuda", "virtual", "meta")
_NOTICEABLE_S = 5  # A further run of this length is announced.
_MOST_LINES = 5_000_000  # Of all ranks, in the search for a branch.


def _print_warning(text: str) -> None:
    print(f"rankwise: warning: {text}", file=sys.stderr)


class Simulation:
    def __init__(
        self,
        size: int | None,
        config: str | os.PathLike[str] | Mapping[str, object] | None,
        device: str | None = None,
        *,
        spawns: bool = False,
        label: bool = False,
        strict: bool = False,
        ignore: Iterable[str] = (),
        compare: int | None = None,
        cluster: str | None = None,
        play: Iterable[int] = (),
        times_steps: bool = False,
        forward_signals: bool = False,
        on_warning: Callable[[str], None] = _print_warning,
        ignore_option: str = "--ignore",  # What the warnings call `ignore`.
    ) -> None:
        """With `spawns`, the function runs once, and the processes that it starts are the ranks."""
        self.seconds = 0.0  # When the last rank finished, on the virtual clock.
        self.has_simulated = False
        self.prediction = Prediction([])
        self.failures: dict[int, BaseException] = {}  # As `Run.failures`.
        self._config = _load(config)
        self._size = self._config.world_size or 1 if size is None else size
        if not 0 < self._size < 2**31:
            raise ConfigError(f"a world cannot have {self._size} ranks")
        if compare is not None and not (type(compare) is int and 0 < compare < 2**31):
            raise ConfigError(f"`compare` takes one number of ranks, and not {compare!r}")
        if not isinstance(strict, bool):
            raise ConfigError(f"`strict` is True or False, and not {strict!r}")
        device = device or self._config.device
        if device not in _DEVICES:
            raise ConfigError(
                f'PyTorch is simulated on "cpu", "virtual" or "meta", and not on "{device}"'
            )
        self.device = device if device in ("virtual", "meta") else "cpu"
        self._config.backend, self._config.rank, self._config.device = "sim", None, self.device
        if cluster is not None:
            self._config.use_cluster(cluster)
        self._config.play = _checked_play(set(play or self._config.play), self._size, self.device)
        if spawns and self._config.play:
            raise ConfigError("a script that starts its ranks itself cannot play only some of them")
        if compare is not None and self.device == "meta":
            raise ConfigError('`compare` needs values, which the device "meta" does not have')
        if times_steps and self.device == "cpu":
            raise ConfigError('a summary needs the device "meta" or "virtual"')
        self._times_steps = times_steps
        self._config.strict |= strict
        self._config.ignore = [*_checked_ignore(ignore), *self._config.ignore]
        self._ignore_option = ignore_option
        self._spawns = spawns
        self._label = label
        self._compared_size = None if self._config.ignores("compare", "") else compare
        self._forward_signals = forward_signals
        self._on_warning = on_warning

    def run(self, main: Callable[[], T]) -> list[T]:
        if _member.current is not None:
            raise UsageError("a simulated rank cannot start a simulation")
        if dist.is_initialized():
            raise UsageError("a process that has a default group cannot start a simulation")
        comparison = self._compared_size and self._compare(main, self._compared_size)
        run = Run(
            self._config, self._size, self._spawns, self._label, times_steps=self._times_steps
        )
        start = time.monotonic()
        try:
            results = run.run(main, self._forward_signals)
        except BaseException as error:
            if isinstance(error, DeadlockError | MismatchError) and not run.was_signalled:
                self._add_branch(main, error, time.monotonic() - start)
            self._print_notices(run)
            self._report(run.findings(), error)
            raise
        finally:
            self.failures = run.failures
        self.seconds, self.has_simulated = run.seconds, run.has_simulated
        self.prediction = run.prediction
        self._print_notices(run)
        findings = run.findings()
        if isinstance(comparison, Finding):
            findings.append(comparison)
        elif comparison and self.has_simulated:
            print(f"rankwise: {comparison}", file=sys.stderr)
        self._report(findings, None)
        return results

    def _print_notices(self, run: Run) -> None:
        notices = run.prediction.notices() if self.device == "meta" else []
        if run.has_restored_files:
            notices.append(
                "the script may have saved tensors that have no values, so the files that it "
                "replaced or removed are back, and of its new files only those with text are left"
            )
        for notice in notices:
            print(f"rankwise: notice: {notice}", file=sys.stderr)

    def _report(self, findings: list[Finding], failure: BaseException | None) -> None:
        """Gives each finding as a warning, or under `strict` raises the first.

        A race on a file may or may not end the run, so a finding takes the place of `failure`.
        """
        raises = (
            bool(findings) and self._config.strict and not isinstance(failure, KeyboardInterrupt)
        )
        for finding in findings[int(raises) :]:
            self._on_warning(finding.text(self._ignore_option))
        if raises:
            error = TrainingError(findings[0].text(self._ignore_option), findings[0].ranks)
            if failure is not None:
                error.add_note(f"The run then ended with {type(failure).__name__}: {failure}")
            raise error from failure

    def _compare(self, main: Callable[[], object], other_size: int) -> Finding | str:
        """These runs come first, so that they find the files that the run itself finds."""
        runs: list[FirstSteps] = []
        for size in (self._size, other_size):
            run = Run(self._config, size, self._spawns, purpose=Purpose.COMPARE)
            try:
                run.run(main, self._forward_signals, _has_first_steps)
            except (Exception, SystemExit) as error:
                if run.was_signalled:
                    raise
                lines = re.findall(r'File "(.+)", line (\d+)', str(error.__cause__))
                own = [line_of((file, int(line))) for file, line in lines if origin(file) == "user"]
                where = f" at {own[-1]}" if own else ""
                cause = f"{type(error).__name__}: {error}"
                return f"cannot compare: in a world of {size}, the script fails{where} with {cause}"
            if run.was_signalled:
                raise KeyboardInterrupt
            steps = [[each for each in own if isinstance(each, Step)] for own in run.records()]
            if len(steps) not in (0, size):
                return f"cannot compare: the script starts {len(steps)} ranks in place of {size}"
            runs.append(FirstSteps(steps or [[]] * size))
        try:
            return _compare.Comparison(self._config, *runs).result()
        except _compare.NotComparable as reason:
            return f"cannot compare {runs[0]} with {runs[1]}: {reason}"

    def _add_branch(self, main: Callable[[], object], error: Error, seconds: float) -> None:
        if self._config.ignores("branch", ""):
            return
        if seconds > _NOTICEABLE_S:
            print(
                "rankwise: the ranks made different calls; running again to find where their paths "
                "parted (Ctrl-C skips this)",
                file=sys.stderr,
            )
        run = Run(self._config, self._size, self._spawns, purpose=Purpose.BRANCH)
        again = None
        try:
            run.run(
                main,
                self._forward_signals,
                is_enough=lambda records: sum(map(len, records)) > _MOST_LINES,
                limit_s=20 * seconds + 60,
            )
        except KeyboardInterrupt:
            return
        except BackendError as failure:  # Files may not have been restored.
            error.add_note(f"The search for a branch failed: {failure}")
            return
        except (Exception, SystemExit) as failure:
            again = failure
        # A script that resumes from its own checkpoint makes the same mistake after other calls.
        if type(again) is type(error) and _lines_in(again) == _lines_in(error):
            text = _branch.describe(run.records(), getattr(again, "ranks", []))
        else:
            text = "note: a second run, to find where the ranks' paths parted, did not end this way"
        if text:
            error.args = (f"{error}\n{text}",)


def _checked_ignore(ignore: object) -> list[str]:
    is_list = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    entries: list[Any] = list(cast(Iterable[object], ignore)) if is_list else [ignore]
    if not all(isinstance(entry, str) for entry in entries):
        raise ConfigError(f'`ignore` takes a list such as ["drift"], and not {ignore!r}')
    return entries


def _checked_play(ranks: set[int], size: int, device: str) -> list[int]:
    if ranks and device != "meta":
        raise ConfigError('only the device "meta" can play some of the ranks')
    for rank in ranks:
        if not (isinstance(rank, int) and 0 <= rank < size):
            raise ConfigError(f"a world of {size} has no rank {rank!r} to play")
    return sorted(ranks)


def _lines_in(error: object) -> set[str]:
    return set(re.findall(r"\S+:\d+", str(error)))


def _has_first_steps(records: list[list[object]]) -> bool:
    """The step after the compared ones shows the weights that they left."""
    return all(
        sum(isinstance(each, Step) and each.is_new_iteration for each in own) > _compare.STEPS
        for own in records
    )


def _load(config: str | os.PathLike[str] | Mapping[str, object] | None) -> _core.Config:
    if isinstance(config, str | os.PathLike):
        return _core.Config.load(config)
    if not isinstance(config, Mapping | None):
        raise ConfigError(f"`config` takes a dict or the path of a file, and not {config!r}")
    return _core.Config.parse(json.dumps(dict(config or {}), default=_as_path))


def _as_path(value: object) -> object:
    if not isinstance(value, os.PathLike):
        raise ConfigError(f"`config` holds {value!r}, which JSON cannot hold")
    return os.fspath(value)


def as_rank_main(fn: Callable[..., T], site: Site | None = None) -> Callable[[], T]:
    """For `simulate`: makes the default group, and passes what `fn` takes of rank and size.

    What a rank does before and after `fn` is shown at `site`, or else at the first line of `fn`.
    """
    if site is None and (code := getattr(inspect.unwrap(fn), "__code__", None)):
        site = code.co_filename, code.co_firstlineno
    wanted = sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in inspect.signature(fn).parameters.values()
    )
    if wanted > 2:
        raise UsageError(
            f"`fn` may take the rank and the world's size, but it needs {wanted} arguments"
        )

    def rank_main() -> T:
        assert _member.current is not None
        if site is not None:
            set_default_site(site)
        dist.init_process_group("rankwise")
        _member.current.default_group_is_ours = True
        return fn(*(dist.get_rank(), dist.get_world_size())[:wanted])

    return rank_main
