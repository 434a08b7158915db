"""What a real host needs to run one rank of a program. docs/integration.md gives the form."""

import json
from pathlib import Path
from typing import Any

from hccl_compiler.image import image
from hccl_compiler.program import Operation, Program
from rtl.spec._identity import config_hash
from rtl.spec.registers import CONTROL_BASE, relocate
from rtl.spec.wqe import ELEMENT_BYTES, DType
from sim.fabric.addresses import _AddressBook, _mac_text
from sim.fpga._graph import describe_graph, is_graph
from sim.host import control, setup
from sim.host._firmware.build import read_firmware
from sim.host._firmware.engines import firmware_writes
from sim.host._firmware.listing import debug_files

_FORMAT = "open-mtia image 1"
_GRAPH_FORMAT = "open-mtia image 2"
"""A host that knows only the first would store inputs where a graph computes its own."""


def rank_files(
    program: Program, rank: int, generation: int = 0, firmware: Path | None = None
) -> dict[str, bytes]:
    """The contents of image.json and of the files that it names, for a chip fresh from reset.

    All ranks need the same `generation`. A new one makes them ignore packets of an earlier set-up.
    The set-up first loads `firmware`, a C or ELF file, onto every engine.
    """
    setup._require_generation(generation)
    setup._require_cabling(program.system, program.ranks)
    chip = program.system.chip
    executable = read_firmware(chip, Path(firmware)) if firmware else None
    code = image(program, rank)
    contents = {code.address: code.data} | {
        buffer.address: buffer.initial.ljust(buffer.bytes, b"\0")
        for buffer in program.buffers
        if buffer.initial is not None and buffer.bytes
    }
    names = {address: f"memory-{address:x}.bin" for address, data in contents.items() if data}
    patience = setup.patience_cycles(program.system, program.ranks)
    watchdog = setup.watchdog_cycles(program, patience)
    run = control.prepare(code.address, code.packet_bytes, watchdog)
    counter, graph = program.launch_counter, is_graph(program)
    manifest = {
        "format": _GRAPH_FORMAT if graph else _FORMAT,
        "system": program.system.name,
        "ranks": program.ranks,
        "rank": rank,
        "config_hash": config_hash(chip),
        "network": _describe_network(program, rank, watchdog),
        **({"generation": generation} if generation else {}),
        **({} if counter is None else {"launch_counter": counter}),
        "memory": [{"address": address, "file": name} for address, name in names.items()],
        "operations": [
            _describe(operation, operation.collective.group.index(rank))
            | (_describe_in_graph(operation) if graph else {})
            for operation in program.operations
            if rank in operation.collective.group
        ],
        **(describe_graph(program, rank) if graph else {}),
        "setup": [
            *(firmware_writes(chip, executable) if executable else []),
            *setup.port_writes(program.system, rank),
            *setup.region_writes(program),
            *setup.connection_writes(program, rank, generation),
            *relocate(CONTROL_BASE, run),
        ],
        "launch": relocate(CONTROL_BASE, control.launch()),
        "acknowledge": relocate(CONTROL_BASE, control.acknowledge()),
    }
    files = {name: contents[address] for address, name in names.items()}
    files |= debug_files(executable) if executable else {}
    return files | {"image.json": json.dumps(manifest, indent=1).encode() + b"\n"}


def _describe_network(program: Program, rank: int, watchdog_cycles: int) -> dict[str, Any]:
    """For people, and for setting up a switch. The writes of `setup` carry all of it."""
    system, book = program.system, _AddressBook(program.system)
    network = system.network
    gateways = {row.nic: row.gateway_mac for row in network.addresses if row.rank == rank}
    has_timer = network.ack_timeout_us != 0
    return {
        "nics": [
            {
                "mac": _mac_text(book.mac(rank, nic)),
                "ipv4": str(book.ipv4(rank, nic)),
                "gateway_mac": gateways.get(nic),
            }
            for nic in range(system.cabled_nics)
        ],
        "mtu": system.mtu,
        "pfc": network.pfc,
        "direct_cable": network.direct_cable,
        "ack_timeout_us": setup._ack_timeout_ns(system, program.ranks) / 1000 if has_timer else 0,
        "retry_forever": network.retry_forever,
        "watchdog_ms": watchdog_cycles * 1000 / system.chip.clock_hz,
    }


def _describe(operation: Operation, member: int) -> dict[str, Any]:
    collective = operation.collective
    each = collective.element_bytes
    return {
        "collective": collective.kind.value,
        "dtype": collective.dtype.name.lower(),
        "input": {
            "address": operation.inputs[member],
            "bytes": collective.input_count(member) * each,
        },
        "output": {
            "address": operation.outputs[member],
            "bytes": collective.output_count(member) * each,
        },
        "trigger": operation.trigger,
        "signal": operation.signal,
    }


def _describe_in_graph(operation: Operation) -> dict[str, Any]:
    collective = operation.collective
    size = collective.members * ELEMENT_BYTES[DType.INT32]
    words = {"counts": operation.counts, "received": operation.received}
    return {
        "name": operation.name,
        "group": collective.group,
        "capacity": collective.capacity,
        **{
            key: None if address is None else {"address": address, "bytes": size}
            for key, address in words.items()
        },
    }
