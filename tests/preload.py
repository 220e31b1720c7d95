"""What the ranks' fork server imports, so that no rank has to."""

# ruff: noqa: F401
import pytest
import rouge_score.rouge_scorer
import torch._dynamo
from transformers import BertTokenizer, GPT2Tokenizer, T5Tokenizer

import BERT_training
import GPT2_training
import T5_training
