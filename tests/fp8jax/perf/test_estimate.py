import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import fp8jax
from benchmarks import rates
from fp8jax._gpus.speedup import gains_from_fp8, speedup_over_bf16
from fp8jax._perf.program import program_of
from pallas_kernels import cost, h100
from pallas_kernels.gpus import H100_RATES
from tests.pallas_kernels.backends import on_an_h100

N = 4096
X = jax.ShapeDtypeStruct((N, N), jnp.bfloat16)
REPORT = json.loads(rates.REPORT.read_bytes())["works"]


def flops(estimate):
    return {name: round(kind.flops / (2 * N**3), 3) for name, kind in estimate.kinds.items() if kind.flops}


@on_an_h100
def test_a_bf16_gemm_takes_the_time_that_was_measured():
    estimate = fp8jax.estimate(jnp.inner, X, X)
    assert estimate.seconds == pytest.approx(REPORT["gemm, square 4096"]["seconds"]["bf16"], rel=0.08)
    assert (flops(estimate), estimate.unmeasured_share, estimate.untimed) == ({"bf16": 1}, 0, ())
    assert 0 <= estimate.peak_bytes - 3 * 2 * N * N <= 2**25  # cuBLAS has a workspace
    assert "bf16" in repr(estimate).splitlines()[1]
    faster = fp8jax.estimate(jnp.inner, X, X, target=" B200")
    assert (faster.seconds < estimate.seconds / 2, faster.unmeasured_share) == (True, 1)


@on_an_h100
def test_a_layer_on_a_mesh_of_cpus_is_estimated_for_one_of_as_many_gpus():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu"))
    layer = nnx.eval_shape(lambda: fp8jax.nnx.Linear(N, N, use_bias=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((2 * N, N), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("data")))

    def passes(layer, x, note):
        y, pull = jax.vjp(lambda layer, x: layer(x), layer, x)
        return pull(y), note

    estimate = fp8jax.estimate(passes, layer, x, note="not an array")
    assert estimate.kinds["waiting for NVLink"].bytes == pytest.approx(4 * N * N, rel=0.01)  # the gradient's sum
    assert flops(estimate) == {"fast": 2, "promoted": 1}
    # Each is read once, and written in both orientations. The weight is float32.
    assert estimate.kinds["cast"].bytes == pytest.approx((4 + 6 + 4) * N * N, rel=0.01)


@on_an_h100
def test_loops_count_their_trips_and_donation_its_memory():
    def scanned(x, stack):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]

    stack = jax.ShapeDtypeStruct((5, N, N), jnp.bfloat16)
    assert flops(fp8jax.estimate(scanned, X, stack)) == {"bf16": 5}
    kept, donated = (fp8jax.estimate(jax.jit(jnp.tanh, donate_argnums=of), X) for of in ((), 0))
    assert (kept.peak_bytes, donated.peak_bytes, kept.kinds["xla"].bytes) == (4 * N * N, 2 * N * N, 4 * N * N)


@on_an_h100
@pytest.mark.parametrize(
    ("fn", "named"),
    [
        (lambda x: lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x), "loop .* has no fixed length"),
        (lambda x: lax.cond(x[0, 0] < 9, lambda: x @ x, lambda: x), "branch .* slowest"),
        (lambda x: jnp.fft.fft((x @ x).astype(jnp.complex64)), "fft counts only as a pass"),
    ],
)
def test_what_it_cannot_time_is_named(fn, named):
    with pytest.warns(UserWarning, match=named):
        estimate = fp8jax.estimate(fn, X)
    assert flops(estimate) == {"bf16": 1}
    assert "Not timed: " in repr(estimate)


