# The shape of Llama 3 8B, for 8 H100s.
steps: 10000
eval_every: 500

model:
  vocab_size: 128256
  width: 4096
  layers: 32
  heads: 32
  kv_heads: 8
  mlp_width: 14336
  rope_theta: 500000
  scan: true

precision:
  recipe: current

data:
  batch_size: 8
  seq_len: 8192
  val_batches: 8

optim:
  learning_rate: 3e-4
  warmup_steps: 500

mesh:
  fsdp: -1
  tensor: 1

checkpoint:
  every: 500
