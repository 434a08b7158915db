"""What `mtia board run`, `bench` and `perftest` do."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from hccl_compiler._addresses import NicAddresses, parse_ipv4
from hccl_compiler._files import WriteError, require_writable
from hccl_compiler._printable import printable
from hccl_compiler.errors import HcclError
from hccl_compiler.system import ECPIX5, System
from sim.hardware import BoardSession
from sim.hardware._perftest import Perftest, PerftestResult, require_limits
from sim.inputs._launches import Launches
from sim.jobs._bench import BenchJob
from sim.jobs._boards import BoardChoice
from sim.jobs._run import Watcher, given_inputs, save_outputs
from sim.jobs.request import Request, _parse_size_option, only_collective
from sim.results.base import BaseResult
from sim.run import require_room
from sim.tools._deferred import deferring
from sim.tools.files import require_distinct

_CONNECT_S = 10
_PERFTEST_SIZE, _PERFTEST_ITERATIONS = "64K", 5000  # as in ib_write_bw


def board_system(name: str | None) -> System:
    return Request(system=ECPIX5.name if name is None else name).make_system()


def for_boards(request: Request, choice: BoardChoice) -> Request:
    """With the defaults of boards: the ECPIX-5, and a rank for each board."""
    if request.system is None and request.program is None:
        request = replace(request, system=ECPIX5.name)
    if request.system is not None:
        request.make_system()  # refuses a GPU baseline
    sources = (request.ranks, request.program, request.msccl, request.input, request.splits)
    if all(source is None for source in sources):
        if choice.rank is not None:
            raise HcclError("--rank needs --ranks, which counts the boards of all hosts")
        request = replace(request, ranks=choice.count)
    return request


def run_on_boards(
    request: Request, choice: BoardChoice, launches: Launches, *, seed: int, output: Path | None
) -> tuple[BaseResult, list[WriteError]]:
    """The result, and the failure to save it, if any."""
    if output:
        if choice.rank is not None:
            raise HcclError("--output has no meaning with --rank: other hosts have the other rows")
        require_distinct(written={"output": output}, read=request.sources)
        require_writable(output)
    request = for_boards(request, choice)
    program, rows = request.build(seed)
    launches.require_fit(program)
    require_room(program, "reference")  # which checks the boards' outputs
    inputs, splits = given_inputs(request, program, rows), request.counts_for(program)
    if output:
        only_collective(program, "--output")
    with choice.session(program.system, program.ranks) as session:
        result = session.run(program, inputs, splits=splits, seed=seed, **asdict(launches))
    unsaved: list[WriteError] = []
    if output and not result.wrong:
        with deferring(unsaved):
            save_outputs(output, result, packed=splits is not None)
    return result.with_warnings([*request.warnings, *_warnings(choice, program.ranks)]), unsaved


def _warnings(choice: BoardChoice, ranks: int) -> list[str]:
    alone = ["Only one board took part, so nothing crossed a network."] if ranks == 1 else []
    return choice.warnings + alone


@dataclass(frozen=True, kw_only=True)
class BoardBenchJob(BenchJob):
    session: BoardSession
    choice: BoardChoice

    @property
    def title(self) -> str:
        return super().title.replace(f"{self._engine} engine", f"{self.session.engine} engine")

    def _measure(self, request: Request, watch: Watcher) -> BaseResult:
        program, _ = request.build(self.seed)
        result = self.session.run(program, seed=self.seed, **asdict(self._launches))
        result = result.with_warnings(_warnings(self.choice, program.ranks))
        return replace(result, outputs=None, _tensors=None)  # a table's would not fit in memory


@contextmanager
def bench_on_boards(job: BenchJob, choice: BoardChoice) -> Iterator[BenchJob]:
    """`job`, with boards in place of an engine."""
    job = replace(job, request=for_boards(job.request, choice))
    job.check()
    with choice.session(job.request.make_system(), job._ranks) as session:
        options = {name: getattr(job, name) for name in job.__dataclass_fields__}
        yield BoardBenchJob(**options, session=session, choice=choice)


@dataclass(frozen=True, kw_only=True)
class PerftestJob:
    """Each field is the option of that name. With a `server`, the board is the client."""

    choice: BoardChoice
    server: str | None
    tcp_port: int
    bind: str | None = None
    size: str | None = None
    iters: int | None = None
    system: str | None = None
    ip: str | None = None
    peer_mac: str | None = None

    def run(self, announce: Callable[[str], object]) -> PerftestResult:
        size, iterations = self._messages()
        system = self._system()
        if self.choice.count > 1:
            raise HcclError(f"there are {self.choice.count} boards; name one, with --port")
        with (
            self.choice.opened() as [board],
            Perftest(board, system, peer_mac=self.peer_mac) as test,
        ):
            if self.server is None:
                with self._accept(announce) as connection:
                    return test.receive(connection)
            with self._connect(self.server) as connection:
                return test.send(connection, size, iterations)

    def _messages(self) -> tuple[int, int]:
        if self.server is None and (self.size, self.iters) != (None, None):
            raise HcclError("-s and -n have no meaning for the server, as the client chooses them")
        if self.server is not None and self.bind is not None:
            raise HcclError("--bind has no meaning for the client")
        size = _parse_size_option("-s", _PERFTEST_SIZE if self.size is None else self.size)
        iterations = _PERFTEST_ITERATIONS if self.iters is None else self.iters
        require_limits(size, iterations)
        return size, iterations

    def _system(self) -> System:
        system = board_system(self.system)
        if self.ip is None:
            return system
        rows = {(row.rank, row.nic): row for row in system.network.addresses}
        try:
            ipv4 = parse_ipv4("--ip", self.ip)
            rows[0, 0] = replace(rows.get((0, 0), NicAddresses(rank=0)), ipv4=ipv4)
            return replace(system, network=replace(system.network, addresses=tuple(rows.values())))
        except ValueError as error:
            raise HcclError(str(error)) from None

    def _accept(self, announce: Callable[[str], object]) -> socket.socket:
        address = self.bind or "127.0.0.1"
        with self._explaining("listen on", address):
            listener = socket.create_server((address, self.tcp_port))
        with listener:
            announce(f"waiting for ib_write_bw on {address}, port {listener.getsockname()[1]}")
            return listener.accept()[0]

    def _connect(self, server: str) -> socket.socket:
        with self._explaining("reach an ib_write_bw server at", server):
            return socket.create_connection((server, self.tcp_port), _CONNECT_S)

    @contextmanager
    def _explaining(self, action: str, address: str) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, TypeError) as error:  # the last two are for a bad name
            reason = getattr(error, "strerror", None) or error
            raise HcclError(
                f"cannot {action} {printable(address)}, port {self.tcp_port}: {reason}"
            ) from None
