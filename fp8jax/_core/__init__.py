"""What every op is built from: the cast and the GEMM as equations, the three GEMMs of a matmul, and the driver."""
