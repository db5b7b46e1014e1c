# The shape of Llama 3.2 1B, for 1 to 8 H100s.
steps: 10000
eval_every: 500

model:
  vocab_size: 128256
  width: 2048
  layers: 16
  heads: 32
  kv_heads: 8
  mlp_width: 8192
  rope_theta: 500000
  tie_embeddings: true

precision:
  recipe: current

data:
  batch_size: 8
  seq_len: 2048
  val_batches: 8

optim:
  learning_rate: 4e-4
  warmup_steps: 500

mesh:
  fsdp: -1
  tensor: 1

checkpoint:
  every: 500
