"""What each member of an uneven collective sends to each, from as much as the traces say."""

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.collective import agreed_splits
from hccl_compiler.errors import HcclError
from sim.workloads._traces.calls import UNKNOWN, Call

Counts = NDArray[np.int64]


def shares_of(members: int, calls: dict[int, Call], doubts: list[str]) -> Counts:
    """Of an AllGather or a ReduceScatter. `calls` go by member."""
    listed = {call.shares for call in calls.values() if call.shares}
    if len(listed) > 1 or any(len(shares) != members for shares in listed):
        raise HcclError(f"the ranks do not agree on the shares of the group's {members} members")
    if listed:
        return np.array(listed.pop(), np.int64)
    known = {member: call.share for member, call in calls.items() if call.share is not None}
    if len(known) < members:
        doubts.append("the shares of untraced ranks are estimated from the traced ones")
    mean = sum(known.values()) // len(known)
    return np.array([known.get(member, mean) for member in range(members)], np.int64)


def exchanged(members: int, calls: dict[int, Call], doubts: list[str]) -> Counts:
    """Of an AllToAllv. `calls` go by member."""
    traced = np.isin(np.arange(members), list(calls))
    splits = [each for call in calls.values() for each in (call.input_splits, call.output_splits)]
    if None in splits or not any(splits):  # even ones would have given every rank the same totals
        doubts.append("the trace has no splits, so they are estimated from each rank's totals")
        return _from_totals(traced, [calls[member] for member in sorted(calls)])
    sends, receives = np.zeros((2, members, members), np.int64)
    is_cut = False
    for member, call in calls.items():
        sends[member] = _in_elements(call.input_splits or (), call.input_count, members)
        receives[member] = _in_elements(call.output_splits or (), call.output_count, members)
        is_cut |= UNKNOWN in (*(call.input_splits or ()), *(call.output_splits or ()))
    sends[np.ix_(~traced, traced)] = receives[np.ix_(traced, ~traced)].T
    if members - len(calls) > 1:
        doubts.append("sizes between two untraced ranks are estimated from the traced ones")

    # Between untraced ranks: in proportion to what each sends to, and gets from, the traced ones.
    sent, got = sends[:, traced].sum(axis=1)[~traced], sends[traced].sum(axis=0)[~traced]
    among = sends[np.ix_(traced, traced)].sum()
    guess = np.outer(sent / among, got) if among else np.add.outer(sent, got) / (2 * len(calls))
    sends[np.ix_(~traced, ~traced)] = np.minimum(np.rint(guess), sends.max())
    if is_cut:
        doubts.append("the trace cuts long lists of splits short, so the rest are taken to be even")
    else:
        receives[~traced] = sends.T[~traced]
        agreed_splits(sends.tolist(), receives.tolist())
    return sends


def _from_totals(traced: NDArray[np.bool_], calls: list[Call]) -> Counts:
    """Each sender divides its input among all ranks, in proportion to their outputs."""
    inputs, outputs = np.zeros((2, len(traced)))
    inputs[traced] = [call.input_count or 0 for call in calls]
    outputs[traced] = [c.input_count if c.output_count is None else c.output_count for c in calls]
    if untraced := (~traced).sum():
        total = max(inputs[traced].mean() * len(traced), outputs.sum())
        inputs[~traced] = (total - inputs.sum()) / untraced
        outputs[~traced] = (total - outputs.sum()) / untraced
    return np.rint(np.outer(inputs, outputs / (outputs.sum() or 1))).astype(np.int64)


def _in_elements(splits: tuple[int, ...], count: int | None, members: int) -> list[int]:
    """PyTorch splits a tensor's first dimension, and evenly if it is given no splits."""
    if not splits:
        return [(count or 0) // members] * members
    if len(splits) != members:
        raise HcclError(f"there are {len(splits)} splits for a group of {members} ranks")
    known = [split for split in splits if split != UNKNOWN]
    count = sum(known) if count is None else count
    if missing := members - len(known):
        row = max(round(count * len(known) / members / (sum(known) or 1)), 1)
        rest = max(count - row * sum(known), 0) // missing
        return [rest if split == UNKNOWN else split * row for split in splits]
    row, rest = divmod(count, sum(splits) or 1)
    if rest:
        raise HcclError(f"splits that add up to {sum(splits):,} do not divide {count:,} elements")
    return [split * row for split in splits]
