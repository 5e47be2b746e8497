"""Fine-tunes a chat model whose layers are offloaded, and goes on after a failure or a walltime.

hetrun pbs --submit -- exec --checkpoint saved -- python finetune.py chats.jsonl -o tuned
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import hetrun
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

RANK, WORKERS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
IS_CUDA = os.environ.get("HETRUN_DEVICE", "cpu").startswith("cuda")
DEVICE = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if IS_CUDA else "cpu")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes a chat model.")
    parser.add_argument("chats", type=Path, help='a chat on each line, as {"messages": [...]}')
    parser.add_argument("-o", "--output", required=True, help="the folder for the tuned model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4, help="chats for each worker in a step")
    parser.add_argument("--context", type=int, default=512, help="the most tokens of a chat")
    parser.add_argument("--lr", type=float, default=1e-4)
    return parser.parse_args()


def read_chats(path: Path) -> list[Any]:
    chats = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                chats.append(json.loads(line)["messages"])
        except (ValueError, KeyError, TypeError) as cause:
            raise SystemExit(f'{path}:{number}: expected {{"messages": [...]}}: {cause}') from None
    if not chats:
        raise SystemExit(f"{path} has no chats")
    return chats


def choose(chats: list[Any], step: int, count: int) -> list[Any]:
    """This worker's chats. They follow from the step, so a resumed run sees the same ones."""
    generator = torch.Generator().manual_seed(step)
    rows = torch.randint(len(chats), (WORKERS, count), generator=generator)[RANK]
    return [chats[row] for row in rows]


def main() -> None:
    arguments = parse_arguments()
    chats = read_chats(arguments.chats)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    torch.manual_seed(RANK)
    if IS_CUDA:
        torch.cuda.set_device(DEVICE)

    model = hetrun.torch.from_pretrained(arguments.model, device=DEVICE, dtype=torch.float32)
    model.activation_checkpointing_enable()
    trained = model.train()
    if WORKERS > 1:
        dist.init_process_group("nccl" if IS_CUDA else "gloo")
        trained = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.lr, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    checkpoint = hetrun.torch.Checkpoint(model=model, optimizer=optimizer, scheduler=scheduler)

    for step in checkpoint.steps(arguments.steps):
        batch = tokenizer.apply_chat_template(
            choose(chats, step, arguments.batch),
            padding=True,
            truncation=True,
            max_length=arguments.context,
            return_tensors="pt",
        ).to(DEVICE)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        loss = trained(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if RANK == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}")

    if RANK == 0:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
    if WORKERS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
