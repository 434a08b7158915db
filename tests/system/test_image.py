"""A host that has only the image of a graph can run it."""

import json

import numpy as np

from hccl_compiler import Collective, Graph, ProgramBuilder, compile_graph, compile_program
from hccl_compiler.grid import vector_add
from hccl_compiler.program_file import save_program
from hccl_compiler.system import SLICE
from sim.cli.export import image
from sim.fpga.image import rank_files
from sim.host.bus import Block
from sim.native.cluster import NativeCluster


def manifest_of(program, rank):
    return json.loads(rank_files(program, rank)["image.json"])


def exchange():
    """A task halves the numbers that the host gives, and those are the counts."""
    graph = Graph(SLICE, 2)
    slots, wanted = graph.input("slots", 20, "int32"), graph.input("wanted", 2, "int32")
    counts = graph.tensor("counts", 2, "int32")
    graph.compute("halve", reads=wanted, writes=counts, time_us=1, function=lambda _, x: x // 2)
    graph.dynamic_all_to_all_v(slots, counts, name="exchange", stream="comm")
    graph.compute("load", kernel=vector_add(64), steps=2, ranks=[1])
    return compile_graph(graph)


def test_two_chips_run_a_graph_from_their_images(tmp_path):
    save_program(program := exchange(), tmp_path / "graph.hccl")
    inputs = {"slots": np.arange(40).reshape(2, 20), "wanted": [[2, 6], [20, 0]]}
    manifests = []
    with NativeCluster(SLICE, 2) as cluster:
        cluster._load_tasks(program)  # the grid is not the host's business
        for rank in range(2):
            image(tmp_path / "graph.hccl", folder := tmp_path / str(rank), rank)
            manifests.append(manifest := json.loads((folder / "image.json").read_text()))
            for entry in manifest["memory"]:
                cluster.store(rank, entry["address"], (folder / entry["file"]).read_bytes())
            for tensor in (each for each in manifest["tensors"] if each["input"]):
                data = np.array(inputs[tensor["name"]][rank], tensor["dtype"]).tobytes()
                assert len(data) == tensor["bytes"]
                cluster.store(rank, tensor["address"], data)
        for step in ("setup", "launch"):
            for rank, manifest in enumerate(manifests):
                cluster.run(Block(cluster.bus(rank)).apply(manifest[step]))
        for rank in range(2):
            assert cluster.run(cluster.interrupts([rank], 10_000))

        def read(rank, key):
            place = manifests[rank]["operations"][0][key]
            return cluster.load(rank, place["address"], place["bytes"]).view("<i4").tolist()

        assert [read(rank, "counts") for rank in range(2)] == [[1, 3], [10, 0]]
        assert [read(rank, "received") for rank in range(2)] == [[1, 10], [3, 0]]
        assert read(0, "output")[10:] == list(range(20, 30))
        assert read(1, "output")[:3] == [10, 11, 12]


def test_an_image_describes_its_own_rank():
    zero, one = (manifest_of(exchange(), rank) for rank in range(2))
    assert zero["format"] == "open-mtia image 2"
    assert [task["name"] for task in zero["tasks"]] == ["halve"]
    halve, load = one["tasks"]
    assert (halve["cycles"], halve["kernel"]) == (1900, None)
    assert (load["cycles"], load["kernel"]["hbm_read"], load["kernel"]["steps"]) == (None, 128, 2)
    tensors = {tensor["name"]: tensor for tensor in one["tensors"]}
    assert one["tensors"][halve["writes"][0]] is tensors["counts"]
    [operation] = one["operations"]
    assert (operation["name"], operation["capacity"]) == ("exchange", 10)
    received = one["tensors"][tensors["exchange"]["counts"]]
    assert received["address"] == operation["received"]["address"]

    main, comm = one["streams"]
    assert [packet["task"] for packet in main["packets"]] == [0, 1]
    awaits = [{"stream": 0, "count": 1}]
    packet = {"packet": 1, "awaits": awaits, "task": None, "operation": 0}
    assert comm == {"stream": 1, "name": "comm", "packets": [packet]}


def test_an_image_lists_the_packet_that_only_starts_the_other_streams():
    builder = ProgramBuilder(SLICE, 2)
    builder.packet(0, 5, stream=2)
    streams = manifest_of(builder.build(), 0)["streams"]
    found = [(each["stream"], [packet["packet"] for packet in each["packets"]]) for each in streams]
    assert found == [(0, [None]), (2, [5])]
    assert manifest_of(builder.build(), 1)["streams"] == []


def test_a_plain_collective_keeps_the_first_format():
    manifest = manifest_of(compile_program(Collective.of_size("all_reduce", 2, 64), SLICE), 0)
    assert manifest["format"] == "open-mtia image 1"
    assert not {"tensors", "tasks", "streams"} & set(manifest)
    assert list(manifest["operations"][0]) == [
        "collective",
        "dtype",
        "input",
        "output",
        "trigger",
        "signal",
    ]
