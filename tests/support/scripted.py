"""An agent on a scripted model, for tests that do not need HTTP."""

from loopwright import Agent
from loopwright.testing import ScriptedModel


def create_scripted_agent(*replies, **settings):
    return Agent(**{"instructions": "Help.", "model": ScriptedModel(replies), **settings})


def get_last_message(agent, request=-1):
    """Return the text of the last message in the model request at index `request`."""
    return agent.settings.model.requests[request][-1].text


def dump_model_requests(agent):
    model = agent.settings.model
    return repr([[(message.content, message.type) for message in request] for request in model.requests]) + repr(
        model.offered
    )


def get_offered_tools(agent, request=0):
    return {spec["name"]: spec for spec in agent.settings.model.offered[request]}
