sequence_length: 48
global_batch_size: 2
steps: 10
tokenize: {tokenizer: bytes}   # or a hub name, such as openai-community/gpt2
sources:
  notes:   {tokenize: corpus/notes.jsonl, path: tokens/notes, weight: 70}
  weather: {tokenize: corpus/weather.csv, path: tokens/weather, weight: 30}
