"""What autograd saves, for many operations: offloaded layers against the same without offload.

Run by test_torch_offload.py. The tensors are large enough to go to disk.
"""

import copy
import functools

import hetrun
import offload_stand_in
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

ROWS, WIDTH = 128, 64
LINE, IMAGE, VOLUME = (8, 16, 64), (2, 16, 16, 16), (2, 8, 8, 8, 8)
LABELS = torch.arange(ROWS) % WIDTH
TOKENS = torch.arange(4096).view(ROWS, 32) * 7 % 100
MASK = torch.arange(ROWS * WIDTH).view(ROWS, WIDTH) % 3 == 0
CAUSAL = torch.ones(64, 64, dtype=torch.bool).triu(1)


class Layer(nn.Linear):
    """An operation between two that save tensors. Its result is folded to the input's shape."""

    def __init__(self, operation, part):
        super().__init__(WIDTH, WIDTH)
        self.operation, self.part = operation, copy.deepcopy(part)

    def forward(self, x):
        y = self.operation(self.part, super().forward(x))
        y = y[0] if isinstance(y, tuple) else y
        y = (torch.view_as_real(y.resolve_conj()) if y.is_complex() else y).flatten()
        return x + functional.pad(y, (0, -len(y) % x.numel())).view(-1, *x.shape).sum(0).sin()


def module(part, shape=(ROWS, WIDTH)):
    return lambda part, x: part(x.view(shape)), part


def function(operation, shape=(ROWS, WIDTH)):
    return lambda _, x: operation(x.view(shape)), None


def attention(backend, **options):
    def attend(x):
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(x, *(x * 2).chunk(2, 1), **options)

    return function(attend, (2, 4, 64, 16))


def unpooled(x):
    return functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2)


def packed(part, x):
    sequences = nn.utils.rnn.pack_padded_sequence(x.view(2, 64, 64), [2] * 40 + [1] * 24)
    return nn.utils.rnn.pad_packed_sequence(part(sequences)[0])


def written_by_parts(x):
    y = torch.zeros_like(x)
    y[:64], y[64:] = x[64:].tanh(), x[:64].exp()
    y[::2].mul_(x[1::2])
    return y.relu_()


def nested(x):
    ragged = torch.nested.as_nested_tensor([x[:50], x[50:]])
    return torch.nested.to_padded_tensor(ragged.relu() * ragged, 0.0)


class Through(torch.autograd.Function):
    """Multiplies the gradient by a tensor that it has saved, and then lets `after` change that."""

    @staticmethod
    def forward(context, x, saved, after):
        context.save_for_backward(saved)
        context.after = after
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        (saved,) = context.saved_tensors
        result = gradient * saved
        context.after(saved)
        return result, None, None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        context.save_for_backward(x, x.detach()[1:], None)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        whole, rest, _ = context.saved_tensors
        rest.data.mul_(0.5)
        return gradient * whole


def with_buffer():
    part = nn.Module()
    part.register_buffer("buffer", torch.ones(ROWS, WIDTH))
    return part


def filled_later(_, x):
    y = Through.apply(x, saved := torch.zeros_like(x), id).tanh().exp()
    saved.data.copy_(y)
    return y


def changed_by_the_next_call(part, x):
    part.buffer.data.mul_(0.5)
    return x * part.buffer


def written_in_the_backward_pass(part, x):
    return Through.apply(x, part.buffer, lambda saved: saved.data.mul_(0.5))


def changed_through_numpy(part, x):
    array = vars(part).setdefault("array", torch.ones(ROWS, WIDTH).numpy())
    array *= 0.5
    return x * torch.from_numpy(array)


def autocast(operation):
    return torch.autocast("cpu")(operation)


def complex_of(x):
    return torch.view_as_complex(x.view(ROWS, -1, 2))


def square(x):
    return x.T @ x / ROWS + torch.eye(WIDTH)


