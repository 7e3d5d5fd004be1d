"""The pytest plug-in. Most runs of pytest share this process, so that PyTorch is imported once."""

import json
import re
import sys

import pytest
import rankwise
from rankwise.torch import simulate

pytest_plugins = ["pytester"]

IMPORTS = """\
import logging, os, sys, threading, unittest, warnings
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

    @pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.ranks(3))])
    def test_mark_of_a_parameter_is_nearer(self, size, world_size, total):
        assert dist.get_world_size() == world_size == size
        assert total == sum(range(size))

@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.ranks(2))])
def test_mark_of_a_parameter(size, rank):
    assert (dist.get_world_size(), dist.get_rank()) == (size, rank)

@pytest.mark.parametrize("size", [0, pytest.param(2, marks=pytest.mark.ranks(2))])
def test_mark_of_some_parameters(size):
    assert size == (dist.is_initialized() and dist.get_world_size())

def test_unmarked():
    assert not dist.is_initialized()
""")
    result.assert_outcomes(passed=12)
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


def test_an_expected_end_hides_no_failure_and_no_death(run):
    result = run("""
def case(name, first, second, *marks, **options):
    @pytest.mark.ranks(2, **options)
    def test(rank):
        (first, second)[rank]()
    test.pytestmark += [each.mark for each in marks]
    globals()[f"test_{name}"] = test

def value_error(): raise ValueError
def runtime_error(): raise RuntimeError
def wrong(): assert 1 == 2
def die(): os._exit(3)
def receive(): dist.recv(torch.zeros(1), 1 - dist.get_rank())
def send_and_race():
    dist.isend(x := torch.ones(1), 1)
    x.add_(1)
def other_text():
    with pytest.raises(rankwise.DeadlockError, match="no such text"):
        receive()
def passed_on():
    try:
        receive()
    except rankwise.Error as error:
        raise RuntimeError("in a stage") from error

case("bad_raises", value_error, wrong, raises=ValueError)
case("bad_race", send_and_race, wrong, raises=rankwise.RaceError)
case("bad_xfail", value_error, wrong, pytest.mark.xfail(raises=ValueError))
case("bad_match", other_text, other_text, raises=rankwise.DeadlockError)
case("bad_skip", pytest.skip, die)
case("bad_death", runtime_error, die, raises=RuntimeError)
case("bad_exit", lambda: None, lambda: os._exit(0))
case("good_both", value_error, value_error, raises=ValueError)
case("good_peer", value_error, passed_on, raises=ValueError)
case("good_deadlock", receive, passed_on, raises=rankwise.DeadlockError)
case("good_death", dist.barrier, die, raises=rankwise.PeerError)
case("good_fault", dist.barrier, dist.barrier, raises=rankwise.PeerError,
     config={"sim": {"faults": [{"kind": "crash", "rank": 1, "at_call": 2}]}})
case("good_killed", value_error, threading.Event().wait, raises=ValueError,
     config={"sim": {"stuck_after": "100ms"}})
""")
    result.assert_outcomes(failed=7, passed=6)
    assert not re.search("PASSED.*test_bad", result.stdout.str())
    result.stdout.fnmatch_lines(
        [
            "E*assert 1 == 2",
            "*- raised on rank 1 of 2 -*",
            "rank 0 failed too: ValueError",
            "E*no such text*",
            "E*rank 1 failed: its process exited with status 3",
            "E*rank 1 failed: its process exited with status 0",
        ]
    )


def test_threads_and_cleanups_of_a_rank(run):
    result = run("""
def wrong(): assert 1 == 2

@pytest.mark.ranks(2)
def test_thread_warns():
    threading.Thread(target=wrong).start()

@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("error")
def test_thread_fails():
    threading.Thread(target=wrong).start()

@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("error")
def test_del():
    type("Doomed", (), {"__del__": lambda self: wrong()})()
    pytest.skip("It hides nothing.")

@pytest.mark.ranks(1)
def test_finalizer(request):
    request.addfinalizer(wrong)

@pytest.mark.ranks(1)
class Case(unittest.TestCase):
    def test_cleanup(self):
        self.addCleanup(self.assertEqual, 3, second=4)
""")
    result.assert_outcomes(passed=1, failed=4, warnings=1)
    result.stdout.fnmatch_lines(
        [
            "E*PytestUnhandledThreadExceptionWarning*",
            "E*PytestUnraisableExceptionWarning*",
            "E*AssertionError: 3 != 4",
        ]
    )


