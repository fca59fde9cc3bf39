"""Exported models' latency as a share of the whole pretrained network's, timed in turns.

    python benchmarks/latency_share.py runs/fast/seed*/model.onnx

On a shared machine, a large network slows more than a small one, so times taken apart mislead.
Without files, it times the whole network alone, from which a limit can be chosen.
"""

import argparse
from pathlib import Path

from pretrained_baselines import whole_network
from searches import TIMING_SECONDS

from ogl_ext.deploy.export import onnx_bytes
from ogl_ext.deploy.latency import latencies_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="*", help="ONNX files")
    parser.add_argument("--weights", help="default: from the model hub")
    parser.add_argument("--image-size", type=int, default=128)
    arguments = parser.parse_args()
    whole, side = whole_network(arguments.weights), arguments.image_size
    whole.reset_classifier(10)  # ImageNet's 1,000 classes would flatter the shares
    models = [onnx_bytes(whole, (3, side, side)), *arguments.models]
    times = latencies_ms(models, TIMING_SECONDS / len(models))
    print("| Model | Latency, ms | Share |\n|---|---|---|")
    for name, ms in zip(["The whole network", *arguments.models], times, strict=True):
        print(f"| {name} | {ms:.3f} | {ms / times[0]:.2f} |")


if __name__ == "__main__":
    main()
