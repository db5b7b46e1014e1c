# The shape of Llama 3 70B, for 64 H100s.
steps: 10000
eval_every: 500

model:
  vocab_size: 128256
  width: 8192
  layers: 80
  heads: 64
  kv_heads: 8
  mlp_width: 28672
  rope_theta: 500000
  scan: true
  remat: full
  remat_share: 0.875

precision:
  recipe: current

data:
  batch_size: 64
  seq_len: 8192
  val_batches: 8

optim:
  learning_rate: 1.5e-4
  warmup_steps: 500

mesh:
  fsdp: -1
  tensor: 1

checkpoint:
  every: 500
