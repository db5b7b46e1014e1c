"""One of two hosts, on which the CPU stands in for a GPU: `python -m tests.train.run.tuned_host KEY=VALUE ...`."""

import sys
from pathlib import Path

import jax

import fp8jax
from fp8jax._backends import first_use
from fp8jax._backends.child import Child
from fp8jax._gpus import tuning
from fp8jax_train.parallel import hosts
from fp8jax_train.parallel.mesh import make_mesh
from fp8jax_train.run.tuning import pin_tuning
from tests.fp8jax.perf import stand_in
from tests.train import small

config = small.config("precision.tune=on", *sys.argv[1:])
with hosts.joined(config.distributed):
    # The hosts would choose different kernels, and the second one's fail their check.
    (job,) = jobs = stand_in.jobs() if hosts.is_first() else stand_in.jobs(stand_in.DEFAULT, stand_in.WRONG)
    stand_in.pretend_a_gpu(setattr, jobs)
    Child.call = lambda _, function, *arguments: function(*arguments)
    first_use.check.fault_of = lambda *_: None if hosts.is_first() else "[planted]"
    hosts.on_each(lambda: first_use.own_fault(job.backend, "tensor"))
    print("fault:", first_use.agreed_fault(job.backend, "tensor"))
    pin_tuning(Path(config.out_dir), config, make_mesh(config), 1)
    print("trainer:", tuning.table_for("cpu").tiles[job.key])
    jobs[:] = [job._replace(gemm=job.gemm.summing_at_most(64), backend=stand_in.jobs()[0].backend)]
    jax.experimental.multihost_utils.sync_global_devices("tuned")
    print("library:", *fp8jax.tune(None).values())
