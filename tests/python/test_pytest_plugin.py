"""The pytest plug-in. Most runs of pytest share this process, so that PyTorch is imported once."""

import re
import sys

import pytest
from rankwise.torch import simulate

pytest_plugins = ["pytester"]

IMPORTS = """\
import logging, os, sys, unittest, warnings
import pytest, torch, torch.distributed as dist
import rankwise
"""

# Each rank's replica goes its own way, since nothing averages the gradients.
DRIFT = """
def train(rank):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        model.module(torch.full((2,), rank + step + 1.0)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture(scope="module", autouse=True)
def imported_by_a_simulation():
    """pytester forgets the modules that a run has imported, and PyTorch's cannot load twice."""
    simulate(1, lambda: None, device="virtual")


@pytest.fixture
def run(pytester):
    def run(source, *options):
        pytester.makepyfile(test_it=IMPORTS + source)
        return pytester.runpytest("--strict-markers", "-v", "-rA", *options)

    return run


def test_a_test_runs_on_each_size_with_its_fixtures_and_parameters(run, pytester):
    result = run("""
@pytest.fixture
def total(world_size):
    return sum(range(world_size))

@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("factor", [1, 2])
def test_sum(rank, world_size, device, total, factor):
    x = torch.tensor(rank * factor, device=device)
    dist.all_reduce(x)
    assert x.item() == total * factor
    open(f"ran {factor} {rank} {world_size} {device}", "w").close()

@pytest.mark.ranks(2)
class TestClass:
    def test_method(self):
        assert dist.get_world_size() == 2

    @pytest.mark.ranks(3)
    @pytest.mark.parametrize("rank", [16])
    def test_own_mark_and_own_rank(self, rank):
        assert (dist.get_world_size(), rank) == (3, 16)

@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.ranks(2))])
def test_mark_of_a_parameter(size):
    assert dist.get_world_size() == size

def test_unmarked():
    assert not dist.is_initialized()
""")
    result.assert_outcomes(passed=8)
    result.stdout.fnmatch_lines(["*test_sum[[]1-1rank] PASSED*", "*test_sum[[]2-3ranks] PASSED*"])
    places = ("0 1", "0 3", "1 3", "2 3")
    expected = [f"ran {factor} {place} cpu" for factor in (1, 2) for place in places]
    assert sorted(path.name for path in pytester.path.glob("ran *")) == sorted(expected)


def test_a_failure_shows_the_assertion_the_frames_and_the_output_of_its_rank(run, pytester):
    result = run(
        """
def check(values):
    assert values == [0, 1]

@pytest.mark.ranks(3)
def test_it(rank):
    print("hello from", rank)
    logging.getLogger("model").warning("logged by %d", rank)
    check([0, 5 if rank == 1 else 1])
    dist.barrier()
""",
        "--junitxml=report.xml",
    )
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "rank = 1",
            ">       check([0, 5 if rank == 1 else 1])",
            "values = [0, 5]",
            "E * assert [[]0, 5] == [[]0, 1]",
            "E * At index 1 diff: 5 != 1",
            "test_it.py:6: AssertionError",
            "*- raised on rank 1 of 3 -*",
            "*Captured log of rank 1 in call*",
            "WARNING  model:11 logged by 1",
            "FAILED test_it.py::test_it[[]3ranks] - rank 1: *assert *",
        ]
    )
    assert "[rank 2] hello from 2" in result.outlines
    assert not re.search("PeerError|failed too|_simulation.py", result.stdout.str())
    assert 'message="rank 1: ' in (pytester.path / "report.xml").read_text()


