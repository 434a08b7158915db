"""The proofs that take several seconds each, and the faults that they must find."""

import pytest

from tests.formal import breakages, proofs


@pytest.mark.parametrize("name", proofs.SLOW)
def test_proof(name, tmp_path):
    proofs.SLOW[name]().run(tmp_path)


@pytest.mark.parametrize("name", breakages.SLOW)
def test_a_proof_fails_if(name, tmp_path):
    assert breakages.SLOW[name].is_refuted(tmp_path)
