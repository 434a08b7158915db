"""Warnings for the settings of a real network that the model does not follow."""

from collections.abc import Iterator

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from sim.host import setup


def site_warnings(program: Program, cycles: int) -> tuple[str, ...]:
    """For a run that the model has timed at `cycles`."""
    try:
        setup._require_cabling(program.system, program.ranks)
        return (*_short_ack_timeout(program), *_short_watchdog(program, cycles))
    except HcclError as error:
        return (f"The driver would refuse this run: {error}.",)


def _short_ack_timeout(program: Program) -> Iterator[str]:
    system, ranks = program.system, program.ranks
    if not system.network.ack_timeout_us:
        return
    needed_ns = setup._code_ns(setup._needed_timeout_code(system, ranks))
    if setup._ack_timeout_ns(system, ranks) < needed_ns:
        yield (
            f"network.ack_timeout_us = {system.network.ack_timeout_us:g} is below the "
            f"{needed_ns / 1000:,.0f} us that the driver would choose. The model has no ACK timer, "
            "but the hardware may resend packets or run out of retries."
        )


def _short_watchdog(program: Program, cycles: int) -> Iterator[str]:
    watchdog_ms = program.system.network.watchdog_ms
    if watchdog_ms and program.system.cycles(watchdog_ms * 1e6) < cycles:
        yield (
            f"network.watchdog_ms = {watchdog_ms:g} is shorter than this run. The model has no "
            "watchdog, but the hardware ends a run that makes no progress for that long."
        )
