"""Offloaded models against the same models without offload. Run by test_torch_offload.py."""

import contextlib
import copy
import functools
import gc
import io
import os
import pickle
import re
import resource
import subprocess
import sys
import threading
import time

import hetrun
import offload_stand_in
import pytest
import torch
import transformers
from hetrun.torch import _copies, _disk, _optimisers, _scratch
from torch import nn
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

WORDS, WIDTH = 96, 64


@pytest.fixture(params=["disk", "stand-in"])
def offload(request, monkeypatch):
    monkeypatch.setattr(_optimisers, "PIECE_BYTES", 40_000)
    return hetrun.torch.offload if request.param == "disk" else offload_stand_in.offload


class Block(nn.Module):
    """Has buffers, dropout, a recurrent part, an unused parameter, and a dictionary as output."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.recurrent = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.unused = nn.Parameter(torch.ones(2000))

    def forward(self, x):
        y = self.norm(self.convolution(x.mT)).relu_().mT
        with torch.autocast("cpu", enabled=False):
            y = nn.functional.dropout(self.recurrent(y.float())[0], 0.1, self.training)
        return {"sum": x + self.mix(y)}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Block() for _ in range(4))
        self.options = None

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs):
        self.options = gradient_checkpointing_kwargs

    def get_input_embeddings(self):
        return self.embedding

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        for layer in self.layers:

            def call(x, layer=layer):
                return layer(x)["sum"]

            x = checkpoint(call, x, **self.options) if self.options else call(x)
        return {"loss": nn.functional.cross_entropy(self.head(x).mT.float(), labels)}


def build(kind):
    """A model and its layers."""
    torch.manual_seed(0)
    if kind == "mixed":
        model = Mixed()
        return model, list(model.layers)
    ends = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": None}
    if kind == "gpt2":
        sizes = transformers.GPT2Config(n_embd=WIDTH, n_layer=4, n_head=2, n_positions=64, **ends)
        model = transformers.GPT2LMHeadModel(sizes)
        return model, list(model.transformer.h)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **ends))
    return model, list(model.model.layers)


def tie(model, layers):
    """Ties a weight of the first layer to the last's, and one of the second's to the outside."""
    name = next(name for name, p in layers[0].named_parameters() if p.shape == (WIDTH, WIDTH))
    path = name.rpartition(".")[0]
    layers[-1].get_submodule(path).weight = layers[0].get_parameter(name)
    model.extra = nn.Linear(WIDTH, WIDTH)
    model.extra.weight = layers[1].get_parameter(name)
    model.get_input_embeddings().register_forward_hook(lambda _, __, x: x + model.extra(x))


def make_optimiser(model, feature):
    parameters = list(model.parameters())
    if feature == "sgd":
        return torch.optim.SGD(parameters, 0.05, momentum=0.9)
    if feature == "groups":
        groups = [{"params": parameters[::2], "weight_decay": 0.5}, {"params": parameters[1::2]}]
        return torch.optim.AdamW(groups, 0.01, amsgrad=True)
    options = {"foreach": {"foreach": True}, "fused": {"fused": True}}.get(feature, {})
    return (
        torch.optim.AdamW(parameters, 0.01, fused=True)
        if feature == "fused scaler"
        else (torch.optim.AdamW(parameters, 0.01, **options))
    )


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def train(kind, feature, offload):
    """The losses of five steps, and the state after them."""
    model, layers = build(kind)
    if feature == "tied":
        tie(model, layers)
    if feature == "frozen":
        layers[0].requires_grad_(False)
        next(layers[2].parameters()).requires_grad_(False)
    if feature == "ends":
        layers = [model.get_input_embeddings(), *layers, model.get_output_embeddings()]
    if feature.startswith("checkpoint"):
        options = {"use_reentrant": feature.endswith("reentrant")}
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    optimiser = make_optimiser(model, feature)
    options = {
        "no prefetch": {"prefetch": 0},
        "auto": {"prefetch": "auto"},
        "budget": {"device_memory": 3 * sum(p.nbytes for p in layers[0].parameters())},
        "unpinned": {"pin_memory": False},
    }
    if offload and feature != "midway":
        offload(layers[::-1] if feature == "wrong order" else layers, **options.get(feature, {}))
    if feature != "optimiser first":
        optimiser = make_optimiser(model, feature)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.5)
    scaler = torch.amp.GradScaler("cpu", enabled=feature.endswith("scaler"))
    losses = []
    for step in range(5):
        for _ in range(3 if feature == "accumulation" else 1):
            tokens = torch.randint(WORDS, (5, 14 + step))
            with torch.autocast("cpu", enabled=feature.endswith("autocast")):
                loss = model(tokens, labels=tokens)["loss"]
            overflows = feature.endswith("scaler") and step == 2
            scaler.scale(loss * torch.inf if overflows else loss).backward()
            losses.append(loss.item())
        if feature in ("clipping", "scaler"):
            scaler.unscale_(optimiser)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            losses.append(norm.nan_to_num(0, 0).item())
        if offload and feature == "midway" and step == 2:
            offload(layers)
        scaler.step(optimiser)
        scaler.update()
        schedule.step()
        optimiser.zero_grad(set_to_none=feature != "zeroed")
        if feature == "frozen" and step == 2:
            layers[0].requires_grad_(True)
        if feature == "state_dict" and step == 1:
            saved = through_a_file([model.state_dict(), optimiser.state_dict()])
        if feature == "state_dict" and step == 3:
            model.load_state_dict(saved[0])
            optimiser.load_state_dict(saved[1])
    return losses, through_a_file([model.state_dict(), optimiser.state_dict()["state"]])


EVERY_MODEL = ["plain", "clipping", "accumulation", "autocast", "checkpoint"]
EVERY_MODEL += ["checkpoint reentrant", "frozen", "tied", "ends", "state_dict"]
ONE_MODEL = ["optimiser first", "foreach", "fused", "sgd", "groups", "zeroed", "scaler"]
ONE_MODEL += ["fused scaler", "checkpoint autocast", "no prefetch", "auto", "budget", "unpinned"]
ONE_MODEL += ["wrong order", "midway"]
RUNS = [(kind, feature) for kind in ("llama", "gpt2", "mixed") for feature in EVERY_MODEL]
expected_runs = {}


@pytest.mark.parametrize(("kind", "feature"), RUNS + [("llama", it) for it in ONE_MODEL])
def test_five_steps_equal_those_without_offload(offload, kind, feature):
    if (kind, feature) not in expected_runs:
        expected_runs[kind, feature] = train(kind, feature, None)
    torch.testing.assert_close(train(kind, feature, offload), expected_runs[kind, feature])


def stack(count=5, width=WIDTH):
    torch.manual_seed(1)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)]
    return nn.Sequential(*blocks)


def same_with_and_without(offload, script, make=stack, **options):
    results = []
    for is_offloaded in (False, True):
        model = make()
        if is_offloaded:
            offload(model, **options)
        results.append(script(model, torch.randn(80, WIDTH, requires_grad=True)))
    torch.testing.assert_close(*results)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def used_out_of_turn(model, x):
    y = model[3][0](model(x)) @ model[0][0].weight + model[2].forward(x)
    (y.sum() + sum(p.square().sum() for p in model.parameters())).backward()
    return y, gradients(model)


def changed_between_passes(model, x):
    results = []
    for mode in (torch.no_grad, torch.inference_mode, contextlib.nullcontext) * 2:
        with mode():
            results.append(model(x).detach().clone())
        for parameter in model.parameters():
            parameter.data.mul_(1.1)
    return results


def changed_in_mid_pass(model, x):
    with torch.no_grad():
        y = model[0](x)
        model[1][0].weight.mul_(2)
        return model[1](y)


def replaced_parameters(model, x):
    model(x).sum().backward()
    model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True)
    model[2].append(nn.Linear(WIDTH, WIDTH))
    model(x).sum().backward()
    return gradients(model)


def second_derivatives(model, x):
    first = torch.autograd.grad(model(x).sum(), [x, *model.parameters()], create_graph=True)
    sum(it.square().sum() for it in first).backward()
    return first, gradients(model)


def two_graphs_twice(model, x):
    loss = model(x).sum() * model(x * 2).mean()
    loss.backward(retain_graph=True)
    loss.backward()
    return gradients(model)


def segments(model, x):
    for is_reentrant in (False, True):
        checkpoint_sequential(model, 2, x, use_reentrant=is_reentrant).sum().backward()
    return gradients(model)


def selective(function, x):
    """Keeps the results of the operations that offload uses too."""
    aten = torch.ops.aten
    kept = [aten.addmm.default, aten.empty.memory_format, aten.full_like.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def selective_checkpoints(model, x):
    for layer in model[:-1]:
        x = selective(lambda x, layer=layer: layer(x) * torch.full_like(x, 2), x)
    model[-1].forward = functools.partial(selective, model[-1].forward)
    model[-1](x).sum().backward()
    return gradients(model)


class Adjoint(torch.autograd.Function):
    """Computes a layer again in the backward pass, to differentiate it there."""

    @staticmethod
    def forward(context, x, layer, _):
        context.x, context.layer = x.detach().requires_grad_(), layer
        return layer(x)

    @staticmethod
    @torch.enable_grad()
    def backward(context, gradient):
        x, layer = context.x, context.layer
        found = torch.autograd.grad(layer(x), [x, layer[0].weight], gradient, allow_unused=True)
        return found[0], None, found[1]


def adjoint(model, x):
    for layer in model:
        x = Adjoint.apply(x, layer, layer[0].weight)
    x.sum().backward()
    return gradients(model)


def own_hooks(model, x):
    with torch.autograd.graph.save_on_cpu():
        loss = model(x).sum()
    loss.backward()
    return gradients(model)


def converted(model, x):
    model(x).sum().backward()
    model.to("cpu").double()
    model(x.double()).sum().backward()
    return gradients(model)


def copied(model, x):
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    nn.init.zeros_(model[4][0].weight)
    return [it.double()(x.double()) for it in twins], model(x)


def functional(model, x):
    weights = {name: p.detach().mul(2).requires_grad_() for name, p in model.named_parameters()}
    torch.func.functional_call(model, weights, x).sum().backward()
    return [weight.grad for weight in weights.values()], model(x)


def after_an_exception(model, x):
    with pytest.raises(RuntimeError, match="shapes"):
        model[2](x[:, :5])
    model(x).sum().backward()
    return gradients(model), torch._C._autograd._top_saved_tensors_default_hooks(False)


def from_threads(model, x):
    results = {}
    work = torch.no_grad()(lambda n: results.update({n: [model(x * n) for _ in range(9)]}))
    threads = [threading.Thread(target=work, args=[n]) for n in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    return [results[n] for n in range(3)]


class Normalised(torch.optim.Optimizer):
    """Divides by the norm of all gradients, so its step cannot be taken in pieces."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure):
        closure()
        parameters = self.param_groups[0]["params"]
        norm = nn.utils.get_total_norm([p.grad for p in parameters])
        for p in parameters:
            p -= self.state[p].setdefault("speed", torch.zeros_like(p)).add_(p.grad / norm)


