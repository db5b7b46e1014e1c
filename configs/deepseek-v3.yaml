# The shape of DeepSeek-V3, without its module for multi-token prediction, for 1,024 H100s.
steps: 10000
eval_every: 500

model:
  vocab_size: 129280
  width: 7168
  layers: 61
  heads: 128
  head_dim: 192
  latent:
    q_rank: 1536
    kv_rank: 512
    rope_dim: 64
    value_dim: 128
  dense_layers: 3
  dense_mlp_width: 18432
  mlp_width: 2048
  experts: 256
  top_k: 8
  shared_experts: 1
  expert_groups: 8
  top_groups: 4
  score: sigmoid
  routed_scale: 2.5
  balance_bias: true
  norm_epsilon: 1e-6
  scan: true
  remat: full
  loss_chunk: 8192

precision:
  recipe: block
  head: current
  reduction_dtype: bf16

data:
  batch_size: 15360
  seq_len: 4096
  val_batches: 1

optim:
  learning_rate: 2.2e-4
  warmup_steps: 2000
  balance_loss: 1e-4
  microbatches: 120

mesh:
  data: -1
  fsdp: 1
  expert: 8
  pipeline: 16
  interleave: 2

checkpoint:
  every: 500
