"""One mixture-of-experts layer, compiled once and run on the RTL for three routings.

Each rank holds one expert and some tokens, and each token goes to two experts. A compute task
decides on the device where they go, so the host stores only the inputs and launches.

    python docs/examples/moe_layer.py [SYSTEM]
"""

import sys
from collections.abc import Iterator

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

from hccl_compiler import Graph, Program, System, compile_graph, load_system
from sim import RtlSession

RANKS, TOKENS, HIDDEN, CHOICES = 4, 64, 1024, 2
MICRO_BATCHES = ("a", "b")
SLOTS = (RANKS, TOKENS, HIDDEN)  # an expert may get every token of every rank

# We assume 330 TFLOP/s for the expert's product, at a mean load, and 1 us to sort the tokens.
EXPERT_US = 2 * CHOICES * TOKENS * HIDDEN**2 / 330e6
SORT_US = 1


def gates(scores: np.ndarray) -> np.ndarray:
    """By token and expert, its weight: a softmax over its best scores, and zero elsewhere."""
    scores = scores.reshape(TOKENS, RANKS)
    is_chosen = np.argsort(np.argsort(-scores)) < CHOICES
    weights = np.exp(scores - scores.max(axis=1, keepdims=True)) * is_chosen
    return weights / weights.sum(axis=1, keepdims=True)


def feed_forward(tokens: np.ndarray, weights: np.ndarray) -> np.ndarray:
    matrix = weights.astype(np.float32).reshape(HIDDEN, HIDDEN)
    return np.maximum(tokens.astype(np.float32).reshape(-1, HIDDEN) @ matrix, 0)


def route(rank: int, tokens: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Packs each expert's tokens at the start of its slot, and counts their elements."""
    slots, is_chosen = np.zeros(SLOTS, float8_e4m3fn), gates(scores).T > 0
    for slot, its_tokens in zip(slots, is_chosen, strict=True):
        slot[: its_tokens.sum()] = tokens.reshape(TOKENS, HIDDEN)[its_tokens].astype(np.float32)
    return slots, is_chosen.sum(axis=1) * HIDDEN


def expert(rank: int, slots: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return feed_forward(slots, weights)


def merge(rank: int, slots: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Adds up what came back, each answer in the place of its token."""
    output = np.zeros((TOKENS, HIDDEN), np.float32)
    for slot, gate in zip(slots.astype(np.float32).reshape(SLOTS), gates(scores).T, strict=True):
        output[gate > 0] += gate[gate > 0, None] * slot[: np.count_nonzero(gate)]
    return output


def compile_layer(system: System) -> Program:
    """Each micro-batch has a stream, so one communicates while the grid works on the other."""
    graph, room = Graph(system, RANKS), int(np.prod(SLOTS))
    weights = graph.input("weights", HIDDEN * HIDDEN, "bf16")
    for batch in MICRO_BATCHES:
        tokens = graph.input(f"tokens {batch}", TOKENS * HIDDEN, "bf16")
        scores = graph.input(f"scores {batch}", TOKENS * RANKS, "fp32")
        packed = graph.tensor(f"packed {batch}", room, "fp8_e4m3")
        counts = graph.tensor(f"counts {batch}", RANKS, "int32")
        answers = graph.tensor(f"answers {batch}", room, "bf16")
        output = graph.tensor(f"output {batch}", TOKENS * HIDDEN, "bf16")

        graph.compute(
            f"route {batch}",
            reads=[tokens, scores],
            writes=[packed, counts],
            function=route,
            time_us=SORT_US,
            stream=batch,
        )
        arrived, received = graph.dynamic_all_to_all_v(
            packed, counts, name=f"dispatch {batch}", stream=batch
        )
        graph.compute(
            f"expert {batch}",
            reads=[arrived, weights],
            writes=answers,
            function=expert,
            time_us=EXPERT_US,
            stream=batch,
        )
        returned, _ = graph.dynamic_all_to_all_v(
            answers, received, name=f"combine {batch}", stream=batch
        )
        graph.compute(
            f"merge {batch}",
            reads=[returned, scores],
            writes=output,
            function=merge,
            time_us=SORT_US,
            stream=batch,
        )
    return compile_graph(graph)


def expected_output(tokens: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The same layer on one machine, with no slots and no counts."""
    sent = tokens.astype(np.float32).astype(float8_e4m3fn)
    answers = np.stack([feed_forward(sent, each) for each in weights])
    return np.einsum("te,eth->th", gates(scores), answers).ravel()


def run_routings(system: System) -> Iterator[tuple[str, float]]:
    """Checks each routing's outputs, and gives its name and its time in microseconds."""
    program, random = compile_layer(system), np.random.default_rng(1)
    weights = random.normal(0, HIDDEN**-0.5, (RANKS, HIDDEN * HIDDEN)).astype(bfloat16)
    preferences = {"even": [0, 0, 0, 0], "skewed": [2, 1, 0, -1], "two experts": [0, 20, 0, 20]}
    with RtlSession(system, RANKS) as session:
        session.cluster.run(session.driver.load(program))
        for routing, preference in preferences.items():
            data = {"weights": weights}
            for batch in MICRO_BATCHES:
                tokens = random.normal(size=(RANKS, TOKENS * HIDDEN))
                scores = random.normal(preference, size=(RANKS, TOKENS, RANKS))
                data[f"tokens {batch}"] = tokens.astype(bfloat16)
                data[f"scores {batch}"] = scores.astype(np.float32).reshape(RANKS, -1)

            session.driver.write_inputs([data[t.name] for t in program.tensors if t.is_input])
            launch = session.cluster.run(session.driver.launch())
            names = (tensor.name for tensor in program.tensors)
            data = dict(zip(names, session.driver.read_outputs(), strict=True))

            for batch in MICRO_BATCHES:
                by_rank = (data[f"{name} {batch}"] for name in ("tokens", "scores", "output"))
                for tokens, scores, output in zip(*by_rank, strict=True):
                    expected = expected_output(tokens, scores, weights)
                    # It has been rounded to bf16 twice.
                    np.testing.assert_allclose(output.astype(np.float32), expected, 2**-7, 1e-4)
            yield routing, launch.cycles / system.chip.clock_hz * 1e6


if __name__ == "__main__":
    for routing, time_us in run_routings(load_system(sys.argv[1] if sys.argv[1:] else "mtia300")):
        print(f"{routing}: {time_us:.2f} us, and every output is right")
