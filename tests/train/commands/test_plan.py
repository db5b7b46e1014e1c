import json

import jax
import pytest

from fp8jax_train.cli import main
from fp8jax_train.config.load import load_config
from fp8jax_train.models.cache import empty_cache
from fp8jax_train.parallel.mesh import MeshShape, one_device_mesh
from fp8jax_train.run.footprint import training_memory
from fp8jax_train.run.step import abstract_state


def plan(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["plan", *arguments])
    captured = capsys.readouterr()
    return stop.value.code, captured.out + captured.err


def report(capsys, *arguments):
    return json.loads(plan(capsys, *arguments, "--json")[1])


@pytest.mark.parametrize(
    ("name", "weights"),
    [("1b", 1_235_814_400), ("8b", 8_030_261_248), ("70b", 70_553_706_496), ("405b", 405_853_388_800)],
)
def test_the_shipped_configs_have_llamas_weight_counts(capsys, name, weights):
    assert report(capsys, f"llama3-{name}")["weights"] == weights


@pytest.mark.parametrize("keys", [[], ["optim.moments=fp8", "optim.master_weights=bf16"]])
def test_stored_parts_equal_the_real_state(keys):
    config = load_config("llama3-8b", keys)
    state, found = abstract_state(config, one_device_mesh()), training_memory(config, MeshShape())
    for tree, expected in ((state.model, found.master_copy), (state.optimizer, found.optimizer)):
        assert sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(tree)) == pytest.approx(expected, rel=1e-3)


def test_the_largest_batch_fits_and_the_next_does_not(capsys):
    keys = ["llama3-8b", "mesh.fsdp=8", "optim.moments=fp8", "precision.fp8_residuals=true"]
    largest = report(capsys, *keys)["fp8"]["largest_batch"]
    fits = [report(capsys, *keys, f"data.batch_size={batch}")["fp8"]["fits"] for batch in (largest, largest + 8)]
    assert fits == [True, False]


def test_days_and_cost_follow_from_a_throughput(capsys):
    options = ["--devices", "8", "--tokens", "86.4B", "--throughput", "1e5", "--price", "$2.5"]
    estimate = report(capsys, "llama3-8b", *options)["estimate"]
    assert (estimate["days"], estimate["cost"]) == pytest.approx((10, 10 * 24 * 8 * 2.5))
    assert "Estimate, from the throughput" in plan(capsys, "llama3-8b", *options)[1]


def test_the_json_names_the_gpu_and_each_axis(capsys):
    found = report(capsys, "tiny-moe", "mesh.expert=2", "--devices", "8", "--gpu", "H200")
    assert found["gpu"] == "h200"
    assert found["mesh"] == {"data": 1, "fsdp": 4, "tensor": 1, "context": 1, "expert": 2, "pipeline": 1}


def test_narrow_layers_are_named(capsys):
    assert "Too small to gain from FP8, by estimate: qkv, out, gate_up, down" in plan(capsys, "tiny")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "a100"], "h100, h100-nvl, h200"),
        (["--tokens", "many"], "positive number"),
        (["--tokens", "1T", "--utilization", "40"], "as in 40%"),
        (["--price", "2"], "--tokens"),
        (["--devices", "3"], "does not divide"),
    ],
)
def test_bad_input(capsys, arguments, message):
    status, text = plan(capsys, "llama3-8b", *arguments)
    assert (status, message in text) == (2, True)


def test_the_cache_is_counted_as_it_is_stored(capsys):
    model, found = load_config("tiny").model, report(capsys, "tiny")
    for name in ("bf16", "fp8"):
        stored = sum(leaf.nbytes for leaf in jax.tree.leaves(empty_cache(model, 1, 64, fp8=name == "fp8")))
        assert found[name]["serving_cache"] == model.layers * stored


def test_a_slow_network_bounds_fsdp_and_both_precisions_get_a_cost(capsys):
    keys = "llama3-70b", "--devices", "64", "--tokens", "1T", "--price", "2"
    fast, slow = (report(capsys, *keys, "--network", rate) for rate in ("400", "10"))
    assert (fast["fp8"]["bound"], slow["fp8"]["bound"]) == ("kernels", "fsdp")
    # Two FP8 gathers and a float32 scatter, of which a node receives seven eighths through eight adapters.
    assert slow["fp8"]["step_seconds"] > 68e9 * 6 * (7 / 8) / 8 / 1.25e9
    assert 1.2 < fast["bf16_estimate"]["cost"] / fast["estimate"]["cost"] < 2


@pytest.mark.parametrize(("name", "devices"), [("llama3-8b", 8), ("llama3-70b", 64), ("llama3-405b", 512)])
def test_a_search_gives_keys_to_paste_and_the_shipped_configs_are_its_choices(capsys, name, devices):
    found, shipped = (report(capsys, name, "--devices", str(devices), *more) for more in (["--search"], []))
    assert found["fp8"]["fits"]
    assert found["fp8"] == shipped["fp8"] == report(capsys, name, *found["keys"].split())["fp8"]


def test_a_search_says_when_nothing_fits(capsys):
    status, text = plan(capsys, "llama3-405b", "--devices", "8", "--search")
    assert (status, "No layout" in text) == (2, True)
