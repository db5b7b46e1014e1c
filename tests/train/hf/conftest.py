from tests.train.hf.fixtures import _quick, output, qwen, refusal, text  # noqa: F401