def test_other_failures(run):
    result = run("""
@pytest.mark.ranks(3)
def test_all():
    raise ValueError("everywhere")

@pytest.mark.ranks(2)
def test_unpicklable(rank):
    if rank:
        raise ValueError(lambda: 0)

@pytest.mark.ranks(2)
def test_crash(rank):
    if rank:
        os._exit(3)
    dist.barrier()

@pytest.mark.ranks(1)
def test_exit():
    sys.exit(0)

@pytest.mark.ranks(1)
def test_returns():
    return 1 == 2

@pytest.mark.ranks(1)
async def test_async():
    pass
""")
    result.assert_outcomes(failed=6)
    result.stdout.fnmatch_lines(
        [
            "ranks 1 and 2 failed too: ValueError: everywhere",
            ">           raise ValueError(lambda: 0)",
            "*- raised on rank 1 of 2 -*",
            "E   rankwise.PeerError: *rank 1*exited with status 3*",
            "E       SystemExit: 0",
            "the test returns False, which nothing checks",
            "a test with the mark `ranks` cannot be async",
        ]
    )


def test_skip_xfail_and_raises(run):
    result = run("""
@pytest.mark.ranks(2)
def test_skip(rank):
    if rank == 1:
        pytest.skip("not here")
    dist.barrier()

@pytest.mark.ranks(2)
def test_xfail():
    pytest.xfail("known")

@pytest.mark.ranks(2)
@pytest.mark.xfail(raises=KeyError, strict=True)
def test_xfail_mark(rank):
    {0: 0}[rank]

@pytest.mark.ranks(2)
def test_raises():
    with pytest.raises(ZeroDivisionError):
        1 / 0
    dist.barrier()

@pytest.mark.ranks(2)
def test_skip_hides_nothing(rank):
    if rank == 0:
        pytest.skip("not here")
    assert rank == 7
""")
    result.assert_outcomes(skipped=1, xfailed=2, passed=1, failed=1)
    result.stdout.fnmatch_lines(["E       assert 1 == 7", "SKIPPED [[]1] test_it.py:8: not here"])


def test_errors_of_the_world(run):
    result = run("""
def receive_first(rank):
    dist.recv(torch.zeros(1), 1 - rank)

@pytest.mark.ranks(2)
def test_deadlock(rank):
    print("once")
    receive_first(rank)

@pytest.mark.ranks(2, raises=rankwise.DeadlockError)
def test_expected(rank):
    receive_first(rank)

@pytest.mark.ranks(2, raises=rankwise.DeadlockError)
def test_missing():
    pass

@pytest.mark.ranks(1)
def test_usage():
    dist.broadcast(torch.ones(1), 5)

@pytest.mark.ranks(1, config={"sead": 1})
def test_config():
    pass
""")
    result.assert_outcomes(failed=4, passed=1)
    result.stdout.fnmatch_lines(
        [
            "E   rankwise.DeadlockError: deadlock: ranks 0 and 1 wait for each other",
            "*rank 0  recv from 1  float32[[]1]  test_it.py:6*",
            "*DID NOT RAISE*DeadlockError*",
            "test_it.py:23: UsageError",
            'E   rankwise.ConfigError: unknown key "sead"*',
        ]
    )
    assert result.outlines.count("[rank 0] once") == 1
    assert not re.search(r"rankwise/\S+\.py", result.stdout.str())


def test_warnings_about_training(run):
    source = """
@pytest.mark.ranks(2)
def test_warns(rank):
    train(rank)

@pytest.mark.ranks(2, strict=True)
def test_strict(rank):
    train(rank)

@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error::rankwise.TrainingWarning")
def test_filter(rank):
    train(rank)

@pytest.mark.ranks(2, strict=True, ignore=["drift"])
def test_ignored(rank):
    train(rank)
"""
    result = run(DRIFT + source)
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(
        [
            "E   rankwise.TrainingError: *",
            "E   rankwise.TrainingWarning: *",
            "test_it.py::test_warns[[]2ranks]",
            "*test_it.py:*: TrainingWarning: *",
        ]
    )


