"""Runs benchmarks, each in a process of its own, and prints their tables as Markdown."""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each suite's module, and what it needs.
SUITES = {
    "unchanged_8b": ("unchanged", "an 80 GB GPU and 96 GiB of host memory"),
    "unchanged_vit": ("vit", "an 80 GB GPU and 64 GiB of host memory"),
    "planning_depth": ("unchanged", "nothing"),
    "unchanged_32b": ("unchanged", "an 80 GB GPU and 128 GiB of host memory"),
    "beside_liger": ("unchanged", "an 80 GB GPU, 96 GiB of host memory and liger-kernel"),
    "float8_32b": ("unchanged", "an 80 GB GPU and 128 GiB of host memory"),
    "micro_batches": ("unchanged", "an 80 GB GPU and 64 GiB of host memory"),
    "pipelined_8b": ("unchanged", "a GPU of 48 GB and 96 GiB of host memory"),
    "longest_row": ("unchanged", "JAX's CUDA plugin and ten minutes"),
    "float8_loss": ("float8_loss", "a GPU"),
    "grouped_product": ("experts", "a GPU"),
    "untuned": ("untuned", "an 80 GB GPU"),
    "public_numbers": ("public_models", "the packages that public_code.py lists"),
    "public_sizes": ("public_models", "those packages, JAX's CUDA plugin and ten minutes"),
    "public_trains": ("public_models", "a GPU of 32 GB, 96 GiB of host memory and Flax's source"),
    "streamed_70b": ("largest_streamed", "a 141 GB GPU and 128 GiB of host memory"),
    "streamed_muon": ("other_optimizers", "an 80 GB GPU and 64 GiB of host memory"),
    "others_alone": ("other_optimizers", "a GPU"),
    "compact_state": ("compact_state", "a GPU and 60 MB of installed Python source"),
    "finetune_8b": ("finetune_runs", "a GPU of 24 GB, 96 GiB of host memory and 50 GB of disk"),
    "finetune_chats": ("finetune_speed", "an 80 GB GPU and 128 GiB of host memory"),
    "finetune_float8": ("finetune_speed", "a GPU with float8, of 24 GB, and 64 GiB of host memory"),
    "finetune_lora": ("finetune_speed", "an 80 GB GPU, peft and liger-kernel"),
    "finetune_lora_32b": ("finetune_speed", "a GPU of 24 GB and 128 GiB of host memory"),
    "finetune_families": ("finetune_speed", "an 80 GB GPU and 96 GiB of host memory"),
    "finetune_mixture": ("finetune_speed", "an 80 GB GPU and 128 GiB of host memory"),
    "finetune_mixture_lion": ("finetune_speed", "a GPU of 24 GB and 128 GiB of host memory"),
    "finetune_long": ("finetune_speed", "a GPU of 24 GB and 96 GiB of host memory"),
    "finetune_longest": ("finetune_speed", "an 80 GB GPU and 128 GiB of host memory"),
    "data_encoding": ("data_encoding", "psutil, SmolLM2 from Hugging Face and 3 GB of disk"),
    "beside_trainer": ("beside_trainer", "PyTorch, peft, and SmolLM2 from Hugging Face"),
    "trainstream": ("peers", "an 80 GB GPU, PyTorch, trainstream and nvcc"),
    "trainstream_on_host": ("peers", "an 80 GB GPU, PyTorch, trainstream and nvcc"),
    "clips": ("clips", "a GPU and 60 MB of installed Python source"),
    "pinned": ("step_alone", "a GPU and nvcc"),
    "cpu_mode": ("host", "a GPU and PyTorch"),
    "on_device": ("step_alone", "a GPU"),
    "small_batch": ("training", "an 80 GB GPU"),
    "joins": ("training", "an 80 GB GPU"),
    "one_queue": ("queues", "an 80 GB GPU"),
    "checkpoints": ("checkpoints", "a GPU, 96 GiB of host memory and 16 GB of disk"),
    "activations": ("layers", "a GPU"),
    "host_weights": ("layers", "a GPU"),
    "planner": ("planner", "an 80 GB GPU and 128 GiB of host memory"),
    "planner_hosts": ("planner", "a quarter of an hour"),
    "planner_lists": ("planner", "JAX's CUDA plugin and half an hour"),
    "planner_memory": ("planner", "JAX's CUDA plugin and three minutes"),
    "planner_times": ("planner", "nothing"),
    "fsdp_70b": ("meshes", "JAX's CUDA plugin"),
    "tunix_largest": ("trainer", "Tunix and JAX's CUDA plugin"),
    "tunix_trains": ("trainer", "an 80 GB GPU, Tunix and 128 GiB of host memory"),
    "tunix_speed": ("trainer", "an 80 GB GPU and Tunix"),
    "keras_largest": ("with_keras", "KerasHub, JAX's CUDA plugin and twenty minutes"),
    "keras_trains": ("with_keras", "an 80 GB GPU, KerasHub and 128 GiB of host memory"),
    "keras_speed": ("with_keras", "an 80 GB GPU and KerasHub"),
    "cpu_backend": ("host", "nothing"),
    "host_formats": ("host", "nothing"),
    "remainders": ("remainders", "SmolLM2-135M from Hugging Face, and an hour of two cores"),
}
# Of the card, for JAX. Tunix's models are chosen to fill 0.9, and autotuning needs room too.
SHARES = dict.fromkeys(["unchanged_8b", "unchanged_32b", "streamed_70b", "tunix_trains"], 0.96)
SHARES |= dict.fromkeys(["beside_liger", "float8_32b", "micro_batches"], 0.96)
SHARES |= dict.fromkeys(["keras_trains", "keras_speed", "planner"], 0.96)
SHARES |= dict.fromkeys(["trainstream", "trainstream_on_host"], 0.4)
# Tunix's own jit takes no options. These are the ones that jo.jit sets.
TUNIX_FLAGS = (
    "--xla_disable_hlo_passes=rematerialization "
    "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0"
)


