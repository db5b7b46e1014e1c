from tests.train.hf.fixtures import _quick, chat_model, lora_run, loss, output, qwen, refusal, text  # noqa: F401
