"""Attention on the Mosaic backend: our kernel for the forward pass, and cuDNN in bfloat16 for the backward pass."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels import jax_private
from pallas_kernels.blocks import SCALE_BLOCK, WHOLE

from .._quant import formats
from .._quant.qarray import QArray
from .xla_attention import Attended, Attention, AttentionGradients, Masks, rotation

WIDTHS = (64, 128)


def why_not(attention: Attention, q: Array, k: QArray, masks: Masks) -> str | None:
    """Why the kernel cannot take this call, on any device."""
    (_, queries, _, width), keys = q.shape, k.shape[1]
    given = [name for name, x in (*masks._asdict().items(), ("window", attention.window)) if x is not None]
    needs = {
        f"no {' or '.join(given).replace('_', ' ')}": given,
        f"bfloat16, not {q.dtype}": q.dtype != jnp.bfloat16,
        f"E4M3 or E5M2, not {k.format}": k.format not in formats.HOPPER_DTYPES,
        f"heads of 64 or 128, not {width}": width not in WIDTHS,
        f"multiples of 128 tokens, not {queries} and {keys}": (queries | keys) % SCALE_BLOCK,
        "as many keys as queries if it is causal": attention.causal and queries != keys,
        "only a positive scale": not attention.scale > 0,
    }
    return next((f"the attention kernel takes {need}" for need, is_unmet in needs.items() if is_unmet), None)


def forward(attention: Attention, q: Array, k: QArray, v: QArray, interpret: bool) -> Attended:
    from pallas_kernels.mosaic import attention as kernel

    queries, keys, values = (x.reshape(*x.shape[:2], -1) for x in (q, k.data, v.data))
    k_scale, v_scale = (x.scale[:, 0, :, 0] for x in (k, v))
    matrix = jnp.asarray(rotation(kernel.PIECE), jnp.bfloat16)
    inputs = kernel.Inputs(queries, keys, values.mT, k_scale * attention.scale, v_scale, matrix)
    results = kernel.attention(inputs, causal=attention.causal, interpret=interpret)
    narrow = QArray(results.q.reshape(q.shape), results.q_scale.mT[..., None], (1, 1, 1, WHOLE))
    return Attended(out=results.out.reshape(q.shape), logsumexp=results.logsumexp, q=narrow)


def backward(
    attention: Attention, attended: Attended, k: QArray, v: QArray, dy: Array, interpret: bool
) -> AttentionGradients:
    if interpret or not jax_private.has_cudnn():
        return attention.backward(attended, k, v, Masks(), dy)
    operands = [x.dequantize(jnp.bfloat16) for x in (attended.q, k, v)]
    results = attended.logsumexp, attended.out, dy
    dq, dk, dv = jax_private.cudnn_attention_gradients(operands, results, attention.scale, attention.causal)
    return dq, dk, dv, None
