"""Optimizers and learning-rate schedules. Names and defaults follow PyTorch."""

from minigrad.optim import lr_scheduler
from minigrad.optim.minimizing import minimize
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.optimizers import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler", "minimize"]
