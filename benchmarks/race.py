"""Time whole training steps of this project beside its peers, in one run.

    python race.py --device cpu --entrants ours,ours-eager,torch,torch-compile,jax

Every entrant lives in a process of its own and the timed rounds alternate between them,
so a noisy machine slows all alike. `ours` is `autodiff.compile` over the whole step,
and `ours-lazy` is the plain loop in lazy mode.
An entrant may name its own device, as in `ours@opencl`.
A result counts only if its loss at the 12th step agrees with the first entrant's.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time

import other_models
import workloads

CHECKED_STEPS = 12
LONGEST_WARM_UP, SETTLED = 120, 10  # seconds


def plain_step(loss_of, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def in_precision(T, loss_of, device, dtype):
    # Looked up out here, since `getattr` inside a compiled step would keep it from being replayed.
    device_type, dtype = T.device(device).type, dtype and getattr(T, dtype)

    def under_autocast(x, y):
        # A CUDA graph must hold the casts of the weights, which PyTorch would otherwise cache.
        with T.autocast(device_type, dtype, cache_enabled=False):
            return loss_of(x, y).float()

    return under_autocast if dtype else loss_of


def logged(T, step, optimizer):
    """The loop as people write it: a schedule, and a read of the loss, at every step."""
    schedule, losses = T.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100_000), []

    def logged_step(x, y):
        loss = step(x, y)
        schedule.step()
        losses.append(loss.item())
        return loss

    return logged_step


def jobs_with(workload):
    return other_models if workload in other_models.MODELS else workloads


def pool_on(T, workload, device):
    return [tuple(T.tensor(a, device=device) for a in pair) for pair in jobs_with(workload).batches(workload)]


def prepare_ours(entrant, workload, device, args):
    import autodiff

    if args.tf32:
        autodiff.set_float32_matmul_precision("high")
    loss_of, optimizer = jobs_with(workload).build(autodiff, workload, device)
    loss_of = in_precision(autodiff, loss_of, device, args.autocast)
    step, pool = plain_step(loss_of, optimizer), pool_on(autodiff, workload, device)
    autodiff.set_lazy(entrant == "ours-lazy")
    step = autodiff.compile(step) if entrant == "ours" else step
    return (logged(autodiff, step, optimizer) if args.logged else step), pool


def prepare_torch(entrant, workload, device, args):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = args.tf32
    torch.backends.cudnn.benchmark = True
    graphed = "graph" in entrant
    options = {} if entrant == "torch" else {"fused": True, "capturable": graphed}
    loss_of, optimizer = jobs_with(workload).build(torch, workload, device, **options)
    loss_of = in_precision(torch, loss_of, device, args.autocast)
    # torch.compile takes neither second derivatives nor recurrent layers.
    if "compile" in entrant and workload not in ("pinn", "lstm", "gru"):
        loss_of = torch.compile(loss_of)
    step, pool = plain_step(loss_of, optimizer), pool_on(torch, workload, device)
    step = as_cuda_graph(torch, step, pool[0]) if graphed else step
    return (logged(torch, step, optimizer) if args.logged else step), pool


def as_cuda_graph(torch, step, example):
    """Three ordinary steps, then the whole step recorded once and replayed."""
    slots, graph, side = [t.clone() for t in example], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    calls, loss = 0, None

    def replay(x, y):
        nonlocal calls, loss
        calls += 1
        slots[0].copy_(x)
        slots[1].copy_(y)
        if calls <= 3:
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                result = step(*slots)
            torch.cuda.synchronize()
            return result
        if loss is None:
            with torch.cuda.graph(graph, stream=side):
                loss = step(*slots)
        graph.replay()
        return loss

    return replay


def configure_jax(device, tf32):
    """Before it is imported."""
    os.environ["JAX_PLATFORMS"] = device
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "tensorfloat32" if tf32 else "highest"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def prepare(entrant, workload, args):
    entrant, _, own_device = entrant.partition("@")
    device = own_device or args.device
    if entrant.startswith("ours"):
        return prepare_ours(entrant, workload, device, args)
    if entrant.startswith("torch"):
        return prepare_torch(entrant, workload, device, args)
    if entrant == "jax":
        configure_jax(device, args.tf32)
        import with_jax

        return with_jax.prepare(workload)
    os.environ["DEV"] = {"cpu": "CPU", "cuda": "CUDA", "opencl": "CL"}[device.split(":")[0]]
    import with_tinygrad

    return with_tinygrad.prepare(workload)


def timed(step, pool, steps):
    """The last loss, and the seconds."""
    start = time.perf_counter()
    for i in range(steps):
        loss = step(*pool[i % len(pool)])
    return loss.item(), time.perf_counter() - start


def serve(entrant, workload, args, prepare=prepare):
    """Warm up and report the checked loss, then time one round for each line read."""
    step, pool = prepare(entrant, workload, args)
    run = functools.partial(timed, step, pool)
    loss, warm_up = run(CHECKED_STEPS)
    if entrant.startswith("ours-lazy"):
        warm_up += until_fused(run)
    elif entrant.startswith("ours-eager"):
        warm_up += until_settled(run)
    print(json.dumps({"loss": loss, "warm_up_s": warm_up}), flush=True)
    steps = 0
    for line in sys.stdin:
        steps = steps or max(3, int(float(line) / (run(8)[1] / 8)))
        print(json.dumps(run(steps)[1] / steps * 1e6), flush=True)


def until_fused(run):
    """The seconds that lazy mode still needs, by its own policy, before it runs the steps on plans."""
    import autodiff

    seconds = 0
    while seconds < LONGEST_WARM_UP:
        autodiff.lazy_report(reset=True)
        seconds += run(8)[1]
        if autodiff.lazy_report().fused_share > 0.9:
            break
    return seconds


def until_settled(run):
    """The seconds until eager mode compiles its last plan, after which it has compiled none for `SETTLED` seconds.

    Those last seconds are this thread's own, because all the entrants warm up at once and share the cores.
    """
    import autodiff

    seconds = changed = planned = 0
    quiet_since = time.thread_time()
    while time.thread_time() < quiet_since + SETTLED and seconds < LONGEST_WARM_UP:
        autodiff.lazy_report(reset=True)
        seconds += run(8)[1]
        if (calls := autodiff.lazy_report().eager_plan_calls) != planned:
            changed, planned, quiet_since = seconds, calls, time.thread_time()
    return changed


def answer(worker):
    line = worker.stdout.readline()
    return json.loads(line) if line else None


def start(entrant, workload, args):
    command = [sys.executable, __file__, "--serve", entrant, "--workloads", workload, "--device", args.device]
    command += ["--tf32"] * args.tf32 + ["--logged"] * args.logged
    command += ["--autocast", args.autocast] if args.autocast else []
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def race(workers, args):
    """Return {entrant: its figures} for one workload; an entrant that died is left out."""
    results = {name: ready for name, worker in workers.items() if (ready := answer(worker))}
    times = {name: [] for name in results}
    for _ in range(args.rounds):
        for name in results:
            time.sleep(0.05)  # lets the last entrant's threads stop spinning
            print(args.seconds, file=workers[name].stdin, flush=True)
            times[name].append(answer(workers[name]))
    for worker in workers.values():
        worker.communicate()
    first, tolerance = next(iter(results.values()), None), 2e-2 if args.tf32 or args.autocast else 2e-3
    for name, result in results.items():
        result["step_us"] = statistics.median(times[name])
        result["agrees"] = abs(result["loss"] - first["loss"]) <= tolerance * abs(first["loss"])
    return results


def figures(r):
    if r is None:
        return "    failed"
    verdict = "" if r["agrees"] else "  LOSS DIFFERS"
    return f"{r['step_us']:10.1f} us/step  warm-up {r['warm_up_s']:6.2f} s  loss {r['loss']:.5f}{verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or opencl[:N]")
    parser.add_argument(
        "--entrants",
        default="torch,jax,ours",
        help="of ours, ours-lazy, ours-eager, torch, torch-compile, torch-graph, torch-compile-graph, jax, tinygrad",
    )
    parser.add_argument("--workloads", default=",".join(workloads.NAMES), help="also gpt-large, or others for ten more")
    parser.add_argument("--tf32", action="store_true", help="let every entrant use TF32 products")
    parser.add_argument("--autocast", nargs="?", const="bfloat16", choices=["bfloat16", "float16"])
    parser.add_argument("--logged", action="store_true", help="step a schedule and read the loss at every step")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.25, help="length of one round")
    parser.add_argument("--json", help="also write the figures to this file")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, args.workloads, args)
    if args.logged and any(word in args.entrants for word in ("graph", "jax", "tinygrad")):
        parser.error("--logged needs entrants that follow a PyTorch-style schedule: ours, torch and torch-compile")
    if args.autocast and any(word in args.entrants for word in ("jax", "tinygrad")):
        parser.error("--autocast needs entrants that have it: ours and PyTorch's")

    table = {}
    for workload in other_models.MODELS if args.workloads == "others" else args.workloads.split(","):
        entrants = args.entrants.split(",")
        table[workload] = race({name: start(name, workload, args) for name in entrants}, args)
        for name in entrants:
            print(f"{workload:11} {name:20}{figures(table[workload].get(name))}", flush=True)
        if args.json:
            with open(args.json, "w") as file:
                json.dump(table, file, indent=1)


if __name__ == "__main__":
    main()