def other_optimisers(model, x):
    seen = []
    for kind in (torch.optim.LBFGS, Normalised, torch.optim.Adagrad, torch.optim.Adafactor):
        optimiser = kind(model.parameters())
        for register in (optimiser.register_step_pre_hook, optimiser.register_step_post_hook):
            register(lambda *_: seen.append([p.grad is None for p in model.parameters()]))
            register(lambda *_: seen.append(model[0][0].weight.detach().clone()))

        @torch.enable_grad()
        def closure():
            model.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss.detach()

        seen.extend([optimiser.step(closure), optimiser.step(closure=closure)])
    return seen, list(model.parameters())


def one_buffer_of_gradients(model, x):
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    for _ in range(2):
        flat.zero_()
        model(x).sum().backward()
    return flat, gradients(model)


def own_gradients(model, x):
    """The script clears them through a list, through other tensors, and through NumPy."""
    weights = [layer[0].weight for layer in model]
    own = [torch.zeros(WIDTH, WIDTH) for _ in weights]
    for weight, gradient in zip(weights, own, strict=True):
        weight.grad = gradient
    own[0], own[1] = own[0].data, own[1].numpy()
    own[2] = own[1].copy()
    weights[2].grad = torch.from_numpy(own[2])
    for _ in range(2):
        for gradient in own:
            gradient[:] = 0
        model(x).sum().backward()
    return own, gradients(model)


