"""A board's frames, between the chip's beats and the MAC's bytes, and what it reports of them."""

import cocotb
import pytest
from cocotb.triggers import gather

from rtl.spec._board import BoardRegisters, EthernetStatus
from rtl.spec.layout import pack
from tests.board.frames import Receiver, Sender
from tests.board.parts import bench_on, run
from tests.board.surroundings import Host, board_bench


@pytest.mark.block
@pytest.mark.parametrize(("power_up", "tests"), [("random", None), ("ones", "every_length")])
def test_ethernet(power_up, tests):
    run(__name__, tests=tests, power_up=power_up)


class Rig:
    def __init__(self, dut, stall=0.3):
        self.board, self.mac = board_bench(dut), bench_on(dut, "core_eth", 125_000_000)
        self.sent, self.received, self._stall = [], [], stall
        self.attach_board()
        self.attach_mac()

    def attach_board(self):
        self.host, self.nic = Host(self.board, stall=0), Sender(self.board, "chip_nic0_tx")
        Receiver(self.board, "chip_nic0_rx", self.received, waits=False)

    def attach_mac(self):
        error = "s_axis_core_rx_tuser"
        self.peer = Sender(self.mac, "core_rx", error=error, waits=False, gaps=self._stall)
        self.cable = Receiver(self.mac, "core_tx", self.sent, stall=self._stall)

    async def start(self):
        await gather(self.board.start(), self.mac.start())
        await self.board.cycles(12)
        return self

    def send_each_way(self, lengths):
        frames = [self.board.random.randbytes(length) for length in lengths]
        for frame in frames:
            self.nic.send(frame)
            self.peer.send(frame)
        return frames

    async def deliver(self, frames):
        await self.board.until(
            lambda: self.sent[-1:] == self.received[-1:] == frames[-1:], timeout=5000
        )

    async def drops(self):
        counters = BoardRegisters.BAD_FRAMES, BoardRegisters.OVERFLOWS
        return [await self.host.read(counter) for counter in counters]


@cocotb.test
@cocotb.parametrize(stall=[0, 0.4])
async def frames_of_every_length_are_cut_into_bytes_and_packed_again(dut, stall):
    rig = await Rig(dut, stall).start()
    await rig.deliver(frames := rig.send_each_way(range(1, 26)))
    assert rig.sent == rig.received == frames and await rig.drops() == [0, 0]


@cocotb.test
async def bad_frames_are_dropped_and_counted(dut):
    rig, frames = await Rig(dut).start(), []
    for length in range(60, 69):
        rig.peer.send(bytes(length), is_bad=True)
        frames += rig.send_each_way([length])
    await rig.deliver(frames)
    assert rig.received == frames and await rig.drops() == [9, 0]


@cocotb.test
async def reset_chip_empties_the_fifos_and_keeps_the_dram_started(dut):
    rig = await Rig(dut).start()
    await rig.host.write(BoardRegisters.DRAM_READY, 1)
    rig.cable.stall = 1
    for _ in range(3):
        rig.nic.send(bytes(100))
    resetting = []
    rig.board.each_cycle(lambda: resetting.append(int(dut.core_chip_reset.value)))
    command = cocotb.start_soon(rig.host.write(BoardRegisters.RESET_CHIP, 1))
    await rig.board.until(lambda: sum(resetting) == 10)
    rig.peer.send(b"while the chip is away")
    await command
    assert sum(resetting) == 1023 and not resetting[-1]

    rig.cable.stall = 0
    await rig.board.cycles(12)
    await rig.deliver(frames := rig.send_each_way([60]))
    cut, whole = rig.sent
    assert len(cut) < 100 and [whole] == rig.received == frames
    assert await rig.drops() == [0, 1] and await rig.host.read(BoardRegisters.DRAM_READY) == 1


@cocotb.test
async def a_reset_in_the_middle_of_frames_leaves_nothing_behind(dut):
    rig = await Rig(dut).start()
    for _ in range(10):
        rig.peer.send(b"bad", is_bad=True)
        rig.send_each_way([40, 40, 40])
        await rig.mac.cycles(rig.mac.random.randint(10, 120))
        await rig.mac.reset(cycles=1)
        rig.attach_mac()
        rig.cable.stall = 1
        await rig.board.cycles(1)
        await rig.board.reset()
        rig.attach_board()
        await rig.board.cycles(12)
        rig.sent.clear()
        rig.received.clear()
        rig.cable.stall = 0
        await rig.deliver(frames := rig.send_each_way([21]))
        assert rig.sent == rig.received == frames and await rig.drops() == [0, 0]


@cocotb.test
async def the_leds_show_a_gigabit_link_a_started_dram_and_the_end_of_a_run(dut):
    rig = await Rig(dut).start()
    for up, speed in ((1, 1), (0, 2), (1, 2)):
        dut.core_eth_status.value = status = pack(EthernetStatus, up=up, speed=speed, full_duplex=1)
        assert await rig.host.read(BoardRegisters.ETHERNET) == status
        assert dut.core_led_link_up.value == int(up and speed == 2)
    for is_lit in (0, 1):
        dut.chip_irq.value = is_lit
        await rig.host.write(BoardRegisters.DRAM_READY, is_lit)
        assert dut.core_led_dram_ready.value == dut.core_led_ended.value == is_lit
