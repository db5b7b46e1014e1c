# The shape of Llama 3.1 405B, for 512 H100s.
steps: 10000
eval_every: 500

model:
  vocab_size: 128256
  width: 16384
  layers: 126
  heads: 128
  kv_heads: 8
  mlp_width: 53248
  rope_theta: 500000
  scan: true
  remat: full

precision:
  recipe: current

data:
  batch_size: 128
  seq_len: 8192
  val_batches: 8

optim:
  learning_rate: 8e-5
  warmup_steps: 500
  microbatches: 32

mesh:
  data: -1
  fsdp: 1
  tensor: 8
  pipeline: 16
  interleave: 8

checkpoint:
  every: 500
