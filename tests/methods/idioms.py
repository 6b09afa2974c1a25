"""What training code really does with PyTorch. To add one, write it as a plain loop would run it, and list it in
IDIOMS. `says` has, for the layouts that cannot give the plain loop's result, what they must say instead."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

SHARDED = "fsdp", "deepspeed 2", "deepspeed 3"
PARALLEL = "ddp", "zero", *SHARDED
ALL = "single", *PARALLEL


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.stem, self.teacher = nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False)
        self.blocks = nn.Sequential(block(), block())

    def forward(self, x):
        return self.blocks(self.stem(x))


def wide(tensor):
    """As `.float()`, but it leaves float64 alone."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def pytorchs(kind, parameters):
    if kind == "sgd":
        return torch.optim.SGD(parameters, lr=0.1)
    return torch.optim.AdamW(parameters, lr=0.06, weight_decay=0)


def error(model, x):
    return (wide(model(x)) - model.teacher(x)).square().mean()


@dataclass(frozen=True)
class Idiom:
    loss: Callable = error
    model: Callable = Net
    after_step: Callable = lambda model, optimizer: None
    optimizer: Callable = pytorchs
    says: dict = field(default_factory=dict)
    """For layouts, a pattern that their refusal has."""
    couples_samples: bool = False
    """Whether the loss is meant for each micro-batch by itself, which a task says with a Mean."""


def on(layouts, pattern):
    return dict.fromkeys(layouts, pattern)


def net(change=lambda model: None, block=Block):
    def build():
        change(model := Net(block))
        return model

    return build


# Second derivatives


def penalty(model, x):  # WGAN-GP, R1, score matching
    x = x.clone().requires_grad_()
    return error(model, x) + torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()


def penalty_then_forward(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean() + error(model, x.detach())


def adversarial(model, x):  # FGSM and VAT
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(error(model, x), x)
    return error(model, (x + 0.5 * slope).detach())


def adaptive_weight(model, x):  # taming-transformers' VQGAN, also in diffusers
    output, last = wide(model(x)), model.blocks[1].down.weight
    losses = output.square().mean(), (output - 1).abs().mean()
    sizes = [torch.autograd.grad(loss, last, retain_graph=True)[0].norm() for loss in losses]
    return losses[0] + (sizes[0] / (sizes[1] + 1e-4)).detach() * losses[1]


def inner_step(model, x):  # MAML
    weights = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    slopes = torch.autograd.grad(error(model, x), list(weights.values()), create_graph=True)
    fast = {name: tensor - 0.1 * slope for (name, tensor), slope in zip(weights.items(), slopes, strict=True)}
    return wide(torch.func.functional_call(model, fast, x)).square().mean()


def forward_derivative(model, x):  # MeanFlow and consistency models
    output, change = torch.func.jvp(model, (x,), (torch.ones_like(x),))
    return (wide(output) - change.detach()).square().mean()


# Blocks that are used otherwise than by a call


class Routed(Block):  # a mixture of experts' balance loss
    def forward(self, x):
        output = super().forward(x)
        self.side_loss = wide(self.up(x)).softmax(-1).square().mean()
        return output


def side_losses(model, x):
    return error(model, x) + sum(block.side_loss for block in model.blocks)


def hooked_features(model, x):  # distillation and perceptual losses, which drop the model's output
    features = []
    with model.blocks[1].up.register_forward_hook(lambda _module, _args, output: features.append(output)):
        model(x)
    return wide(features[0]).square().mean()


def weight_penalty(model, x):
    return error(model, x) + 0.05 * sum(p.abs().sum() for p in model.parameters() if p.requires_grad)


def weights_first(model, x):  # an orthogonality loss, or a codebook that is looked up outside its module
    weight = model.blocks[1].up.weight
    return wide(weight.T @ weight - torch.eye(6)).square().mean() + error(model, x)


def part_of_block(model, x):
    return error(model, x) + wide(model.blocks[0].up(x)).square().mean()


def direct_forward(model, x):
    return wide(model.blocks[1](model.blocks[0].forward(model.stem(x)))).square().mean()


def twice(model, x):  # SimCLR's two views
    return (wide(model(x)) - model(x.flip(1))).square().mean()


def no_grad_first(model, x):  # self-conditioning in diffusion models
    with torch.no_grad():
        guess = model(x)
    return error(model, x + 0.1 * guess.to(x.dtype))


def detached(model, x):  # a critic's loss
    return wide(model.blocks[1](model.blocks[0](model.stem(x)).detach())).square().mean()


def skipping(model, x):  # LayerDrop, and experts that get no token
    hidden = model.stem(x)
    return wide(model.blocks[int(x[0, 0] > 0)](hidden)).square().mean()


def reentrant(model, x):  # diffusers' older gradient_checkpointing
    x = model.stem(x)
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=True)
    return wide(x).square().mean()


