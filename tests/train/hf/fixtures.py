"""The fixtures that the tests of import, inference and export share."""

import pytest

from tests.train.hf.folders import FAMILIES, TEXT, make_folder, run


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
