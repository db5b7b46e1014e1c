import json
import re
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8jax
from fp8jax_train.cli import main
from fp8jax_train.config import Config, flatten
from fp8jax_train.config.load import load_config, shipped_configs
from fp8jax_train.config.parse import config_from_dict
from fp8jax_train.config.precision import RECIPES
from fp8jax_train.errors import UserError
from fp8jax_train.models.costs import kernel_weights

CLEAN = "steps: 100\nprecision:\n  recipe: delayed\noptim:\n  learning_rate: 0.0003\n  moments: fp8\n"


def loaded(tmp_path, content, *overrides):
    path = tmp_path / "mon run é.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path, overrides)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("0.0003", "3e-4").replace("100", "1e2"),
        CLEAN.replace("delayed", "Delayed").replace("fp8", "FP8"),
        CLEAN.replace("precision:\n  recipe", "precision.recipe"),
        CLEAN + "data:\n  # path: later.txt\n",
    ],
)
def test_a_config_as_people_save_it_equals_the_clean_one(tmp_path, content):
    config = loaded(tmp_path, content)
    assert config == loaded(tmp_path, CLEAN)
    assert (config.steps, config.precision.recipe, config.optim.learning_rate) == (100, "delayed", 3e-4)


def test_overrides_win_and_text_stays_text():
    keys = ["out_dir=007", "data.path=no: [a] #1.txt", "optim.eps=1e-6", "precision.high_precision=WGRAD"]
    config = load_config("tiny", keys)
    assert (config.out_dir, config.data.paths, config.optim.eps) == ("007", ["no: [a] #1.txt"], 1e-6)
    assert config.precision.high_precision == ["wgrad"]
    assert load_config("tiny", ["data.path=[a.txt,b.txt]"]).data.paths == ["a.txt", "b.txt"]


def test_pow2_reaches_the_rowwise_recipe():
    config = load_config("tiny", ["precision.recipe=rowwise", "precision.pow2=false"])
    assert config.precision.build_recipe() == fp8jax.RowwiseScaling(pow2=False)


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_has_the_librarys_defaults(name):
    assert load_config("tiny", [f"precision.recipe={name}"]).precision.build_recipe() == fp8jax.get_recipe(name)


def test_a_section_may_merge_another(tmp_path):
    config = loaded(tmp_path, "model: {<<: [{width: 64}, {width: 32, layers: 5}], layers: 3}")
    assert (config.model.width, config.model.layers) == (64, 3)


def test_each_recipe_and_seed_has_its_own_default_folder():
    assert load_config("tiny", ["precision.recipe=BF16", "seed=2"]).out_dir == "runs/tiny-bf16-seed2"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.learning_rat=1", "Did you mean optim.learning_rate"),
        ("batch_size=4", "Did you mean data.batch_size"),
        ("model=3", "section"),
        ("steps=many", "steps must be a whole number, not 'many'"),
        ("steps=1.5", "whole number"),
        ("steps=true", "whole number"),
        ("steps=", "whole number"),
        ("steps=0", "at least 1"),
        ("steps", "not key=value"),
        ("model.scan=perhaps", "true or false"),
        ("optim.learning_rate=.nan", "must be a number"),
        ("optim.learning_rate=nan", "must be a number"),
        ("optim.learning_rate=-1e-3", "at least 0"),
        ("precision.history_len=65537", "from 1 to 65536"),
        ("precision.forward_dtype=int8", "not an FP8 dtype"),
        ("precision.high_precision=[forward,back]", "dgrad"),
        ("precision.attention=mxfp4", "Choose from: current, delayed, rowwise, block, mxfp8, bf16."),
        ("precision.recipe=fp4", "current, delayed"),
        ("precision.keep_first=3", "2 layers"),
        ("model.kv_heads=3", "must divide model.heads=4"),
        ("out_dir=${seed}", "placeholders"),
        ("steps=1:30", "whole number"),
        ("steps=!!bool x", "whole number"),
        ("optim.learning_rate=" + "9" * 400, "between 0 and"),
        ("optim.weight_decay=1e-400", "a number"),
        ("optim.warmup_steps=1e12", "between 0 and"),
        ("model.layers=1000000", "between 1 and 10000"),
        ("data.path=[a,null]", "text or a list"),
        ("model.width=1000000000", "GB of memory on each device"),
        ("model.vocab_size=1e12", "GB of memory on each device"),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2(override, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["train", "tiny", override])
    said = capsys.readouterr().err
    assert stop.value.code == 2
    assert message in said
    assert len(said.splitlines()) <= 2


def bomb(first, template):
    """30 values, each of which refers nine times to the one before it."""
    return [f"&a0 {first}", *(f"&a{i} " + template.format(", ".join([f"*a{i - 1}"] * 9)) for i in range(1, 30))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("#" * 1_100_000, "over 1 MB", id="large"),
        pytest.param(f"data.path: [{', '.join(bomb('[x, x]', '[{}]'))}]", "text or a list", id="aliases"),
        pytest.param(f"steps: [{', '.join(bomb('{x: y}', '{{<<: [{}]}}'))}]", "whole number", id="merges"),
        pytest.param("data.path: &a [*a]", "text or a list", id="cycle"),
        pytest.param("model: &a {b: *a}", "nested", id="cycle of sections"),
        pytest.param("[" * 200_000, "nested", id="deep"),
        pytest.param("steps: 1\nsteps: 2\n", "duplicate key", id="twice"),
        pytest.param("optim.b1: 0.1\noptim: {b1: 0.2}\n", "duplicate key", id="dotted twice"),
        pytest.param("model:\n\twidth: 1\n", "line 2", id="tab"),
        pytest.param(b"steps: 1\n# caf\xe9\n", "line 2: this is not UTF-8", id="latin"),
        pytest.param("\n", "is empty", id="empty"),
        pytest.param("- 1\n", "key: value", id="list"),
    ],
)
def test_a_bad_file_is_refused_at_once(tmp_path, content, message):
    started = time.process_time()
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, content)
    assert time.process_time() - started < 3


