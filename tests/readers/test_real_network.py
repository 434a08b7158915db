"""The settings of a real network, from a system file to the writes of an image."""

import json
from ipaddress import IPv4Address

import pytest

from hccl_compiler import Collective, compile_program, load_system
from hccl_compiler.errors import HcclError
from hccl_compiler.program_file import load_program, save_program
from hccl_compiler.system import ECPIX5
from sim.fpga.image import rank_files
from sim.host._unmodelled import site_warnings
from sim.run import run_program
from tests.manual.pages import code_blocks

NIC = 0x40000
[EXAMPLE] = [text for _, text in code_blocks("docs/systems.md") if "network.addresses" in text]


@pytest.fixture
def system_of(tmp_path):
    def load(text):
        path = tmp_path / "lab.toml"
        path.write_text(text if "base" in text else f'base = "ecpix5"\n[network]\n{text}')
        return load_system(path)

    return load


def all_reduce(system, ranks=2):
    return compile_program(Collective.of_size("all_reduce", ranks, 4096), system)


def image_of(program, rank=0):
    """Its manifest, and the last word that its set-up writes to each register."""
    manifest = json.loads(rank_files(program, rank)["image.json"])
    return manifest, dict(manifest["setup"])


def table(rank, **keys):
    lines = [f'{key} = "{value}"' for key, value in keys.items()]
    return "\n".join(["[[network.addresses]]", f"rank = {rank}", *lines, ""])


def test_the_manuals_example_reaches_the_registers(system_of):
    manifest, words = image_of(all_reduce(system_of(EXAMPLE)))
    assert (words[NIC + 0x24], words[NIC + 0x20]) == (0x0200, 0x0000_0101)
    assert words[NIC + 0x28] == int(IPv4Address("192.0.2.1"))
    assert (words[NIC + 0x88], words[NIC + 0x84]) == (0x0200, 0x0000_01FE)  # the gateway
    assert words[NIC + 0x8C] == int(IPv4Address("198.51.100.7"))
    assert words[NIC + 0x50] == 0  # no PFC
    assert words[NIC + 0x9C] >> 3 & 31 == 14  # 4.096 us << 14 is 67.1 ms
    assert words[0x0C] == 30 * 75_000_000
    assert manifest["network"]["ack_timeout_us"] == 67108.864


def test_a_peer_in_the_subnet_is_reached_without_the_gateway(system_of):
    text = table(0, ipv4="192.0.2.1/24", gateway_mac="0200.0000.01FE")
    text += table(1, ipv4="192.0.2.2", mac="02-00-00-00-AB-CD")
    assert image_of(all_reduce(system_of("direct_cable = false\n" + text)))[1][NIC + 0x84] == 0xABCD


def test_the_mtu_timers_and_retries_reach_the_registers(system_of):
    system = system_of("mtu = 512\nack_timeout_us = 0\nwatchdog_ms = 0\nretry_forever = true")
    words = image_of(all_reduce(system))[1]
    assert (words[NIC + 0x9C] & 0xFF, words[0x0C], words[NIC + 0x38]) == (2, 0, 1)


def test_a_direct_cable_has_no_switch_buffer_to_wait_for(system_of):
    timeouts = [
        image_of(all_reduce(system))[0]["network"]["ack_timeout_us"]
        for system in (ECPIX5, system_of("direct_cable = false"))
    ]
    # Two buffers of 25 kB, or of 1 MB, drain in 0.45 or 18 ms at a quarter of the DRAM's rate.
    assert timeouts == [524.288, 33554.432]


def test_a_program_takes_them_from_the_system_that_it_is_loaded_beside(system_of, tmp_path):
    site, path = system_of(EXAMPLE), tmp_path / "sum.hccl"
    save_program(all_reduce(ECPIX5), path)
    assert load_program(path, system=site).system.network == site.network
    save_program(all_reduce(site), path)
    assert load_program(path).system == site


def test_the_rtl_runs_with_them(system_of):
    system = system_of(EXAMPLE.replace('"ecpix5"', '"fpga"').replace("pfc =", "mtu = 256\npfc ="))
    result = run_program(all_reduce(system))
    assert (result.wrong, result.retransmits) == (0, 0)
    assert result.counters["nic.tx_packets"] >= 2 * 4096 // 256


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("mtu = 1500", "line 3: .*an Ethernet MTU of 1,500 allows 1,024"),
        ("mtu = 4096", "from 256 to 1,024"),
        ("watchdog_ms = 60_000", "from 0 to 57,266"),
        ("ack_timeout_us = -1", "must be from 0 to"),
        ("ack_timeout_us = nan", "must be from 0 to"),
        ("pfc = 1", "must be true or false"),
        (table(0, mac="01:00:5e:00:00:01"), "the address of one station"),
        (table(0, mac="02:00:00:01"), "mac must be like"),
        (table(0, ipv4="192.0.2.255/24"), "the address of one host"),
        (table(0, ipv4="2001:db8::1"), "ipv4 must be like"),
        (table(0, gateway="192.0.2.254"), "unknown key 'gateway'.*gateway_mac"),
        (table(0, gateway_mac="02:00:00:00:01:fe"), "a direct cable has no router"),
        (table(0) + table(0), "NIC 0 of rank 0 more than once"),
        (table(0, ipv4="10.0.0.2"), "both have 10.0.0.2"),
        ("direct_cable = false\n" + table(0, ipv4="192.0.2.1/24"), "needs a gateway_mac"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(system_of, text, complaint):
    with pytest.raises(HcclError, match=complaint):
        image_of(all_reduce(system_of(text)))


def test_a_direct_cable_joins_only_two_ranks():
    with pytest.raises(HcclError, match="joins 2 ranks, not 3"):
        image_of(all_reduce(ECPIX5, 3))


@pytest.mark.parametrize(
    ("text", "ranks", "causes"),
    [
        ("ack_timeout_us = 500\nwatchdog_ms = 1", 2, []),
        ("ack_timeout_us = 0\nwatchdog_ms = 0", 2, []),
        ("ack_timeout_us = 250\nwatchdog_ms = 0.9", 2, ["below the 524 us", "shorter than"]),
        ("", 3, ["joins 2 ranks, not 3"]),
    ],
)
def test_what_the_model_leaves_out_of_a_millisecond_gets_a_warning(system_of, text, ranks, causes):
    warnings = site_warnings(all_reduce(system_of(text), ranks), 75_000)
    assert all(cause in warning for cause, warning in zip(causes, warnings, strict=True))
