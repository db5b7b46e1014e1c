import collections
import dataclasses
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax.checkpoint import CheckpointError, Checkpoints, StorageError

FIXTURE = Path(__file__).parent / "checkpoint_format_1"


def weights(seed, size=64):
    return {"w": jax.random.normal(jax.random.key(seed), (size, size))}


def layers(recipe, count=2, seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.List([fp8jax.nnx.Linear(4, 4, recipe=recipe, rngs=rngs) for _ in range(count)])


@jax.jit
def observe(state, amax):
    def loss(state):
        return fp8jax.matmul(jnp.full((2, 2), amax), jnp.ones((2, 2)), state=state).sum()

    return fp8jax.update_state(state, jax.grad(loss)(state))


def saved(folder, *models, **options):
    with Checkpoints(folder, **options) as checkpoints:
        for step, model in enumerate(models, 1):
            checkpoints.save(step, model)
    return checkpoints


def test_every_kind_of_leaf_comes_back(tmp_path):
    def tree(seed):
        x = weights(seed, 4)["w"]
        kinds = {"bf16": x.astype(jnp.bfloat16), "fp8": x.astype(fp8jax.E4M3), "mask": x > 0, "host": np.asarray(x)}
        return kinds | {"count": seed, "key": jax.random.key(seed), "nested": [x, (x[:0],)]}

    optimizer = optax.adam(1.0).update(weights(1), optax.adam(1.0).init(weights(1)))[1]
    with Checkpoints(tmp_path / "dossier é") as checkpoints:
        checkpoints.save(7, tree(1), optimizer, data={"position": 3}, config={"name": "é"})
        restored = checkpoints.restore(tree(2), jax.eval_shape(lambda: optimizer))
    expected = tree(1)
    assert restored.model.pop("key") == expected.pop("key")
    chex.assert_trees_all_equal((restored.model, restored.optimizer), (expected, optimizer), strict=True)
    assert (restored.step, restored.data, restored.config, restored.extra) == (7, {"position": 3}, {"name": "é"}, None)


def test_arrays_may_be_donated_as_soon_as_save_returns(tmp_path):
    model = weights(0, 512)
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model)
        model = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(model)
        chex.assert_trees_all_equal(checkpoints.restore(model).model, weights(0, 512))


