"""Models that carry state from call to call, and a check that a program follows them."""

import copy

import torch
from torch import nn

import lowerdeck
from lowerdeck.pte import Pte
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.util.compare import snr_db

STEPS = 100


class StreamingConvolution(nn.Module):
    """Two causal layers, each with a buffer of the last samples that it saw."""

    shape = (1, 4, 2)

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 8, 5), nn.Conv1d(8, 3, 3, dilation=2)
        self.register_buffer("samples", torch.randn(1, 4, 4))
        self.register_buffer("features", torch.zeros(1, 8, 4))

    def forward(self, x):
        for layer, seen in ((self.first, self.samples), (self.second, self.features)):
            window = torch.cat([seen, x.relu()], 2)
            seen.copy_(window[..., -4:])
            x = layer(window)
        return x


class Gru(nn.Module):
    shape = (1, 1, 6)

    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(6, 16), nn.Linear(16, 4)
        self.register_buffer("hidden", torch.zeros(1, 1, 16))

    def step(self, x, hidden):
        y, hidden = self.gru(x, hidden)
        return self.head(y), hidden

    def forward(self, x):
        y, hidden = self.step(x, self.hidden)
        self.hidden.copy_(hidden)
        return y


class RingBuffer(nn.Module):
    shape = (1, 6)

    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(6, 4), nn.Linear(20, 3)
        self.register_buffer("rows", torch.zeros(5, 4))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.rows[self.position] = self.before(x)
        self.position.copy_(torch.where(self.position == 4, 0, self.position + 1))
        return self.after(self.rows.reshape(1, -1))


def signal(shape, steps=STEPS):
    """Bounded, as a sensor's is, so that calibration can see its range."""
    return torch.rand(steps, *shape) * 4 - 2


def lowered_stream(kind, target, **options):
    model = kind().eval().requires_grad_(False)
    batches = [(x,) for x in signal(kind.shape, 3 * STEPS)]
    return lowerdeck.lower(model, batches[0], target, calibration=batches, **options), model


def assert_tracks(lowered, model, executor, db=25):
    """Over unseen inputs, and again from the start once `restarted` has reset the state."""
    running, model = lowered._running_on(lambda: executor), copy.deepcopy(model)
    inputs = signal(model.shape)
    actual, expected = (
        torch.stack([step(x) for x in inputs]) for step in (lambda x: running.run(x)[0], model)
    )
    for steps in (slice(5), slice(None), slice(-20, None)):
        assert snr_db(actual[steps], expected[steps]) > db
    assert not torch.equal(running.run(inputs[0])[0], actual[0])
    executor.restarted()
    assert torch.equal(running.run(inputs[0])[0], actual[0])


def sharing_methods(first=0.5):
    """One fills a buffer, one adds to it and one only reads it, with values of unlike sizes."""
    memory = Lambda(None, layer=nn.Linear(16, 16), kept=torch.full((4, 16), first))
    steps = {
        "fill": lambda x, m: m.layer(m.kept.copy_(m.layer(x) * 8)),
        "step": lambda x, m: m.layer(m.kept.add_(x)),
        "read": lambda x, m: m.layer(m.kept + x),
    }
    return {name: Lambda(step, m=memory.requires_grad_(False)) for name, step in steps.items()}


def assert_shares_state(target, load, first=0.5, db=25):
    """`load` gives an executor for a `Pte`."""
    models, x = sharing_methods(first), torch.linspace(-1, 1, 64).reshape(4, 16)
    order = ["read", "fill", "read", "step", "step", "read"]
    calls = [(name, (x,)) for name in order]
    lowered = lowerdeck.lower(models, dict.fromkeys(models, (x,)), target, calibration=calls)
    executor, expected = load(Pte(lowered.buffer)), [models[name](x) for name in order]
    running = lowered._running_on(lambda: executor)
    for _ in range(2):
        for name, wanted in zip(order, expected, strict=True):
            assert snr_db(running.run(x, method=name)[0], wanted) > db, name
        executor.restarted()
    return lowered
