"""Runs a request's query with a deadline, cancels it when the client disconnects, and streams its response."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from metric_broker.query.cancellation import CancellationToken
from metric_broker.query.context import BudgetExceededError, QueryContext
from metric_broker.server.http.context import RequestContext

type Parts = Iterator[bytes | memoryview]

_CHUNK_BYTES = 1024 * 1024
_EVENT_LOOP_BUDGET = 32_768
"""In points read: about a millisecond."""


def _create_context(caller: RequestContext, request: Request) -> QueryContext:
    token = CancellationToken(request.scope["state"]["transport"].is_closing)
    return QueryContext(caller.domain_store, caller.permissions, caller.broker.store.clock(), token)


async def run_query[Result](caller: RequestContext, request: Request, work: Callable[[QueryContext], Result]) -> Result:
    """Return the result of `work`, which runs in one of the executor's threads."""
    context = _create_context(caller, request)
    return await caller.executor.run(caller.domain.name, caller.principal.key_id, context.token, partial(work, context))


async def stream_query(
    caller: RequestContext,
    request: Request,
    produce: Callable[[QueryContext], Iterable[bytes | memoryview]],
    media_type: str,
    *,
    try_event_loop: bool = False,
) -> Response:
    """Respond with the parts that `produce` yields. An error within the first chunk is raised here.

    With `try_event_loop`, `produce` first runs on the event loop, and must call `QueryContext.charge` before any work.
    """

    def start(context: QueryContext) -> Response:
        parts = iter(produce(context))
        chunk, has_more = _read_chunk(parts)
        context.budget = None
        if has_more:
            return _StreamingResponse(caller, context.token, chunk, parts, media_type)
        return Response(chunk, media_type=media_type)

    if try_event_loop and not caller.domain_store.database.is_remote:
        context = _create_context(caller, request)
        context.budget = _EVENT_LOOP_BUDGET
        try:
            return start(context)
        except BudgetExceededError:
            pass
    return await run_query(caller, request, start)


def _read_chunk(parts: Parts) -> tuple[bytes, bool]:
    """Return the next bytes of a response, and whether more may follow."""
    collected, size = [], 0
    for part in parts:
        collected.append(part)
        if (size := size + len(part)) >= _CHUNK_BYTES:
            break
    return b"".join(collected), size >= _CHUNK_BYTES


class _StreamingResponse(Response):
    def __init__(
        self, caller: RequestContext, token: CancellationToken, first_chunk: bytes, parts: Parts, media_type: str
    ) -> None:
        self._caller, self._token, self._chunk, self._parts = caller, token, first_chunk, parts
        self.status_code, self.background, self.raw_headers = 200, None, [(b"content-type", media_type.encode())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        executor, principal, transport = self._caller.executor, self._caller.principal, scope["state"]["transport"]
        has_more = True
        with executor.hold_slot(principal.domain):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            # From here on, an error closes the connection without the last chunk, which every client reports.
            while has_more:
                await send({"type": "http.response.body", "body": self._chunk, "more_body": True})
                # The time that the client takes to read does not count against the deadline.
                self._token.reset_deadline()
                try:
                    self._chunk, has_more = await executor.run_admitted(
                        principal.domain, principal.key_id, self._token, partial(_read_chunk, self._parts)
                    )
                except Exception:
                    if transport.is_closing():
                        return
                    raise
            await send({"type": "http.response.body", "body": self._chunk})
