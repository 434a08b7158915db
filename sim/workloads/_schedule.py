"""When each node of a workload ran on each rank. Every engine answers in this form."""

import numpy as np

SPAN_DTYPE = np.dtype(
    [
        ("node", "<i4"),  # an index into `Workload.nodes`
        ("rank", "<i4"),
        ("ready_us", "<f8"),  # its stream had reached it, and its dependencies had ended
        ("start_us", "<f8"),  # the grid took it, or the last member of its group arrived
        ("end_us", "<f8"),
    ]
)
"""Sorted by node and then rank. A `Send` has rows for its receivers too."""
