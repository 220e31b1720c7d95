"""What the ranks' fork server imports, so that no rank has to."""

# ruff: noqa: F401
import gc
import os

import pytest
import rouge_score.rouge_scorer
import torch._dynamo
from transformers import BertTokenizer, GPT2Tokenizer, T5Tokenizer
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import BERT_training
import GPT2_training
import minimal
import T5_training
from finetuning.lora.layers import import_peft

if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Or bitsandbytes starts CUDA, which cannot fork.
    import_peft()

get_checkpoint_conversion_mapping("t5")  # Builds a table that each from_pretrained needs.
gc.set_threshold(100_000)  # A tiny run is little but the making of small objects.
gc.freeze()  # Or each rank's first collection would copy the server's whole heap.
