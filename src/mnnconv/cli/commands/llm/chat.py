from __future__ import annotations

from mnnconv.cli.command import CommandOptions, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.pipeline.options.llm_running import LlmChatOptions


class Arguments(LlmChatOptions, CommandOptions):
    pass


@takes(Arguments, stray="quote the text after --prompt", first=("Chat", "Sampling"))
def command(options: Arguments, terminal: Terminal) -> None:
    """Chat with a folder's model. Without --prompt, each line of the input is a turn, until the input ends.

    \b
      mnnconv llm chat smol
      mnnconv llm chat smol --prompt "What is the capital of France?" --temperature 0
    """
    from mnnconv.llm.language_model import LanguageModel
    from mnnconv.llm.sampling import Sampling

    sampling = options.sampling()
    Sampling.of({}, sampling)  # a wrong flag is refused before the model is loaded
    terminal.progress("Loading the model")
    model = LanguageModel(options.folder, options.threads, activations=options.activations)
    messages = [] if options.system is None else [{"role": "system", "content": options.system}]
    for question in terminal.questions() if options.prompt is None else [options.prompt]:
        messages.append({"role": "user", "content": question})
        answer = terminal.stream(model.chat(messages, options.max_tokens, **sampling))
        messages.append({"role": "assistant", "content": answer})
    terminal.result({"model": options.folder, "messages": messages})
