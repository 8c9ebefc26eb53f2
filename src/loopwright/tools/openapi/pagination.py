"""`paginate`: fetches every page of a read operation into one list."""

import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

import jmespath
from yarl import URL

from loopwright.core.errors import ToolError
from loopwright.core.tool import ToolContext
from loopwright.settings.tools import Pagination
from loopwright.tools.openapi.auth import Credentials
from loopwright.tools.openapi.coercion import as_dict
from loopwright.tools.openapi.responses import read_body
from loopwright.tools.openapi.transport import Request, is_same_origin, is_url
from loopwright.utils.documents import MB
from loopwright.utils.json_values import describe_shape, to_json

MAX_LIST_BYTES = 15 * MB  # Below the limit on a tool's result.

_MORE_PAGES_FIELD = re.compile(r"has.?(more|next)(.?page)?|next(.?page)?(.?(cursor|token|link|url))?", re.IGNORECASE)

Arguments = dict[str, Any]
PrepareRequest = Callable[[Arguments, ToolContext], tuple[Request, Credentials]]
Retry = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]


class _Page(NamedTuple):
    body: Any
    next_url: str | None = None
    is_next_same_origin: bool = True


class Paginator:
    def __init__(
        self, settings: Pagination, prepare_request: PrepareRequest, parameter: tuple[str, ...], first_page: int
    ) -> None:
        """`parameter` is the path of the cursor or the page number in the arguments."""
        self._settings = settings
        self._prepare_request = prepare_request
        self._parameter = parameter
        self._first_page = first_page

    async def fetch_all(self, arguments: Arguments, context: ToolContext, retry: Retry) -> Any:
        """Return the list, or `{incomplete, items}`. `retry` applies the tool's timeout and retries to one page."""
        items: list[Any] = []
        reason = await self._collect_items(items, arguments, context, retry)
        if reason is None:
            return items
        return {"incomplete": f"{reason} These {len(items)} items may not be all: say so.", "items": items}

    async def _collect_items(
        self, items: list[Any], arguments: Arguments, context: ToolContext, retry: Retry
    ) -> str | None:
        """Extend `items`, and return why they may be incomplete."""
        settings, digests, byte_count = self._settings, set[bytes](), 0
        position = self._get_first_position(arguments)
        positions = [position]
        for index in range(settings.max_pages):
            try:
                page = await retry(partial(self._fetch_page, arguments, context, position, is_first=not index))
                page_items = self._get_items(page.body, is_first=not index)
            except ToolError as error:
                error.args = (f"Page {index + 1} failed, so there is no list. {error}",) if index else error.args
                raise
            content = to_json(page_items).encode()
            if page_items and (digest := sha256(content).digest()) in digests:
                return f"Page {index + 1} repeats an earlier page, which ended the paging."
            if (byte_count := byte_count + len(content)) > MAX_LIST_BYTES and index:
                return f"Paging stopped at the limit of {MAX_LIST_BYTES // MB} MB."
            digests |= {digest} if page_items else set()
            items += page_items

            if settings.page_parameter and not page_items:
                return None
            position = self._get_next_position(page, position)
            if not position:
                return _describe_unread_pages(page.body)
            if position in positions:
                return f"Page {index + 1} points to an earlier page, which ended the paging." if page_items else None
            if not (self._parameter or page.is_next_same_origin):
                return "The next page's link is at another origin, so it was not followed."
            positions.append(position)
        return f"Paging stopped at the limit of max_pages={settings.max_pages}."

    def _get_first_position(self, arguments: Arguments) -> Any:
        """A position is a page number, a cursor or a URL."""
        value: Any = arguments if self._parameter else None
        for key in self._parameter:
            value = as_dict(value).get(key)
        if not self._settings.page_parameter:
            return value
        try:
            return self._first_page if value is None else int(value)
        except (TypeError, ValueError):
            raise ToolError(f'"{self._settings.page_parameter}" must be a page number. Omit it.') from None

    def _get_next_position(self, page: _Page, position: Any) -> Any:
        if self._settings.page_parameter:
            return position + 1
        return _search("cursor_path", self._settings.cursor_path, page.body) if self._parameter else page.next_url

    async def _fetch_page(self, arguments: Arguments, context: ToolContext, position: Any, *, is_first: bool) -> _Page:
        if self._parameter and position is not None:
            arguments = _copy_with_value(arguments, self._parameter, position)
        request, credentials = self._prepare_request(arguments, context)
        if not self._parameter and position:
            request = replace(request, url=_remove_credentials(position, credentials))
        response = await credentials.send_request(request)
        if response.status == 404 and self._settings.page_parameter and not is_first:
            return _Page([])  # Django REST framework's answer for the page after the last.
        body = read_body(response, arguments, credentials.secrets, is_read=True)
        next_url = response.links.get("next")
        # After a redirect, another origin must not choose where the credentials go.
        urls = filter(None, [next_url, *response.redirects[-1:]])
        is_safe = all(is_url(url) and is_same_origin(url, request.url) for url in urls)
        return _Page(body if response.body else [], next_url, is_safe)

    def _get_items(self, body: Any, *, is_first: bool) -> list[Any]:
        if path := self._settings.items_path:
            found = [_search("items_path", path, body)]
        else:
            found = [value for value in as_dict(body).values() if isinstance(value, list)] or [body]
        if len(found) == 1 and isinstance(found[0], list):
            return found[0]
        # Google's APIs omit an empty list. On the first page, that could also be a mistyped path.
        is_omitted = found == [None] if path else len(found) == 1 and isinstance(body, dict) and not (is_first and body)
        if body == [] or (is_omitted and not any(isinstance(value, list) and value for _, value in _iter_fields(body))):
            return []
        problem = f'paginate.items_path "{path}" is not a list' if path else "Set paginate.items_path to the list"
        raise ToolError(f"{problem} in the response, which is {describe_shape(body)}.")


def _search(setting: str, path: str | None, body: Any) -> Any:
    try:
        return jmespath.search(path or "@", body)
    except (ValueError, TypeError):  # The message quotes the response.
        raise ToolError(f'paginate.{setting} "{path}" does not apply to {describe_shape(body)}.') from None


def _iter_fields(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the fields of an object and of the objects in it, but not those of a list's items."""
    for name, item in as_dict(value).items():
        yield name, item
        yield from _iter_fields(item)


def _describe_unread_pages(body: Any) -> str | None:
    """Settings that do not match the API would otherwise return its first page as the whole list."""
    fields = [(name, value) for name, value in _iter_fields(body) if _MORE_PAGES_FIELD.fullmatch(name)]
    if fields and all(value for _, value in fields):
        return f'The response has "{fields[0][0]}", but the paginate settings found no next page.'
    return None


def _copy_with_value(container: Any, path: tuple[str, ...], value: Any) -> Any:
    if not path:
        return value
    return as_dict(container) | {path[0]: _copy_with_value(as_dict(container).get(path[0]), path[1:], value)}


def _remove_credentials(url: str, credentials: Credentials) -> str:
    """A server may copy the connection's query into its links, and the transport adds it again."""
    base, _, query = str(URL(url, encoded=True).with_user(None).with_fragment(None)).partition("?")
    reserved = credentials.reserved_names
    pairs = [pair for pair in query.split("&") if pair and unquote_plus(pair.partition("=")[0]).lower() not in reserved]
    return f"{base}?{'&'.join(pairs)}" if pairs else base
