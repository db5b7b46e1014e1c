"""Policies for `jax.checkpoint` that know the residuals of our ops."""

from collections.abc import Callable

import jax

from .._core.gemm import gemm_p
from .._core.linear import FP8_RESIDUAL

_KEPT = {"gemms": (FP8_RESIDUAL, "attention"), "fp8": (FP8_RESIDUAL,), "full": ()}


def remat_policy(name: str) -> Callable[..., bool]:
    """A policy for `jax.checkpoint`, `nnx.remat` or `nn.remat`.

    Args:
        name: "gemms" recomputes no GEMM of ours, nor anything tagged `checkpoint_name(x, "attention")`. "fp8" keeps
            only the FP8 copies of operands. "full" keeps nothing.
    """
    if name not in _KEPT:
        raise ValueError(f"Unknown remat policy {name!r}. Use one of {', '.join(_KEPT)}.")
    by_name = jax.checkpoint_policies.save_only_these_names(*_KEPT[name])
    if name != "gemms":
        return by_name
    return jax.checkpoint_policies.save_from_both_policies(by_name, lambda primitive, *_, **__: primitive is gemm_p)