def test_only_the_newest_are_kept_and_none_is_overwritten(tmp_path):
    checkpoints = saved(tmp_path, *map(weights, range(4)), keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["3", "4"]
    with pytest.raises(CheckpointError, match="already there"):
        checkpoints.save(4, weights(9))
    with pytest.raises(CheckpointError, match=r"no checkpoint of step 1. Saved steps: \[3, 4\]"):
        checkpoints.restore(weights(9), step=1)
    chex.assert_trees_all_equal(checkpoints.restore(weights(9), step=3).model, weights(2))


def test_restores_on_another_mesh(tmp_path):
    def sharding(shape, spec):
        return NamedSharding(jax.make_mesh(shape, ("a", "b"), devices=jax.devices("cpu")[: np.prod(shape)]), spec)

    checkpoints = saved(tmp_path, jax.device_put(weights(0), sharding((4, 2), P("a", "b"))))
    wanted = sharding((1, 2), P("b"))
    restored = checkpoints.restore({"w": jax.ShapeDtypeStruct((64, 64), jnp.float32, sharding=wanted)}).model
    assert restored["w"].sharding.is_equivalent_to(wanted, 2)
    np.testing.assert_array_equal(restored["w"], weights(0)["w"])


@pytest.mark.parametrize(("before", "after", "notice"), [("bf16", "delayed", "fresh"), ("delayed", "bf16", "dropped")])
def test_between_bf16_and_fp8(tmp_path, caplog, before, after, notice):
    restored = saved(tmp_path, layers(before)).restore(layers(after, seed=1)).model
    chex.assert_trees_all_equal(restored, layers(after))
    assert notice in caplog.text


@pytest.mark.parametrize("length", [4, 16, 64])
def test_the_newest_history_survives_in_order(tmp_path, length):
    state = fp8jax.init_state(fp8jax.DelayedScaling(history_len=16))
    for exponent in range(20):
        state = observe(state, 1.5 * 2.0**exponent)
    template = fp8jax.init_state(fp8jax.DelayedScaling(history_len=length, interval=2))
    restored = saved(tmp_path, state).restore(template).model
    expected = ([2.0**exponent for exponent in range(20, 4, -1)] + [0] * 48)[:length]
    assert restored.amax_history[0].tolist() == expected
    assert observe(restored, 1.0).amax_history[0].tolist() == expected  # The model's interval holds, not the saved one.


def test_the_wrong_model_is_named_and_nothing_is_moved(tmp_path):
    checkpoints = saved(tmp_path, layers("current", 12), layers("current", 12))
    with pytest.raises(CheckpointError, match=r"lacks the weights 12/bias, 12/kernel, .* and 2 more"):
        checkpoints.restore(layers("current", 16))
    with pytest.raises(CheckpointError, match="no place for its weights 11/bias"):
        checkpoints.restore(layers("current", 11))
    with pytest.raises(CheckpointError, match="lacks the optimizer state w"):
        checkpoints.restore(layers("current", 12), weights(0))
    assert checkpoints.steps() == [1, 2]


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(folder):
    content = bytearray(largest_file(folder).read_bytes())
    content[len(content) // 2] ^= 4
    largest_file(folder).write_bytes(content)


DAMAGE = {
    "bit": flip_a_bit,
    "truncated": lambda folder: largest_file(folder).write_bytes(b"x"),
    "item": lambda folder: shutil.rmtree(folder / "weights"),
    "index": lambda folder: (folder / "format" / "metadata").write_text("{"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_for_good(tmp_path, caplog, kind):
    def noise(seed):  # It does not compress, so the file holds its very bits.
        return {"w": jax.random.bits(jax.random.key(seed), (64, 64))}

    checkpoints = saved(tmp_path, noise(1), noise(2), keep=2)
    DAMAGE[kind](tmp_path / "2")
    restored = checkpoints.restore(noise(0))
    assert restored.step == 1
    chex.assert_trees_all_equal(restored.model, noise(1))
    assert "step 2 is damaged" in caplog.text
    with checkpoints:
        for step in (2, 3, 4):
            checkpoints.save(step, noise(step))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2.damaged-1", "3", "4"]


@pytest.mark.parametrize("content", [None, b"", b"\xffx"], ids=["deleted", "emptied", "overwritten"])
def test_damage_to_any_one_file_gives_a_whole_checkpoint(tmp_path, content):
    saved(whole := tmp_path / "whole", weights(1), weights(2))
    for index, file in enumerate(path for path in sorted((whole / "2").rglob("*")) if path.is_file()):
        damaged = shutil.copytree(whole, tmp_path / str(index)) / file.relative_to(whole)
        damaged.unlink() if content is None else damaged.write_bytes(content)
        restored = Checkpoints(tmp_path / str(index)).restore(weights(0))
        chex.assert_trees_all_equal(restored.model, weights(restored.step))


@pytest.mark.parametrize("name", ["format/metadata", "weights/manifest.ocdbt", "weights/ocdbt.process_0/d", ".."])
def test_a_file_system_that_fails_sets_nothing_aside(tmp_path, name):
    checkpoints = saved(tmp_path / "run", weights(1), weights(2))
    path = (tmp_path / "run" / "2" / name).resolve()
    path.rename(tmp_path / "away")
    path.symlink_to(path)  # Opening it fails with ELOOP, as a network file system's does with EIO.
    with pytest.raises(StorageError):
        checkpoints.restore(weights(0))
    path.unlink()
    (tmp_path / "away").rename(path)
    assert checkpoints.restore(weights(0)).step == 2


def test_a_lone_damaged_checkpoint_and_a_newer_format_are_errors(tmp_path):
    checkpoints = saved(tmp_path, weights(1))
    flip_a_bit(tmp_path / "1")
    with pytest.raises(CheckpointError, match="no whole one"):
        checkpoints.restore(weights(0))
    (tmp_path / "1" / "format" / "metadata").write_text(json.dumps({"version": 3}))
    with pytest.raises(CheckpointError, match="has format 3"):
        checkpoints.restore(weights(0))
    assert checkpoints.steps() == [1]


@pytest.mark.parametrize("room", [0, 4096])
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, capsys, room):
    checkpoints, model = saved(tmp_path, weights(1), keep=1), weights(2)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # The kernel now fails every write past this size.
    try:
        with pytest.raises(CheckpointError, match=r"File too large\. The checkpoint of step 1 is whole"), checkpoints:
            checkpoints.save(2, model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    chex.assert_trees_all_equal(checkpoints.restore(model).model, weights(1))
    with checkpoints:
        checkpoints.save(2, model)
    assert [path.name for path in tmp_path.iterdir()] == ["2"]


def test_format_1_still_restores():
    template = {"kernel": jnp.zeros((2, 3)), "state": fp8jax.init_state(fp8jax.DelayedScaling(history_len=4))}
    restored = Checkpoints(FIXTURE).restore(template, {"mu": jnp.zeros(2, jnp.bfloat16)})
    assert restored.model["kernel"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert restored.model["state"].amax_history.tolist() == [[128, 4, 0, 0], [2, 2, 0, 0], [2, 2, 0, 0]]
    assert restored.optimizer["mu"].tolist() == [0.5, -2]
    notes = dataclasses.astuple(dataclasses.replace(restored, model=None, optimizer=None))
    assert notes == (2, None, None, {"batches": 2}, {"seed": 0}, {"note": "format 1"})


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("scale", "first_moment"), [(0.25, [0.75, -1.5]), (-0.25, [0.75 * 4, -1.5 * 2])], ids=["moment", "ratio"]
)
def test_fp8_moments_of_format_1_keep_their_values(tmp_path, scale, first_moment, is_sharded):
    mu, nu = jnp.array([3, -6], fp8jax.E4M3), jnp.array([256, 64], fp8jax.E4M3)  # The second moment is 16 and 4.
    fields = {"mu": mu, "nu": nu, "mu_scale": jnp.array([scale]), "nu_top": jnp.int8([4]), "nu_stretch": jnp.int8([0])}
    state = collections.namedtuple("State", ["count", *fields])(
        jnp.int32(100), *({"w": jnp.stack([array] * 2)} for array in fields.values())
    )
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {}, (state,))
    header = tmp_path / "1" / "format" / "metadata"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 1}))
    tx = fp8jax.optim.scale_by_adam(b1=0.5, b2=0.5, eps=0.0, moments="fp8")
    mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2]) if is_sharded else None
    with jax.set_mesh(mesh):
        zeros = {"w": jnp.zeros((2, 2), out_sharding=P("a") if is_sharded else None)}
        template = jax.jit(tx.init)(zeros)
    (restored,) = checkpoints.restore({}, (template,)).optimizer
    assert jax.tree.map(jax.typeof, restored) == jax.tree.map(jax.typeof, template)
    with jax.set_mesh(mesh):
        directions = jax.jit(tx.update)(zeros, restored)[0]["w"]
    # With no gradient, both moments are halved.
    np.testing.assert_allclose(directions, [np.divide(first_moment, 2) / np.sqrt([8, 2])] * 2, rtol=1e-5)


