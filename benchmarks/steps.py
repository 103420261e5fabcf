"""One training step in each library, in its best form. Each function returns `step() -> loss`."""

from functools import partial
from itertools import pairwise

import numpy as np
from workloads import CHAIN_OPS


def _layers(nn, w):
    activation = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}[w.activation]
    layers = []
    for convolution in w.convolutions:
        layers += [nn.Conv2d(*convolution), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten()] if w.convolutions else []
    for inputs, outputs in pairwise(w.sizes):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*(layers if w.activate_last else layers[:-1]))


def training_step(optimizer, loss_of):
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def _pinn_loss(model, grad, x):
    u = model(x)
    (du,) = grad(u.sum(), x, create_graph=True)
    (ddu,) = grad(du.sum(), x, create_graph=True)
    return ((ddu + u) ** 2).mean()


def minigrad_parts(w, dtype="float32"):
    from minigrad import nn, optim

    model = _layers(nn, w).astype(dtype)
    model.load_state_dict(dict(zip(model.state_dict(), w.start()[0])))
    optimizer = (optim.Adam if w.optimizer == "adam" else optim.SGD)(model.parameters(), lr=w.lr)
    return model, nn.MSELoss() if w.loss == "mse" else nn.CrossEntropyLoss(), optimizer


def minigrad(w, backend=None):
    import minigrad as mg

    (model, criterion, optimizer), (_, x, y) = minigrad_parts(w), w.start()
    if w.loss == "pinn":
        loss_of = lambda x, y: _pinn_loss(model, mg.autograd.grad, mg.Tensor(x, requires_grad=True))
    else:
        loss_of = lambda x, y: criterion(model(x), y)
    step = training_step(optimizer, loss_of)
    return partial(mg.compile(step, backend=backend) if backend else step, x, y)


def pytorch(w, compiled=False):
    import torch

    weights, x, y = w.start()
    model = _layers(torch.nn, w)
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.from_numpy, weights))))
    if w.optimizer == "adam":
        optimizer = torch.optim.Adam(model.parameters(), lr=w.lr, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=w.lr, fused=True)
    criterion = torch.nn.MSELoss() if w.loss == "mse" else torch.nn.CrossEntropyLoss()
    if w.loss == "pinn":
        if compiled:
            return None  # torch.compile has no second derivatives.
        loss_of = lambda x, y: _pinn_loss(model, torch.autograd.grad, x.detach().requires_grad_())
    else:
        loss_of = lambda x, y: criterion(model(x), y)
    step = training_step(optimizer, torch.compile(loss_of) if compiled else loss_of)
    return partial(step, torch.from_numpy(x), torch.from_numpy(y))


def _functional_loss(xp, w, weights, x, y):
    """The fully connected part and its loss, for the libraries that mirror NumPy."""
    activate = {"relu": lambda h: xp.maximum(h, 0), "tanh": xp.tanh, "sigmoid": lambda h: 1 / (1 + xp.exp(-h))}
    for i in range(0, len(weights), 2):
        x = x @ weights[i].T + weights[i + 1]
        x = activate[w.activation](x) if w.activate_last or i + 2 < len(weights) else x
    if w.loss == "pinn":
        return x
    if w.loss == "mse":
        return xp.mean((x - y) ** 2)
    x = x - xp.max(x, axis=1, keepdims=True)
    return xp.mean(xp.log(xp.sum(xp.exp(x), axis=1)) - x[np.arange(len(y)), y])


def _functional_update(xp, w, state, grads):
    weights, means, squares, t = state
    if w.optimizer == "sgd":
        return [p - w.lr * g for p, g in zip(weights, grads)], means, squares, t
    t = t + 1
    means = [0.9 * m + 0.1 * g for m, g in zip(means, grads)]
    squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, grads)]
    rate, correction = w.lr / (1 - 0.9**t), 1 / (1 - 0.999**t)
    return (
        [p - rate * m / (xp.sqrt(v * correction) + 1e-8) for p, m, v in zip(weights, means, squares)],
        means,
        squares,
        t,
    )


def _functional_step(w, advance, convert=np.asarray):
    weights, x, y = w.start()
    moments = lambda: [convert(np.zeros_like(p)) for p in weights if w.optimizer == "adam"]
    state, x, y = ([convert(p) for p in weights], moments(), moments(), 0.0), convert(x), convert(y)

    def step():
        nonlocal state
        state, loss = advance(state, x, y)
        return loss

    return step


def jax_advance(w):
    import jax
    import jax.numpy as jnp

    def loss_of(weights, x, y):
        if w.loss == "pinn":
            u = lambda x: _functional_loss(jnp, w, weights, x, y)
            ddu = jax.grad(lambda x: jax.grad(lambda x: u(x).sum())(x).sum())(x)
            return jnp.mean((ddu + u(x)) ** 2)
        for i in range(len(w.convolutions)):
            x = jax.lax.conv(x, weights[2 * i], (1, 1), "VALID") + weights[2 * i + 1][:, None, None]
            x = jax.lax.reduce_window(jax.nn.relu(x), -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return _functional_loss(jnp, w, weights[2 * len(w.convolutions) :], x.reshape(len(x), -1), y)

    def advance(state, x, y):
        loss, grads = jax.value_and_grad(loss_of)(state[0], x, y)
        return _functional_update(jnp, w, state, grads), loss

    return advance


def jax_jit(w):
    import jax

    step = _functional_step(w, jax.jit(jax_advance(w), donate_argnums=0), jax.numpy.asarray)
    return lambda: step().block_until_ready()


def hips_autograd(w):
    import autograd
    import autograd.numpy as anp

    if w.convolutions or w.loss == "pinn":
        return None
    value_and_grad = autograd.value_and_grad(partial(_functional_loss, anp, w))

    def advance(state, x, y):
        loss, grads = value_and_grad(state[0], x, y)
        return _functional_update(np, w, state, grads), loss

    return _functional_step(w, advance)


def mygrad(w):
    import mygrad as my

    if w.convolutions or w.loss == "pinn":
        return None

    def advance(state, x, y):
        weights = [my.tensor(p, copy=False) for p in state[0]]
        loss = _functional_loss(my, w, weights, x, y)
        loss.backward()
        return _functional_update(np, w, state, [p.grad for p in weights]), loss

    return _functional_step(w, advance)


STEPS = {
    "minigrad": minigrad,
    "PyTorch": pytorch,
    "MyGrad": mygrad,
    "HIPS autograd": hips_autograd,
    "mg.compile, NumPy": partial(minigrad, backend="numpy"),
    "mg.compile, llvm": partial(minigrad, backend="llvm"),
    "jax.jit": jax_jit,
    "torch.compile": partial(pytorch, compiled=True),
}


def chain(library):
    """A long run of scalar ops and its backward pass. Returns the gradient."""

    def product(y):
        for _ in range(CHAIN_OPS):
            y = y * 1.0001
        return y

    if library == "HIPS autograd":
        import autograd

        return partial(autograd.grad(product), np.float32(1))
    if library == "minigrad":
        from minigrad import Tensor

        leaf = partial(Tensor, np.float32(1), requires_grad=True)
    elif library == "PyTorch":
        import torch

        leaf = partial(torch.tensor, 1.0, requires_grad=True)
    else:
        return None  # MyGrad's backward pass recurses, and the compilers would fold the chain away.

    def step():
        x = leaf()
        product(x).backward()
        return x.grad

    return step
