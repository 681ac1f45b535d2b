"""Fine-tune a causal language model on mixkern, with LoRA and packed documents.

    pip install '.[transformers]' peft accelerate
    python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct documents.txt adapter/

The text file holds documents with a blank line between them. A step's documents are joined into
one row with no padding, and mixkern keeps them apart by their position_ids.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments

import mixkern

# Attention's queries, keys and values, and Mamba-2's input projection, where a model has them.
TARGETS = ["q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "kv_proj", "in_proj"]


def finetune(model, documents, folder, collator=None, **settings):
    """Train LoRA on lists of token ids, and save it in `folder`. Returns each step's loss."""
    gpu = torch.cuda.is_available()
    defaults = dict(
        max_steps=30,
        per_device_train_batch_size=4,  # documents, which the collator joins
        learning_rate=1e-3,
        bf16=gpu,
        gradient_checkpointing=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=gpu,
    )
    torch.manual_seed(0)
    trainer = Trainer(
        get_peft_model(model, LoraConfig(r=8, target_modules=TARGETS, task_type="CAUSAL_LM")),
        TrainingArguments(folder, **defaults | settings),
        data_collator=collator or DataCollatorWithFlattening(),
        train_dataset=[{"input_ids": ids} for ids in documents],
    )
    trainer.train()
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path, help="documents with a blank line between them")
    parser.add_argument("folder", help="where to save the LoRA adapter")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--max-tokens", type=int, default=2048, help="longer documents are cut")
    args = parser.parse_args()

    try:
        texts = [text for text in args.text.read_text("utf-8").split("\n\n") if text.strip()]
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    if not texts:
        parser.error(f"{args.text} holds no documents")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    documents = tokenizer(texts, truncation=True, max_length=args.max_tokens)["input_ids"]
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model = mixkern.from_pretrained(args.model, dtype=dtype, fused_loss=True)
    losses = finetune(model, documents, args.folder, max_steps=args.steps)
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. LoRA is in {args.folder}.")


if __name__ == "__main__":
    main()