def test_a_step_that_would_not_be_kept_is_refused(tmp_path):
    with Checkpoints(tmp_path, keep=2) as checkpoints:
        for step in (300, 400, 350):
            checkpoints.save(step, weights(step))
        with pytest.raises(CheckpointError, match=r"deleted at once.*\[350, 400\]"):
            checkpoints.save(100, weights(0))
    assert checkpoints.steps() == [350, 400]


def test_other_files_stay_and_what_a_crash_left_goes(tmp_path):
    for folder in ("notes", "007", "1.orbax-checkpoint-tmp", "0.deleting", "old.deleting/0"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "9").write_text("mine")
    checkpoints = saved(tmp_path, weights(0), weights(1), keep=1)
    with pytest.raises(CheckpointError, match="already there"):
        checkpoints.save(9, weights(0))
    assert (checkpoints.steps(), sorted(path.name for path in tmp_path.iterdir())) == ([2], ["007", "2", "9", "notes"])


def test_any_keys_come_back_unless_two_have_one_name(tmp_path):
    names = ["a", "a/0", "a.b", "a/b", "..", "../up", "/", "é ü", "A", "0"]
    tree = {name: np.full(2, index) for index, name in enumerate(names)}
    chex.assert_trees_all_equal(saved(tmp_path, tree).restore(jax.tree.map(np.zeros_like, tree)).model, tree)
    for bad, cause in (({"a/b": 1.0, "a": {"b": 2.0}}, "both be named a/b"), ({"name": "llama"}, "name is a str")):
        with pytest.raises(CheckpointError, match=cause):
            Checkpoints(tmp_path).save(2, bad)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_narrower_dtype_may_round_but_not_lose_a_value(tmp_path, xp):
    values = {"big": [1.0, 500.0, 70000.0], "half": [0.5], "minus": [-1], "many": [300], "turn": [1j]}
    tree = {name: jnp.array(value) for name, value in values.items()}
    checkpoints = saved(tmp_path, tree)

    def restored(name, dtype):
        return checkpoints.restore(tree | {name: xp.zeros(tree[name].shape, dtype)}).model[name].tolist()

    assert (restored("big", jnp.bfloat16), restored("many", "int16")) == ([1, 500, 70144], [300])
    lossy = {"big": (fp8jax.E4M3, "float16"), "half": ("int32",), "minus": ("uint32",), "many": ("int8", "bool")}
    for name, dtypes in (lossy | {"turn": ("float32",)}).items():
        for dtype in dtypes:
            with pytest.raises(CheckpointError, match=f"{name} was saved as .* cannot hold"):
                restored(name, dtype)


