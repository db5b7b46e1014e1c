out_dir: lora
init_from: mixture
steps: 8
log_every: 1
eval_every: 4
tensorboard: false
checkpoint: {every: 4}
model: {dtype: fp32}
lora: {rank: 2}
precision: {recipe: rowwise, keep_first: 1}
data: {path: weighted.jsonl, batch_size: 4, seq_len: 16, val_batches: 1}
optim: {learning_rate: 1e-2, warmup_steps: 2}