def has_card() -> bool:
    # WSL2 has this device for any maker's card, and the library only for NVIDIA's.
    on_wsl = os.path.exists("/dev/dxg") and os.path.exists("/usr/lib/wsl/lib/libcuda.so.1")
    return on_wsl or os.path.exists("/dev/nvidiactl")


def card_bytes(which: str = "total") -> int:
    query = ["nvidia-smi", f"--query-gpu=memory.{which}", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0]) << 20


def main() -> None:
    # From this folder, which is on the path only when this file is run.
    import against
    import link

    needs = "\n".join(f"  {name:21} needs {what}" for name, (_, what) in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"suites:\n{needs}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help="pinned, or cpu_backend with no GPU"
    )
    parser.add_argument("--out", type=Path, help="write the tables to this file too")
    parser.add_argument(
        "--against",
        type=Path,
        metavar="FOLDER",
        help="take turns with the built jax_offload in that folder; needs twice the memory",
    )
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}")
    has_gpu = has_card()

    if args.here:
        sys.path += [str(ROOT / "examples"), str(ROOT / "tests")]
        share = SHARES.get(args.suites[0], 0.9)
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(share))
        if args.suites[0].startswith("tunix"):
            os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {TUNIX_FLAGS}"
        if not has_gpu:  # the CUDA plugin then only compiles
            os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
        against.choose_package()
        for suite in args.suites:
            getattr(importlib.import_module(SUITES[suite][0]), suite)()
        return

    lines, failed = [], []
    for suite in args.suites or ["pinned" if has_gpu else "cpu_backend"]:
        if " GPU" in SUITES[suite][1] and not has_gpu:
            parser.error(f"{suite} needs {SUITES[suite][1]}")
        command = [sys.executable, __file__, "--here", suite]
        if args.against:
            tables = against.compare(command, ROOT, args.against.resolve())
            rates = f"\nLink up, down and both ways: {link.measure()} GB/s\n" if has_gpu else ""
            lines.append(tables + rates)
            print(lines[-1], end="", flush=True)
            continue
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout or ():
                print(line, end="", flush=True)
                lines.append(line)
        failed += [suite] * bool(child.returncode)
    if args.out:
        args.out.write_text("".join(lines))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
