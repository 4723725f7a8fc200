"""How often the 95% interval covers the true error, on simulated sets that go through the real split and weights.

    python benchmarks/accuracy/intervals.py

Each group, or else each image, draws its own chance of an error; copies share one outcome.
"""

from dataclasses import dataclass

import numpy as np
import typer

from rotsym_ext.learn.evaluation.error_rate import error_interval, held_out_weights
from rotsym_ext.learn.evaluation.holdout import hold_out


@dataclass(frozen=True)
class Scenario:
    groups: int
    size: int = 1  # different images in a group
    uneven: bool = False  # sizes are log-normal about `size`, with σ = 1
    errors: tuple[float, ...] = (0.15, 0.15)  # of each class
    shares: tuple[float, ...] = (0.5, 0.5)  # of each class
    correlation: float = 0  # between the errors in a group
    failing: float = 0  # the share of groups that are all wrong
    copies: tuple[int, int] = (1, 1)  # of an image that is classified rightly, and wrongly
    nested: bool = False  # a group has one class

    def trial(self, rng: np.random.Generator) -> tuple[float, float, float] | None:
        """The estimate and the interval's ends, each less the true error."""
        sizes = np.ceil(self.size * rng.lognormal(0, self.uneven, self.groups)).astype(int)
        groups, errors = np.repeat(np.arange(self.groups), sizes), np.array(self.errors)
        labels = rng.choice(len(errors), len(groups), p=self.shares)
        if self.nested:
            labels = labels[np.searchsorted(groups, groups)]
        chances = errors[labels]
        if self.correlation:
            strength = 1 / self.correlation - 1
            chances = rng.beta(strength * errors[0], strength * (1 - errors[0]), self.groups)[groups]
        wrong = (rng.random(len(groups)) < chances) | (rng.random(self.groups) < self.failing)[groups]
        copies = np.repeat(np.arange(len(groups)), np.where(wrong, self.copies[1], self.copies[0]))
        held = hold_out(labels[copies], groups[copies], 0.2, rng)
        if not held.any():
            return None
        rows = copies[held]
        weights = held_out_weights(labels[copies], copies, held, wrong[rows])
        truth = self.failing + (1 - self.failing) * errors @ self.shares
        low, high = error_interval(wrong[rows], groups[rows], weights)
        return np.average(wrong[rows], weights=weights) - truth, low - truth, high - truth


SCENARIOS = {
    "100 images": Scenario(100),
    "1,000 images": Scenario(1000),
    "1,000 images, error 1%": Scenario(1000, errors=(0.01, 0.01)),
    "1,000 images, error 0.2%": Scenario(1000, errors=(0.002, 0.002)),
    "300 images, 8 copies of each": Scenario(300, copies=(8, 8)),
    "300 images, 8 copies of the easy ones": Scenario(300, copies=(8, 1)),
    "500 images, a tenth in 25 hard classes": Scenario(500, errors=(0.02, *[0.8] * 25), shares=(0.9, *[0.004] * 25)),
    "50 groups, independent errors": Scenario(50, 30),
    "5 groups, correlation 0.1": Scenario(5, 100, correlation=0.1),
    "50 groups, correlation 0.1": Scenario(50, 30, correlation=0.1),
    "10 groups, correlation 0.5": Scenario(10, 50, correlation=0.5),
    "50 uneven groups, correlation 0.5": Scenario(50, 20, uneven=True, correlation=0.5),
    "The same, one class a group, 4 copies": Scenario(50, 20, uneven=True, correlation=0.5, copies=(4, 4), nested=True),
    "500 groups, correlation 0.5": Scenario(500, 5, correlation=0.5),
    "50 groups, correlation 0.5, error 3%": Scenario(50, 30, errors=(0.03, 0.03), correlation=0.5),
    "50 groups, error 2%, one in 20 all wrong": Scenario(50, 30, errors=(0.02, 0.02), failing=0.05),
}


def main(trials: int = 2000, seed: int = 0) -> None:
    print("| set | covered | true error above the interval | mean width | bias, points |\n|---|---|---|---|---|")
    for name, scenario in SCENARIOS.items():
        rng = np.random.default_rng(seed)
        bias, low, high = np.array([result for _ in range(trials) if (result := scenario.trial(rng))]).T
        covered, above = np.mean((low <= 0) & (high >= 0)), np.mean(high < 0)
        print(f"| {name} | {covered:.1%} | {above:.1%} | {np.mean(high - low):.0%} | {100 * bias.mean():+.1f} |")


if __name__ == "__main__":
    typer.run(main)