@on_an_h100
def test_experts_count_their_rows_and_not_their_buffers_at_a_rate_that_is_marked():
    w = jax.ShapeDtypeStruct((8, N, N), jnp.bfloat16)
    estimate = fp8jax.estimate(lambda x, w, sizes: fp8jax.ragged_dot(x, w, sizes), X, w, jnp.full(8, N // 8))
    assert flops(estimate) == {"grouped": (N + 8 * 64) / N}  # On average, half of each group's last tile is padding.
    assert estimate.unmeasured_share == pytest.approx(estimate.kinds["grouped"].seconds / estimate.seconds)


@on_an_h100
def test_it_needs_no_environment_variable():
    program = "import fp8jax, jax.numpy as jnp; print(fp8jax.estimate(jnp.tanh, jnp.ones(8)))"
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "Estimated for one H100" in done.stdout, done.stderr


def test_attention_and_convolutions_count_their_flops():
    shape = {"dimensions": ["2", "8", "1024", "1024"]}
    config = {"cudnn_fmha_backend_config": {"intermediate_tensor_shape": shape, "mask_type": "CAUSAL"}}
    text = f"""ENTRY %main () -> f32[] {{
  %q = bf16[2,1024,8,64]{{3,2,1,0}} parameter(0)
  %x = bf16[4,16,16,32]{{3,2,1,0}} parameter(1)
  %dy = bf16[4,16,16,48]{{3,2,1,0}} parameter(2)
  %a = (bf16[2,8,1024,64], u8[0]) custom-call(%q, %q, %q), custom_call_target="__cudnn$fmhaSoftmax", \
backend_config={json.dumps(config)}
  %dw = (bf16[48,3,3,32], u8[0]) custom-call(%x, %dy), dim_labels=b01f_o01i->b01f, \
custom_call_target="__cudnn$convBackwardFilter"
  %other = f32[8] custom-call(%x), custom_call_target="their_kernel"
}}"""
    program = program_of(text)
    assert {work.kind: work.flops for work in program.launches} == {
        "attention": 2 * (2 * 2 * 8 * 1024 * 1024 * 64) / 2,
        "convolution": 2 * (4 * 16 * 16) * (3 * 3 * 32) * 48,
        "xla": 0,
    }
    assert "their_kernel" in next(iter(program.untimed))


def test_mistakes(monkeypatch):
    with pytest.raises(ValueError, match="Use one of h100"):
        fp8jax.estimate(jnp.tanh, X, target="a100")
    monkeypatch.setattr(h100, "available", lambda: False)
    monkeypatch.setattr(h100, "_devices", h100._devices.__wrapped__)
    with pytest.raises(RuntimeError, match="pip install"):
        fp8jax.estimate(jnp.tanh, X)


def test_the_stored_rates_are_those_that_fit_the_report():
    timings, _ = rates.timings_of(REPORT)
    for name, rate in rates.fitted(timings).items():
        assert (rate.value, rate.measured) == (
            pytest.approx(H100_RATES[name].value, rel=0.01),
            H100_RATES[name].measured,
        )
        assert rate.source


def test_a_fit_recovers_a_rate_and_marks_it_measured():
    truth = H100_RATES | {"split": H100_RATES["split"]._replace(value=1e15)}
    programs = [{cost.Work(kind="split", flops=size): 1} for size in (1e10, 1e11, 1e12)]
    fitted = rates.fitted([rates.Timing("gemm", "split", cost.total_seconds(of, truth), of) for of in programs])
    assert (fitted["split"].value, fitted["split"].measured) == (pytest.approx(1e15, rel=1e-3), True)
    assert fitted["grouped"] == H100_RATES["grouped"]


def test_a_layers_gain_follows_the_measured_one_and_no_loser_counts_as_a_gain():
    as_measured = fp8jax.CurrentScaling(fast_accumulation="forward")
    for work in (work for name, work in REPORT.items() if name.startswith("linear")):
        measured = work["seconds"]["bf16"] / work["seconds"]["current"]
        assert speedup_over_bf16(*work["shape"], recipe=as_measured) == pytest.approx(measured, rel=0.1)
        assert gains_from_fp8(*work["shape"]) == (measured > 1)
