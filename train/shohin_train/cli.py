"""`shohin-train`."""

import argparse
import io
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from . import UserError
from .data import Data
from .dflash import Dflash
from .drafter import Drafter
from .export import TYPES
from .loop import Schedule, train
from .mtp import Mtp
from .run import Run, load_checkpoint

# Changing one of these does not make it another run.
INCIDENTAL = {"data", "output", "device", "type", "checkpoint_steps", "shohin", "target"}


def at_least(least: float, parse: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := parse(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return value

    return number


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "shohin-train", description="Trains a drafter on the folder from `shohin draft data`."
    )
    kinds = top.add_subparsers(dest="kind", required=True)
    count, positive = at_least(1), at_least(1e-9, float)

    def kind(name: str, summary: str, epochs: float, weight_type: str) -> argparse.ArgumentParser:
        own = kinds.add_parser(name, help=summary, description=summary)
        add = own.add_argument
        add("data", type=Path, help="the folder from `shohin draft data`")
        add(
            "-o",
            "--output",
            type=Path,
            required=True,
            help="a folder for the run; one that was stopped goes on",
        )
        add("--type", choices=TYPES, default=weight_type, help="of the weights in drafter.gguf (%(default)s)")
        add("--depth", type=count, default=3, help="tokens in a draft (%(default)s)")
        add("--epochs", type=positive, default=epochs, help="passes over the answers (%(default)s)")
        add("--steps", type=count, help="in place of --epochs")
        add("--batch-tokens", type=count, default=1024, help="in a step (%(default)s)")
        add(
            "--learning-rate",
            type=positive,
            help="at its peak (3e-4 for lora, else 1 over the target's width)",
        )
        add("--seed", type=int, default=0)
        add("--checkpoint-steps", type=count, default=200, help="between checkpoints (%(default)s)")
        add("--device", help="such as cpu or cuda:1 (a GPU if there is one)")
        return own

    lora = kind("lora", "Tune a small model that has the target's tokens", 1, "q4_0").add_argument
    lora("--base", required=True, help="its folder or hub repository, such as Qwen/Qwen3-0.6B")
    lora("--rank", type=count, default=32, help="of the adapter, on all linear layers (%(default)s)")
    lora("--target", type=Path, help="the target's file, if it has moved")
    lora("--shohin", default="shohin", help="the program, which merges and quantises (%(default)s)")
    mtp = kind("mtp", "Train one more block on the target's final hidden states", 3, "q8_0")
    dflash = kind("dflash", "Train a stack that guesses a block of tokens at once", 3, "q8_0")
    for head in [mtp, dflash]:
        summary = "keep so many of the commonest tokens in the head; 0 keeps all (a quarter)"
        head.add_argument("--vocabulary", type=at_least(0), help=summary)
    dflash.add_argument("--layers", type=count, default=2, help="blocks in the stack (%(default)s)")
    dflash.add_argument("--kv-heads", type=count, help="in each (as in the target)")
    return top


def choose_device(name: str | None) -> torch.device:
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name or best).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use the device {name or best}: {str(error).splitlines()[0]}") from error


def prepare(args: argparse.Namespace) -> tuple[Drafter, Data, Run]:
    """All as it is before the first step."""
    # A run keeps to the files that it began with, though more may have been recorded since.
    begun = load_checkpoint(args.output).get("settings", {})
    data = Data(args.data, args.kind, choose_device(args.device), begun.get("files"))
    torch.manual_seed(args.seed)
    drafter: Drafter
    if args.kind == "lora":
        # Its libraries take seconds to load.
        from .lora import Lora

        drafter = Lora(data, args.base, args.rank, args.depth, args.shohin, args.target)
    else:
        rows = len(data.counts) // 4 if args.vocabulary is None else args.vocabulary
        is_mtp = args.kind == "mtp"
        drafter = (
            Mtp(data, rows, args.depth)
            if is_mtp
            else Dflash(data, rows, args.depth, args.layers, args.kv_heads)
        )
    settings = {name.replace("_", "-"): value for name, value in vars(args).items() if name not in INCIDENTAL}
    settings |= {"data": data.manifest["identity"], "files": data.shard_names}
    return drafter.to(data.device), data, Run(args.output, settings)


def carry_out(args: argparse.Namespace) -> None:
    drafter, data, run = prepare(args)
    rate = args.learning_rate or (3e-4 if args.kind == "lora" else 1 / data.key("embedding_length"))
    path = run.folder / "drafter.gguf"
    if path.exists() and not load_checkpoint(run.folder):
        raise UserError(f"{path} is not from a run in that folder; move it, or use another folder")
    run.folder.mkdir(parents=True, exist_ok=True)
    train(
        drafter,
        data,
        Schedule(args.epochs, args.steps, args.batch_tokens, rate, args.seed),
        run,
        args.checkpoint_steps,
    )
    drafter.export(path, args.type)
    print(f"wrote {path}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    try:
        carry_out(parser().parse_args())
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit(
            "error: the GPU is out of memory; use shorter answers, a smaller --vocabulary, or --device cpu"
        )
    except KeyboardInterrupt:
        print("stopped; the same command goes on from the last checkpoint", file=sys.stderr)
        sys.exit(130)
