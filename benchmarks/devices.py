"""Time the abdomen model's segmentation of a simulated MRI, on the CPU and on a GPU.

python -m benchmarks.devices
"""

from dataclasses import replace
from functools import partial

import torch

import renalkit
from benchmarks.timing import measure_median_s
from renalkit.cascade.torch_modules import build_torch_modules, predict_probabilities


def time_segmentation() -> None:
    model, scan = renalkit.open_model("abdomen"), renalkit.simulate_abdomen(1, kidney_ml=800).scan
    cuda_runners = {
        name: partial(predict_probabilities, module)
        for name, module in build_torch_modules(model.networks).cuda().named_children()
    }
    for device, device_model in (("cpu", model), ("cuda", replace(model, runners=cuda_runners))):
        print(f"Segmenting on {device}: {measure_median_s(partial(device_model.segment, scan)):.2f} s", flush=True)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    time_segmentation()
