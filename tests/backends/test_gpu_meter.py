"""Synchronization, energy, memory and other tenants, on a real GPU."""

import pynvml
import pytest
import torch

from helmeff_ray.backends.gpu_meter import GpuMeter
from helmeff_ray.backends.torch_loop import TokenClock
from helmeff_ray.backends.worker import Worker
from helmeff_ray.targets.cells import Cell, Trial
from tests.support.engines import GPT, LLAMA, Ranks, make_target

LONG = LLAMA | {"num_hidden_layers": 24, "max_position_embeddings": 4096}


def _work_left_after_the_clock(_):
    matrix = torch.randn(8192, 8192, device="cuda")
    clock = TokenClock("cuda:0", 1)
    clock.start()
    for _ in range(10):
        matrix @ matrix
    clock.mark()
    queued = not torch.cuda.current_stream().query()
    runtime, (token_time,) = clock.stop()
    return queued, not torch.cuda.current_stream().query(), token_time / runtime


@pytest.mark.gpu
def test_the_clock_waits_for_the_device():
    with Ranks(make_target(architecture=GPT), "cuda:0") as engine:
        queued_before, queued_after, share = engine.call(_work_left_after_the_clock)
    assert queued_before and not queued_after
    assert share == pytest.approx(1, abs=0.05)


@pytest.mark.gpu
def test_energy_is_recorded_for_long_trials_only():
    with Ranks(make_target(architecture=LONG, engine={"cuda_graphs": False}), "cuda:0") as engine:
        trials = [Trial(cell, 0, 1) for cell in (Cell(8, 1), Cell(8, 1), Cell(8, 400))]
        _, short, long = engine.call(Worker.measure, trials).rows
    assert short.energy_j is None
    assert 10 < long.energy_j / long.runtime_s < 1500


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["transformers", pytest.param("megatron", marks=pytest.mark.megatron)])
def test_a_cell_that_runs_out_of_memory_fails_alone(backend):
    wide = LONG | {"num_hidden_layers": 1, "intermediate_size": 65536}
    with Ranks(make_target(architecture=wide, backend=backend), "cuda:0") as engine:
        batch = engine.call(Worker.measure, [Trial(Cell(4000, 1, 1, 1024), 0, 1), Trial(Cell(8, 2), 0, 2)])
    assert [row.status for row in batch.rows] == ["out_of_memory", "ok"]
    assert batch.rows[1].peak_memory_bytes < 2**30


@pytest.mark.gpu
def test_another_process_on_the_device_is_reported():
    target = make_target(architecture=GPT)
    with Ranks(target, "cuda:0") as first:
        assert first.call(Worker.loaded).warnings == []
        with Ranks(target, "cuda:0") as second:
            assert "another process" in second.call(Worker.loaded).warnings[0]


def test_throttling_names_its_reasons_and_ignores_idling(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda mask: mask)
    assert GpuMeter([pynvml.nvmlClocksEventReasonGpuIdle]).throttling() == []
    hot = [pynvml.nvmlClocksEventReasonSwPowerCap, pynvml.nvmlClocksEventReasonHwThermalSlowdown]
    assert GpuMeter(hot).throttling() == ["power_cap", "thermal"]


def test_what_a_gpu_cannot_report_is_null(monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", unsupported)
    assert GpuMeter([object()]).energy_j() is None
    assert GpuMeter([]).throttling() is None
