out_dir: mixture
steps: 8
log_every: 1
eval_every: 4
tensorboard: false
checkpoint: {every: 4}
model: {vocab_size: 16, width: 16, layers: 2, heads: 2, kv_heads: 1, mlp_width: 16, dtype: fp32}
precision: {recipe: bf16}
data: {path: [stories.jsonl, chats.jsonl, notes.txt], weights: [1, 1, 5], tokenizer: tokenizer, batch_size: 4, seq_len: 16, val_batches: 1}
optim: {learning_rate: 1e-2, warmup_steps: 2, moments: fp8}
