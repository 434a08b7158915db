"""The explanations on file, and the targets."""

from types import SimpleNamespace

import pytest

from sim.make._mutants import report
from sim.make._mutants.blocks import BLOCKS
from sim.make._mutants.campaign import Fate, Result
from sim.make._mutants.explanations import FILE, Explanation, read_explanations
from sim.tools.process import ToolError

EXPLAINED = Explanation("a mutant", False, "a reason")


def outcome(*fates, explanation=EXPLAINED, on_file=()):
    results = [
        Result(
            SimpleNamespace(key=str(n)), fate, "", explanation if fate is Fate.SURVIVED else None
        )
        for n, fate in enumerate(fates)
    ]
    return report.Outcome("nic", 1, results, dict.fromkeys(on_file, EXPLAINED))


@pytest.mark.parametrize(("caught", "is_met"), [(89, False), (90, True)])
def test_90_of_100_must_be_caught_and_equivalents_count_for_nothing(caught, is_met):
    fates = [Fate.CAUGHT] * caught + [Fate.SURVIVED] * (100 - caught)
    (score, met), _ = report.targets([outcome(*fates), outcome(Fate.PROVED, Fate.ARGUED)]).items()
    assert f"{caught} of 100" in score and met == is_met


def test_a_survivor_must_have_an_explanation():
    fates = [Fate.CAUGHT] * 99 + [Fate.SURVIVED]
    assert list(report.targets([outcome(*fates)]).values()) == [True, True]
    assert list(report.targets([outcome(*fates, explanation=None)]).values()) == [True, False]


def test_an_explanation_that_is_not_needed_is_stale():
    result = outcome(Fate.SURVIVED, Fate.CAUGHT, Fate.PROVED, on_file="0123")
    assert [warning.split()[3] for warning in report.stale_explanations(result)] == ["1", "2", "3"]


def test_explanations_belong_to_a_seed_and_a_block(tmp_path):
    file = tmp_path / "explanations.toml"
    file.write_text('[1.nic.0a]\nmutant = "m"\nequivalent = """\nIt is\nnever read.\n"""')
    assert read_explanations(file, 1, "nic") == {"0a": Explanation("m", True, "It is never read.")}
    assert read_explanations(file, 2, "nic") == read_explanations(file, 1, "nmc") == {}


@pytest.mark.parametrize(
    "fields", ["", 'equivalent = " "', "survives = true", 'survives = "a"\nequivalent = "b"', "="]
)
def test_an_entry_without_one_clear_reason_is_refused(tmp_path, fields):
    file = tmp_path / "explanations.toml"
    file.write_text(f'[1.nic.0a]\nmutant = "m"\n{fields}')
    with pytest.raises(ToolError, match=r"explanations\.toml"):
        read_explanations(file, 1, "nic")


def test_the_explanations_on_file_can_be_read():
    for block in BLOCKS:
        assert all(len(key) == 8 for key in read_explanations(FILE, 1, block))
