"""The fixtures that the tests of import, inference and export share."""

import json

import jax
import pytest

from tests.train.hf.folders import FAMILIES, TEXT, add_chat_tokenizer, make_folder, run, write_chats


@pytest.fixture(autouse=True)
def _quick(quick_compiles):
    pass


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """The family with the most parts: biases, grouped keys and a tied head."""
    return make_folder(tmp_path_factory.mktemp("models") / "qwen", shards=3, **FAMILIES["qwen2"])


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "tea.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return add_chat_tokenizer(make_folder(tmp_path_factory.mktemp("models") / "chat", vocab_size=272, eos_token_id=256))


@pytest.fixture(scope="module")
def lora_run(chat_model, tmp_path_factory, quick_compiles):
    """A run on chats whose update is far smaller than a step of FP8. Block 1 is kept in BF16."""
    folder = tmp_path_factory.getbasetemp() / "lora"  # Trained once, by whichever module comes first.
    if not folder.exists():
        folder.mkdir()
        chats = [write_chats(folder / name, "dialog") for name in ("chats.jsonl", "val.jsonl")]
        chats[0].write_text(chats[0].read_text() * 2)
        keys = f"init_from={chat_model} out_dir={folder / 'run'} data.path={chats[0]} data.val_path={chats[1]}"
        keys += " data.text_field=dialog data.batch_size=4 data.seq_len=48 steps=2 tensorboard=false model.scan=true"
        keys += " precision.recipe=rowwise precision.keep_last=1 lora.rank=4 lora.alpha=8"
        keys += " optim.learning_rate=5e-4 optim.warmup_steps=0 optim.schedule=constant"
        with pytest.MonkeyPatch.context() as patch:
            first = jax.devices()[:1]
            patch.setattr(jax, "devices", lambda *_: first)
            assert run("train", "tiny", *keys.split()) == 0
    return folder / "run"


@pytest.fixture
def loss(output):
    """Gives the loss that `eval` prints for one recipe."""

    def evaluate(model, data, recipe, *options):
        printed = output("eval", model, "--data", data, "--recipe", recipe, "--json", *options)
        return json.loads(printed)["recipes"][recipe]["loss"]

    return evaluate


@pytest.fixture
def output(capsys):
    """Runs a command that must succeed, and gives what it printed."""

    def succeed(*arguments):
        capsys.readouterr()
        status, printed = run(*arguments), capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return succeed


@pytest.fixture
def refusal(capsys):
    """Runs a command that must be refused in one or two lines, and gives those."""

    def refuse(*arguments):
        capsys.readouterr()
        assert run(*arguments) == 2
        message = capsys.readouterr().err
        assert 1 <= len(message[message.index("error: ") :].splitlines()) <= 2
        return message

    return refuse
