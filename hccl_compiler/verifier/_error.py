"""The verifier's exception."""

from hccl_compiler.errors import HcclError


class VerificationError(HcclError):
    """A program is wrong, or cannot be proved right."""

    def __init__(self, message: str, rank: int | None = None, wqe: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        """The rank at fault, if any one is."""
        self.wqe = wqe
        """The index in `Program.wqes` of the WQE at fault, if any one is."""
