"""The proofs that take a second or two, and tests of the prover. `make formal` has the rest."""

import pytest

from rtl.common.streams import Arbiter, SkidBuffer, Stage, fires
from tests.formal import breakages, proofs
from tests.formal.prover import Proof, Refuted, Vacuous, saying


@pytest.mark.parametrize("name", proofs.QUICK)
def test_proof(name, tmp_path):
    proofs.QUICK[name]().run(tmp_path)


@pytest.mark.parametrize("name", breakages.QUICK)
def test_a_proof_fails_if(name, tmp_path):
    assert breakages.QUICK[name].is_refuted(tmp_path)


def proof_of(unit, **options):
    proof = Proof(unit, **options)
    proof.cover("an item leaves", fires(unit.o))
    return proof


def test_a_units_own_guarantee_is_proved(tmp_path):
    proof = proof_of(Stage(2))
    proof.design.override(proof.unit.i.ready, 1)
    with pytest.raises(Refuted, match="a stage holds its offer"):
        proof.run(tmp_path)
    assert "i__valid" in (tmp_path / "waves.vcd").read_text()


def test_the_expectation_of_a_part_is_proved_and_not_assumed(tmp_path):
    proof = proofs.SLOW["read merger"]()
    proof.design.override(proof.part("arbiter").i[0].valid, proof.unit.i[0].r.ready)
    assert proof.refutes("arbiter: the input that an arbiter has chosen is still valid", tmp_path)


def test_only_the_expectations_of_the_unit_are_assumed(tmp_path):
    def run(**options):
        proof = proof_of(Arbiter(2, inputs=2), **options)
        proof.guarantee("a ready input is valid", proof.unit.i[0].valid, when=proof.unit.i[0].ready)
        proof.run(tmp_path)

    run()
    with pytest.raises(Refuted, match="a ready input is valid"):
        run(assumes=saying())
    with pytest.raises(ValueError, match="in the RTL"):
        proof_of(Stage(2)).expect("the input is always valid", 1)


@pytest.mark.parametrize("cycle", [0, 1, 2, 40])
def test_a_claim_that_fails_in_one_cycle_alone_is_refuted(cycle, tmp_path):
    proof = proof_of(Stage(2))
    now = proof.count("now", 6, up=1)
    proof.lemma("the cycle never comes", now != cycle)
    with pytest.raises(Refuted, match="the cycle never comes"):
        proof.run(tmp_path)


def test_a_register_without_reset_starts_with_any_value(tmp_path):
    proof = proof_of(SkidBuffer(2))
    proof.guarantee("the spare starts at zero", proof.signal("spare") == 0, when=~proof.past(1))
    with pytest.raises(Refuted, match="the spare starts at zero"):
        proof.run(tmp_path)


def test_a_limit_that_leaves_nothing_to_prove_is_found(tmp_path):
    proof = proof_of(Stage(2))
    proof.limit(~proof.unit.i.valid)
    with pytest.raises(Vacuous, match="an item leaves"):
        proof.run(tmp_path)
