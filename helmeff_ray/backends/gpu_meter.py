"""Energy, clocks and other tenants of a worker's GPUs, read through NVML outside the timed region."""

import time
from collections.abc import Callable
from typing import Any

import pynvml

# The energy counter moves about every 100 ms, so it says nothing true about a shorter trial.
SHORTEST_ENERGY_TRIAL_S = 1.0
# A worker that was just killed takes a moment to leave the device.
_CLEARING_S = 10.0
_THROTTLE_REASONS = {
    pynvml.nvmlClocksEventReasonSwPowerCap: "power_cap",
    pynvml.nvmlClocksEventReasonHwSlowdown: "hardware_slowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "thermal",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "thermal",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "power_brake",
}


class GpuMeter:
    def __init__(self, handles: list[Any]) -> None:
        self._handles = handles

    def _each(self, query: Callable[[Any], Any]) -> list[Any] | None:
        """None without a GPU, or where this one does not support the query."""
        try:
            return [query(handle) for handle in self._handles] or None
        except pynvml.NVMLError:
            return None

    def energy_j(self) -> float | None:
        millijoules = self._each(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        return None if millijoules is None else sum(millijoules) / 1000

    def throttling(self) -> list[str] | None:
        masks = self._each(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if masks is None:
            return None
        return sorted({name for mask in masks for bit, name in _THROTTLE_REASONS.items() if mask & bit})

    def sm_clock_mhz(self) -> int | None:
        """The SM clock of the slowest GPU."""
        clocks = self._each(lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM))
        return None if clocks is None else int(min(clocks))

    def max_sm_clock_mhz(self) -> int | None:
        clocks = self._each(lambda handle: pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM))
        return None if clocks is None else int(min(clocks))

    def memory_used_bytes(self) -> int | None:
        readings = self._each(pynvml.nvmlDeviceGetMemoryInfo)
        return None if readings is None else max(int(reading.used) for reading in readings)

    def processes(self) -> int:
        """Counted, not named: inside a container NVML reports process ids of the host."""
        return sum(map(len, self._each(pynvml.nvmlDeviceGetComputeRunningProcesses) or []))

    def processes_that_stay(self) -> int:
        deadline = time.monotonic() + _CLEARING_S
        while (count := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return count