class Listed(torch.optim.Optimizer):
    """Reaches its state through a list."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.weights = self.param_groups[0]["params"]
        self.speeds = [self.state[p].setdefault("speed", torch.zeros_like(p)) for p in self.weights]

    def step(self):
        torch._foreach_add_(self.speeds, [p.grad for p in self.weights])


def state_in_a_list(model, x):
    optimiser = Listed(model.parameters())
    for _ in range(2):
        model(x).sum().backward()
        optimiser.step()
    return optimiser.state_dict()["state"]


def tied_and_assigned(model, x):
    model[4][0].weight = model[0][0].weight
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model.state_dict()


def from_a_vector(model, x):
    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.parameters())
    before = model(x)
    vector.mul_(0.5)
    return before, model(x), len({p.untyped_storage().data_ptr() for p in model.parameters()})


SCRIPTS = [used_out_of_turn, changed_between_passes, changed_in_mid_pass, replaced_parameters]
SCRIPTS += [second_derivatives, two_graphs_twice, segments, own_hooks, converted, copied]
SCRIPTS += [functional, after_an_exception, from_threads, other_optimisers]
SCRIPTS += [one_buffer_of_gradients, own_gradients, state_in_a_list, tied_and_assigned]
SCRIPTS += [from_a_vector, selective_checkpoints, adjoint]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_the_same(offload, script):
    same_with_and_without(offload, script)


def test_new_parameters_of_layers_that_stay(offload):
    def script(model, x):
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        optimiser = torch.optim.AdamW(model.parameters(), 0.01, fused=True)  # changes no version
        for _ in range(2):
            model(x).sum().backward()
            optimiser.step()
        return model(x)

    same_with_and_without(offload, script, device_memory="1GiB")


class Odd(nn.Module):
    """Checkpoints a part of itself, changes its own weights, and has a sparse gradient."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(80, WIDTH, max_norm=1.0, sparse=True)
        self.inner = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.turned = nn.Parameter(torch.randn(WIDTH, WIDTH).T / 8)
        self.empty = nn.Parameter(torch.zeros(0))

    def forward(self, x):
        x = checkpoint(self.inner, x + self.table(torch.arange(80)), use_reentrant=False)
        return x @ self.turned + self.empty.sum()


