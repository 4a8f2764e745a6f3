"""Language models: from a Hugging Face folder to the folder that stock MNN's engine loads, and running that."""
