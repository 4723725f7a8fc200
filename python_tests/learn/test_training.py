import copy
import io
import sys
from functools import partial

import pytest
import torch
from torch import nn

from rotsym_ext.learn import Recipe, predict, squared_error, train
from rotsym_ext.nn import MultiAngleCNN


@pytest.fixture
def line():
    torch.manual_seed(0)
    inputs = torch.randn(20, 3)
    return nn.Sequential(nn.Linear(3, 1), nn.Flatten(0)), inputs, inputs.sum(1)


def same_weights(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.parametrize("schedule", ["constant", "one-cycle"])
def test_steps_equal_those_of_torchs_adamw(device, schedule):
    """On a GPU this compares graph replays, with their changing learning rate, to plain steps."""
    generator = torch.Generator().manual_seed(0)
    model = MultiAngleCNN([3, 3], [3, 3], 1, 8, generator=generator).to(device, torch.float64)
    images = torch.rand(6, 1, 8, 8, generator=generator).to(device, torch.float64)
    labels = torch.arange(6, device=device) % 2
    twin, recipe = copy.deepcopy(model), Recipe(12, learning_rate=0.01, weight_decay=0.1, schedule=schedule)
    history = train(model, images, labels, squared_error, recipe)

    groups = [[p for p in twin.parameters() if (p.ndim > 1) == decays] for decays in (True, False)]
    optimiser = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], weight_decay=0.1)
    for step in range(12):
        for group in optimiser.param_groups:
            group["lr"] = recipe.rate((step + 0.5) / 12)
        optimiser.zero_grad()
        loss = squared_error(twin(images), labels).mean()
        loss.backward()
        optimiser.step()
        assert float(history[step]) == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("waits", [False, True])
def test_every_step_gets_a_new_full_batch_and_new_random_numbers(device, waits):
    """The log is kept on the device, so graph replays write to it too."""
    seen = torch.zeros(15, 2, 4, device=device)
    calls = []

    def augment(batch, generator):
        calls.append(batch.sum().item() if waits else None)
        noise = torch.rand(4, generator=generator, device=batch.device)
        seen.copy_(torch.cat([seen[1:], torch.stack([batch[:, 0], noise])[None]]))
        return batch

    model = nn.Sequential(nn.Linear(1, 1), nn.Flatten(0)).to(device)
    train(model, torch.arange(10.0)[:, None], torch.zeros(10), squared_error, Recipe(6, 4), augment=augment)
    assert torch.equal(seen[:, 0].reshape(6, 10).sort().values.cpu(), torch.arange(10.0).expand(6, 10))
    assert len(seen[:, 1].unique()) == 60
    assert len(calls) == (4 if torch.device(device).type == "cuda" and not waits else 15)


def test_the_seed_alone_decides_and_the_global_generator_is_untouched(line, device):
    model, inputs, targets = line

    def augment(batch, generator):
        return batch + torch.randn(batch.shape, generator=generator, device=batch.device)

    models = [copy.deepcopy(model).to(device) for _ in range(3)]
    state = torch.get_rng_state()
    for twin, seed in zip(models, (1, 1, 2), strict=True):
        train(twin, inputs, targets, squared_error, Recipe(3, 8), augment=augment, seed=seed)
    assert same_weights(models[0], models[1])
    assert not same_weights(models[0], models[2])
    assert torch.equal(state, torch.get_rng_state())


def test_sample_weights_give_the_weighted_mean(device):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Flatten(0)).to(device)
    recipe = Recipe(200, learning_rate=0.1, schedule="one-cycle")
    weights = torch.tensor([30, 10, 0])
    train(model, torch.ones(3, 1), torch.tensor([0.0, 1.0, 50.0]), squared_error, recipe, sample_weights=weights)
    assert predict(model, torch.ones(5, 1), batch_size=2).tolist() == pytest.approx([0.25] * 5, abs=1e-3)


def test_frozen_and_unused_parameters_stay_and_the_model_ends_in_eval_mode(line):
    model, inputs, targets = line
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2, 2))
    before = copy.deepcopy(model)
    with torch.no_grad():
        train(model, inputs, targets, squared_error, Recipe(2, weight_decay=0.5))
    assert torch.equal(model[0].bias, before[0].bias) and torch.equal(model.unused, before.unused)
    assert not torch.equal(model[0].weight, before[0].weight)
    assert not model.training


