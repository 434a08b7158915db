"""Faults in the toy that are chosen by hand."""

from pathlib import Path

from sim.make._mutants.blocks import Build
from sim.make._mutants.circuit import Circuit
from sim.make._mutants.faults import Mutant, find_sites
from sim.make._mutants.netlist import lower
from tests.mutants.toy import Toy


def toy_with(*faults):
    """Each is some text of a line, a kind of cell, a port, a bit and a mode."""
    netlist = lower(Toy(), "toy")
    sites = find_sites(netlist, Build("toy"), sources=Path(__file__).parent)
    mutants = []
    for text, kind, *fault in faults:
        (site,) = (site for site in sites.values() if text in site.line.text and site.kind == kind)
        mutants.append(Mutant(site, *fault, None))
    options = {number: mutant.options(sites) for number, mutant in enumerate(mutants, 1)}
    return mutants, Circuit(netlist, options)
