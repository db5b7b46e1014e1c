"""cuDNN's packed layout. Without a GPU, a stand-in reads the offsets that JAX would hand to cuDNN."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn.fused_attention_stablehlo import _fix_seqlen_offsets

from fp8jax._backends.child import Child
from fp8jax_train.data.marks import Span, most_documents
from fp8jax_train.models.layers import attention
from fp8jax_train.models.layers.packed_attention import packed_attention
from fp8jax_train.run import packing
from fp8jax_train.run.loop import train
from pallas_kernels import jax_private
from tests.train import small


def stand_in(q, k, v, lengths, starts, scale, window):
    """All rows are one run of tokens, in which slot i has `lengths[i]` tokens from `offsets[i]`."""
    lengths, _, offsets, _ = (x.ravel() for x in _fix_seqlen_offsets(lengths, lengths, starts, starts, q, k))
    first, token = offsets[: len(lengths), None] // (q.shape[2] * q.shape[3]), jnp.arange(q.shape[0] * q.shape[1])[None]
    inside = (first <= token) & (token < first + lengths[:, None])
    flat = (x.reshape(1, -1, *x.shape[2:]) for x in (q, k, v))
    mask, window = (inside.T @ inside)[None, None], window and (window - 1, 0)
    y = jax.nn.dot_product_attention(*flat, mask=mask, scale=scale, is_causal=True, local_window_size=window)
    return jnp.where(inside.any(0)[None, :, None, None], y, jnp.nan).reshape(q.shape)


def against_a_mask(length, dtype, window, slots):
    random = np.random.default_rng(0)
    documents = np.cumsum(random.random((3, length)) < np.array([[0], [3], [8]]) / length, 1, np.int32) + 5
    dy, *operands = (jnp.asarray(random.normal(size=(3, length, heads, 64)), dtype) for heads in (4, 4, 2, 2))

    @jax.jit
    def both(dy, *operands):
        packed = jax.vjp(lambda *x: packed_attention(*x, documents, window, None, slots), *operands)
        masked = jax.vjp(lambda *x: attention._attention(*x, documents, window), *operands)
        return [(y, *pull(dy)) for y, pull in (packed, masked)]

    return [np.concatenate([np.float32(x).ravel() for x in side]) for side in both(dy, *operands)]


@pytest.mark.parametrize("window", [None, 3])
def test_it_gives_the_values_and_gradients_of_a_mask(monkeypatch, window):
    monkeypatch.setattr(jax_private, "cudnn_packed_attention", stand_in)
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_allclose(*against_a_mask(24, jnp.float32, window, slots=16), atol=1e-5)
        assert np.isnan(against_a_mask(24, jnp.float32, window, slots=2)[0]).any()


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 100])
def test_cudnn_gives_them_too(window):
    packed, masked = against_a_mask(1024, jnp.bfloat16, window, slots=16)
    assert np.linalg.norm(packed - masked) < 0.02 * np.linalg.norm(masked)


@pytest.mark.parametrize("seed", range(5))
def test_no_window_has_more_documents_than_the_bound(seed, monkeypatch):
    monkeypatch.setattr("fp8jax_train.data.marks._AT_ONCE", 7)
    starts = np.random.default_rng(seed).random(300) < 0.2
    spans = [(at, Span(None, bool(start), at % 3 > 0)) for at, start in enumerate(starts)]
    marks = np.frombuffer(b"".join(span.mark(at) for at, span in spans), "<i8")
    most = max(len(set(np.cumsum(starts[at : at + 20]))) for at in range(280))
    assert most <= most_documents(marks, 20) <= most + 1


@pytest.mark.usefixtures("quick_compiles")
def test_a_run_takes_it_only_if_it_wins_and_then_has_the_same_losses(tmp_path, monkeypatch, capsys):
    lines = (json.dumps({"text": "to be or not"[: 3 + index % 9]}) for index in range(400))
    (tmp_path / "texts.jsonl").write_text("\n".join(lines))
    keys = ("steps=3", "data.mask_documents=true", f"data.path={tmp_path / 'texts.jsonl'}", "precision.recipe=bf16")
    monkeypatch.setattr(jax_private, "cudnn_packed_attention", stand_in)
    monkeypatch.setattr(packing, "has_packed_layout", lambda *_: True)
    monkeypatch.setattr(packing, "cudnn_attention", attention._attention)
    monkeypatch.setattr(Child, "call", lambda _, function: function())
    for name, seconds, said in (("mask", 2, "takes 2.00× the mask's time"), ("packed", 0.5, "skips the masked blocks")):
        monkeypatch.setattr(packing, "seconds_each", lambda _, seconds=seconds: {True: seconds, False: 1})
        train(small.config(*keys, "model.dtype=fp32", f"out_dir={tmp_path / name}"))
        assert said in capsys.readouterr().out
    masked, packed = (np.array(small.losses(tmp_path / name)[-1]) for name in ("mask", "packed"))
    np.testing.assert_allclose(packed, masked, rtol=1e-4)


def test_a_layout_that_gives_other_values_is_not_used(monkeypatch):
    monkeypatch.setattr(jax_private, "cudnn_packed_attention", lambda q, *_: q)
    monkeypatch.setattr(packing, "cudnn_attention", attention._attention)
    assert (
        "other values"
        in packing.Probe(np.arange(8)[None] // 4, heads=2, kv_heads=1, width=8, window=None, slots=2).obstacle()
    )
