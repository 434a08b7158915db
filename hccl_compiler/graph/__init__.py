"""Graphs of collectives, sends, receives and compute tasks. docs/graphs.md is their manual."""

from hccl_compiler.graph._compile import compile_graph
from hccl_compiler.graph._graph import Graph
from hccl_compiler.graph._nodes import Node, Value

__all__ = ["Graph", "Node", "Value", "compile_graph"]
