"""The lines follow the formats that NVIDIA documents. None was recorded on a board."""

import itertools
import os
import time

import pytest

from fbn_benchmarks.latency.jetson import Draw, Jetson, parse_celsius, parse_power_mode, parse_watts, summarise

START = (
    "03-14-2026 09:26:53 RAM 2011/7620MB (lfb 3x4MB) SWAP 0/3810MB (cached 0MB) CPU [3%@729,off] GR3D_FREQ 97%@[624] "
)
ORIN_NANO = START + "cpu@48.5C gpu@51.25C cv0@-256C tj@51.25C VDD_IN 7200mW/6900mW VDD_CPU_GPU_CV 2400mW/2100mW"
AGX_ORIN = START + "CPU@44C tj@45C VDD_GPU_SOC 9000mW/8000mW VDD_CPU_CV 1500mW/900mW VIN_SYS_5V0 4500mW/4400mW"
THOR = START + "gpu@60.5C VDD_GPU 20000mW/15000mW/25000mW VIN_SYS_5V0 6000mW/5000mW/7000mW VIN 41000mW/3000mW/45000mW"
NO_UNITS = START + "AO@39C PMIC@100C GPU@40.5C VDD_IN 5100/5000 VDD_SOC 1200/1100"


@pytest.mark.parametrize(
    ("line", "watts", "celsius"),
    [(ORIN_NANO, 7.2, 51.25), (AGX_ORIN, 15, 45), (THOR, 41, 60.5), (NO_UNITS, 5.1, 40.5), (START, None, None)],
    ids=["one-rail", "three-rails", "three-values", "no-units", "no-sensors"],
)
def test_tegrastats_line(line, watts, celsius):
    assert (parse_watts(line), parse_celsius(line)) == (watts, celsius)


def test_part_of_the_rails_is_no_total():
    assert parse_watts(AGX_ORIN.partition(" VIN_SYS")[0]) is None


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        ("NV Power Mode: MAXN_SUPER\n2\n", "MAXN_SUPER"),
        ("NV Fan Mode:quiet\nNV Power Mode: 15W\n0\n", "15W"),
        ("", None),
    ],
)
def test_power_mode(text, mode):
    assert parse_power_mode(text) == mode


def test_energy_is_settled_power_times_time():
    assert summarise([THOR, AGX_ORIN, AGX_ORIN], 0.002) == Draw(15, pytest.approx(30), 45)
    assert summarise([], 0.002) == Draw(None, None, None)


@pytest.mark.skipif(os.name != "posix", reason="the board's tools are played by shell scripts")
def test_board_is_detected_and_watched(tmp_path, monkeypatch):
    assert Jetson.detect(tmp_path) is None
    files = {
        "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
        "sys/class/devfreq/17000000.gpu/min_freq": "306000000\n",
        "sys/class/devfreq/17000000.gpu/max_freq": "624750000\n",
        "bin/nvpmodel": "#!/bin/sh\necho 'NV Power Mode: 15W'",
        "bin/tegrastats": f"#!/bin/sh\necho '{ORIN_NANO}'; touch {tmp_path}/printed; exec sleep 30",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def work():
        while not (tmp_path / "printed").exists():
            time.sleep(0.01)
        yield from itertools.repeat(1)

    jetson = Jetson.detect(tmp_path)
    assert jetson == Jetson("NVIDIA Jetson Orin Nano Developer Kit", "15W", clocks_locked=False)
    draw = jetson.draw(work(), 0.01)
    assert (draw.watts, draw.celsius) == (7.2, 51.25) and draw.millijoules_per_image > 0
