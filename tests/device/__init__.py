"""A second device for a machine that has no GPU. `make test-device` runs these tests.

It is a real PyTorch accelerator whose memory is the host's and whose kernels are the CPU's. Like
CUDA, it refuses mixed devices and `.numpy()`, and it holds collectives to NCCL's rules. It counts
kernel launches, the host's waits and live bytes. It does not model CUDA's arithmetic, streams or
allocator, and has no Inductor, so it counts eager code's launches. tests/emulated has the rest.

Adding a device changes the process for good, so this folder needs a pytest process of its own, and
is collected only when it is named: `pytest tests/device/test_counts.py`. Tests are then ordinary:

    def test_a_step_never_waits(zoo):
        engine = engine_for(zoo.hf("qwen3"), gpu="A100")       # steps.py; gpus.py names the GPUs
        counts = count_step(engine, random_samples(4))         # a warm step, with the optimizer's
        assert counts.waits == []                              # each has its cause and source line

    with counting() as counts:                                 # counts.py; for any other code
        layer(torch.ones(4, 8, device=second_device()))
    counts.launches, counts.waits, counts.live_bytes, counts.peak_bytes

`SecondRuntime("T4")` in runtime.py makes that GPU's choices. A Triton or third-party kernel can't
run here, so a plain function stands in for it, as one launch each way with no wait:

    monkeypatch.setattr("model.kernels.scan.tuned_scan", one_launch(plain_scan))

kernels.py has the stand-ins that every test gets. A kernel that GPUs use by default belongs there.
graphs.py stands in for CUDA graphs. A replay counts as the launches that it holds.

test_commands.py runs the real commands on one rank and on two, and compares them with the CPU's.
A new feature is one more `Case` there.

These wait, as on CUDA: reading a value (`.item()`, `bool()`, `.tolist()`, `.cpu()`, `equal`), a
result whose size depends on values (`nonzero`, `unique`, `bincount`, `masked_select`, a boolean
index, `repeat_interleave` without `output_size`), an index on the host, a copy from or to the host
unless it is pinned and non-blocking, `synchronize`, and `torch._grouped_mm` unless it has bfloat16
on sm_90 or sm_100. `x[mask] = 0` also waits here, though CUDA makes it a `masked_fill_`.
"""