torch.manual_seed(0)
CASES = {
    f"{kind.__name__} in place": module(kind(inplace=True))
    for kind in (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.SiLU, nn.Mish)
    + (nn.RReLU, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.Dropout, nn.Dropout1d)
}
for shape, parts in {
    (ROWS, WIDTH): [
        *(nn.GELU(), nn.GLU(), nn.PReLU(), nn.RReLU(), nn.LogSigmoid(), nn.Softplus()),
        *(nn.Softmax(1), nn.LogSoftmax(0), nn.Softshrink(), nn.Dropout(), nn.AlphaDropout()),
        *(nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), nn.BatchNorm1d(WIDTH)),
        *(kind(WIDTH, WIDTH) for kind in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
        nn.utils.parametrizations.orthogonal(nn.Linear(WIDTH, WIDTH)),
    ],
    (2, 4096): [nn.BatchNorm1d(4096, 0.1), nn.BatchNorm1d(4096, affine=False).eval()],
    (2, 64, 64): [
        *(kind(WIDTH, WIDTH, 2, dropout=0.2) for kind in (nn.RNN, nn.GRU, nn.LSTM)),
        nn.LSTM(WIDTH, WIDTH, proj_size=32, bidirectional=True),
        nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True),
    ],
    LINE: [nn.Conv1d(16, 16, 3), nn.ConvTranspose1d(16, 16, 3), nn.MaxPool1d(2), nn.LPPool1d(2, 2)],
    IMAGE: [
        nn.Conv2d(16, 16, 3, padding=1, groups=4, padding_mode="reflect"),
        nn.Conv2d(16, 16, 3, dilation=2).to(memory_format=torch.channels_last),
        *(nn.ConvTranspose2d(16, 8, 2, 2), nn.BatchNorm2d(16), nn.GroupNorm(4, 16)),
        *(nn.InstanceNorm2d(16, affine=True, track_running_stats=True), nn.LocalResponseNorm(3)),
        *(nn.CrossMapLRN2d(3), nn.MaxPool2d(2, return_indices=True), nn.AdaptiveMaxPool2d(9)),
        *(nn.FractionalMaxPool2d(2, 9), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(9), nn.Unfold(2)),
        *(nn.Dropout2d(), nn.FeatureAlphaDropout(), nn.Upsample(20, mode="bicubic")),
    ],
    VOLUME: [nn.Conv3d(8, 8, 3), nn.BatchNorm3d(8), nn.MaxPool3d(2, 1), nn.Dropout3d()],
}.items():
    for part in parts:
        CASES[f"{type(part).__name__} {len(CASES)}"] = module(part, shape)
for loss in ("mse_loss", "l1_loss", "huber_loss", "kl_div", "cross_entropy"):
    CASES[loss] = function(lambda x, f=loss: getattr(functional, f)(x, x.softmax(0)))
for loss in ("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss"):
    CASES[loss] = function(lambda x, f=loss: getattr(functional, f)(x.sigmoid(), MASK.float()))
for loss in ("nll_loss", "multi_margin_loss"):
    CASES[loss] = function(lambda x, f=loss: getattr(functional, f)(x, LABELS))
for mode in ("sum", "mean", "max"):
    CASES[f"bag {mode}"] = lambda it, x: it(TOKENS) * x, nn.EmbeddingBag(100, WIDTH, mode=mode)
for backend in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
    CASES[f"{backend.name} causal"] = attention(backend, is_causal=True, enable_gqa=True)
    CASES[f"{backend.name} masked"] = attention(backend, attn_mask=-9.0 * CAUSAL, enable_gqa=True)
