"""Compares systems apart from their streams, spines and sites, which released files do not give."""

from dataclasses import fields, replace

from hccl_compiler.program import Program
from hccl_compiler.system import FPGA, System


def with_streams(program: Program, streams: int) -> Program:
    chip = replace(program.system.chip, streams=streams)
    return replace(program, system=replace(program.system, chip=chip))


def with_streams_of(program: Program, system: System) -> Program:
    """Unchanged if it needs more. No program depends on the streams that it leaves unused."""
    streams = system.chip.streams
    fits = program.packets["stream"].max(initial=0) < streams
    return with_streams(program, streams) if fits else program


def with_site_of(program: Program, system: System) -> Program:
    """With the addresses, timers and other settings of `system` that bind no program."""
    built_for = program.system
    if built_for.chip != system.chip:  # they may not suit it, and the caller will refuse it anyway
        return program
    names = [field.name for field in fields(system.network) if field.metadata.get("is_of_site")]
    network = replace(built_for.network, **{name: getattr(system.network, name) for name in names})
    return replace(program, system=replace(built_for, network=network))


def as_released(system: System, program: Program) -> System:
    """`system` without the spines that it has only from its preset, if `program` has none."""
    if program.system.network.spines or system.network.has_own_uplinks:
        return system
    if system.network.failed_uplinks:
        return system
    return replace(system, network=replace(system.network, spines=0))


def has_fpga_chip(system: System) -> bool:
    """At any clock, and with any number of streams."""
    return replace(system.chip, clock_hz=FPGA.chip.clock_hz, streams=FPGA.chip.streams) == FPGA.chip
