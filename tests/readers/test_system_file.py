from dataclasses import replace

import pytest

from hccl_compiler.errors import HcclError
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import load_system, override_system
from tests.readers.saved import saved_in_every_way


def test_a_preset_is_found_by_name_and_a_near_miss_is_suggested():
    assert load_system("mtia300") is MTIA300
    with pytest.raises(HcclError, match="did you mean mtia300"):
        load_system("mtia30")


@saved_in_every_way
def test_a_file_changes_only_the_fields_it_names(tmp_path, save):
    text = '# café\nbase = "mtia300"\nchip.clock_hz = 1.5e9\n[network]\nrack_size = 4\n'
    (tmp_path / "small.toml").write_bytes(save(text))
    assert load_system(tmp_path / "small.toml") == replace(
        MTIA300,
        name="small",
        chip=replace(MTIA300.chip, clock_hz=1_500_000_000),
        network=replace(MTIA300.network, rack_size=4),
    )


def test_overrides_that_are_valid_only_together_apply_together():
    system = override_system(SLICE, {"network.scale_up_nics": 2, "chip": {"nics_per_chiplet": 2}})
    assert system.network.nics == system.chip.nics == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[network]\nrack_sise = 4", r"line 2: unknown key .*did you mean network.rack_size"),
        ("mtu = 1024", r"line 1: unknown key mtu \(did you mean chip.nic.mtu"),
        ("[chip]\nbase = 'fpga'", "line 2: .*at the top of the file"),
        ("[chip]\nengines = '2'", "line 2: chip.engines must be a whole number"),
        ("[chip]\nengines = true", "line 2: chip.engines must be a whole number"),
        ("[chip]\nengines = 1.5", "line 2: chip.engines must be a whole number"),
        ("[chip.nic]\n\nmtu = 1000", r"line 3: in \[chip.nic\], nic.mtu must be a power of two"),
        ("[memory.hbm]\nlatency_ns = nan", r"line 2: in \[memory.hbm\], .* must be positive"),
        ("network.scale_up_nics = 3", "uses 3 NICs, but the chip has 1"),
        ("network.scale_up_latency_ns = 1e13", "line 1: .*from 0.001 to 1,000,000,000"),
        ("[memory.sram]\ngb_per_s = 1e-300", "line 2: .*gb_per_s must be from 0.001"),
        ("network.rack_size = 9223372036854775808", "line 1: .*rack_size must be from 1"),
        ("network.switch_buffer_bytes = 1e300", "line 1: .*is too large"),
        ("\nnetwrok.rack_size = 4", "line 2: .*did you mean network.rack_size"),
        ("'chip.engines' = 2\nchip.engines = 2", "chip.engines is set twice"),
        ("# empty", "sets nothing"),
        ("chip = 3", "line 1: chip must be a table"),
        ("base = 'slise'", "line 1: unknown system .*did you mean slice"),
        ("name = 'x'\n[chip", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_by_line_or_field(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(HcclError, match=message):
        load_system(str(tmp_path / "s.toml"))
