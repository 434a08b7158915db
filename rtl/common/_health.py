"""What a NIC tells the control block directly, because no completion may carry it."""

from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.spec.work import Status


class Health(wiring.Signature):
    """The NIC's side.

    A peer's WRITE matches no work request of ours, so if it fails, no completion says why.
    `status` is the cause for which the first QP failed, and `qp` is that QP. They hold until the
    host gives that QP a command, and then `status` is SUCCESS again.

    `writing` is high while memory has yet to answer a write of received data, which may still fail.
    Data that arrives while `ending` is high does not count, or a peer could hold up a run's end.
    """

    def __init__(self) -> None:
        super().__init__({"status": Out(Status), "qp": Out(16), "writing": Out(1), "ending": In(1)})
