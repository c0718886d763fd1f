"""A hand-written tool loop whose every step a test dictates."""

from calling import QUESTION, Chat, Responses
from scripted_provider import Reply

TOOLS = ["search", "submit"]
SUMMARISE = "Sum up what you have."


class Loop:
    """One conversation through one of `calling`'s sync APIs."""

    def __init__(self, api, provider, question=QUESTION, *, stream=False):
        self.api = api
        self.provider = provider
        self.stream = stream
        self.calls = 0
        self.messages = [{"role": "user", "content": question}]

    def call(self, reply=None, tools=TOOLS, **options):
        """Make one call, which gets `reply`. Returns the tool calls that it asked for."""
        self.calls += 1
        self.provider.play(reply or Reply())
        if self.stream:
            return self.api.streamed_requests(list(self.api.create(self.messages, tools, stream=True, **options)))
        return self.api.requests(self.api.create(self.messages, tools, **options))

    def ask_for(self, *names, **options):
        return self.call(Reply(tools=list(names)), **options)

    def rounds(self, count, name="search", **options):
        """Have the model ask for a tool so many times, and answer each."""
        for _ in range(count):
            self.messages += self.api.answers(self.ask_for(name, **options))
        return self

    def say(self, role, words):
        self.messages.append({"role": role, "content": words})
        return self

    def choice(self, mode):
        """Return the options for a `tool_choice` of `none`, `required`, or the name of a tool."""
        is_openai = type(self.api) in (Chat, Responses)
        if mode in ("none", "required"):
            return {"tool_choice": mode if is_openai else {"type": "any" if mode == "required" else mode}}
        if type(self.api) is Chat:
            return {"tool_choice": {"type": "function", "function": {"name": mode}}}
        return {"tool_choice": {"type": "function" if is_openai else "tool", "name": mode}}


def endings(traces):
    """End what is still open, and return each turn's reason for being incomplete, or else its outcome."""
    traces.tracer_provider.shutdown()
    return [turn.get("failure.reason") or turn["outcome"] for turn in traces.of("turn")]
