"""The chat in a terminal: line editing, history, pasting, commands and Ctrl-C."""

import re

import torch
from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from kvoffload import BudgetError
from kvoffload.cli import text
from kvoffload.cli.conversation import Conversation
from kvoffload.cli.prompts import TooLongError

HELP = """\
Enter       Ask. A pasted block is one question.
Alt-Enter   Start a new line.
Up, Down    Go through earlier questions.
Ctrl-C      Stop the answer, or clear the line.
/reset      Forget the conversation, and keep the document.
/exit       Leave, as Ctrl-D does.
/help       Show this."""


def chat(conversation: Conversation, first: str | None) -> None:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    history = InMemoryHistory([question for question, _ in conversation.turns])
    session = PromptSession[str]("> ", history=history, key_bindings=keys, output=create_output(always_prefer_tty=True))
    if turns := conversation.turns:
        conversation.note(f"Going on with the saved conversation. Its last question was: {turns[-1][0][:200]}")
    conversation.note("/help lists the keys and commands.")
    if first:
        _ask(conversation, first)
    while True:
        try:
            line = session.prompt().strip()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if line == "/exit":
            return
        if line == "/help":
            text.warn(HELP)
        elif line == "/reset":
            conversation.reset()
            text.warn("The conversation is forgotten.")
        elif re.fullmatch(r"/\w+", line):
            text.warn(f"There is no command {line}. /help lists them.")
        elif line:
            _ask(conversation, line)


def _ask(conversation: Conversation, question: str) -> None:
    """No question ends the chat, whatever is wrong with it."""
    try:
        conversation.ask(text.checked(question, "The question"))
    except KeyboardInterrupt:
        text.warn("Stopped.")
    except (TooLongError, BudgetError, torch.OutOfMemoryError) as error:
        text.warn(text.in_flags(error))
        text.warn("Nothing is lost. Ask something shorter, or start a new conversation with /reset.")
    except ValueError as error:
        text.warn(str(error))
