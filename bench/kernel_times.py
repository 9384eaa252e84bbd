"""Where a workload's time goes on the GPU, kernel by kernel."""

import argparse
import re

import torch
from torch.autograd import DeviceType

from bench.registry import Call
from bench.run import workloads_by_key
from bench.timing import release_memory, time_whole

DEVICE = torch.device("cuda")


def show(title: str, call: Call, most: int) -> None:
    call()
    call()
    whole = time_whole(call, DEVICE).ms
    with torch.profiler.profile() as profile:
        call()
        torch.cuda.synchronize()
    kernels = [e for e in profile.key_averages() if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    kernels.sort(key=lambda kernel: -kernel.self_device_time_total)
    print(f"{title}: {whole:.2f} ms, of which {sum(k.self_device_time_total for k in kernels) / 1000:.2f} in kernels")
    for kernel in kernels[:most]:
        name = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", kernel.key)
        print(f"{kernel.self_device_time_total / 1000:9.3f} ms {kernel.count:5}x {name[:130]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.kernel_times", description=__doc__)
    parser.add_argument("pattern", help="a regular expression for 'case shape dtype mode'")
    parser.add_argument("--provider", default="colofast")
    parser.add_argument("--most", type=int, default=25, help="kernels to list")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    torch.cuda.set_stream(torch.cuda.Stream())  # rivals capture graphs on the current stream
    for key, workload in workloads_by_key("gpu").items():
        if re.search(options.pattern, " ".join(key)) and options.provider in (providers := workload.build(DEVICE)):
            show(" ".join(key), providers[options.provider](), options.most)
            release_memory()


if __name__ == "__main__":
    main()