@pytest.mark.parametrize(("name", "billions"), [("1b", 1.24), ("8b", 8.03), ("70b", 70.55), ("405b", 405.85)])
def test_the_llama_configs_have_the_published_sizes(name, billions):
    model = load_config(f"llama3-{name}").model
    tables = (2 - model.tie_embeddings) * model.vocab_size * model.width
    assert (kernel_weights(model) + tables) / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.startswith(("tiny", "llama"))])
def test_a_config_survives_being_stored(name):
    config = load_config(name)
    assert config_from_dict(flatten(config)) == config


def test_the_docs_name_every_key():
    documented = set(re.findall(r"`([\w.]+)`", (Path(__file__).parents[3] / "docs" / "config.md").read_text()))
    assert flatten(Config()).keys() <= documented


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        *[("seed", typed, value) for typed, value in (("0100", 100), ("0042", 42), ("089", 89), ("1_000", 1000))],
        *[("seed", typed, value) for typed, value in (("0x10", 16), ("1.5e3", 1500), ("'7'", 7), ("!!int 010", 10))],
        *[("out_dir", typed, typed) for typed in ("2024_01_01", "1e-4", "1.10", "010", "no", "12:30", "2024-01-01")],
        ("steps", "9007199254740993", 2**53 + 1),
        ("optim.learning_rate", "010", 10.0),
        ("data.path", "[2024.10, 007, on]", ["2024.10", "007", "on"]),
        ("data.text_field", "yes", "yes"),
        ("distributed.local_devices", "[08, 010]", [8, 10]),
        ("model.scan", "Yes", True),
    ],
)
def test_what_was_typed_is_kept_in_a_file_and_as_an_argument(tmp_path, key, typed, value):
    assert flatten(loaded(tmp_path, f"{key}: {typed}\n"))[key] == value
    assert flatten(load_config("tiny", [f"{key}={typed}"]))[key] == value


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("optim.warmup", "optim.warmup_steps"),
        ("Optim.Learning-Rate", "optim.learning_rate"),
        ("optimizer.weight_decay", "optim.weight_decay"),
        *[(typed, None) for typed in ("optim.lr", "model.dropout", "data.shuffle", "checkpoint.bucket")],
    ],
)
def test_only_a_key_that_is_alike_is_offered(typed, hint):
    with pytest.raises(UserError) as refusal:
        load_config("tiny", [f"{typed}=1"])
    assert re.findall(r"Did you mean (.*)\?", str(refusal.value)) == [hint] * bool(hint)


FRAGMENTS = [
    *"[]{},:-+.#&*!|>'\"%@`?~=_ \t\n0179exé\0\\",
    "!!bool ",
    "!!int ",
    "!!set ",
    "!!binary ",
    "!!omap ",
    "<<: ",
]
FRAGMENTS += [
    "&a ",
    "*a",
    "null",
    ".inf",
    "nan",
    "1e999999999",
    "9" * 5000,
    "\\ud800",
    "\\UFFFFFFFF",
    "x://",
    "${",
    "- ",
]
VALUES = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join) | st.text(max_size=8)


@settings(max_examples=300)
@given(key=st.sampled_from(sorted(flatten(Config()).keys() - {"init_from"})) | VALUES, value=VALUES)
def test_any_value_gives_a_config_that_survives_being_stored_or_a_short_refusal(tmp_path_factory, key, value):
    path = tmp_path_factory.getbasetemp() / "fuzz.yaml"
    path.write_text(f"{key}: {value}\n", encoding="utf-8")
    for arguments in ((path,), ("tiny", [f"{key}={value}"])):
        try:
            config = load_config(*arguments)
        except UserError as error:
            assert len(str(error)) < 800  # noqa: PT017
        else:
            assert config_from_dict(json.loads(json.dumps(flatten(config), allow_nan=False))) == config


@pytest.mark.parametrize("path", ["x://bucket/a", "~nobody-here/a"])
@pytest.mark.parametrize(
    "command",
    [
        *(f"train tiny {key}={{}}" for key in ("out_dir", "init_from", "data.path", "data.tokenizer")),
        *("train tiny checkpoint.dir={}", "export a --out {}", "quantize a --out {}"),
        *("train {}", "plan {}", "compare tiny --out {}", "tokenize {} --out t.npy", "tokenize a.txt --out {}.npy"),
    ],
)
def test_every_path_must_be_local(tmp_path, monkeypatch, capsys, command, path):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("text")
    with pytest.raises(SystemExit) as stop:
        main(command.format(path).split())
    assert stop.value.code == 2
    assert re.search("is the address|no such user", capsys.readouterr().err)
    assert {entry.name for entry in tmp_path.iterdir()} <= {"a.txt", "runs"}
