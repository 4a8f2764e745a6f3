"""Transcribe English speech with Whisper, as an encoder and a decoder that keeps its keys and values between tokens.

python examples/speech_to_text.py FOLDER SPEECH.wav

It downloads openai/whisper-tiny. The recording is 16-bit mono at 16 kHz, and up to 30 seconds long.
"""

import sys
import wave
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration, WhisperProcessor

import mnnconv


class Encoder(nn.Module):
    """Gives the keys and values of the audio for each layer of the decoder, so that they are computed once."""

    def __init__(self, whisper):
        super().__init__()
        self.model = whisper.model

    def forward(self, features):
        states = self.model.encoder(features).last_hidden_state
        attentions = [layer.encoder_attn for layer in self.model.decoder.layers]
        projected = [[a.k_proj(states), a.v_proj(states)] for a in attentions]
        return {
            "audio": [
                [x.unflatten(2, (attentions[0].num_heads, -1)).transpose(1, 2) for x in pair] for pair in projected
            ]
        }


class Decoder(nn.Module):
    """One token at a time. `past` and `audio` hold a pair of keys and values for each layer."""

    def __init__(self, whisper):
        super().__init__()
        self.decoder, self.head = whisper.model.decoder, whisper.proj_out

    def forward(self, token, past, audio):
        cache = EncoderDecoderCache(DynamicCache(past), DynamicCache(audio))
        unused = torch.zeros(1, 1, self.head.in_features)  # with the audio's keys in the cache, it is never read
        states = self.decoder(token, encoder_hidden_states=unused, past_key_values=cache).last_hidden_state
        present = [[layer.keys, layer.values] for layer in cache.self_attention_cache.layers]
        return {"logits": self.head(states[:, -1]), "present": present}


def convert(whisper, features, folder):
    folder.mkdir(parents=True, exist_ok=True)
    encoder = Encoder(whisper).eval()
    mnnconv.convert(torch.export.export(encoder, (features,)), folder / "encoder.mnn")
    with torch.no_grad():
        audio = encoder(features)["audio"]
    past = [[torch.zeros_like(x[:, :, :3], memory_format=torch.contiguous_format) for x in pair] for pair in audio]
    sizes = torch.export.ShapesCollection()
    length = Dim("length", max=whisper.config.max_target_positions - 1)
    for x in (x for pair in past for x in pair):
        sizes[x] = {2: length}
    program = torch.export.export(Decoder(whisper).eval(), (torch.tensor([[0]]), past, audio), dynamic_shapes=sizes)
    mnnconv.convert(program, folder / "decoder.mnn")


def generate(folder, features, prompt, end, most=100):
    """Greedy decoding, without PyTorch. The session feeds each `present_*` back to its `past_*`."""
    audio = mnnconv.Session(folder / "encoder.mnn").run({"features": features})
    state = {name.replace("audio", "past"): name.replace("audio", "present") for name in audio}
    decoder, tokens = mnnconv.Session(folder / "decoder.mnn", state=state), list(prompt)
    for position in range(most):
        logits = decoder.run({"token": [[tokens[position]]], **audio})["logits"]
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
        if tokens[-1] == end:
            break
    return tokens


def main(folder, recording):
    whisper = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    with wave.open(str(recording)) as file:
        samples, rate = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768, file.getframerate()
    features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features
    convert(whisper, features, folder)
    prompt = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    tokens = generate(folder, features.numpy(), prompt, processor.tokenizer.eos_token_id)
    print(processor.decode(tokens, skip_special_tokens=True).strip())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
