import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax._core import overlap
from tests.fp8jax.passes import explicit_mesh
from tests.oracle import gaussian


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_a_tensor_parallel_gemm_in_pieces_gives_the_same_values(recipe, monkeypatch):
    def passes(x, up, down):
        def mlp(x, up, down):
            hidden = fp8jax.matmul(x, up, recipe=recipe, out_sharding=P(None, None, "tensor"))
            return fp8jax.matmul(hidden, down, recipe=recipe, out_sharding=P(None, "tensor"))

        y, pull = jax.vjp(mlp, x, up, down)
        return y, pull(y)

    results, collectives = [], []
    with jax.set_mesh(explicit_mesh(data=4, tensor=2)):
        shapes = {(2, 256, 1024): P(None, "tensor"), (1024, 256): P(None, "tensor"), (256, 1024): P("tensor")}
        arrays = [jax.device_put(gaussian(len(shape), *shape), spec) for shape, spec in shapes.items()]
        for least in (overlap.LEAST_ELEMENTS, 1):
            monkeypatch.setattr(overlap, "LEAST_ELEMENTS", least)
            jax.clear_caches()
            lowered = jax.jit(passes).lower(*arrays)
            collectives.append([lowered.as_text().count(f"stablehlo.{op}") for op in ("all_gather", "reduce_scatter")])
            results.append(lowered.compile()(*arrays))
    jax.clear_caches()
    assert all(cut > whole for whole, cut in zip(*collectives, strict=True))
    jax.tree.map(np.testing.assert_array_equal, *results)