@pytest.mark.parametrize("url", ["examplefs://bucket/run", Path("example+fs://bucket")])
def test_a_url_is_refused(url):
    with pytest.raises(CheckpointError, match="is a URL"):
        Checkpoints(url)


@pytest.mark.parametrize(("limit", "pinned"), [(2**14, None), (2**14 - 1, False)])
def test_state_too_large_for_pinned_memory_is_copied_without_it(tmp_path, monkeypatch, limit, pinned):
    seen, init = [], ocp.PyTreeCheckpointHandler.__init__
    monkeypatch.setattr(fp8jax.checkpoint, "_PINNED_BYTES", limit)
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "__init__", lambda *a, **kw: seen.append(kw) or init(*a, **kw))
    saved(tmp_path, weights(0))
    assert {options["enable_pinned_host_transfer"] for options in seen} == {pinned}


def test_lazy_weights_are_read_by_the_layer_and_still_checked(tmp_path):
    weights = {"stack": jnp.arange(3 * 2**19, dtype=jnp.float32).reshape(3, 2**9, -1), "a/b": jnp.ones(3, jnp.bfloat16)}
    with Checkpoints(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, jax.tree.map(lambda x, step=step: step * x, weights))
    max((path for path in (tmp_path / "2/weights").rglob("*") if path.is_file()), key=os.path.getsize).unlink()
    restored = Checkpoints(tmp_path).restore(weights, lazily=True)
    assert restored.step == 1
    assert restored.model["stack"].store.chunk_layout.read_chunk.shape[0] == 1
    np.testing.assert_array_equal(restored.model["stack"][2], weights["stack"][2])
    np.testing.assert_array_equal(restored.model["a/b"], weights["a/b"])
