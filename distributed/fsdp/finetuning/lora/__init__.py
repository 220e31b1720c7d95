"""LoRA and QLoRA, through peft."""