def reentrant_twice(model, x):  # ALBERT's shared layer, with gradient checkpointing
    x = model.stem(x)
    for block in [model.blocks[0], *model.blocks]:
        x = checkpoint(block, x, use_reentrant=True)
    return wide(x).square().mean()


class Recomputing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


def replayed(model, x):  # GradCache, and reversible layers
    state = torch.get_rng_state()
    first = model(x)
    torch.set_rng_state(state)
    return wide(model(x) - first).square().mean() + wide(model.stem(x)).square().mean()


def forked(model, x):
    with torch.random.fork_rng():
        first = model(x)
    return wide(model(x) - first).square().mean() + wide(model.stem(x)).square().mean()


def dropping():
    return nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5))


def toggled(model, x):  # pix2pix's set_requires_grad
    model.blocks[1].requires_grad_(False)
    loss = error(model, x)
    model.blocks[1].requires_grad_(True)
    return loss + wide(model.blocks[1](x)).square().mean()


def eval_mode_first(model, x):  # pseudo-labels
    model.eval()
    with torch.no_grad():
        target = wide(model(x.flip(1)))
    model.train()
    return (wide(model(x)) - target).square().mean()


class Viewing(Block):
    def forward(self, x):
        return super().forward(x).view(-1, 6)


def in_place_on_output(model, x):
    hidden = model.blocks[0](model.stem(x))
    hidden *= 0.5
    return wide(model.blocks[1](hidden)).square().mean()


def own_autocast(model, x):  # diffusers' VAE, and vector-quantize-pytorch's distances
    with torch.autocast("cpu", enabled=False):
        return error(model, x)


def reads_dtype(model, x):  # Transformers' and diffusers' `model.dtype`
    first = next(model.blocks.parameters())
    return error(model, x.to(first.device, first.dtype))


# Parameters


def masked_gradient(model):  # textual inversion and pruning
    mask = torch.arange(6) % 2
    model.blocks[0].up.weight.register_hook(lambda gradient: gradient * mask)
    model.stem.weight.register_hook(lambda gradient: gradient * 3)


def tied_with_hook(model):
    model.teacher.weight = model.stem.weight
    model.stem.weight.register_hook(lambda gradient: gradient * 3)


class Tagged(Block):  # mup's infshape and Mamba's _no_weight_decay
    def __init__(self):
        super().__init__()
        self.up.weight.multiplier = 0.5

    def forward(self, x):
        return super().forward(x * getattr(self.up.weight, "multiplier", 1.0))


class Listing(Block):  # nn.LSTM's flat weights
    def __init__(self):
        super().__init__()
        self.weights = [self.up.weight, self.up.bias]

    def forward(self, x):
        return x + self.down(torch.tanh(functional.linear(x, *self.weights)))


class Recurrent(Block):
    def __init__(self):
        super().__init__()
        self.up = nn.GRU(6, 8)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return x + self.down(self.up(x.to(self.down.weight.dtype)[None])[0][0])


def without_elements(model):
    model.blocks[0].empty, model.empty = nn.Parameter(torch.zeros(0, 6)), nn.Parameter(torch.zeros(0))


