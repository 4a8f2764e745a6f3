"""Piper's en_US-ljspeech-medium, from text to speech and back: `python -m benchmarks.speech [FOLDER]`.

Without noise the converted voice must match onnxruntime in our runtime and in stock MNN. With noise, Whisper must
transcribe what each of them says. It downloads both models and needs espeak-ng. The recordings go to FOLDER.
"""

import json
import re
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import mnnconv
from mnnconv.stock.client import Stock

SENTENCE = "The weather is lovely today, so we will walk along the river."
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER, WHISPER_RATE = "openai/whisper-tiny", 16000


def phoneme_ids(config):
    """Piper puts a pad after each phoneme. espeak-ng gives a line for each clause, without its punctuation."""
    command = ["espeak-ng", "-q", "--ipa", "-v", config["espeak"]["voice"], SENTENCE]
    clauses = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout.strip().splitlines()
    marks = re.findall("[,.]", SENTENCE)
    phonemes = " ".join(clause.strip() + mark for clause, mark in zip(clauses, marks, strict=True))
    return [config["phoneme_id_map"][symbol][0] for symbol in "_".join(f"^{phonemes}$")]


def feeds(config, *, noisy):
    ids, settings = phoneme_ids(config), config["inference"]
    scales = [settings["noise_scale"] * noisy, settings["length_scale"], settings["noise_w"] * noisy]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32(scales)}


def save_wave(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples / np.abs(samples).max() * 32767).astype("<i2").tobytes())


def transcribe(recordings, rate):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(WHISPER)
    whisper = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    for samples in recordings:
        resampled = np.fft.irfft(np.fft.rfft(samples), len(samples) * WHISPER_RATE // rate)
        features = processor(resampled, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features
        yield processor.batch_decode(whisper.generate(features, language="en"), skip_special_tokens=True)[0].strip()


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    source = hf_hub_download(*VOICE)
    config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_text(encoding="utf-8"))
    path, rate = mnnconv.convert(source, folder / "piper.mnn").path, config["audio"]["sample_rate"]
    for noisy in (False, True):
        report = mnnconv.verify(path, source, input=feeds(config, noisy=noisy), stock=True)
        for run in report.runs:
            print(f"{'pinned' if noisy else 'no'} noise, {run.runtime}: relative L2 {run.outputs[0].rel_l2:.1e}")

    inputs = feeds(config, noisy=True)
    with Stock() as stock:
        results = {"mnnconv": mnnconv.Session(path).run(inputs), "stock": stock.run(path, inputs)}
    recordings = {runtime: outputs["output"].ravel() for runtime, outputs in results.items()}
    texts = dict(zip(recordings, transcribe(recordings.values(), rate), strict=True))
    for runtime, text in texts.items():
        save_wave(folder / f"{runtime}.wav", recordings[runtime], rate)
        print(f"random noise, {runtime}: {len(recordings[runtime]) / rate:.1f} s, heard as {text!r}")
    if any(words(text) != words(SENTENCE) for text in texts.values()):
        sys.exit(f"Whisper did not hear {SENTENCE!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/speech"))