def test_one_cycle_climbs_and_falls():
    recipe = Recipe(1, learning_rate=2, schedule="one-cycle", warmup=0.2)
    assert [recipe.rate(share) for share in (0, 0.1, 0.2, 0.6, 1)] == pytest.approx([0, 1, 2, 1, 0])


@pytest.mark.parametrize(
    "options", [{"epochs": 0}, {"batch_size": 0}, {"learning_rate": float("nan")}, {"schedule": "x"}, {"warmup": 1}]
)
def test_a_bad_recipe_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Recipe(**{"epochs": 1, **options})


def test_bad_data_is_named(line):
    model, inputs, targets = line
    with pytest.raises(ValueError, match="got 20 and 19"):
        train(model, inputs, targets[1:], squared_error, Recipe(1))
    with pytest.raises(ValueError, match="not all zero"):
        train(model, inputs, targets, squared_error, Recipe(1), sample_weights=torch.zeros(20))
    with pytest.raises(ValueError, match="outputs of shape"):
        train(model, inputs, targets[:, None].expand(20, 2), squared_error, Recipe(1))
    with pytest.raises(ValueError, match="not finite"):
        train(model, inputs * torch.nan, targets, squared_error, Recipe(1))


def test_a_column_of_outputs_is_not_broadcast_against_the_targets():
    assert squared_error(torch.tensor([[1.0], [3.0]]), torch.tensor([1, 0])).tolist() == [0, 9]


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_shows_on_a_terminal_only(line, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    train(*line, squared_error, Recipe(1), label="[Fitting]")
    assert "[Fitting]" in screen.getvalue() if terminal else not screen.getvalue()


def plane():
    generator = torch.Generator().manual_seed(0)
    model, inputs = torch.nn.Linear(3, 1), torch.randn(32, 3, generator=generator)
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    return model, inputs, inputs @ torch.tensor([1.0, -2, 3]) + 1


@pytest.mark.parametrize("form", ["object", "class", "partial", "function"])
def test_a_torch_optimiser_follows_the_schedule(form, device):
    recipe = Recipe(epochs=3, batch_size=8, learning_rate=0.1, schedule="one-cycle")
    (expected, *data), (model, *_) = plane(), plane()

    class Plain:
        def __init__(self, parameters, recipe):
            self.parameters = parameters

        def step(self, gradients, rate):
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter -= rate * gradient

    optimiser = {
        "object": torch.optim.SGD(model.to(device).parameters(), lr=0.1),
        "class": torch.optim.SGD,
        "partial": partial(torch.optim.SGD, momentum=0),
        "function": lambda parameters, recipe: torch.optim.SGD(parameters, recipe.learning_rate),
    }[form]
    losses = train(model, *data, squared_error, recipe, optimiser=optimiser)
    torch.testing.assert_close(losses, train(expected.to(device), *data, squared_error, recipe, optimiser=Plain))
    assert losses[-1] < losses[0] / 5 and (form != "object" or optimiser.param_groups[0]["lr"] == 0.1)


def test_torchs_adamw_matches_the_default():
    recipe, (first, *data), (second, *_) = Recipe(5, 8, 0.1, weight_decay=0.5), plane(), plane()
    losses = train(first, *data, squared_error, recipe, optimiser=torch.optim.AdamW)
    torch.testing.assert_close(losses, train(second, *data, squared_error, recipe), rtol=1e-4, atol=1e-4)


def test_an_optimiser_that_evaluates_the_loss_again():
    model, *data = plane()
    losses = train(model, *data, squared_error, Recipe(2, learning_rate=1), optimiser=torch.optim.LBFGS)
    assert losses[0] > 1 and losses[1] < 1e-6


def test_another_models_optimiser_is_refused():
    with pytest.raises(ValueError, match="none of the model's"):
        train(*plane(), squared_error, Recipe(1), optimiser=torch.optim.SGD(plane()[0].parameters()))
