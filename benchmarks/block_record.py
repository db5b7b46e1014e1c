"""What one source tree compiles a Llama 3 8B block to: `python -m benchmarks.block_record TREE RECIPE OUT.json`.

It is one side of `kernel_diff`. `TREE` may be any release, so only the public API and `pallas_kernels.h100` are used.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

BATCH, SEQUENCE, WIDTH, HEADS, KV_HEADS, HEAD_WIDTH, MLP_WIDTH = 4, 4096, 4096, 32, 8, 128, 14336


def lowered_block(recipe: str) -> Any:
    """Forward and backward, with cuDNN's attention where it compiles with no GPU, and with none elsewhere."""
    import jax
    import jax.numpy as jnp
    from flax import nnx

    import fp8jax
    from pallas_kernels import h100

    class Block(nnx.Module):
        def __init__(self) -> None:
            options: dict[str, Any] = {"recipe": recipe, "dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
            self.qkv = fp8jax.nnx.RMSNormLinear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_WIDTH, **options)
            self.out = fp8jax.nnx.Linear(WIDTH, WIDTH, use_bias=False, **options)
            self.mlp = fp8jax.nnx.SwiGLU(WIDTH, MLP_WIDTH, norm=True, **options)

        def __call__(self, x: jax.Array) -> jax.Array:
            heads = self.qkv(x).reshape(BATCH, SEQUENCE, -1, HEAD_WIDTH)
            q, k, v = jnp.split(heads, [HEADS, HEADS + KV_HEADS], axis=2)
            x += self.out(attend(q, k, v).reshape(x.shape))
            return x + self.mlp(x)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        if jax.__version_info__ >= (0, 12):
            return q
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")

    graph, weights = nnx.split(nnx.eval_shape(Block))

    def both_passes(weights: Any, x: jax.Array, dy: jax.Array) -> Any:
        y, pull = jax.vjp(lambda weights, x: nnx.merge(graph, weights)(x), weights, x)
        # In a model the cotangent comes long after the result, so no kernel can serve both passes.
        return y, pull(jax.lax.optimization_barrier((y, dy))[1])

    x = jax.ShapeDtypeStruct((BATCH, SEQUENCE, WIDTH), jnp.bfloat16)
    return h100.lower(both_passes, weights, x, x)


def instructions(sass: str) -> list[str]:
    """Without addresses, and without the numbers of registers and labels."""
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", sass)
    return [re.sub(r"\b(U?R|U?P|B)\d+\b|(\.L_x_)\d+|\.reuse|`\([^.].*\)", r"\1\2", line) for line in found]


class _KeepsText:
    """Lets one compile give both the binaries and the HLO."""

    def __init__(self, lowered: Any) -> None:
        self.lowered, self.text = lowered, ""

    def compile(self, options: dict[str, Any]) -> None:
        self.text = self.lowered.compile(options | {"xla_gpu_enable_triton_gemm": False}).as_text()


def record(recipe: str) -> dict[str, Any]:
    import jax

    from pallas_kernels import h100

    block: Any = _KeepsText(lowered_block(recipe))
    sass = [(re.sub(r"_mosaic_gpu.*", "", binary.name), instructions(binary.sass)) for binary in h100.binaries(block)]
    return {"jax": jax.__version__, "sass": sorted(sass), "hlo": block.text}


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    found = record(sys.argv[2])
    if not Path(sys.modules["fp8jax"].__path__[0]).is_relative_to(sys.argv[1]):
        sys.exit(f"{sys.argv[1]} holds no fp8jax.")
    Path(sys.argv[3]).write_text(json.dumps(found))
