"""The list of agents, the editor, and trial runs."""

from typing import Any

from starlette.responses import Response

from loopwright.core.errors import ConfigError
from loopwright.inspector import control
from loopwright.inspector.editor.catalog import list_operations, list_project_tools
from loopwright.inspector.editor.fields import get_setting
from loopwright.inspector.editor.layout import get_sections
from loopwright.inspector.editor.saving import create_agent, save_agent
from loopwright.inspector.editor.tool_cards import ToolCard, list_tool_cards
from loopwright.inspector.editor.validation import reword_errors
from loopwright.inspector.project import AgentFile, Project
from loopwright.inspector.rendering import iter_leaves
from loopwright.inspector.request_context import FormFields, RequestContext, create_action_route, create_page_route
from loopwright.settings.templates import iter_references


def submit_new_agent(context: RequestContext, form: FormFields) -> str:
    origin = context.get_agent_file(form.get("origin", ""))
    path = create_agent(origin, form.get("name", "").strip(), form.get("instructions", ""), context.agent_files)
    context.project.extra_files.append(path)  # Its directory may not be one that is scanned.
    return context.build_url("/agent", file=context.project.format_path(path))


def show_editor(context: RequestContext) -> Response:
    file = context.get_agent_file()
    if not file.data:
        raise ConfigError(file.error)
    context.project.opened_files[file.path, file.version] = file
    return context.render_template(
        "editor.html",
        file=file,
        sections=get_sections(),
        cards=list_tool_cards(file.data),
        new_card=ToolCard("NEW", {"python": "NEW"}),
        project_tools=list_project_tools(file, context.agent_files),
        variables=list_template_variables(context.project, file),
        has_memory=bool(get_setting(file.data, "memory_key")),
    )


def show_operations(context: RequestContext) -> Response:
    """One request for each connection, so that the editor does not wait for downloads and MCP server startup."""
    entries = list_operations(context.get_agent_file(), context.query.get("connection", ""))
    return context.render_template("operations.html", entries=entries)


def submit_edits(context: RequestContext, form: FormFields) -> str:
    file, version = context.get_agent_file(), form.get("version", "")
    opened = file if version == file.version else context.project.opened_files.get((file.path, version))
    is_checked = save_agent(file, opened, form, context.agent_files)
    return context.build_url("/agent", file=file.label, saved=1, unchecked=not is_checked)


def list_template_variables(project: Project, file: AgentFile) -> list[str]:
    """Return the dotted paths that the templates of the agent and its sub-agents reference, other than the input."""
    files, references = [file], list[str]()
    for agent in files:
        settings = {key: value for key, value in agent.data.items() if key != "connections"}
        # A sub-agent's input comes from its caller's model.
        references += [path for path in iter_references(settings) if agent is file or path.split(".")[0] != "input"]
        for path, value in iter_leaves({**settings, "tools": dict(enumerate(agent.tools))}):
            subagent = project.get_agent_file(agent.path.parent / str(value)) if path[-1] == "agent" else None
            if subagent and subagent not in files:
                files.append(subagent)
    paths = [path.removeprefix("variables.").replace("[", ".").replace("]", "") for path in references]
    return [
        path
        for path in dict.fromkeys(paths)
        if path not in ("input", "variables") and not any(other.startswith(f"{path}.") for other in paths)
    ]


def try_agent(context: RequestContext, form: FormFields) -> str:
    file, variables = context.get_agent_file(), dict[str, Any]()
    for path in list_template_variables(context.project, file):
        *parents, name = path.split(".")
        container = variables
        for parent in parents:
            container = container.setdefault(parent, {})
        container[name] = form.get(f"variable|{path}", "").strip()
    input = form.get("input", "").strip() or variables.pop("input", None)
    user = variables["user"] if isinstance(variables.get("user"), str) else None
    with reword_errors(file.data):
        run_id = control.start_run(file, input, variables=variables, user=user, dry_run="dry_run" in form)
    return context.build_url("/run", id=run_id)


ROUTES = [
    create_page_route("/agents", lambda context: context.render_template("agents.html")),
    create_action_route("/agents/create", submit_new_agent),
    create_page_route("/agent", show_editor),
    create_page_route("/agent/operations", show_operations),
    create_action_route("/agent/save", submit_edits),
    create_action_route("/agent/try", try_agent),
]
