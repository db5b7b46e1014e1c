out_dir: experts
steps: 8
log_every: 1
eval_every: 4
tensorboard: false
checkpoint: {every: 4}
model: {vocab_size: 128, width: 16, layers: 1, heads: 2, kv_heads: 1, mlp_width: 16, experts: 4, dtype: fp32, tie_embeddings: true}
precision: {recipe: current}
data: {path: notes.txt, batch_size: 4, seq_len: 16, val_batches: 1}
optim: {learning_rate: 1e-2, warmup_steps: 2}
