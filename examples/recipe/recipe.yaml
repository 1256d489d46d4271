# A run in three stages, from raw files to its order. In a copy of this folder:
#
#   python make_raw.py
#   dprep blend plan recipe.yaml
#   dprep blend build recipe.yaml
#   dprep inspect recipe.yaml --step 1

sequence_length: 256
global_batch_size: 32
tokens: 1M
holdout: 5%

tokenize: {tokenizer: bytes}   # or a hub name, such as HuggingFaceTB/SmolLM2-135M

sources:
  web:
    path: tokens/web
    tokenize: {input: raw/web, where: score >= 2, text_template: '{title}\n\n{text}'}
    max_epochs: 4
  best:   # the top of the same files. The hash holds out the same lines in both.
    path: tokens/best
    tokenize: {input: raw/web, where: score >= 4, text_template: '{title}\n\n{text}'}
  code:
    path: tokens/code
    tokenize: {input: raw/code, text_key: content, where: meta.lines < 500}
    max_epochs: 2
  manual:   # only for evaluation
    valid: tokens/manual
    tokenize: raw/manual.txt

phases:
  - {until_step: 10%, global_batch_size: 8, weights: {web: 1}}   # warm up on small batches
  - {until_step: 90%, weights: {web: 60, code: 40}}              # the bulk of the run
  - {weights: {best: 60, code: 40}}                              # anneal on the best data
