"""Pairs every SEND and WRITE_IMM with the RECV that takes it."""

from dataclasses import dataclass

import numpy as np

from hccl_compiler.verifier._arrays import NONE, Array, find, first, ints, run_starts
from hccl_compiler.verifier._tables import qp_key
from hccl_compiler.verifier._wqes import Wqes
from rtl.spec.wqe import (
    LAUNCH_FLAG_BYTES,
    RECV_TAKING_OPCODES,
    REMOTE_WRITE_OPCODES,
    SENDING_OPCODES,
    Opcode,
)


@dataclass(frozen=True)
class Messages:
    """One row for each SEND, WRITE and WRITE_IMM, by QP and then in the order they land."""

    send: Array
    receive: Array
    """The RECV that it completes; NONE for a WRITE."""
    qp: Array
    """A number for the QP that sends it."""
    peer: Array


def match_messages(wqes: Wqes) -> Messages:
    table = wqes.program.connections
    near = qp_key(table["rank"], table["nic"], table["qp"])
    order = np.argsort(near)
    near, table = near[order], table[order]
    other_end = find(near, qp_key(table["peer"], table["nic"], table["peer_qp"]))

    send, qp = _by_qp(wqes, near, *SENDING_OPCODES)
    receives, receive_qp = _by_qp(wqes, near, Opcode.RECV)
    sender_qp = other_end[receive_qp]
    order = np.argsort(sender_qp, kind="stable")
    receives, sender_qp = receives[order], sender_qp[order]

    takes_receive = wqes.are(*RECV_TAKING_OPCODES)[send]
    sent = np.bincount(qp[takes_receive], minlength=len(near))
    posted = np.bincount(sender_qp, minlength=len(near))
    if (odd := first(sent != posted)) is not None:
        spare = send[takes_receive & (qp == odd)], receives[sender_qp == odd]
        wqe = max(spare, key=len)[min(sent[odd], posted[odd])]
        raise wqes.error(
            wqe,
            "deadlock",
            f"is never matched: on its QP, rank {table['rank'][odd]} sends {sent[odd]} messages "
            f"and rank {table['peer'][odd]} posts {posted[odd]} RECVs",
        )
    receive = np.full(len(send), NONE)
    receive[takes_receive] = receives

    length = wqes["length"]
    if (row := first(wqes.are(Opcode.SEND)[send] & (length[receive] < length[send]))) is not None:
        raise wqes.error(
            receive[row],
            "out of bounds",
            f"has room for {length[receive[row]]} bytes, "
            f"but {wqes.name(send[row])} sends {length[send[row]]}",
        )
    _check_regions(wqes)
    return Messages(send, receive, qp, ints(table["peer"])[qp])


def _by_qp(wqes: Wqes, qps: Array, *opcodes: Opcode) -> tuple[Array, Array]:
    """The WQEs of one direction, by QP and then in the order they are posted, and their QPs."""
    chosen = np.flatnonzero(wqes.are(*opcodes))
    nic, number = wqes["nic"][chosen], wqes["qp"][chosen]
    qp = find(qps, qp_key(wqes.rank[chosen], nic, number))
    if (row := first(qp == NONE)) is not None:
        problem = f"uses QP {number[row]} of NIC {nic[row]}, which is not connected"
        raise wqes.error(chosen[row], "bad WQE", problem)
    order = np.argsort(qp, kind="stable")
    chosen, qp = chosen[order], qp[order]
    subgraph = wqes.subgraph[chosen]
    packet = wqes.packets.of_subgraph[subgraph]
    if wqes.packets.several_streams:
        strays = run_starts(wqes.packets.stream[packet]) & ~run_starts(qp)
        if (row := first(strays)) is not None:
            raise wqes.error(
                chosen[row],
                "streams",
                f"shares a QP with {wqes.name(chosen[row - 1])}; "
                "each direction of a QP belongs to one stream",
            )
    if (row := first(run_starts(subgraph) & ~run_starts(qp, packet))) is not None:
        raise wqes.error(
            chosen[row],
            "ordering",
            f"shares a QP with {wqes.name(chosen[row - 1])}; "
            "within a packet, each direction of a QP belongs to one subgraph",
        )
    return chosen, qp


def _check_regions(wqes: Wqes) -> None:
    writes = np.flatnonzero(wqes.are(*REMOTE_WRITE_OPCODES) & (wqes["length"] > 0))
    rkey, target, length = (wqes[field][writes] for field in ("rkey", "target", "length"))
    _require_regions(wqes, writes, rkey, target, length)
    moves = wqes.alternates("target", writes)
    moved = target[moves] + wqes.few("alternate", writes[moves])
    _require_regions(wqes, writes[moves], rkey[moves], moved, length[moves])
    signals = np.flatnonzero(wqes.are(Opcode.WRITE) & wqes.signals)
    flag, length = wqes["operand"][signals], np.full(len(signals), LAUNCH_FLAG_BYTES)
    _require_regions(wqes, signals, wqes["value"][signals], flag, length)


def _require_regions(wqes: Wqes, writes: Array, rkey: Array, target: Array, length: Array) -> None:
    keys, starts, sizes = np.full((3, 256), NONE)  # by the low byte of the key
    for number, region in enumerate(wqes.program.regions):
        keys[number], starts[number], sizes[number] = region.rkey, region.address, region.bytes
    index = rkey & 0xFF
    inside = (target >= starts[index]) & (target - starts[index] <= sizes[index] - length)
    if (row := first((rkey != keys[index]) | ~inside)) is not None:
        raise wqes.error(
            writes[row],
            "out of bounds",
            f"writes {length[row]} bytes at {int(target[row]) % 2**64:#x}, "
            f"which are not in a region with key {rkey[row]:#x}",
        )
