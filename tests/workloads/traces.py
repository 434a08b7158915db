"""Writes small execution traces, laid out as PyTorch lays out each schema."""

import json
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[3] / "shared" / "data"
needs_samples = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason=f"no third-party files in {SAMPLES}"
)

_WIDTHS = {"float": 4, "c10::BFloat16": 2, "long": 8}


def call(name, count=0, *, out=None, dtype="float", splits=((), ()), group=None, root=None):
    return locals()


def trace(rank, world, calls, schema="1.1.0-chakra.0.0.4"):
    old = schema == "1.0.1"
    nodes, sequences = [], {}

    def add(name, parent, inputs=(), outputs=(), **attributes):
        node = {"id": len(nodes) + 1, "name": name, "parent" if old else "ctrl_deps": parent}
        for side, operands in (("input", inputs), ("output", outputs)):
            values, types = [each[0] for each in operands], [each[1] for each in operands]
            if old:
                node |= {f"{side}s": values, f"{side}_types": types}
            else:
                node[f"{side}s"] = {"values": values, "types": types}
        if not old:
            node["attrs"] = [{"name": key, "value": value} for key, value in attributes.items()]
        nodes.append(node)
        return node["id"]

    def tensor(count, dtype):
        return [1, 2, 0, count, _WIDTHS[dtype], "cuda:0"], f"Tensor({dtype})"

    add("[pytorch|profiler|execution_trace|process]", 1)
    for each in calls:
        if isinstance(each, str):
            add(each, 1)
            continue
        group = each["group"] or range(world)
        sequences[group] = sequences.get(group, 0) + 1
        address = 1000 * (rank + 1) + len(group)
        inputs = [
            tensor(each["count"], each["dtype"]),
            (sequences[group], "Int"),
            (address, "Int") if old else ([str(group), ""], "Tuple[String,String]"),
            (group.index(rank) if each["root"] is None else each["root"], "Int"),
            (each["name"], "String"),
            *((list(splits), "GenericList[]") for splits in each["splits"]),
        ]
        add(
            "record_param_comms",
            add("c10d::op_", 1),
            inputs,
            [tensor(each["count"] if each["out"] is None else each["out"], each["dtype"])],
            pg_size=len(group),
            global_rank_start=group.start,
            global_rank_stride=group.step,
        )
    return json.dumps({"schema": schema, "nodes": nodes}).encode()
