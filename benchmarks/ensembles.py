"""Time many models at once, per-sample gradients, and many steps in one call, beside PyTorch and JAX.

    python ensembles.py --device cuda --entrants torch,torch-graph,jax,ours

A job is `NAME*MEMBERS`, for copies of one of `workloads.py`'s models that share each batch; `per-sample`, for the
gradients of `cnn` without batch norm; or `many`, for one `tiny` model under `many` or JAX's `scan`, which PyTorch
runs as a loop. Processes, rounds and the check of the results are those of `race.py`.
"""

import argparse
import subprocess
import sys

import numpy as np
import race
import workloads as w

JOBS = {"cpu": "tiny*256,per-sample,many", "cuda": "tiny*1,tiny*1024,mlp*64,cnn*32,per-sample,many"}
STEPS_A_CALL = 256


class Checked:
    """A step's result, which is reduced to one number only when a round ends."""

    def __init__(self, values):
        self.values = values

    def item(self):
        return (self.values * self.values).mean().item() ** 0.5


def optimizer_for(T, workload, parameters, **options):
    if workload == "tiny":
        options.pop("capturable", None)
        return T.optim.SGD(parameters, lr=w.SGD_LR, momentum=w.SGD_MOMENTUM, **options)
    return T.optim.Adam(parameters, lr=w.ADAM_LR, **options)


def members_step(T, forward, optimizer):
    losses_of = T.vmap(T.nn.functional.cross_entropy, in_dims=(0, None))

    def step(x, y):
        optimizer.zero_grad()
        losses = losses_of(forward(x), y)
        losses.sum().backward()
        optimizer.step()
        return losses.detach()

    return step


def per_sample_step(T, device):
    model = w.network(T, "cnn", device)
    model.norm1 = model.norm2 = T.nn.Identity()
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights, x, y):
        return T.nn.functional.cross_entropy(T.func.functional_call(model, weights, x[None]), y[None])

    gradients = T.vmap(T.func.grad(loss), in_dims=(None, 0, 0))
    return lambda x, y: gradients(weights, x, y)


def stacked_batches():
    return [np.stack(column) for column in zip(*w.batches("tiny", STEPS_A_CALL))]


def prepare_ours(job, workload, members, device):
    import autodiff as ad

    if job == "many":
        step = ad.compile(race.plain_step(*w.build(ad, "tiny", device)))
        return step.many, [[ad.tensor(x, device=device) for x in stacked_batches()]]
    if job == "per-sample":
        step = per_sample_step(ad, device)
    else:
        ensemble = ad.nn.Ensemble([w.network(ad, workload, device)] * members)
        step = members_step(ad, ensemble, optimizer_for(ad, workload, ensemble.parameters()))
    return ad.compile(step), race.pool_on(ad, workload, device)


def prepare_torch(entrant, job, workload, members, device):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    options, pool = {"fused": True, "capturable": "graph" in entrant}, race.pool_on(torch, workload, device)
    if job == "many":
        step = race.plain_step(*w.build(torch, "tiny", device, **options))
    elif job == "per-sample":
        step = per_sample_step(torch, device)
    else:
        model = w.network(torch, workload, device)
        state = torch.func.stack_module_state([model] * members)
        forward = torch.vmap(lambda state, x: torch.func.functional_call(model, state, x), in_dims=(0, None))
        optimizer = optimizer_for(torch, workload, state[0].values(), **options)
        step = members_step(torch, lambda x: forward(state, x), optimizer)
    step = race.as_cuda_graph(torch, step, pool[0]) if "graph" in entrant else step
    if job != "many":
        return step, pool
    stacked = [torch.tensor(x, device=device) for x in stacked_batches()]
    return lambda xs, ys: torch.stack([step(x, y).clone() for x, y in zip(xs, ys)]), [stacked]


def prepare_jax(job, workload, members, device):
    race.configure_jax(device, tf32=False)
    import jax
    import jax.numpy as jnp
    import with_jax

    update, state, pool = with_jax.training(workload)
    if job == "per-sample":
        weights = {name: x for name, x in state[0].items() if "norm" not in name}

        def loss(weights, x, y):
            return with_jax.losses(lambda name, _: weights[name], normalises=False)["cnn"](x[None], y[None])

        gradients = jax.jit(jax.vmap(jax.grad(loss), in_axes=(None, 0, 0)))
        return lambda x, y: gradients(weights, x, y), pool
    if job == "many":
        pool = [tuple(map(jnp.asarray, stacked_batches()))]
        return with_jax.stateful(lambda s, *batches: jax.lax.scan(lambda s, b: update(s, *b), s, batches), state), pool
    state = jax.tree.map(lambda x: jnp.repeat(x[None], members, 0), state)
    return with_jax.stateful(jax.vmap(update, in_axes=(0, None, None)), state), pool


def prepare(entrant, job, args):
    workload, members = {"per-sample": "cnn*1", "many": "tiny*1"}.get(job, job).split("*")
    details = job, workload, int(members), args.device
    if entrant.startswith("torch"):
        step, pool = prepare_torch(entrant, *details)
    else:
        step, pool = {"ours": prepare_ours, "jax": prepare_jax}[entrant](*details)
    if job == "per-sample":
        return lambda x, y: Checked(step(x, y)["conv1.weight"]), pool
    return lambda x, y: Checked(step(x, y)), pool


def start(entrant, job, args):
    command = [sys.executable, __file__, "--serve", entrant, "--jobs", job, "--device", args.device]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=JOBS)
    parser.add_argument("--entrants", default="torch,jax,ours", help="of ours, torch, torch-graph and jax")
    parser.add_argument("--jobs", help=f"by default {JOBS}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.25, help="length of one round")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.set_defaults(tf32=False, autocast=None)
    args = parser.parse_args()
    if args.serve:
        return race.serve(args.serve, args.jobs, args, prepare)
    for job in (args.jobs or JOBS[args.device]).split(","):
        entrants = args.entrants.split(",")
        results = race.race({name: start(name, job, args) for name in entrants}, args)
        for result in results.values():
            result["step_us"] /= STEPS_A_CALL if job == "many" else 1
        for name in entrants:
            print(f"{job:11} {name:20}{race.figures(results.get(name))}", flush=True)


if __name__ == "__main__":
    main()