def uses_empty(model, x):
    return error(model, x) + model.empty.sum() + model.blocks[0].empty.sum()


def weight_norm(model):  # HiFi-GAN, and the last layer of lightly's DINO head
    for block in model.blocks:
        nn.utils.parametrizations.weight_norm(block.up)


def pruned(model):
    from torch.nn.utils import prune

    prune.l1_unstructured(model.blocks[0].up, "weight", 0.5)


def spectral_norm(model):
    nn.utils.parametrizations.spectral_norm(model.blocks[0].up)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    model.blocks = get_peft_model(model.blocks, LoraConfig(r=2, target_modules=["up"], init_lora_weights=False))


def reference_first(model, x):  # trl's DPO
    with torch.no_grad(), model.blocks.disable_adapter():
        reference = wide(model(x))
    return (wide(model(x)) - 0.5 * reference).square().mean()


def momentum_in_forward(model, x):  # MoCo's own code, and lightly's update_momentum
    follow(model, None)
    return error(model, x)


def writes_through_data(model, x):  # Glow's ActNorm and k-means initialisation
    model.blocks[0].up.bias.data.add_(x.mean())
    return error(model, x)


def with_temperature(model):
    model.log_scale = nn.Parameter(torch.tensor(0.4))


def clamped_temperature(model, x):  # CLIP
    model.log_scale.data.clamp_(max=0.45)
    return error(model, x) * (-model.log_scale).exp()


def with_lookup(model):
    model.table = nn.Embedding(4, 6, max_norm=0.5)


def looks_up(model, x):
    return error(model, x + model.table((x[:, 0] > 0).long() + 2 * (x[:1, 1] > 0).long()))


def synchronised(model, x):  # DINO's centre and lightly's gather_distributed
    mean = x.mean()
    if dist.is_initialized():
        dist.all_reduce(mean)
    return error(model, x - mean)


# Between steps


def follow(model, optimizer):
    for teacher, student in zip(model.teacher.parameters(), model.stem.parameters(), strict=True):
        teacher.data = teacher.data * 0.9 + student.data * 0.1


def follow_in_place(model, optimizer):  # diffusers' EMAModel
    with torch.no_grad():
        for teacher, student in zip(model.teacher.parameters(), model.stem.parameters(), strict=True):
            teacher.sub_(0.1 * (teacher - student))


def follow_by_state_dict(model, optimizer):  # DQN's target network
    model.teacher.load_state_dict(model.stem.state_dict())


def clip_weights(model, optimizer):  # WGAN
    for parameter in model.blocks.parameters():
        parameter.data.clamp_(-0.3, 0.3)


def reset_layer(model, optimizer):
    model.stem.bias.data = torch.full_like(model.stem.bias, 0.5)


def replace_layer(model, optimizer):
    model.teacher = nn.Linear(6, 6).requires_grad_(False)


def halve_lr(model, optimizer):
    for group in optimizer.param_groups:
        group["lr"] /= 2


def schedule_free(kind, parameters):
    from schedulefree import AdamWScheduleFree, SGDScheduleFree

    return SGDScheduleFree(parameters, lr=0.1) if kind == "sgd" else AdamWScheduleFree(parameters, lr=0.02)


def quantiser(**options):
    def add(model):
        from vector_quantize_pytorch import VectorQuantize

        model.quantiser = VectorQuantize(6, 5, sync_codebook=False, **options)

    return net(add)


def quantised(model, x):
    codes, _, commitment = model.quantiser(wide(model.stem(x))[None])
    return (wide(model.blocks(codes[0])) - x).square().mean() + commitment.sum()


