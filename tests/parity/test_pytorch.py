"""The same weights give the same outputs, gradients, buffers and training runs as in PyTorch."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn, optim, tree

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # On a busy machine, its threads spend a hundred times the work in waiting for each other.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

small, flags, seeds = st.integers(1, 3), st.booleans(), st.integers(0, 999)
one_of = lambda *values: st.sampled_from(values)
batches = one_of((), (1,), (3,))


def assert_same(ours, theirs):
    theirs = theirs.detach().numpy()
    assert_allclose(ours.numpy() if isinstance(ours, mg.Tensor) else ours, theirs, rtol=1e-9, atol=1e-10, strict=True)


def compare(ours, theirs, *arrays):
    """Outputs and the gradients of the float inputs. Returns nothing, having run backward on both."""
    mine = [mg.Tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    other = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    outs = [ours(*mine), theirs(*other)]
    if isinstance(outs[0], tuple):
        outs = [np.stack(outs[0]), torch.stack(outs[1])]
    assert_same(*outs)
    upstream = np.cos(np.arange(outs[0].size)).reshape(outs[0].shape)
    outs[0].backward(upstream)
    outs[1].backward(torch.tensor(upstream))
    for a, b in zip(mine, other):
        if b.grad is not None:
            assert_same(a.grad, b.grad)


def compare_layers(name, options, shape, rng, call=lambda layer, x: layer(x), values=None):
    ours, theirs = getattr(nn, name)(**options).astype(float), getattr(torch.nn, name)(**options).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for parameter in theirs.parameters():
        parameter.data += torch.tensor(rng.standard_normal(parameter.shape))
    ours.load_state_dict(theirs.state_dict())
    for training in (True, True, False):
        ours.train(training), theirs.train(training)
        x = np.round(3 * rng.standard_normal(shape)) / 2 if values is None else values  # With ties and zeros.
        compare(lambda x: call(ours, x), lambda x: call(theirs, x), x)
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same(a.grad, b.grad)
    for a, b in zip(ours.state_dict().values(), theirs.state_dict().values()):
        assert_same(a, b)


def sizes(axes, low, high):
    return st.integers(low, high) | st.tuples(*[st.integers(low, high)] * axes)


@st.composite
def convolutions(draw, axes):
    groups, padding = draw(one_of(1, 2)), draw(sizes(axes, 0, 2) | one_of("same", "valid"))
    options = {"in_channels": groups * draw(small), "out_channels": groups * draw(small), "groups": groups}
    options |= {"kernel_size": draw(sizes(axes, 1, 4)), "dilation": draw(sizes(axes, 1, 2)), "bias": draw(flags)}
    options |= {"padding": padding, "stride": 1 if padding == "same" else draw(sizes(axes, 1, 3))}
    return options, (*draw(batches), options["in_channels"], *(7, 8)[:axes])


def layer(shape, **options):
    return st.tuples(st.fixed_dictionaries(options), shape)


images, vectors = batches.map(lambda b: (*b, 2, 7, 6)), one_of((4,), (2, 4), (2, 3, 4))
pooling = {"kernel_size": sizes(2, 2, 3), "stride": st.none() | sizes(2, 1, 3), "padding": sizes(2, 0, 1)}
norming = {"num_features": one_of(4), "momentum": one_of(0.1, 0.7, None), "affine": flags, "track_running_stats": flags}
LAYERS = {
    "Linear": layer(vectors, in_features=one_of(4), out_features=small, bias=flags),
    "Conv1d": convolutions(1),
    "Conv2d": convolutions(2),
    "MaxPool2d": layer(images, dilation=sizes(2, 1, 2), **pooling),
    "AvgPool2d": layer(images, count_include_pad=flags, **pooling),
    "Flatten": layer(images),
    "LayerNorm": layer(
        one_of((3, 4), (2, 3, 4)), normalized_shape=one_of(4, (3, 4)), elementwise_affine=flags, bias=flags
    ),
    "BatchNorm1d": layer(one_of((5, 4), (1, 4, 3)), eps=one_of(1e-5, 0.1), **norming),
    "BatchNorm2d": layer(one_of((2, 4, 3, 2)), **norming),
    "LeakyReLU": layer(vectors, negative_slope=one_of(0.01, 2.0, -0.5)),
    "ELU": layer(vectors, alpha=one_of(1.0, 0.3)),
    "GELU": layer(vectors, approximate=one_of("none", "tanh")),
    "Softplus": layer(vectors, beta=one_of(1.0, 2.0, -1.0), threshold=one_of(20.0, 1.0)),
    **{name: layer(vectors) for name in ("Sigmoid", "Tanh", "ReLU", "SiLU")},
}


@pytest.mark.parametrize("name", LAYERS)
@given(st.data(), seeds)
def test_a_layer(name, data, seed_value):
    compare_layers(name, *data.draw(LAYERS[name]), np.random.default_rng(seed_value))


@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell"])
@given(small, small, flags, batches)
def test_a_cell_over_three_steps(name, inputs, hidden, bias, batch):
    options = {"input_size": inputs, "hidden_size": hidden, "bias": bias}
    unrolled = lambda cell, x: cell(x[2], cell(x[1], cell(x[0])))
    compare_layers(name, options, (3, *batch, inputs), np.random.default_rng(0), unrolled)


def as_one(outputs):
    """Nested results as one vector, in either library."""
    parts = [each.reshape(-1) for each in tree.leaves(outputs) if each is not None]
    return (np.concatenate if isinstance(parts[0], mg.Tensor) else torch.cat)(parts)


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
@given(st.data(), small, flags, flags, flags, batches, flags)
def test_a_recurrent_layer(name, data, layers, bias, batch_first, bidirectional, batch, has_state):
    options = {"input_size": 2, "hidden_size": 3, "num_layers": layers, "bias": bias, "batch_first": batch_first}
    extra = {"RNN": {"nonlinearity": one_of("tanh", "relu")}, "LSTM": {"proj_size": one_of(0, 2)}}.get(name, {})
    options |= {"bidirectional": bidirectional} | data.draw(st.fixed_dictionaries(extra))
    call = lambda layer, x: as_one(layer(x, layer(x * 0.5)[1]) if has_state else layer(x))
    compare_layers(name, options, (*batch, 4, 2) if batch_first else (4, *batch, 2), np.random.default_rng(0), call)


@given(st.data(), one_of(1, 2), batches, one_of(None, "bool", "float", "each head", "causal"), flags, flags, flags)
def test_multihead_attention(data, heads, batch, mask, is_padded, need_weights, average):
    options = dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn", "batch_first"], flags)
    options = data.draw(st.fixed_dictionaries(options | {"kdim": one_of(4, 3), "vdim": one_of(4, 2)}))
    rng, time = np.random.default_rng(0), len(batch) * options["batch_first"]
    shape = (heads * int(np.prod(batch)), 2, 3) if mask == "each head" else (2, 3)
    blocked = (rng.random(shape) < 0.4) & [False, True, True]
    masks = {
        "attn_mask": {None: None, "float": rng.random(shape), "causal": ~np.tri(2, 3, dtype=bool)}.get(mask, blocked)
    }
    padding = (rng.random((*batch, 3)) < 0.5) & [False, True, True]
    masks["key_padding_mask"] = None if not is_padded else np.where(padding, -np.inf, 0) if mask == "float" else padding
    is_causal = mask == "causal" and not (options["add_bias_kv"] or options["add_zero_attn"])

    def call(layer, x):
        given = {name: m if m is None or isinstance(x, mg.Tensor) else torch.tensor(m) for name, m in masks.items()}
        given |= {"need_weights": need_weights, "average_attn_weights": average, "is_causal": is_causal}
        return as_one(
            layer(x[:, :2] if time else x[:2], x[..., : options["kdim"]] * 2, x[..., : options["vdim"]], **given)
        )

    shape = (*batch, 3, 4) if options["batch_first"] else (3, *batch, 4)
    compare_layers("MultiheadAttention", options | {"embed_dim": 4, "num_heads": heads}, shape, rng, call)


@given(st.data(), st.lists(one_of(-2.0, -1.0, 0.0, 1.0, 1.00005, 1.05, 2.0, np.nan), max_size=25))
def test_the_plateau_schedule(data, metrics):
    options = {
        "mode": one_of("min", "max"),
        "factor": one_of(0.1, 0.7),
        "patience": one_of(0, 2),
        "cooldown": one_of(0, 2),
    }
    options |= {"threshold": one_of(1e-4, 0.1), "threshold_mode": one_of("rel", "abs"), "min_lr": one_of(0, 0.01)}
    options = data.draw(st.fixed_dictionaries(options | {"eps": one_of(1e-8, 0.01)}))
    ours, theirs = optim.SGD([nn.Parameter(1.0)], 1), torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1)
    schedule, sign = optim.lr_scheduler.ReduceLROnPlateau(ours, **options), 1
    if options["threshold_mode"] == "rel":
        # Below 0, PyTorch's relative threshold points the wrong way. There ours is the mirror image of theirs above 0.
        metrics, sign = np.abs(metrics), data.draw(one_of(1, -1))
        options["mode"] = options["mode"] if sign > 0 else {"min": "max", "max": "min"}[options["mode"]]
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, **options)
    for metric in metrics:
        schedule.step(sign * metric)
        reference.step(metric)
        assert ours.lr == theirs.param_groups[0]["lr"]


@given(one_of(None, 0, -1), one_of((), (5,), (2, 4)), seeds)
def test_embedding(padding_idx, shape, seed_value):
    rng, options = (
        np.random.default_rng(seed_value),
        {"num_embeddings": 3, "embedding_dim": 2, "padding_idx": padding_idx},
    )
    compare_layers("Embedding", options, shape, rng, values=np.asarray(rng.integers(3, size=shape)))


@given(one_of("softmax", "log_softmax"), st.integers(-3, 2))
def test_softmax(name, axis):
    x = np.sin(np.arange(24.0)).reshape(2, 3, 4)
    compare(lambda x: getattr(F, name)(x, axis), lambda x: getattr(torch, name)(x, axis), x)


@given(one_of((), (2,), (2, 2)), small, small, one_of(None, "causal", "bool", "float"), one_of(None, 0.3), seeds)
def test_attention(batch, queries, keys, mask, scale, seed_value):
    rng = np.random.default_rng(seed_value)
    arrays = [rng.standard_normal((*batch, *shape)) for shape in [(queries, 4), (keys, 4), (keys, 2)]]
    arrays += {"bool": [rng.random((queries, keys)) < 0.6], "float": [rng.random((queries, keys))]}.get(mask, [])
    options = {"is_causal": mask == "causal", "scale": scale}
    both = [lambda *xs, lib=lib: lib.scaled_dot_product_attention(*xs, **options) for lib in (F, torch.nn.functional)]
    compare(*both, *arrays)


def compare_losses(name, options, *arrays):
    converted = {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in options.items()}
    if name.islower():
        compare(
            lambda *xs: getattr(F, name)(*xs, **options),
            lambda *xs: getattr(torch.nn.functional, name)(*xs, **converted),
            *arrays,
        )
    else:
        compare(getattr(nn, name)(**options), getattr(torch.nn, name)(**converted), *arrays)


reductions = one_of("mean", "sum", "none")


@pytest.mark.parametrize(
    "name", ["MSELoss", "L1Loss", "HuberLoss", "BCELoss", "BCEWithLogitsLoss", "mse_loss", "l1_loss", "huber_loss"]
)
@given(vectors, reductions, flags, seeds)
def test_an_elementwise_loss(name, shape, reduction, extras, seed_value):
    rng = np.random.default_rng(seed_value)
    options = {
        "HuberLoss": {"delta": 0.2},
        "BCELoss": {"weight": rng.random(4)},
        "BCEWithLogitsLoss": {"weight": rng.random(4), "pos_weight": 3 * rng.random(4)},
    }.get(name, {"weight": rng.random(shape)} if name.islower() else {})
    compare_losses(name, {"reduction": reduction} | (options if extras else {}), rng.random(shape), rng.random(shape))


@given(one_of("NLLLoss", "CrossEntropyLoss", "probabilities"), one_of((3,), (5, 3), (4, 3, 2), (2, 3, 2, 2)), st.data())
def test_a_classification_loss(kind, shape, data):
    rng = np.random.default_rng(data.draw(seeds))
    options = {"reduction": data.draw(reductions), "weight": data.draw(one_of(None, rng.random(3)))}
    if kind != "NLLLoss":
        options["label_smoothing"] = data.draw(one_of(0.0, 0.2))
    target = F.softmax(rng.random(shape), min(1, len(shape) - 1)).numpy()
    if kind != "probabilities":
        ignored = options["ignore_index"] = data.draw(one_of(-100, 1))
        target = np.asarray(rng.choice([0, 1, 2, ignored], shape[:1] + shape[2:] if len(shape) > 1 else ()))
        assume((target != ignored).any())
    compare_losses("NLLLoss" if kind == "NLLLoss" else "CrossEntropyLoss", options, rng.standard_normal(shape), target)


decays, momenta = one_of(0.0, 0.1), one_of(0.0, 0.8)
adam = {"betas": one_of((0.9, 0.999), (0.5, 0.8)), "eps": one_of(1e-8, 1e-2), "weight_decay": decays}
OPTIMIZERS = {
    "SGD": {"momentum": momenta, "weight_decay": decays, "nesterov": flags},
    "Adam": adam,
    "AdamW": adam,
    "Adagrad": {"lr_decay": decays, "weight_decay": decays, "initial_accumulator_value": decays, "eps": one_of(1e-2)},
    "Adadelta": {"rho": one_of(0.9, 0.5), "eps": one_of(1e-6, 1e-2), "weight_decay": decays},
    "RMSprop": {
        "alpha": one_of(0.99, 0.9),
        "eps": one_of(1e-2),
        "momentum": momenta,
        "centered": flags,
        "weight_decay": decays,
    },
}
STEP, COSINE = ("StepLR", 7, 0.5), ("CosineAnnealingLR", 20)
schedules = one_of([], [STEP], [(*COSINE, 1e-3)], [STEP, COSINE], [("LambdaLR", lambda epoch: 2 / (3 + epoch))])


@pytest.mark.parametrize("name", OPTIMIZERS)
@given(st.data(), schedules, one_of(None, 2.0, 1.0, np.inf))
def test_fifty_steps(name, data, schedules, clip):
    options = data.draw(st.fixed_dictionaries({}, optional=OPTIMIZERS[name]))
    assume(options.get("momentum") or not options.get("nesterov"))
    x, y = np.sin(np.arange(24.0) ** 2).reshape(8, 3), np.arange(8) % 2
    make = lambda nn: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    mg.manual_seed(0)
    ours, theirs = make(nn).astype(float), make(torch.nn).double()
    theirs.load_state_dict({key: torch.tensor(value) for key, value in ours.state_dict().items()})
    for model, layers, steps, convert in [(ours, nn, optim, np.asarray), (theirs, torch.nn, torch.optim, torch.tensor)]:
        optimizer = getattr(steps, name)(model.parameters(), lr=0.01, **options)
        schedulers = [getattr(steps.lr_scheduler, kind)(optimizer, *rest) for kind, *rest in schedules]
        for step in range(50):
            model[0].bias.requires_grad = step >= 5  # So that its step count lags.
            optimizer.zero_grad()
            layers.CrossEntropyLoss()(model(convert(x)), convert(y)).backward()
            if clip:
                layers.utils.clip_grad_norm_(model.parameters(), 0.05, clip)
            optimizer.step()
            for scheduler in schedulers:
                scheduler.step()
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same(a, b)


def test_weights_go_to_pytorch_and_back_through_safetensors(tmp_path):
    import safetensors.numpy
    import safetensors.torch

    make = lambda nn: nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    ours, theirs, x, path = make(nn), make(torch.nn), np.random.default_rng(0).random((5, 1, 4, 4), "f"), tmp_path / "w"
    ours(x)
    safetensors.numpy.save_file(ours.state_dict(), path)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert_allclose(theirs.eval()(torch.tensor(x)).detach().numpy(), ours.eval()(x).numpy(), atol=1e-6)
    safetensors.torch.save_file(theirs.state_dict(), path)
    back = make(nn)
    back.load_state_dict(safetensors.numpy.load_file(path))
    np.testing.assert_equal(back.state_dict(), ours.state_dict())
