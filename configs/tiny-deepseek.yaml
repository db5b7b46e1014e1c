# DeepSeek-V3's kind of model, at the size of tiny: latent attention, a dense layer, and then shared and routed experts.
steps: 300
log_every: 10
eval_every: 100

model:
  vocab_size: 256
  width: 128
  layers: 3
  heads: 4
  head_dim: 48
  latent:
    q_rank: 64
    kv_rank: 64
    rope_dim: 16
    value_dim: 32
  dense_layers: 1
  dense_mlp_width: 384
  mlp_width: 128
  experts: 8
  top_k: 2
  shared_experts: 1
  expert_groups: 4
  top_groups: 2
  score: sigmoid
  routed_scale: 2.5
  balance_bias: true

precision:
  recipe: block

data:
  batch_size: 32
  seq_len: 64
  val_batches: 24

optim:
  learning_rate: 3e-3
  warmup_steps: 30
  balance_loss: 1e-4
  bias_rate: 1e-2  # A short run needs a quick bias.

checkpoint:
  every: 100
