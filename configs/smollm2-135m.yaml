# Fine-tunes SmolLM2-135M in FP8. The architecture and the tokenizer come with it. Give your text as data.path=FILE.
init_from: HuggingFaceTB/SmolLM2-135M
steps: 100
log_every: 5
eval_every: 25

model:
  scan: true

precision:
  # Scales for each token and output row keep a large activation from coarsening the rest, and suit any width.
  recipe: rowwise
  pow2: false
  # FP8's error in this model is largest in the last two of its 30 blocks.
  keep_last: 2

data:
  batch_size: 8
  seq_len: 512
  val_batches: 4

optim:
  learning_rate: 1e-4
  warmup_steps: 10
  weight_decay: 0.0

checkpoint:
  every: 100
  keep: 1