def test_odd_layers_of_which_one_is_listed_twice(offload):
    def make():
        torch.manual_seed(2)
        first = Odd()
        return nn.Sequential(first, nn.Tanh(), Odd(), Odd(), Odd(), first)

    def script(model, x):
        model(x).sum().backward()
        return [it.to_dense() for it in gradients(model)], model.state_dict()

    same_with_and_without(offload, script, make)


class Cell(nn.LSTMCell):
    def forward(self, x):
        return super().forward(x)[0]


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.rrelu(super().forward(x), training=True)


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones(WIDTH, WIDTH).tril()
        return super().forward(x)


class Renormalised(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
        return super().forward(x)


class Inspecting(nn.Module):
    """Asks for its parameters' type, marks one, ties two, and takes a slice of a list."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 8 for _ in range(3))

    def forward(self, x):
        first = self.weights[1] = self.weights[0]
        first.calls = getattr(first, "calls", 0) + 1
        for weight in self.weights[:2]:
            x = x @ weight
        return x / first.calls * isinstance(first, nn.Parameter)


def test_a_layer_sees_its_parameters_as_such(offload):
    def make():
        torch.manual_seed(6)
        return nn.Sequential(*(Inspecting() for _ in range(4)))

    def script(model, x):
        for _ in range(2):
            model(x).sum().backward()
        return gradients(model), [type(it) is nn.Parameter for it in model.parameters()]

    same_with_and_without(offload, script, make)


@pytest.mark.parametrize("kind", [nn.GRUCell, Cell, Noisy, Masked, Renormalised])
def test_layers_whose_writes_no_version_shows(offload, kind):
    def make():
        torch.manual_seed(4)
        return nn.Sequential(*(kind(WIDTH, WIDTH) for _ in range(4)))

    def script(model, x):
        model(x).sum().backward()
        return gradients(model), model.state_dict()

    same_with_and_without(offload, script, make)


@pytest.mark.parametrize(
    "script", [lambda f, x: torch.func.jvp(f, (x,), (x,)), lambda f, x: torch.func.vmap(f)(x)]
)
def test_jvp_and_vmap_work_on_the_cpu_alone(script):
    same_with_and_without(hetrun.torch.offload, script)
    with pytest.raises(ValueError, match="does not support vmap, jvp"):
        same_with_and_without(offload_stand_in.offload, script)


def test_a_step_in_the_backward_pass_leaves_the_window_alone(offload):
    handle = offload(model := stack(6))
    for parameter in model.parameters():
        optimiser = torch.optim.SGD([parameter], 0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, it=optimiser: it.step())
    model(torch.randn(2, WIDTH)).sum().backward()
    assert handle.stats["prefetch_ops"] == 10


def test_an_earlier_hook_may_keep_a_view_of_a_gradient():
    model, views = stack(), []
    weight = model[3][0].weight = model[1][0].weight
    weight.register_post_accumulate_grad_hook(lambda it: views.append(it.grad.view(-1)))
    hetrun.torch.offload(model)
    model(torch.randn(2, WIDTH)).sum().backward()
    views[0].fill_(7)
    assert (weight.grad == 7).all() and _disk.block_of(weight.grad)


def test_parameters_that_share_memory_still_do(offload):
    model, outside = stack(), nn.Linear(WIDTH, WIDTH)
    model[3][0].weight.data = model[0][0].weight.data.T
    outside.weight.data = model[1][0].weight.data
    offload(model)
    for index in (0, 1):
        nn.init.constant_(model[index][0].weight, 7)
    assert (model[3][0].weight == 7).all() and (outside.weight == 7).all()


def test_tensors_that_were_taken_before_the_call_follow_the_parameters(offload):
    model = stack()
    state, row = model.state_dict(), model[1][0].weight.data[3]
    array = model[2][0].weight.detach().numpy()
    expected = array.tolist()
    offload(model)
    nn.init.constant_(model[0][0].weight, 7)
    row.fill_(8)
    assert (state["0.0.weight"] == 7).all() and (model[1][0].weight[3] == 8).all()
    del state
    others = [torch.zeros(WIDTH, WIDTH) for _ in range(50)]  # would take memory that is freed
    assert others and array.tolist() == expected


@pytest.mark.parametrize("listed", [slice(4), slice(1, 5)])
def test_an_assigned_weight_stays_tied_to_the_outside(offload, listed):
    same_with_and_without(lambda model: offload(model[listed]), tied_and_assigned)


def test_a_failed_step_keeps_the_gradients(offload):
    def script(model, x):
        extra = nn.Parameter(torch.ones(3))
        optimiser = torch.optim.Adam([*model.parameters(), extra])
        model(x).sum().backward()
        extra.grad = torch.ones(3).to_sparse()
        with pytest.raises(RuntimeError, match="sparse"):
            optimiser.step()
        kept = gradients(model)
        extra.grad = extra.grad.to_dense()
        optimiser.step()
        return kept, extra, extra.grad, model.state_dict()

    same_with_and_without(offload, script)


def backward_on_a_thread(loss):
    """As autograd does for a GPU."""
    thread = threading.Thread(target=loss.backward, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_backward_pass_during_the_call_of_a_layer(offload, is_reentrant, has_gradients):
    def script(model, x):
        for part in (model[0], model[1][0]):
            x = checkpoint(part, x, use_reentrant=is_reentrant)
        loss = x.square().sum()
        model[1][1].register_forward_hook(lambda *_: backward_on_a_thread(loss))
        with torch.set_grad_enabled(has_gradients):
            return model[1](x), gradients(model[:2])

    same_with_and_without(offload, script)


def test_a_shallow_copy_runs_itself(offload):
    def script(model, x):
        twin, part = copy.copy(model[0]), copy.copy(model[1][0])
        twin._modules = twin._modules | {"1": nn.ReLU()}
        part._parameters = {"weight": part.weight, "bias": None}
        (y := part(twin(x))).sum().backward()
        return y, model[0][0].weight.grad, model(x)

    same_with_and_without(offload, script)


def test_a_pickle_does_not_need_hetrun(offload):
    model, layers = build("mixed")
    model.handle = offload(layers)
    layers[0](torch.randn(2, 3, WIDTH))["sum"].sum().backward()
    assert b"hetrun" not in pickle.dumps(model)


class Adapting(nn.Linear):
    def forward(self, x):
        with torch.enable_grad():
            super().forward(x.detach()).square().mean().backward()
        return super().forward(x) * self.weight.requires_grad


def test_a_layer_that_enables_gradients(offload):
    def make():
        torch.manual_seed(5)
        return nn.Sequential(*(Adapting(WIDTH, WIDTH) for _ in range(4)))

    script = torch.no_grad()(lambda model, x: (model(x), gradients(model)))
    same_with_and_without(offload, script, make)


def test_generate(offload):
    texts = []
    for is_offloaded in (False, True):
        model, layers = build("llama")
        if is_offloaded:
            offload([model.model.embed_tokens, *layers, model.lm_head])
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 6}
        texts.append(model.eval().generate(torch.tensor([[1, 2, 3]]), **options).logits)
    torch.testing.assert_close(*texts)


def test_a_change_before_the_backward_pass_is_an_error(offload):
    offload(model := stack())
    loss = model(torch.randn(2, WIDTH)).sum()
    nn.init.zeros_(model[1][0].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


LAYER_BYTES = 4 * (WIDTH + 1) * WIDTH


@pytest.mark.parametrize("prefetch", [0, 1, 2])
def test_statistics(offload, prefetch):
    handle = offload(model := stack(6), prefetch=prefetch)
    model(torch.randn(2, WIDTH)).sum().backward()
    fetches = 6 + 6 - (prefetch + 1)  # the backward pass begins with a full window
    assert handle.stats["peak_resident_bytes"] == (prefetch + 1) * LAYER_BYTES
    assert handle.stats["prefetch_ops"] == fetches
    assert handle.stats["prefetch_bytes"] == fetches * LAYER_BYTES
    assert handle.stats["prefetch_layers"] == prefetch
    assert 6 * 4 * WIDTH**2 <= handle.stats["offload_bytes"] <= 6 * LAYER_BYTES


@pytest.mark.parametrize("feature", ["plain", "autocast", "checkpoint"])
def test_the_stand_in_holds_no_more_than_the_window(feature):
    handle = offload_stand_in.offload(model := stack(8))
    x = torch.randn(2, WIDTH, requires_grad=True)
    with torch.autocast("cpu", enabled=feature == "autocast"):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False) if feature == "checkpoint" else layer(x)
    x.sum().backward()
    assert 2 * LAYER_BYTES <= handle.stats["peak_device_bytes"] <= 3 * LAYER_BYTES
    casts = 8 * 2 * WIDTH**2 * (feature == "autocast")
    assert handle.stats["offload_bytes"] == 8 * LAYER_BYTES + casts


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_stand_in_computes_with_copies_when_a_layer_checkpoints_itself(is_reentrant):
    seen = []

    class Scaled(nn.Linear):
        def compute(self, x):
            seen.append(type(self.weight))
            return super().forward(x).tanh()

        def forward(self, x):
            return checkpoint(self.compute, x, use_reentrant=is_reentrant)

    def make():
        torch.manual_seed(3)
        return nn.Sequential(*(Scaled(WIDTH, WIDTH) for _ in range(4)))

    def script(model, x):
        seen.clear()
        model(x).sum().backward()
        return gradients(model)

    same_with_and_without(offload_stand_in.offload, script, make)
    assert seen == [_copies.Lent] * 8


def test_the_stand_in_takes_no_activation_for_the_cast_of_a_weight():
    """On a GPU, RReLU's noise would be sent before it is filled."""
    handle = offload_stand_in.offload(
        [layer := Noisy(WIDTH, WIDTH), Noisy(WIDTH, WIDTH)], prefetch=0
    )
    with torch.autocast("cpu"):
        layer(torch.ones(WIDTH, WIDTH, dtype=torch.bfloat16, requires_grad=True))
    assert handle.stats["offload_bytes"] == 2 * WIDTH**2


def test_the_stand_in_sends_nothing_that_is_still_to_be_filled():
    """RReLU's noise looks like the cast of a frozen weight."""

    def make():
        torch.manual_seed(7)
        return nn.Sequential(*(Noisy(WIDTH, WIDTH) for _ in range(4))).requires_grad_(False)

    def script(model, x):
        with torch.autocast("cpu"):
            return torch.autograd.grad(model(x[:WIDTH]).sum(), x)

    same_with_and_without(offload_stand_in.offload, script, make)


def test_a_budget(offload):
    model = stack(8).requires_grad_(False)
    with pytest.raises(ValueError, match=rf"minimum .* is 1MiB \({2 * LAYER_BYTES} bytes\)"):
        offload(model, device_memory="1kb")
    handle = offload(model, device_memory=5 * LAYER_BYTES)
    for _ in range(2):
        with torch.no_grad():
            model(torch.randn(2, WIDTH))
    assert handle.stats["peak_resident_bytes"] == 5 * LAYER_BYTES
    assert handle.stats["prefetch_ops"] == 8 + 5


def test_auto_looks_further_ahead_if_copies_are_slow(monkeypatch):
    monkeypatch.setattr(_disk, "page_in", lambda *_: 1000.0)
    handle = hetrun.torch.offload(model := stack(8), prefetch="auto", device_memory=4 * LAYER_BYTES)
    for _ in range(2):
        model(torch.randn(2, WIDTH))
    assert handle.stats["prefetch_layers"] == 3


def test_the_options_of_hetrun_exec_win(monkeypatch):
    monkeypatch.setenv("HETRUN_OFFLOAD", '{"prefetch": 2}')
    handle = hetrun.torch.offload(model := stack(), prefetch=0)
    model(torch.randn(2, WIDTH))
    assert handle.stats["peak_resident_bytes"] == 3 * LAYER_BYTES


def memory_bytes(field):
    with open("/proc/self/status") as file:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", file.read())[1])


def test_weights_gradients_state_and_activations_leave_the_memory():
    def step():
        loss = model(torch.randn(1024, 256)).sum()
        _disk.trim_heap()
        peaks.append(memory_bytes("RssAnon"))
        loss.backward()
        optimiser.step()

    gc.collect()
    _disk.trim_heap()
    before, peaks = memory_bytes("RssAnon"), []
    # The weights take 32 MiB, and the activations 128 MiB.
    hetrun.torch.offload(model := stack(128, 256))
    optimiser = torch.optim.AdamW(model.parameters(), foreach=True)
    step()
    step()
    assert max(peaks) - before < 24 << 20
    mapped = memory_bytes("RssFile") + memory_bytes("RssShmem")
    # Saving reads 96 MiB, which the sweeper then drops.
    torch.save([model.state_dict(), optimiser.state_dict()], os.devnull)
    deadline = time.monotonic() + 30
    while memory_bytes("RssFile") + memory_bytes("RssShmem") > mapped + (40 << 20):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_scratch_file_is_used_again():
    hetrun.torch.offload(model := stack())
    sizes = []
    for rows in [900, *range(100, 900, 37)]:
        model(torch.randn(rows, WIDTH)).sum().backward()
        model.zero_grad()
        sizes.append(os.fstat(_scratch.scratch().file).st_size)
    assert sizes[-1] < sizes[0] + (1 << 20)


def test_a_file_of_weights_is_never_written(tmp_path):
    weights = torch.randn(5, WIDTH, WIDTH) / 8
    (path := tmp_path / "weights").write_bytes(data := bytes(24) + weights.numpy().tobytes())
    plain, mapped = stack(), stack()
    for index, weight in enumerate(weights):
        plain[index][0].weight.data = weight.clone()
        place = 24 + index * weight.nbytes
        mapped[index][0].weight.data = _disk.map_file(path, place, weight.shape, weight.dtype)
    hetrun.torch.offload(mapped)
    x = torch.randn(3, WIDTH)
    for model in (plain, mapped):
        model[0][0].weight.data[5] = 1
        model(x).sum().backward()
        torch.optim.SGD(model[1].parameters(), 0.1).step()
    torch.testing.assert_close(mapped(x), plain(x))
    assert [_disk.block_of(it[0].weight).is_borrowed for it in mapped] == [0, 0, 1, 1, 1]
    assert path.read_bytes() == data
    path.write_bytes(b"")
    with pytest.raises(hetrun.Error, match="cut short"):
        mapped(x)
    # A failure's report would read the weights.
    del model, mapped


def test_a_full_disk_is_an_error_and_loses_nothing():
    model, x = stack(), torch.randn(80, WIDTH)
    expected = model(x)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fails(action):
        _scratch.scratch.cache_clear()
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
        try:
            with pytest.raises(hetrun.Error, match="cannot offload .* set TMPDIR"):
                action()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    fails(lambda: hetrun.torch.offload(model))
    hetrun.torch.offload(model)
    fails(lambda: model(x))
    fails(model(x).sum().backward)
    torch.testing.assert_close(model(x), expected)


def test_a_failed_backward_pass_leaves_a_clean_exit():
    script = """if True:
        import torch, hetrun
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
        hetrun.torch.offload(model)
        model[2].weight.register_hook(lambda _: 1 / 0)
        model(torch.ones(2, 64)).sum().backward()
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr


def test_a_forked_child_trains_a_model_of_its_own():
    def trained(model):
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return model(x)

    hetrun.torch.offload(model := stack(5, 200))
    before, after = model(x := torch.randn(80, 200)), trained(stack(5, 200))
    if (child := os.fork()) == 0:
        try:
            os._exit(int(not (torch.equal(model(x * 1), before) and trained(model).equal(after))))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(model(x), before)


def compiled_in_place(model):
    model[1].compile(backend="eager")
    return model


def compiled_layer(model):
    model[1] = torch.compile(model[1], backend="eager")
    return model


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_whole(model):
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize(
    "how", [compiled_in_place, compiled_layer, compiled_forward, compiled_whole]
)
def test_compile_is_refused(how, is_before):
    torch.compiler.reset()
    model = stack()
    with pytest.raises(ValueError, match="does not support torch.compile"):
        compiled = how(model) if is_before else None
        hetrun.torch.offload(model)
        (how(model) if compiled is None else compiled)(torch.randn(2, WIDTH))


@pytest.mark.parametrize(
    ("message", "action"),
    [
        ("a list of modules", lambda offload, model: offload(model[0][0])),
        ("not a Parameter", lambda offload, model: offload(model.parameters())),
        ("no parameters", lambda offload, _: offload([])),
        ("contains another", lambda offload, model: offload([model[0], model[0][0]])),
        ("no forward", lambda offload, model: offload([nn.ModuleList(model)])),
        ("already", lambda offload, model: [offload(model), offload(model[2:])]),
        ("meta device", lambda offload, model: offload(model.to("meta"))),
        ("lazy", lambda offload, _: offload([nn.LazyLinear(3)])),
        ("prefetch must", lambda offload, model: offload(model, prefetch=-1)),
        ("prefetch must", lambda offload, model: offload(model, prefetch=True)),
        ("device_memory must", lambda offload, model: offload(model, device_memory="lots")),
        ("pin_memory must", lambda offload, model: offload(model, pin_memory="no")),
        ("not a device", lambda offload, model: offload(model, device="card")),
        ("the device meta", lambda offload, model: offload(model, device="meta")),
        ("moving its layers", lambda offload, model: [offload(model), model.to("meta")]),
        ("share_memory", lambda offload, model: [offload(model), model.share_memory()]),
        (
            "torch.export",
            lambda offload, model: [
                offload(model),
                torch.export.export(model, (torch.ones(WIDTH),)),
            ],
        ),
        (
            "torch.func",
            lambda offload, model: [offload(model), torch.func.jacrev(model)(torch.ones(WIDTH))],
        ),
    ],
)
def test_refusals(message, action):
    with pytest.raises(ValueError, match=message):
        action(hetrun.torch.offload, stack())
