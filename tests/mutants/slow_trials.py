"""What counts as a catch. `make mutants` runs this first, as it needs a simulator of its own."""

from contextlib import ExitStack

import pytest

from sim.make._block_runs import Run
from sim.make._mutants.campaign import Campaign, Fate
from sim.make._mutants.explanations import Explanation
from sim.make._mutants.trials import Ending, Suite
from sim.tools.process import ToolError
from tests.mutants.rig import toy_with
from tests.power_up import power_up_plusargs

FAULTS = {
    "drops a carry": ("count + 1", "add", "Y", 4, "inv"),
    "never clears": ("If(self.clear)", "branch", "Y", 0, "const0"),
    "counts by three": ("count + 1", "add", "Y", 1, "inv"),
    "jumps past eight": ("count + 1", "add", "Y", 3, "const1"),
    "is never odd": ("count & 1", "and", "Y", 0, "const0"),
}
NUMBERS = {name: number for number, name in enumerate(FAULTS, 1)}


@pytest.fixture(scope="module")
def toy():
    return toy_with(*FAULTS.values())


@pytest.fixture
def suite(toy):
    def make(tests):
        run = Run(None, "toy", "tests.mutants.toy_tests", tests, {}, power_up_plusargs("toy"))
        return Suite(toy[1], run, cleanup)

    with ExitStack() as cleanup:
        yield make


@pytest.mark.parametrize(
    ("fault", "test", "ending", "is_catch"),
    [
        ("counts by three", "counts_to_three", Ending.FAILED, True),
        ("jumps past eight", "reads_but", Ending.ASSERTION, True),
        ("is never odd", "no_time_out", Ending.HUNG, True),
        ("is never odd", "reads_but", Ending.PASSED, False),
        ("is never odd", "counts_to_three", Ending.UNSEEN, False),
        ("never clears", "counts_to_three", Ending.UNSEEN, False),
        ("counts by three", "crashes", Ending.CRASHED, False),
    ],
)
def test_each_way_that_a_trial_can_end(suite, fault, test, ending, is_catch):
    (trial,) = suite(test).trials
    verdict = trial.judge(NUMBERS[fault])
    assert (verdict.ending, verdict.is_catch) == (ending, is_catch)


def test_the_tests_must_pass_with_no_mutant(suite):
    with pytest.raises(ToolError, match="fails_anyway does not pass even with no mutant"):
        suite("fails_anyway")


def test_only_a_proof_or_a_written_reason_takes_a_mutant_out_of_the_count(toy, suite):
    mutants, circuit = toy
    campaign = Campaign(mutants, [circuit], suite("counts_to_three").trials)
    fates = [result.fate for result in campaign.results(2, {})]
    assert fates == [Fate.PROVED, Fate.SURVIVED, Fate.CAUGHT]

    # A test that catches a mutant overrules what was written about it.
    claims = {mutant.key: Explanation("", True, "a reason") for mutant in mutants}
    fates = [result.fate for result in campaign.results(2, claims)]
    assert fates == [Fate.PROVED, Fate.ARGUED, Fate.CAUGHT, Fate.CAUGHT]
    with pytest.raises(ToolError, match="fewer than 3"):
        campaign.results(3, claims)