def test_warnings_and_captures_within_a_rank(run):
    result = run("""
@pytest.mark.ranks(2, compare=1)
def test_warning():
    class Own(UserWarning):
        pass
    warnings.warn(f"in a world of {dist.get_world_size()}", Own)

@pytest.mark.ranks(2)
def test_captures(rank, capsys, caplog, recwarn):
    print("out", rank)
    logging.warning("log %d", rank)
    warnings.warn("recorded")
    assert capsys.readouterr().out == f"out {rank}\\n"
    assert caplog.messages == [f"log {rank}"]
    assert len(recwarn) == 1

@pytest.mark.ranks(2)
def test_descriptors(rank, capfd):
    os.write(1, b"%d" % rank)
    dist.barrier()
    assert capfd.readouterr().out == str(rank)
""")
    result.assert_outcomes(passed=3, warnings=1)
    result.stdout.fnmatch_lines(["*test_it.py:9: UserWarning: Own: in a world of 2"])


def test_a_test_case_of_unittest_runs_on_each_size_in_turn(run):
    result = run("""
@pytest.mark.ranks(1, 2)
class Case(unittest.TestCase):
    def setUp(self):
        self.most = 1

    def test_sizes(self):
        with self.subTest():
            self.assertLessEqual(dist.get_world_size(), self.most)

    def test_skip(self):
        self.skipTest("not here")
""")
    result.assert_outcomes(failed=1, skipped=1)
    result.stdout.fnmatch_lines(["E*2 not less than or equal to 1", "*raised on rank 0 of 2*"])


DEVICES = """
@pytest.mark.ranks(2)
def test_default(rank, device):
    assert torch.ones(1, device="cuda").device == device == torch.device("cuda", rank)

@pytest.mark.ranks(1, device="cpu")
def test_pinned(device):
    assert device.type == "cpu"
"""


@pytest.mark.parametrize("option", ["--device virtual", "--ranks-device=virtual"])
def test_the_option_gives_virtual_gpus(run, option):
    run(DEVICES, *option.split()).assert_outcomes(passed=2)


def test_the_mark_gives_virtual_gpus_that_find_races(run):
    result = run("""
@pytest.mark.ranks(2, device="virtual")
def test_race(device):
    x = torch.ones(8, device=device)
    work = dist.all_reduce(x, async_op=True)
    x.sum().item()
""")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*rankwise.RaceError: race: *", "*allreduce*test_it.py:8*"])


def test_a_conftest_may_own_the_option(run, pytester):
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--device')")
    own = "def test_own(request): assert request.config.getoption('device') == 'tpu'"
    run(own, "--device", "tpu").assert_outcomes(passed=1)
    run(DEVICES, "--device=virtual").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("mark", "arguments", "reason"),
    [
        ("ranks", "", "it needs the numbers of ranks"),
        ("ranks(0)", "", "and not 0"),
        ("ranks([2, 4])", "", "and not [2, 4]"),
        ("ranks(2, gpu=True)", "", "it has no argument gpu"),
        ("ranks(2, device='tpu')", "", "and not 'tpu'"),
        ("ranks(2)", "shard", "the fixture shard runs before the ranks, and has no rank"),
        ("ranks(2)", "subtests", "a rank cannot report subtests"),
    ],
)
def test_a_bad_mark_is_an_error_of_collection(run, mark, arguments, reason):
    fixture = "@pytest.fixture\ndef shard(rank): pass\n"
    result = run(f"{fixture}@pytest.mark.{mark}\ndef test_it({arguments}): pass")
    result.assert_outcomes(errors=1)
    assert re.search(f"the mark `ranks` of test_it: .*{re.escape(reason)}", result.stdout.str())


def test_only_a_marked_test_needs_pytorch(pytester):
    pytester.makepyfile("""
import sys, pytest

def test_unmarked():
    assert not {"torch", "rankwise._core"} & set(sys.modules)
    sys.modules["torch"] = None

@pytest.mark.ranks(2)
def test_marked():
    pass
""")
    start = "import rankwise, pytest; raise SystemExit(pytest.main(['-W', 'error']))"
    result = pytester.run(sys.executable, "-c", start)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*it needs PyTorch: pip install torch"])
