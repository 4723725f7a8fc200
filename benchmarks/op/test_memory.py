"""A training step's peak memory beyond its inputs."""

from workloads import PAPER, Workload

from rotsym_ext.benchmarking.settings import OURS, Settings


def measure(worker, device, batch, side, angles, baselines=()):
    workload = Workload((batch, 1, side, side), *PAPER[:3], {**PAPER[3], "angles": angles})
    return worker.measure(*workload.build(device), Settings(baselines, ("training",), seconds=0, memory=True)).training


def test_against_the_baselines(worker, device, baselines, notes):
    ours, *others = (each.peak_bytes / 1e6 for each in measure(worker, device, 32, 64, 8, baselines).values())
    notes.append(f"paper64 step: {ours:.2g} MB; leanest baseline {min(others):.0f} MB, {min(others) / ours:.0f}× more")
    assert min(others) >= 20 * ours


def test_flat_in_the_number_of_angles(worker, device, notes):
    few, many = (measure(worker, device, 32, 64, angles)[OURS].peak_bytes / 1e6 for angles in (8, 256))
    notes.append(f"paper64 step at 8 and 256 angles: {few:.2g} and {many:.2g} MB")
    assert many < few + 1


def test_one_huge_image(worker, device, notes):
    ours = measure(worker, device, 1, 4096, 64)[OURS]
    notes.append(f"one 4096×4096 image at 64 angles: {ours.peak_bytes / 1e6:.2g} MB, {ours.first_seconds:.2g} s")
    assert ours.peak_bytes < 1e9
