"""Inspects a loss's reducers. Those that are a sum over a count can be split across chunks and ranks."""

from typing import Any

from pytorch_metric_learning import losses, reducers

from .catalog import Loss

Reducer = Any  # pml ships no type information

ADDITIVE_REDUCERS = (
    reducers.AvgNonZeroReducer,
    reducers.ClassWeightedReducer,
    reducers.DivisorReducer,
    reducers.MeanReducer,
    reducers.SumReducer,
    reducers.ThresholdReducer,
)


def reducers_of(loss: Loss, name: str) -> list[Reducer]:
    """A sub-loss's reducer, and those inside it if it is a PerAnchorReducer."""
    reducer = loss.reducer
    while type(reducer) is reducers.MultipleReducers:
        by_name = reducer.reducers  # a ModuleDict, which has no get()
        reducer = by_name[name] if name in by_name else reducer.default_reducer  # noqa: SIM401
    chain = [reducer]
    while type(chain[-1]) is reducers.PerAnchorReducer:
        chain.append(chain[-1].reducer)
    return chain


def sub_losses(loss: Loss) -> dict[str, type]:
    """The type of each sub-loss's innermost reducer. The embedding regularizer is evaluated separately."""
    result = {}
    for name in loss.sub_loss_names():
        if name != "embedding_reg_loss":
            innermost = type(reducers_of(loss, name)[-1])
            result[name] = reducers.MeanReducer if is_constant(loss, name) else innermost
    return result


def reduces_per_anchor(loss: Loss) -> bool:
    return any(isinstance(module, reducers.PerAnchorReducer) for module in loss.modules())


def is_constant(loss: Loss, name: str) -> bool:
    """Whether that sub-loss is one number that depends on no row."""
    is_scalar_beta = isinstance(loss, losses.MarginLoss) and name == "beta_reg_loss" and len(loss.beta) == 1
    return is_scalar_beta or name == "weight_reg_loss"
