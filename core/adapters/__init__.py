"""PEFT's LoRA adapters, read without any model library."""