def test_properties_a_requested_folder_and_a_breakpoint(run, pytester, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    source = """
@pytest.mark.ranks(2)
def test_it(rank, request, record_property):
    record_property("loss", 1.5)
    record_property("rank", rank)
    dist.all_gather_object(paths := [None, None], request.getfixturevalue("tmp_path"))
    assert paths[0] == paths[1]

@pytest.mark.ranks(1)
def test_breakpoint():
    breakpoint()
"""
    result = run(source, "--junitxml=report.xml")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E*pass -s to pytest"])
    xml = (pytester.path / "report.xml").read_text()
    recorded = re.findall(r'<property name="(\w+)" value="(.*?)"', xml)
    assert recorded == [("loss", "1.5"), ("rank", "0"), ("rank", "1")]


def test_calls_around_the_body_are_shown_at_its_first_line(run, pytester):
    source = '@pytest.mark.ranks(2, config={"trace": "t.json"}, device="virtual")\n'
    source += "def test_it(device): torch.ones(1, device=device)"
    run(source).assert_outcomes(passed=1)
    simulate(2, body := lambda: None, config={"trace": "s.json"})
    first_line = f"test_pytest_plugin.py:{body.__code__.co_firstlineno}"
    for name, site in (("t.json", "test_it.py:4"), ("s.json", first_line)):
        events = json.loads((pytester.path / name).read_text())["traceEvents"]
        sites = [each["args"]["site"] for each in events if each["name"] == "barrier"]
        assert sites == [site, site]
        assert "torch:0" not in str(events)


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
            '*add "drift:*" to the mark\'s ignore=[[]...] or *',
            "E   rankwise.TrainingWarning: *",
            "test_it.py::test_warns[[]2ranks]",
            "*test_it.py:*: TrainingWarning: *",
        ]
    )


def test_a_finding_of_simulate_names_its_own_argument(tmp_path):
    with pytest.raises(rankwise.TrainingError, match=re.escape("to simulate()'s ignore=[...]")):
        simulate(2, lambda rank: (tmp_path / "shared").write_text(str(rank)), strict=True)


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


def test_a_bad_mark_stops_only_its_own_test(run):
    cases = [
        ("ranks", "", "it needs the numbers of ranks"),
        ("ranks(0)", "", "and not 0"),
        ("ranks([2, 4])", "", "and not [2, 4]"),
        ("ranks(2, gpu=True)", "", "it has no argument gpu"),
        ("ranks(2, device='tpu')", "", "and not 'tpu'"),
        ("ranks(2, raises='KeyError')", "", "a tuple of them, not 'KeyError'"),
        ("ranks(2)", "shard", "has no rank; let it return a function that takes rank"),
        ("ranks(2)", "subtests", "a rank cannot report subtests"),
        ("ranks(2)\n@pytest.mark.parametrize('world_size', [3])", "world_size", "world_size is 3"),
        ("ranks(2, strict='no')", "", "`strict` is True or False, and not 'no'"),
        ("ranks(2, config=3)", "", "`config` takes a dict or the path of a file, and not 3"),
        ("ranks(2, config={'seed': {1}})", "", "`config` holds {1}"),
        ("ranks(2, compare='1')", "", "`compare` takes one number of ranks, and not '1'"),
        ("ranks(2, ignore=True)", "", "`ignore` takes a list"),
    ]
    source = "@pytest.fixture\ndef shard(rank): pass\ndef test_unmarked(): pass\n"
    for number, (mark, arguments, _) in enumerate(cases):
        source += f"@pytest.mark.{mark}\ndef test_{number}({arguments}): pass\n"
    result = run(source)
    result.assert_outcomes(passed=1, errors=9, failed=5)
    result.stdout.re_match_lines([f".*{re.escape(reason)}" for _, _, reason in cases])


def test_a_suite_may_own_the_mark(run, pytester):
    pytester.makeini("[pytest]\nmarkers = ranks(*names): ranks of cards")
    result = run("@pytest.mark.ranks('ace')\ndef test_it(): assert not dist.is_initialized()")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["rankwise: off, since the suite registers a mark `ranks`*"])
    pytester.makeini("[pytest]\nmarkers = ranks: for Rankwise")
    result = run("@pytest.mark.ranks(1)\ndef test_it(): assert dist.is_initialized()")
    result.assert_outcomes(passed=1)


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
