import itertools

from pagejax.runtime.text.answers.events import CallDelta, Reasoning
from pagejax.runtime.text.answers.formats import THOUGHT_FORMATS, TOOL_FORMATS, find_format
from pagejax.runtime.text.answers.reader import AnswerReader

HARMONY = find_format(THOUGHT_FORMATS, "openai_gptoss", "")


def tool_format(name, template=""):
    return find_format(TOOL_FORMATS, name, template)


def label(each):
    return f"{each.names[0]} {' '.join(each.signs)[:24]}"


def read(parts, thought, tools, schemas, **options):
    """The reasoning, the text and the calls of an answer that arrives in `parts`."""
    reader = AnswerReader(thought, tools, schemas, **options)
    reasoning, content, calls = "", "", []
    for i, part in enumerate(parts):
        for event in reader.feed(part, final=i == len(parts) - 1):
            if isinstance(event, Reasoning):
                reasoning += event.text
            elif not isinstance(event, CallDelta):
                content += event
            elif event.name is not None:
                assert event.index == len(calls)
                calls.append((event.name, event.arguments))
            else:
                assert event.index == len(calls) - 1
                calls[-1] = (calls[-1][0], calls[-1][1] + event.arguments)
    assert reader.has_calls == bool(calls)
    return reasoning, content, calls


def cut(rng, text):
    cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 40))), len(text)]
    return [text[a:b] for a, b in itertools.pairwise(cuts)]
