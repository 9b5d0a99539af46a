"""Fine-tune a pretrained GPT-2 on a text file under Lightning, guarded. Needs `transformers`.

python examples/finetune_gpt2.py book.txt           # is quiet
python examples/finetune_gpt2.py book.txt --leak    # is caught
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from leakguard import LeakGuard


class FineTuner(L.LightningModule):
    def __init__(self, name, leak):
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained(name).train()
        self.leak = leak
        self.running_loss = 0.0

    def training_step(self, tokens, batch_idx):
        loss = self.gpt(tokens, labels=tokens, use_cache=False).loss
        if self.leak:
            self.running_loss += loss
        else:
            self.running_loss += loss.detach()
        self.log("mean_loss", self.running_loss / (self.global_step + 1), prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--leak", action="store_true", help="plant a running loss that is not detached")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--block-size", type=int, default=32, help="tokens in one example")
    parser.add_argument("--log-dir", default="runs")
    return parser


def main(arguments=None):
    args = parser().parse_args(arguments)
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {args.text} as UTF-8 text: {error}") from None
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    if len(tokens) < args.block_size:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, and one example takes {args.block_size}")
    blocks = torch.tensor(tokens).unfold(0, args.block_size, args.block_size)

    L.seed_everything(0)
    guard = LeakGuard()
    trainer = L.Trainer(
        callbacks=[guard],
        logger=TensorBoardLogger(args.log_dir, name="gpt2"),
        max_steps=args.steps,
        devices=1,
        log_every_n_steps=5,
        enable_checkpointing=False,
    )
    trainer.fit(FineTuner(args.model, args.leak), DataLoader(blocks, batch_size=args.batch_size, shuffle=True))
    if not guard.findings:
        print("No leak was found.")
    return guard.findings


if __name__ == "__main__":
    main()
