# BERT on C4: a row for each page, [CLS] ... [SEP], cut at 128 tokens and stored without padding.
input: c4/en/c4-train.*.json.gz
output: c4-batches/
tokenizer: google-bert/bert-base-uncased
packing: truncate
seq-length: 128
batch-size: 4096
id-field: url
validation-fraction: 0.001
