"""Random MLPs: maybe a norm, one or two projections, an elementwise chain of them and of vectors, and a projection."""

import jax
import jax.numpy as jnp
import numpy as np

UNARY = [
    *(getattr(jax.nn, name) for name in ("silu", "gelu", "relu", "elu", "softplus", "mish", "hard_silu", "leaky_relu")),
    *(jnp.tanh, jnp.square, jnp.abs),
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: x * jax.lax.rsqrt(1 + x * x),
    lambda x: jnp.sqrt(1 + x**2),
    lambda x: jnp.clip(x, -1, 1),
]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda a, b: a / (1 + b * b)]


def random_mlp(seed, dtype, rows=(2, 12), d=32, f=48):
    """The function of `(dot, w, x)`, its weights, and its input."""
    random = np.random.default_rng(seed)

    def pick(options):
        return options[random.integers(len(options))]

    norm, is_gated = pick(["rms", "layer", None]), pick([False, True])
    others = [pick(["bias", "by_row", "scalar"]) for _ in range(2)]
    unary, binary = [pick(UNARY) for _ in range(2)], [pick(BINARY) for _ in range(3)]

    def mlp(dot, w, x):
        x, vectors = x.astype(jnp.float32), {"by_row": x[..., :1], "scalar": w["scalar"].astype(dtype)}
        vectors["bias"] = w["bias"].astype(dtype)[None, None]
        if norm:
            x = jax.nn.standardize(x) if norm == "layer" else x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True))
        x = (x * w["gain"][None, None]).astype(dtype)
        hidden = unary[0](binary[0](dot(x, w["up"]), vectors[others[0]]))
        hidden = binary[1](hidden, dot(x, w["gate"])) if is_gated else unary[1](hidden)
        return dot(binary[2](hidden, vectors[others[1]]), w["down"])

    shapes = {"gain": (d,), "bias": (f,), "scalar": (), "up": (d, f), "gate": (d, f), "down": (f, d)}
    w = {name: np.float32(random.normal(size=shape) / np.prod(shape[:-1]) ** 0.5) for name, shape in shapes.items()}
    return mlp, w, random.normal(size=(*rows, d)).astype(dtype)


def plain_dot(x, w):
    return x @ w.astype(x.dtype)


def both_passes(function, w, x):
    y, pull = jax.vjp(function, w, x)
    return y, *pull(x.astype(y.dtype))
