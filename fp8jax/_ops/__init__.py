"""The ops. Each checks its arguments, and hands the driver a plan, a forward pass and a backward pass."""