EMPTY = on(["deepspeed 3"], "empty between steps")
COUPLED = on(["single"], "no mean over samples")
IDIOMS = {
    "gradient penalty": Idiom(penalty),
    "gradient penalty before the forward": Idiom(penalty_then_forward),
    "adversarial inputs": Idiom(adversarial),
    "adaptive weight": Idiom(adaptive_weight),
    "inner step": Idiom(inner_step),
    "forward derivative": Idiom(forward_derivative),
    "side loss": Idiom(side_losses, net(block=Routed)),
    "hooked features": Idiom(hooked_features),
    "weight penalty": Idiom(weight_penalty),
    "weights before the forward": Idiom(weights_first),
    "part of a block": Idiom(part_of_block),
    "a block's forward, called directly": Idiom(direct_forward),
    "two forwards": Idiom(twice),
    "no_grad first": Idiom(no_grad_first),
    "detached block": Idiom(detached),
    "skipped blocks": Idiom(skipping, couples_samples=True),
    "reentrant checkpoint": Idiom(reentrant),
    "reentrant checkpoint of a repeated block": Idiom(reentrant_twice, says={"deepspeed 2": "second gradient"}),
    "reentrant checkpoint in a block": Idiom(model=net(block=Recomputing)),
    "replayed generator": Idiom(replayed, net(block=dropping)),
    "forked generator": Idiom(forked, net(block=dropping)),
    "frozen for one forward": Idiom(toggled),
    "eval mode first": Idiom(eval_mode_first),
    "in place on a block's output": Idiom(in_place_on_output),
    "in place on a block's view": Idiom(in_place_on_output, net(block=Viewing)),
    "own autocast": Idiom(own_autocast),
    "reads the dtype": Idiom(reads_dtype),
    "gradient hooks": Idiom(model=net(masked_gradient)),
    "gradient hook on a tied weight": Idiom(model=net(tied_with_hook)),
    "attribute of a parameter": Idiom(model=net(block=Tagged)),
    "list of parameters": Idiom(model=net(block=Listing)),
    "recurrent layer": Idiom(model=net(block=Recurrent)),
    "parameters without elements": Idiom(uses_empty, net(without_elements)),
    "weight norm": Idiom(model=net(weight_norm)),
    "pruning": Idiom(model=net(pruned)),
    "disabled adapter": Idiom(reference_first, net(with_lora)),
    "spectral norm": Idiom(model=net(spectral_norm), says=on(PARALLEL, r"blocks.0.up.*_u.*buffers: averaged")),
    "learned codebook": Idiom(quantised, quantiser(learnable_codebook=True, ema_update=False)),
    "averaged codebook": Idiom(quantised, quantiser(), says=on(PARALLEL, "_codebook.*buffers: averaged")),
    "momentum in the forward": Idiom(momentum_in_forward, says=on(PARALLEL, "changes the parameter teacher")),
    "write through data": Idiom(
        writes_through_data, says=COUPLED | on(PARALLEL, "changes the parameter blocks.0.up.bias")
    ),
    "clamped temperature": Idiom(clamped_temperature, net(with_temperature), says=on(SHARDED, "log_scale")),
    "embedding with max_norm": Idiom(
        looks_up, net(with_lookup), says=on(PARALLEL, "changes the parameter table"), couples_samples=True
    ),
    "own all-reduce": Idiom(synchronised, says=COUPLED | on(PARALLEL, "calls a collective")),
    "teacher by assignment": Idiom(after_step=follow, says=EMPTY),
    "teacher in place": Idiom(after_step=follow_in_place, says=EMPTY),
    "teacher by state_dict": Idiom(after_step=follow_by_state_dict, says=EMPTY),
    "clipped weights": Idiom(after_step=clip_weights, says=EMPTY),
    "reset layer": Idiom(after_step=reset_layer, says=EMPTY),
    "replaced layer": Idiom(after_step=replace_layer, says=on(ALL, "teacher.weight.*replaced")),
    "frozen later": Idiom(after_step=lambda model, _: model.blocks[0].requires_grad_(False)),
    "thawed later": Idiom(after_step=lambda model, _: model.requires_grad_(True), says=on(ALL, "teacher.*start")),
    "lr set by hand": Idiom(after_step=halve_lr, says=on(ALL, "lr.*schedule")),
    "schedule-free optimizer": Idiom(optimizer=schedule_free),
}
