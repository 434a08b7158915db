"""What becomes of the files that users stored with a release, as values that JSON can hold."""

import hashlib
import json
from dataclasses import asdict

import numpy as np

from hccl_compiler import load_program, load_system
from sim.native.cluster import NativeCluster
from sim.reference.dtypes import FLOATS, NUMPY_DTYPE
from sim.run import run_program
from sim.sweep import load_sweep
from sim.workloads import load_workload

_STATE_REGISTER, _DONE = 0x20, 2


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def fixed_inputs(collective):
    """Each member's input. It comes from a hash, as NumPy may change its random generators.

    Floats use every bit of their significand, so a sum in another order has other bits.
    """
    inputs = []
    for member in range(collective.members):
        noise = hashlib.shake_128(bytes([member])).digest(4 * collective.input_count(member))
        words = np.frombuffer(noise, "<i4")
        values = words / 2**29 if collective.dtype in FLOATS else words
        inputs.append(values.astype(NUMPY_DTYPE[collective.dtype]))
    return inputs


def run_stored_program(path, engine):
    program = load_program(path)
    if engine == "model":
        return {"cycles": run_program(program, engine=engine).cycles}
    inputs = [fixed_inputs(operation.collective) for operation in program.operations]
    result = run_program(program, inputs, engine=engine)
    assert result.wrong == 0
    bits = digest(array for arrays in result.outputs for array in arrays)
    return {"bits": bits} if result.cycles is None else {"bits": bits, "cycles": result.cycles}


def run_stored_images(folder):
    """Does what a board's host does, from the images alone. The program only gives the inputs."""
    [operation] = load_program(folder / "fpga.hccl").operations
    folders = sorted(folder.glob("image-rank*"))
    images = [json.loads((each / "image.json").read_text()) for each in folders]
    inputs = fixed_inputs(operation.collective)

    async def host(cluster):
        for rank, image in enumerate(images):
            for segment in image["memory"]:
                contents = (folders[rank] / segment["file"]).read_bytes()
                cluster.store(rank, segment["address"], contents)
            cluster.store(rank, image["operations"][0]["input"]["address"], inputs[rank].tobytes())
        for step in ("setup", "launch"):
            for rank, image in enumerate(images):
                for address, word in image[step]:
                    await cluster.bus(rank).write(address, word)
                await cluster.bus(rank).read(_STATE_REGISTER)  # waits for the posted writes
        await cluster.idle(10_000)
        return [await cluster.bus(rank).read(_STATE_REGISTER) for rank in range(len(images))]

    with NativeCluster(load_system(images[0]["system"]), len(images), threads=1) as cluster:
        assert cluster.run(host(cluster)) == [_DONE] * len(images)
        outputs = [image["operations"][0]["output"] for image in images]
        return digest(cluster.load(r, at["address"], at["bytes"]) for r, at in enumerate(outputs))


def describe_program(path):
    program = load_program(path)
    return {
        "system": program.system.name,
        "ranks": program.ranks,
        "tables": digest([program.wqes, program.subgraphs, program.connections]),
        "operations": [
            f"{_describe(operation.collective)} by {operation.algorithm}"
            for operation in program.operations
        ],
    }


def describe_system(name_or_path):
    """Every field, by its dotted name."""
    return dict(_flattened(asdict(load_system(name_or_path))))


def describe_workload(path):
    return [
        f"{step.name}: {step.repeat} x {_describe(step.collective)} by {step.algorithm}"
        for step in load_workload(path, ranks=16).steps
    ]


def describe_sweep(path):
    return [" ".join(map(str, point.as_row().values())) for point in load_sweep(path)]


def _describe(collective):
    group = collective.group
    amount = digest([np.array(collective.splits, "<i8")]) if collective.splits else collective.count
    return (
        f"{collective.kind.value} of {amount} {collective.dtype.name} "
        f"on {len(group)} ranks from {group[0]} to {group[-1]}"
    )


def _flattened(table, prefix=""):
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
