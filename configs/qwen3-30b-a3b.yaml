# The shape of Qwen3-30B-A3B, for 16 H100s. With this many tokens on each, it is cheaper to move experts than tokens.
steps: 10000
eval_every: 500

model:
  vocab_size: 151936
  width: 2048
  layers: 48
  heads: 32
  kv_heads: 4
  head_dim: 128
  mlp_width: 768
  experts: 128
  top_k: 8
  qk_norm: true
  rope_theta: 1000000
  norm_epsilon: 1e-6
  scan: true
  remat: full

precision:
  recipe: current
  reduction_dtype: bf16
  head: current  # It is a tenth of the work.

data:
  batch_size: 384
  seq_len: 4096
  val_batches: 4

optim:
  learning_rate: 3e-4
  warmup_steps: 500

mesh:
  fsdp: -1

checkpoint:
  every: 500
