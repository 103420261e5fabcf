"""Layers and losses. Names, defaults and weight layouts follow PyTorch."""

from minigrad.nn import functional, init, utils
from minigrad.nn.activations import ELU, GELU, LeakyReLU, LogSoftmax, ReLU, Sigmoid, SiLU, Softmax, Softplus, Tanh
from minigrad.nn.attention import MultiheadAttention
from minigrad.nn.containers import Identity, ModuleDict, ModuleList
from minigrad.nn.convolution import AvgPool2d, Conv1d, Conv2d, MaxPool2d
from minigrad.nn.functional_call import functional_call
from minigrad.nn.layers import Dropout, Embedding, Flatten, Linear
from minigrad.nn.losses import BCELoss, BCEWithLogitsLoss, CrossEntropyLoss, HuberLoss, L1Loss, MSELoss, NLLLoss
from minigrad.nn.module import Buffer, Module, Parameter, Sequential
from minigrad.nn.normalization import BatchNorm1d, BatchNorm2d, LayerNorm
from minigrad.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "HuberLoss",
    "Identity",
    "L1Loss",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "Parameter",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "functional",
    "functional_call",
    "init",
    "utils",
]


def __getattr__(name: str) -> object:
    """What to use in place of PyTorch's names."""
    if name in ("ParameterList", "ParameterDict"):
        raise AttributeError(f"minigrad has no {name}: a Module finds what is in a plain list or dict.")
    raise AttributeError(f"module 'minigrad.nn' has no attribute {name!r}")
