"""Tokenise a text file, with a sentence in each line, into a Parquet file for MiniLM.

Usage: python examples/sentences.py sentences.txt sentences.parquet
It needs the package `tokenizers`, in version 1.0 or later.
"""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

source, destination = sys.argv[1:]
tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
tokenizer.padding = None  # rebatch sorts the rows by length, and pads each batch by itself
sentences = Path(source).read_text(encoding="utf-8").splitlines()
tokens = tokenizer.compile().encode_batch(sentences)
columns = {
    "sentence": sentences,
    "input_ids": [each.ids for each in tokens],
    "attention_mask": [each.attention_mask for each in tokens],
    "token_type_ids": [each.type_ids for each in tokens],
}
pq.write_table(pa.table(columns), destination)
