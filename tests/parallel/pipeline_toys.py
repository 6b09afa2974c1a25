"""The toys as chains of layers."""

import torch
from torch import nn
from torch.nn import functional

import samerun
from tests import toys


class Layer(nn.Module):
    """`function(self, hidden, batch)`, with the parts of the model that it uses as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, hidden, batch):
        return self.function(self, hidden, batch)


def token_loss(logits, targets):
    return samerun.Mean(functional.cross_entropy(logits, targets, reduction="sum"), (targets != -100).sum())


def tied_layers(model):
    def embed(self, _, batch):
        return self.dropout(self.embedding(batch[0]))

    def score(self, hidden, batch):
        return token_loss(self.head(self.dropout(self.norm(hidden))).transpose(1, 2), batch[1])

    return [
        Layer(embed, embedding=model.embedding, dropout=model.dropout),
        *(Layer(lambda self, hidden, _: self.block(hidden), block=block) for block in model.blocks),
        Layer(score, norm=model.norm, dropout=model.dropout, head=model.head),
    ]


def tied_task(depth=4, **fields):
    return toys.tied_task(randomness=True, depth=depth, **{"layers": tied_layers} | fields)


class AwkwardModel(toys.TiedModel):
    """A weight of its own, one that no layer has, one that nothing uses, and a buffer likewise."""

    def __init__(self):
        super().__init__(0.2, depth=3)
        self.positions = nn.Parameter(torch.randn(toys.LENGTH, toys.WIDTH))
        self.gain = nn.Parameter(torch.ones(toys.WIDTH))
        self.spare = nn.Linear(3, 3)
        self.register_buffer("table", torch.randn(4))


def awkward_layers(model):
    """The hidden state is a nest with a shape of each micro-batch's own. Layers draw on both sides of their
    blocks, start in place, and call the first block again at the end."""

    def embed(self, _, batch):
        length = int((batch[1] != -100).sum(1).max())
        hidden = self.embedding(batch[0][:, :length]) + self.positions[:length]
        return hidden, {"skip": hidden.tanh(), "unused": hidden * 2, "mask": batch[0] > 3, "length": length}

    def mix(self, state, _):
        hidden = self.block(functional.dropout(state[0].mul_(0.5), 0.1, self.training)) * model.gain
        transposed = hidden.transpose(0, 2).contiguous().transpose(0, 2)
        return functional.dropout(transposed, 0.1, self.training), state[1]

    def score(self, state, batch):
        hidden, extras = state
        logits = self.head(self.norm(hidden + extras["skip"])).transpose(1, 2)
        return {"loss": token_loss(logits, batch[1][:, : extras["length"]]), "share": extras["mask"].double().mean()}

    return [
        Layer(embed, embedding=model.embedding, positions=model.positions),
        *(Layer(mix, block=block) for block in (*model.blocks, model.blocks[0])),
        Layer(score, norm=model.norm, head=model.head),
    ]


def chained(layers):
    """The loss that calls the layers one after another."""

    def loss(model, batch):
        hidden = None
        for layer in layers(model):
            hidden = layer.train(model.training)(hidden, batch)
        return hidden

    return loss


def awkward_task():
    return tied_task(model=AwkwardModel, layers=awkward_layers, loss=chained(awkward_layers))