CASES |= {
    "attention dropout": attention(SDPBackend.MATH, dropout_p=0.2, enable_gqa=True),
    "multi-head": (
        lambda it, x: it(*[x.view(64, 2, 64)] * 3, attn_mask=CAUSAL),
        nn.MultiheadAttention(WIDTH, 4, 0.1),
    ),
    "decoder": (
        lambda it, x: it(x.view(64, 2, 64), x.view(64, 2, 64), CAUSAL),
        nn.TransformerDecoderLayer(WIDTH, 4, 64),
    ),
    "packed": (packed, nn.GRU(WIDTH, WIDTH)),
    "bilinear": (lambda it, x: it(x, x), nn.Bilinear(WIDTH, WIDTH, 2)),
    "embedding": (lambda it, x: it(TOKENS).mean(1) * x, nn.Embedding(100, WIDTH, 0, 1.0)),
    "sparse embedding": (lambda it, x: it(LABELS) * x, nn.Embedding(100, WIDTH, sparse=True)),
    "weighted bag": (
        lambda it, x: it(TOKENS, per_sample_weights=x[:, :32]),
        nn.EmbeddingBag(100, WIDTH, mode="sum", sparse=True),
    ),
    "adaptive softmax": (lambda it, x: it(x, LABELS), nn.AdaptiveLogSoftmaxWithLoss(64, 64, [9])),
    "ctc": function(
        lambda x: functional.ctc_loss(
            x.log_softmax(2), TOKENS[:2, :20] % 63 + 1, [64, 50], [20, 9]
        ),
        (64, 2, 64),
    ),
    "multilabel": function(lambda x: functional.multilabel_margin_loss(x, MASK.long() * 5 - 1)),
    "triplet": function(lambda x: functional.triplet_margin_loss(x, x.flip(0), x.roll(1))),
    "unpool": function(unpooled, IMAGE),
    "grid": function(lambda x: functional.grid_sample(x, x.view(2, 64, 32, 2).tanh()), IMAGE),
    "gumbel": function(lambda x: functional.gumbel_softmax(x, hard=True)),
    "sort": function(lambda x: x.sort().values * x.topk(64).values * x.cummax(0).values),
    "scans": function(lambda x: x.sigmoid().cumprod(1) + x.logcumsumexp(0) + x.std(0)),
    "gather": function(
        lambda x: x.gather(1, x.argsort()).scatter_reduce(1, MASK.long(), x, "amax")
    ),
    "masks": function(lambda x: x.where(MASK, x.exp()).masked_fill_(~MASK, 1)[MASK]),
    "index": function(lambda x: x.clone().index_add_(0, LABELS, x.tanh())[LABELS] * x),
    "views": function(lambda x: x[1:] * x[:-1] + (x.T @ x).diagonal() * x[:1].expand(127, -1)),
    "overlaps": function(lambda x: x.unfold(1, 8, 4).square() * x.as_strided((15, 8), (3, 1), 5)),
    "other type": function(lambda x: x * (x.detach().view(torch.int32) > 0) * x.half().sin()),
    "by parts": function(written_by_parts),
    "foreach": function(lambda x: torch.cat(torch._foreach_exp(x.chunk(2)))),
    "linear algebra": function(lambda x: torch.linalg.solve(torch.linalg.cholesky(square(x)), x.T)),
    "factors": function(lambda x: torch.linalg.qr(x).Q * square(x).logdet()),
    "distances": function(lambda x: torch.cdist(x, x + 1) * torch.einsum("ij,kj->ik", x, x) / 99),
    "fft": function(lambda x: torch.fft.irfft(torch.fft.rfft(x, norm="ortho").square())),
    "conjugate": function(lambda x: complex_of(x).conj() * complex_of(x).exp()),
    "negative view": function(lambda x: complex_of(x).conj().imag * x[:, ::2]),
    "sparse": function(lambda x: torch.sparse.mm((x * MASK).to_sparse(), x[:64])),
    "compressed": function(lambda x: MASK.float().to_sparse_csr() @ x[:64]),
    "sparse softmax": function(lambda x: torch.sparse.softmax(x.to_sparse(), 1).to_dense()),
    "mkldnn": function(lambda x: x.to_mkldnn().relu().to_dense()),
    "nested": function(nested),
    "fake quantised": function(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -9, 9)),
    "autocast": (autocast(lambda it, x: it(x).tanh().float()), nn.Linear(WIDTH, WIDTH)),
    "autocast, shaped as a weight": function(
        autocast(lambda x: functional.rrelu(x[:64] @ x[64:], training=True).float())
    ),
    "dirty": function(lambda x: Doubled.apply(x * 1)),
    "filled later": (filled_later, None),
    "changed by the next call": (changed_by_the_next_call, with_buffer()),
    "written in the backward pass": (written_in_the_backward_pass, with_buffer()),
    "changed through NumPy": (changed_through_numpy, nn.Identity()),
}


@pytest.fixture(params=[hetrun.torch.offload, offload_stand_in.offload], ids=["disk", "stand-in"])
def offload(request, monkeypatch):
    # No module here is tied to another, and the search would take most of the time.
    monkeypatch.setattr(hetrun.torch._refusals, "all_modules", list)
    # With prefetch, both layers would fit the window and stay.
    return functools.partial(request.param, prefetch=0)


def start(offload, operation, part):
    torch.manual_seed(1)
    model = nn.Sequential(*(Layer(operation, part) for _ in range(2)))
    offload(model)
    return model, torch.randn(ROWS, WIDTH, requires_grad=True)


def results(offload, name):
    """Two forward passes, and then two backward passes through both."""
    model, x = start(offload, *CASES[name])
    loss = model(x).square().mean() + model(x / 2).square().mean()
    loss.backward(retain_graph=True)
    loss.backward()
    gradients = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]
    return loss, x.grad, gradients, model.state_dict()


@pytest.mark.parametrize("name", CASES)
def test_an_operation_has_the_same_gradients(offload, name):
    torch.testing.assert_close(results(offload, name), results(id, name), rtol=1e-4, atol=1e-7)


def output_changed(model, x):
    model[0].register_forward_hook(lambda _, __, y: y.exp())
    return model[1](model[0](x).add_(1))


def input_changed(model, x):
    y = model(x := x * 1)
    x[3].zero_()
    return y


def activation_changed(model, x):
    model[0].operation = lambda _, x: x.exp().add_(1)
    return model(x)


def weight_changed_by_its_layer(model, x):
    model[1].operation = lambda _, x: x + model[1].weight.detach().mul_(2).sum()
    return model(x)


@pytest.mark.parametrize(
    "script", [output_changed, input_changed, activation_changed, weight_changed_by_its_layer]
)
def test_a_change_to_a_saved_tensor_is_an_error(offload, script):
    for way in (id, offload):
        loss = script(*start(way, lambda _, x: x, None)).sum()
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_a_weight_that_is_swapped_before_the_backward_pass():
    gradients = []
    for way in (id, hetrun.torch.offload):
        model, x = start(way, *module(nn.Conv2d(16, 16, 3), IMAGE))
        loss = model(x).sum()
        model[1].part.weight.data = model[1].part.weight.data.sign()
        gradients.append(torch.autograd.grad(loss, x))
    torch.testing.assert_close(*gradients)
