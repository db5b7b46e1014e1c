import tempfile
from pathlib import Path
from typing import Annotated

import typer

from ..data.cache import corpus_files
from ..data.remote import check_free, is_remote, upload_tokens
from ..data.stream import with_progress
from ..data.token_files import check_destination, write_tokens
from ..data.tokenizer import load_tokenizer
from ..files import typed_path
from .options import TextField


def tokenize(
    paths: Annotated[list[str], typer.Argument(help="Text, JSON Lines or Parquet files, folders or globs.")],
    out: Annotated[str, typer.Option(help="The .npy file to write. It and the inputs may be in a bucket.")],
    tokenizer: Annotated[str, typer.Option(help="bytes, a tokenizer.json, its folder, or a hub name.")] = "bytes",
    text_field: TextField = "text",
) -> None:
    """Stream text into a token file for data.path."""
    out = str(out)
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, Path(out).name) if is_remote(out) else typed_path(out, "--out")
        files = corpus_files(paths, Path(scratch))
        loaded = load_tokenizer(tokenizer)
        check_destination(files, written)
        if is_remote(out):
            check_free(out)
        count = write_tokens(with_progress(files, loaded, text_field), loaded, written, files[0])
        if is_remote(out):
            upload_tokens(written, out)
    print(f"Wrote {count:,} tokens to {out}. They need model.vocab_size={loaded.vocab_size} or more.")
